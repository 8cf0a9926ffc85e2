"""The CPU back end: NumPy arrays and the compiled kernels."""
