"""Runs the real Megatron on CPU ranks: to make checkpoints, and to judge converted ones."""
