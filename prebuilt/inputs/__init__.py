"""Declarations, and the inputs that they name."""
