"""Features of any images: computing them, their files, and the encoder that a file is from."""
