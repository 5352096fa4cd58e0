"""Searches for the size that graphs need."""
