"""Asks the installed transformers about each of its models, and writes the answers as a table."""
