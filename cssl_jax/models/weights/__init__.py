"""Weights to and from other libraries' names and files."""
