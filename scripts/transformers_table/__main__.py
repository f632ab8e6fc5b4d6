"""Prints the table."""

import contextlib
import multiprocessing
import sys

from transformers_table import builds, text

if __name__ == "__main__":
    # Some of transformers' modules print when they are imported.
    with contextlib.redirect_stdout(sys.stderr), multiprocessing.Pool() as pool:
        rows = pool.map(text.row_for, builds.model_types(), chunksize=16)
    print(text.HEADER, *rows, sep="", end="")
