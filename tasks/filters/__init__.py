"""The operations behind the built-in filters, written for both NumPy and CuPy."""
