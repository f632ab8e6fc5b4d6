"""Checks, bit for bit, merged weights against zero_to_fp32.py's, or a rewrite against its source.

A rewrite is read with plain PyTorch: master weights, moments, steps and the weights that ran.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from bench.check_output import read_merged, same_bits

Named = Iterator[tuple[str, torch.Tensor]]


def load(path: Path) -> Any:
    """The benchmark made these files itself, and they hold DeepSpeed's classes."""
    return torch.load(path, weights_only=False, mmap=True)


def parameters_in(flats: list[torch.Tensor], shapes: dict[str, torch.Size], stage: int) -> Named:
    """From each rank's slice of one flat tensor. Stage 3 cuts each parameter on its own."""
    whole = torch.cat(flats) if stage < 3 else None
    offset = 0
    for name, shape in shapes.items():
        if whole is not None:
            length = shape.numel()
            yield name, whole[offset : offset + length]
        else:
            length = -(-shape.numel() // len(flats))
            pieces = [flat[offset : offset + length] for flat in flats]
            yield name, torch.cat(pieces)[: shape.numel()]
        offset += length


def tensors_in(folder: Path, dp: int | None = None) -> Named:
    tag = folder / (folder / "latest").read_text().strip()
    model = load(min(tag.glob("*_model_states.pt")))
    if dp not in (None, model["dp_world_size"]):
        sys.exit(f"{folder}: it is for {model['dp_world_size']} ranks, not {dp}")
    yield from model["module"].items()
    ranks = [
        load(tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")["optimizer_state_dict"]
        for rank in range(model["dp_world_size"])
    ]
    stage = int(ranks[0]["zero_stage"])
    master = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    base = "optimizer_state_dict" if stage == 3 else "base_optimizer_state"
    for group, shapes in enumerate(model["param_shapes"]):
        states = [rank[base]["state"][group] | {"master": rank[master][group]} for rank in ranks]
        yield f"step of group {group}", torch.stack([state["step"] for state in states]).unique()
        for slot in ("master", "exp_avg", "exp_avg_sq"):
            for name, tensor in parameters_in([state[slot] for state in states], shapes, stage):
                yield f"{slot} of {name}", tensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("expected", type=Path)
    parser.add_argument("found", type=Path)
    parser.add_argument("--dp", type=int, help="both are checkpoints, the second for so many ranks")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    if args.dp:
        expected, found = tensors_in(args.expected), tensors_in(args.found, args.dp)
    else:
        expected = iter(sorted(read_merged(args.expected).items()))
        found = iter(sorted(read_merged(args.found).items()))
    count = 0
    nothing = ("nothing", torch.empty(0))
    for (name, tensor), (found_name, other) in zip_longest(expected, found, fillvalue=nothing):
        if name != found_name:
            sys.exit(f"{args.found}: it has {found_name} in place of {name}")
        if not same_bits(other, tensor):
            sys.exit(f"{args.found}: {name} is not what {args.expected} has")
        count += 1
    if not count:
        sys.exit(f"{args.expected}: there are no tensors in it")


if __name__ == "__main__":
    main()
