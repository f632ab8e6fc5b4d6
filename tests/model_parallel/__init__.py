"""Checkpoints of tensor-, pipeline- and expert-parallel runs."""
