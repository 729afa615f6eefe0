"""From a path to a list of images: a file per layout or format."""
