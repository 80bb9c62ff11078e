JIT = 1
