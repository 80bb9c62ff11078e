"""How tinygrad turns graphs into kernels, and all that decides the result. The kernel cache stands on this."""
