VERSION = "0.2.0"  # raise it with each release, and add the last one to tests/releases.py
