"""What is learned from a batch: a file per method or close family."""
