"""Checks that PyTorch reads the same tree, bit for bit, from a DCP and from its conversion."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

from bench.check_output import same_bits


def read_tree(folder: Path) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    planner = _EmptyStateDictLoadPlanner()
    _load_state_dict(tree, FileSystemReader(folder), planner=planner, no_dist=True)
    return tree


def is_same(left: Any, right: Any) -> bool:
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(is_same(left[key], right[key]) for key in left)
    if isinstance(left, torch.Tensor):
        return left.shape == right.shape and same_bits(left.flatten(), right.flatten())
    return bool(left == right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("converted", type=Path)
    parser.add_argument("--dp", type=int, required=True, help="the ranks that it was made for")
    args = parser.parse_args()
    if (files := len(list(args.converted.glob("*.distcp")))) != args.dp:
        sys.exit(f"{args.converted}: expected the files of {args.dp} ranks, found {files}")
    if not is_same(read_tree(args.checkpoint), read_tree(args.converted)):
        sys.exit(f"{args.converted}: it is not what PyTorch reads from {args.checkpoint}")


if __name__ == "__main__":
    main()
