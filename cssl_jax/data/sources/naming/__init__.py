"""What names say: splits, dates, copies and masks."""
