"""Tests of the jobs that compute: merging adapters, averaging, dequantizing and quantizing."""
