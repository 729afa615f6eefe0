"""From pixels to views, on the device."""
