"""Finished builds by key, in the local cache or shared."""
