"""Scripts that make the test checkpoints with the real frameworks, on CPU ranks."""
