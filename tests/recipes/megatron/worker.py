"""A process that imports Megatron once, and keeps the CPU shim away from its caller."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def _call(module, function, *args, **kwargs):
    return getattr(importlib.import_module(f"recipes.megatron.{module}"), function)(*args, **kwargs)


class Worker(ProcessPoolExecutor):
    def __init__(self):
        super().__init__(max_workers=1, mp_context=multiprocessing.get_context("spawn"))

    def load(self, *args, **kwargs):
        """Calls `load_check.load`."""
        return self.submit(_call, "load_check", "load", *args, **kwargs).result()

    def run(self, *args, **kwargs):
        """Calls `family_job.run`."""
        return self.submit(_call, "family_job", "run", *args, **kwargs).result()
