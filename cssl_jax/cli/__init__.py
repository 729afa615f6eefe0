"""The command: a file for each subcommand, the flags, and tables for the terminal."""
