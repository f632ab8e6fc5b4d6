"""Checks that a merged folder holds, bit for bit, what PyTorch reads from its DCP.

A program of its own, so that the process that measures never holds PyTorch.
"""

import argparse
import sys
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load


def read_merged(folder: Path) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    for file in folder.glob("*.bin"):
        tensors |= torch.load(file, weights_only=True, mmap=True)
    return tensors


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.dtype == right.dtype and torch.equal(
        left.view(torch.uint8), right.view(torch.uint8)
    )


def first_difference(checkpoint: Path, merged: Path, cast: torch.dtype | None) -> str | None:
    found = read_merged(merged)
    stored = {
        key.removeprefix("model."): entry
        for key, entry in FileSystemReader(checkpoint).read_metadata().state_dict_metadata.items()
        if isinstance(entry, TensorStorageMetadata)
    }
    if unmatched := stored.keys() ^ found.keys():
        return f"{len(unmatched)} names are on one side only, such as {min(unmatched)}"
    for name, entry in stored.items():
        expected = torch.empty(entry.size, dtype=entry.properties.dtype)
        load({"model": {name: expected}}, checkpoint_id=checkpoint, no_dist=True)
        if not same_bits(found[name], expected.to(cast or expected.dtype)):
            return f"{name} is not what PyTorch reads from {checkpoint}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("merged", type=Path)
    parser.add_argument("--dtype", help="the dtype that the merge was told to cast to")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    cast = getattr(torch, args.dtype) if args.dtype else None
    if difference := first_difference(args.checkpoint, args.merged, cast):
        sys.exit(f"{args.merged}: {difference}")


if __name__ == "__main__":
    main()
