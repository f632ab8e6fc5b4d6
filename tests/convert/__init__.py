"""Tests of `reshard convert`, judged by torch, accelerate, transformers and peft."""
