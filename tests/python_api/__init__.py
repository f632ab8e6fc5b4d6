"""The Python package, as its users call it."""
