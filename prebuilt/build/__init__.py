"""Brings a declaration up to date: decide, run its job here or far, install."""
