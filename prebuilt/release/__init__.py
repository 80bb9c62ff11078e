"""Releases: making them, checking them, installing them."""
