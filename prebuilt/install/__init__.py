"""Puts a build's files into the tree so that no failure loses one: stages, journals and links."""
