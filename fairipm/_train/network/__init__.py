"""Linear models and MLPs. Only `engine` imports JAX, and only training imports `engine`."""
