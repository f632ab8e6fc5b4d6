"""Saves one input with DeepSpeed's own engine, from real gloo ranks on the CPU, after one step."""

import argparse
import functools
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from bench.inputs import BY_NAME, ZERO_TAG, Input, Shapes
from bench.ranks import launch

WORLD_SIZE = 4
# DeepSpeed's defaults, made for GPUs, would take several GB on each rank.
BUCKET_NUMEL = 10_000_000


class Weight(torch.nn.Module):
    """Stage 3 gathers a parameter only while its own module runs."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(shape, dtype=dtype).uniform_(-0.05, 0.05))

    def forward(self) -> torch.Tensor:
        return self.weight.square().sum().float()


class Model(torch.nn.Module):
    """The given weights, with a loss that gives each element a gradient of its own."""

    def __init__(self, shapes: Shapes, dtype: torch.dtype) -> None:
        super().__init__()
        for name, shape in shapes.items():
            *path, last, _ = name.split(".")
            parent: torch.nn.Module = self
            for key in path:
                if not hasattr(parent, key):
                    parent.add_module(key, torch.nn.Module())
                parent = parent.get_submodule(key)
            parent.add_module(last, Weight(shape, dtype))

    def forward(self) -> torch.Tensor:
        return torch.stack([one() for one in self.modules() if isinstance(one, Weight)]).sum()


def finishing_at_once(gather: Callable[..., Any]) -> Callable[..., Any]:
    """Stage 3 waits only for the last of many gathers, and gloo may finish them in any order."""

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if (handle := gather(*args, **kwargs)) is not None:
            handle.wait()
        return handle

    return wrapped


def save_rank(spec: Input, folder: Path, _: DeviceMesh) -> None:
    import deepspeed

    rank, size = str(dist.get_rank()), str(WORLD_SIZE)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_SIZE=size)
    deepspeed.init_distributed("gloo")
    model = Model(spec.shapes, getattr(torch, spec.dtype))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": spec.dtype == "bfloat16"},
        "zero_optimization": {
            "stage": spec.zero_stage,
            "reduce_bucket_size": BUCKET_NUMEL,
            "allgather_bucket_size": BUCKET_NUMEL,
            "stage3_prefetch_bucket_size": BUCKET_NUMEL,
            "stage3_max_reuse_distance": 0,
        },
    }
    # Fused, since the plain step makes copies of the flat tensors.
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(engine())
    engine.step()
    engine.save_checkpoint(folder, ZERO_TAG)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[name for name, spec in BY_NAME.items() if spec.zero_stage])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    # The report goes to standard output, and so do DeepSpeed's logs.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    import deepspeed

    deepspeed.utils.logger.setLevel("ERROR")
    warnings.simplefilter("ignore", FutureWarning)
    # It would compile a shared-memory all-reduce.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    deepspeed.comm.all_gather_into_tensor = finishing_at_once(deepspeed.comm.all_gather_into_tensor)
    launch(functools.partial(save_rank, BY_NAME[args.name], args.folder), WORLD_SIZE)


if __name__ == "__main__":
    main()
