"""Saves one input with PyTorch's own DCP, from real gloo ranks on the CPU.

A program of its own, so that the process that measures never holds PyTorch.
"""

import argparse
import functools
import io
import math
import mmap
import os
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.multiprocessing.spawn import start_processes

from bench.inputs import BY_NAME, Input

WORLD_SIZE = 4

_HOLE = bytes(256 * 1024)


class SparseFile(io.BufferedWriter):
    """Seeks over runs of zeros. Each DCP item ends in a zip directory, so no hole comes last."""

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for begin in range(0, len(view), len(_HOLE)):
            block = bytes(view[begin : begin + len(_HOLE)])
            if block == _HOLE:
                self.seek(len(block), os.SEEK_CUR)
            else:
                super().write(block)
        return len(view)


class SparseFileSystem(FileSystem):
    @contextmanager
    def create_stream(
        self, path: str | os.PathLike[str], mode: str
    ) -> Generator[io.IOBase, None, None]:
        with SparseFile(io.FileIO(path, mode)) as stream:
            yield stream


@functools.cache
def unallocated_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Zeros that take no memory: pages that are only read all map the kernel's zero page."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def sharded_weight(spec: Input, shape: tuple[int, ...], mesh: DeviceMesh) -> DTensor:
    dtype = getattr(torch, spec.dtype)
    dim = spec.shard_dim if len(shape) > 1 else 0
    local_shape = (*shape[:dim], shape[dim] // WORLD_SIZE, *shape[dim + 1 :])
    if spec.sparse:
        local = unallocated_zeros(local_shape, dtype)
    else:
        local = torch.empty(local_shape).uniform_(-0.05, 0.05).to(dtype)
    return DTensor.from_local(local, mesh, [Shard(dim)])


def save_rank(rank: int, spec: Input, folder: Path, rendezvous: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", rendezvous.as_uri(), rank=rank, world_size=WORLD_SIZE)
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    weights = {name: sharded_weight(spec, shape, mesh) for name, shape in spec.shapes.items()}
    writer = FileSystemWriter(folder)
    if spec.sparse:
        writer.fs = SparseFileSystem()
    save({"model": weights}, storage_writer=writer)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BY_NAME)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rank_args = (BY_NAME[args.name], args.folder, Path(scratch, "rendezvous"))
        start_processes(save_rank, rank_args, WORLD_SIZE, start_method="fork")  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
