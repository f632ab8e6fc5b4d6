"""Runs a function on real gloo ranks on the CPU.

The ranks meet through a file and talk over the loopback interface, so this needs neither torchrun
nor a free port. Linux only.
"""

import functools
import multiprocessing
import os
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing import start_processes

_SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]


def _run_rank(rank, world, rendezvous, seed, fn):
    # accelerate and the Trainer look for what torchrun sets. Nothing listens on the port.
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world),
        LOCAL_WORLD_SIZE=str(world),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="29500",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
    )
    # Many cases use deprecated interfaces on purpose.
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous.as_uri(), rank=rank, world_size=world)
    torch.manual_seed(seed)
    fn()
    dist.barrier()


def launch(fn, world, *, seed=0, timeout_s=120, start_method="forkserver", **kwargs):
    """Runs `fn(**kwargs)` on `world` ranks, all seeded alike. Both must be picklable.

    The first failure ends every rank and is raised here, with that rank's traceback. A process
    that has only imported torch, and computed nothing, may pass `start_method="fork"`.
    """
    # Forking a process that has used torch can deadlock. A fork server is a fresh process, and
    # imports torch once for all launches.
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    with tempfile.TemporaryDirectory() as scratch:
        args = (world, Path(scratch, "rendezvous"), seed, functools.partial(fn, **kwargs))
        ranks = start_processes(_run_rank, args, world, join=False, start_method=start_method)
        deadline = time.monotonic() + timeout_s
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the ranks did not finish in {timeout_s} s")
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
