"""Starts DeepSpeed ranks from a process that never imports DeepSpeed itself."""

import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor

from recipes.ranks import launch


def _run_rank(job, arguments):
    from recipes.zero.shims import deepspeed

    deepspeed.init_distributed("gloo")
    job(**arguments)


def fork_ranks(job, world, **arguments):
    """For a process that has imported DeepSpeed and computed nothing."""
    launch(_run_rank, world, start_method="fork", job=job, arguments=arguments)


def _import_and_fork(name, world, arguments):
    fork_ranks(pkgutil.resolve_name(name), world, **arguments)


class Launcher(ProcessPoolExecutor):
    """One helper process pays for the imports once, and forks the ranks of every job."""

    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"))

    def __call__(self, name, world, **arguments):
        """Runs "module:function" on `world` ranks, and raises the first failure."""
        self.submit(_import_and_fork, name, world, arguments).result()
