"""Saves one input with PyTorch's own DCP, from real gloo ranks on the CPU.

A program of its own, so that the process that measures never holds PyTorch.
"""

import argparse
import functools
import io
import json
import math
import mmap
import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from bench.inputs import BY_NAME, DEEPSEEK, Input, deepseek_config
from bench.ranks import launch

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


def adamw_state(weights: dict[str, DTensor]) -> dict[str, Any]:
    """After one step, and keyed by name as get_state_dict gives it."""
    for weight in weights.values():
        weight.grad = weight.clone()
    optimizer = torch.optim.AdamW(weights.values())
    optimizer.step()
    return {
        "state": {name: optimizer.state[weight] for name, weight in weights.items()},
        "param_groups": [optimizer.param_groups[0] | {"params": list(weights)}],
    }


def save_rank(spec: Input, folder: Path, mesh: DeviceMesh) -> None:
    weights = {name: sharded_weight(spec, shape, mesh) for name, shape in spec.shapes.items()}
    writer = FileSystemWriter(folder)
    if spec.sparse:
        writer.fs = SparseFileSystem()
    optimizer = {"optimizer": adamw_state(weights)} if spec.with_optimizer else {}
    save({"model": weights, **optimizer}, storage_writer=writer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BY_NAME)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    launch(functools.partial(save_rank, BY_NAME[args.name], args.folder), WORLD_SIZE)
    spec = BY_NAME[args.name]
    if spec.model_type:
        sizes = deepseek_config(spec.shapes) if spec.model_type == DEEPSEEK.model_type else {}
        config = {"model_type": spec.model_type, "tie_word_embeddings": False} | sizes
        (args.folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main()
