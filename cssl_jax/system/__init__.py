"""Files, locks, signals, the terminal and several hosts."""
