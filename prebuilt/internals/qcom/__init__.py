"""What a PC must know of tinygrad's QCOM runtime and compilers, to stand in for the GPU."""
