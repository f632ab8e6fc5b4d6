"""Tests of the drop-in replacements, against the libraries that they replace."""
