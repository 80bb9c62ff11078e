"""The numerical checks of a command, whichever script it runs.

In the script's process `observer` takes note of each JIT, and computes nothing. Once the script has ended, and so
has written its files, `references` runs the plain functions. A check then holds the saved JITs to them.
"""
