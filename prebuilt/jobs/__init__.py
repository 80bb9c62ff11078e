"""Builds without SCons: decide, run the job in child processes, install."""
