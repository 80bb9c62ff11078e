"""tinygrad's real QCOM runtime on a machine without the GPU."""
