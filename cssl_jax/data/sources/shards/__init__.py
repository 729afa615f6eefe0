"""Images that are packed in larger files, and read in place."""
