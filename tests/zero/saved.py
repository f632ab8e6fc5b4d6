"""Reads and edits DeepSpeed's files in a process that does not import it."""

import pickle
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

MODEL_FILES = "*model_states.pt"
OPTIMIZER_FILES = "*optim_states.pt"


class _Unpickler(pickle.Unpickler):
    """DeepSpeed's enum becomes an int, and its other objects become their attributes."""

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("deepspeed."):
            return super().find_class(module, name)
        return int if name.endswith("Enum") else SimpleNamespace


def load(path: Path) -> Any:
    module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=pickle.load)
    return torch.load(path, weights_only=False, pickle_module=module)


def model_file(folder: Path | str) -> dict[str, Any]:
    return load(min(Path(folder).rglob(MODEL_FILES)))


def zero_states(folder: Path | str) -> list[dict[str, Any]]:
    """The optimizer_state_dict of each rank."""
    paths = sorted(Path(folder).rglob(OPTIMIZER_FILES))
    return [load(path)["optimizer_state_dict"] for path in paths]


def edit(folder: Path | str, files: str, change: Callable[[Any], object]) -> None:
    """Lets `change` alter the contents of each file that matches the glob."""
    paths = list(Path(folder).rglob(files))
    assert paths
    for path in paths:
        change(contents := load(path))
        torch.save(contents, path)


def set_zero_config(folder: Path | str, **settings: object) -> None:
    edit(
        folder, MODEL_FILES, lambda saved: saved["ds_config"]["zero_optimization"].update(settings)
    )
