"""Checks that an export has each expert of a DCP's stacks as three tensors of its own."""

import argparse
import sys
from pathlib import Path

from safetensors.torch import load_file

from bench.check_converted import is_same, read_tree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("export", type=Path)
    args = parser.parse_args()
    expected = {}
    for name, tensor in read_tree(args.checkpoint)["model"].items():
        experts, _, stack = name.rpartition(".")
        if not experts.endswith(".experts"):
            expected[name] = tensor
            continue
        projections = ["down_proj"] if stack == "down_proj" else ["gate_proj", "up_proj"]
        for number, expert in enumerate(tensor):
            for projection, rows in zip(projections, expert.chunk(len(projections)), strict=True):
                expected[f"{experts}.{number}.{projection}.weight"] = rows
    if not is_same(expected, load_file(args.export / "model.safetensors")):
        sys.exit(f"{args.export}: it does not have the experts of {args.checkpoint}")


if __name__ == "__main__":
    main()
