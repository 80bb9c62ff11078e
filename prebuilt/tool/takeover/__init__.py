"""Runs a fork's own SConscript, unedited, and takes over the rules in it that compile models."""
