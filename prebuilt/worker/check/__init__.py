"""Loads and runs saved pickles, with no cache or patch of ours, and asks onnxruntime for the right answers."""
