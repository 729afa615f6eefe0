"""The text and the rows of files that users wrote."""
