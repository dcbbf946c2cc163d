"""What the Numba kernels share: compilation, vector instructions and matrix tiles."""
