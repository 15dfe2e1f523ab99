"""What training minimises: the losses, the kernels and the penalty. None of it needs JAX."""
