"""Checks that a conversion holds, bit for bit, the weights that the plain script wrote."""

import argparse
import sys
from pathlib import Path

import torch

from bench.check_output import read_merged, same_bits


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """Of a Hugging Face folder, or of all of Megatron's ranks."""
    weights = read_merged(folder)
    for path in folder.glob("iter_*/*/model_optim_rng.pt"):
        with torch.serialization.safe_globals([argparse.Namespace]):
            model = torch.load(path, weights_only=True, mmap=True)["model"]
        weights |= {
            f"{path.parent.relative_to(folder)}: {name}": tensor
            for name, tensor in model.items()
            if not name.endswith("_extra_state")
        }
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("expected", type=Path)
    parser.add_argument("converted", type=Path)
    args = parser.parse_args()
    expected, found = read_weights(args.expected), read_weights(args.converted)
    if not expected:
        sys.exit(f"{args.expected}: there are no weights in it")
    if unmatched := expected.keys() ^ found.keys():
        sys.exit(f"{args.converted}: names are on one side only, such as {min(unmatched)}")
    for name, tensor in expected.items():
        if not same_bits(found[name], tensor):
            sys.exit(f"{args.converted}: {name} is not what the script wrote")


if __name__ == "__main__":
    main()
