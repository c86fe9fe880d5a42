"""The kernels for matmuls in 8 and 4 bits."""
