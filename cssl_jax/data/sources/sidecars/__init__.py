"""Labels and splits in files that lie beside the images."""
