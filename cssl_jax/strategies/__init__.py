"""What is kept from earlier tasks: a file per method or close family."""
