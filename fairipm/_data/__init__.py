"""From the arguments as users bring them to validated arrays and terms. NumPy and pandas."""
