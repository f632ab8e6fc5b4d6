"""Measures reshard's speed and memory against its targets. Run it with `make bench`."""
