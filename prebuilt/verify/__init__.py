"""Compares a tree with its records."""
