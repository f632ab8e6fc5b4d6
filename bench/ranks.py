"""Runs a function on real gloo ranks on the CPU."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.multiprocessing.spawn import start_processes

Work = Callable[[DeviceMesh], None]


def _run_rank(rank: int, work: Work, world_size: int, rendezvous: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # As under torchrun.
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", rendezvous.as_uri(), rank=rank, world_size=world_size)
    work(init_device_mesh("cpu", (world_size,)))
    dist.barrier()
    dist.destroy_process_group()


def launch(work: Work, world_size: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rank_args = (work, world_size, Path(scratch, "rendezvous"))
        start_processes(_run_rank, rank_args, world_size, start_method="fork")
