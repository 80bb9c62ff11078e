"""Runs in a child process, never in scons's or a daemon's."""
