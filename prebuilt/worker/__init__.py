"""Runs in a child process. Only this package imports tinygrad or onnxruntime, or unpickles."""
