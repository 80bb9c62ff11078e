"""Reads an ONNX file's graph and weights, to mend or to refuse the model before it is compiled."""
