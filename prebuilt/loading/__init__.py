"""prebuilt.load: what a daemon runs."""
