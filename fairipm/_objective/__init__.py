"""Losses and kernels, written once for NumPy and JAX."""
