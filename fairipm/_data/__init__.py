"""Turn the arguments, as users bring them, into validated arrays and terms, in NumPy and pandas."""
