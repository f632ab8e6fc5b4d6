"""What the makers of this family share: their command line, and the files of a case."""

import argparse
import contextlib
import json
import shutil
import sys
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

TOKENS = [[5, 19, 4, 8, 23, 33, 31, 1], [39, 12, 8, 9, 16, 33, 0, 27]]


def noise(shape, *labels):
    """The same on every rank that gives the same labels."""
    seed = zlib.crc32(repr(labels).encode())
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def save_answer(part, tensors):
    Path("expected").mkdir(exist_ok=True)
    copies = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, f"expected/{part}.safetensors")


def load_answer(part):
    return load_file(f"expected/{part}.safetensors")


def write_json(path, content):
    Path(path).write_text(json.dumps(content, indent=2) + "\n")


def describe(**fields):
    present = {key: value for key, value in fields.items() if value is not None}
    write_json("case.json", {"path": "input"} | present)


def main(cases, make, description):
    """Calls `make(case)` in an empty folder for each case. A failure leaves no folder."""
    parser = argparse.ArgumentParser(description=description, epilog="cases: " + ", ".join(cases))
    parser.add_argument("out", type=Path, metavar="OUT", help="gets one folder per case")
    parser.add_argument("names", nargs="*", default=[], metavar="CASE", help="default: all")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in cases]:
        parser.error(f"no such case: {', '.join(unknown)}")
    for name in args.names or cases:
        print(f"making {name}", file=sys.stderr)
        folder = args.out / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            with contextlib.chdir(folder):
                make(cases[name])
        except BaseException:
            shutil.rmtree(folder)
            raise
