"""A process that imports Megatron once, and keeps the CPU shim away from its caller."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def _load(*args, **kwargs):
    return importlib.import_module("recipes.megatron.load_check").load(*args, **kwargs)


class Worker(ProcessPoolExecutor):
    def __init__(self):
        super().__init__(max_workers=1, mp_context=multiprocessing.get_context("spawn"))

    def load(self, *args, **kwargs):
        """Calls `load_check.load`."""
        return self.submit(_load, *args, **kwargs).result()
