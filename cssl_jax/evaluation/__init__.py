"""Scores a frozen encoder. Nothing here touches a training state."""
