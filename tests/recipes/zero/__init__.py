"""Runs the real DeepSpeed on CPU ranks, to make checkpoints and to judge converted ones.

Importing DeepSpeed patches torch, so tests import only `runs` and `launcher`.
"""
