"""What a recipe declares and returns, and the command line that turns it into a case folder."""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from recipes.answers import whole
from recipes.ranks import launch


@dataclass(frozen=True)
class Saved:
    """What a reader should make of the files that a recipe saved."""

    weights: dict | None = None
    slots: dict | None = None
    # What a user would pass to the command.
    path: str = "input"
    args: list[str] | None = None
    # False if the files were altered after the framework wrote them.
    real: bool = True
    # Words that the error must have, if the checkpoint is to be refused.
    refuse: list[str] | None = None
    # The packages beside torch that took part.
    packages: tuple[str, ...] = ()


@dataclass(frozen=True)
class Case:
    about: str
    # Runs on every rank, and saves under input/ in the current folder.
    recipe: Callable[[], Saved]
    world: int = 1
    # What a reader must know that the tensor files do not say.
    needs: str | None = None


def _write_answers(case, saved):
    for part, tensors in (("model", saved.weights), ("optimizer", saved.slots)):
        if tensors:
            Path("expected").mkdir(exist_ok=True)
            copies = {name: whole(tensor) for name, tensor in tensors.items()}
            save_file(copies, f"expected/{part}.safetensors")
    description = {
        "about": case.about,
        "made_with": ", ".join(f"{name} {version(name)}" for name in ("torch", *saved.packages)),
        "path": saved.path,
        "real": saved.real,
        "needs": case.needs,
        "args": saved.args,
        "refuse": saved.refuse,
    }
    present = {key: value for key, value in description.items() if value is not None}
    Path("case.json").write_text(json.dumps(present, indent=2) + "\n")


def _run_recipe(case, folder):
    # DCP records the path that it is given, so recipes save by relative path.
    os.chdir(folder)
    saved = case.recipe()
    if dist.get_rank() == 0:
        _write_answers(case, saved)


def make_case(case, folder):
    """Replaces `folder` with the case, seeded by the folder's name. A failure leaves no folder."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "input").mkdir(parents=True)
    seed = sum(folder.name.encode())
    try:
        launch(_run_recipe, case.world, seed=seed, case=case, folder=folder.resolve())
    except BaseException:
        shutil.rmtree(folder)
        raise


def _default_names(cases):
    """Under torch 2.6 the cases named *-torch26, if any; otherwise those that name no version."""
    suffix = "-torch" + "".join(torch.__version__.split(".")[:2])
    for_this_torch = [name for name in cases if name.endswith(suffix)]
    return for_this_torch or [name for name in cases if "-torch" not in name]


def main(cases, description):
    parser = argparse.ArgumentParser(description=description, epilog="cases: " + ", ".join(cases))
    parser.add_argument("out", type=Path, metavar="OUT", help="gets one folder per case")
    parser.add_argument(
        "names", nargs="*", default=[], metavar="CASE", help="default: all for the running torch"
    )
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in cases]:
        parser.error(f"no such case: {', '.join(unknown)}")
    names = args.names or _default_names(cases)
    if not names:
        parser.error(f"no case here is meant for torch {torch.__version__}")
    for name in names:
        print(f"making {name}", file=sys.stderr)
        make_case(cases[name], args.out / name)
