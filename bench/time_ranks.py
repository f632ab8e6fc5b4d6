"""Times dcp.load or dcp.save on real ranks, through reshard's class and PyTorch's in turn.

Checks reshard's result, and prints the seconds of each round as JSON, reshard's first.
"""

import argparse
import functools
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, zeros

from bench.check_output import same_bits
from bench.errors import BenchError
from bench.inputs import BY_NAME, Input
from bench.jobs import LIVE_RANKS
from bench.ranks import launch
from reshard.dcp import Reader, Writer


def blank_weights(spec: Input, mesh: DeviceMesh) -> dict[str, DTensor]:
    dtype = getattr(torch, spec.dtype)
    return {
        name: zeros(shape, dtype=dtype, device_mesh=mesh, placements=[Shard(0)])
        for name, shape in spec.shapes.items()
    }


def timed(action: Callable[[], object], out: Path) -> float:
    """Until the slowest rank is done. Deletes what was written afterwards."""
    dist.barrier()
    start = time.perf_counter()
    action()
    dist.barrier()
    seconds = time.perf_counter() - start
    if dist.get_rank() == 0 and out.exists():
        shutil.rmtree(out)
    return seconds


def time_rank(args: argparse.Namespace, mesh: DeviceMesh) -> None:
    spec = BY_NAME[args.name]
    weights = blank_weights(spec, mesh)
    tree = {"model": weights}

    def load_with(reader: type[Reader | FileSystemReader]) -> None:
        load(tree, storage_reader=reader(args.checkpoint))

    def save_with(writer: type[FileSystemWriter]) -> None:
        save(tree, storage_writer=writer(args.out, sync_files=args.sync))

    contenders = {
        "load": [functools.partial(load_with, one) for one in (Reader, FileSystemReader)],
        "save": [functools.partial(save_with, one) for one in (Writer, FileSystemWriter)],
    }[args.call]
    load_with(FileSystemReader)
    # The first round is not counted: it warms up the code and the page cache.
    rounds = [[timed(action, args.out) for action in contenders] for _ in range(1 + args.runs)]

    found = blank_weights(spec, mesh)
    if args.call == "load":
        load({"model": found}, storage_reader=Reader(args.checkpoint))
    else:
        dist.barrier()
        save_with(Writer)
        load({"model": found}, storage_reader=FileSystemReader(args.out))
    for name, weight in weights.items():
        if not same_bits(found[name].to_local(), weight.to_local()):
            raise BenchError(f"{name} is not what PyTorch reads from {args.checkpoint}")
    if dist.get_rank() == 0:
        print(json.dumps(rounds[1:]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("call", choices=["load", "save"])
    parser.add_argument("name", choices=BY_NAME)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--runs", type=int, required=True)
    parser.add_argument("--sync", action="store_true", help="sync_files, for both writers")
    launch(functools.partial(time_rank, parser.parse_args()), LIVE_RANKS)


if __name__ == "__main__":
    main()
