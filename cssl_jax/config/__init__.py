"""Configs: their keys and checks, their files, and the papers' recipes."""
