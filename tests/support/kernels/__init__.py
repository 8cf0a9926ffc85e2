"""References and stand-ins for kernels."""
