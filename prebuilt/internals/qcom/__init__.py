"""tinygrad's QCOM runtime and compilers, as a PC that stands in for the GPU must know them."""
