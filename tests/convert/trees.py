"""Reads training checkpoints with torch's own loaders."""

import tempfile
import warnings
from pathlib import Path

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from checks import read_file

TARGETS = ("dcp", "fsdp", "fsdp-full")


def read_dcp(folder):
    with tempfile.NamedTemporaryFile() as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp_to_torch_save(folder, file.name)
        # Beside its tensors, a DCP may hold any object.
        return torch.load(file.name, weights_only=False)


def read_training_state(folder, target):
    """The model's state dict, and the optimizer's or None."""
    folder = Path(folder)
    if target == "fsdp-full":
        optimizer = folder / "optimizer.bin"
        weights = read_file(folder / "pytorch_model_fsdp.bin")
        return weights, read_file(optimizer) if optimizer.exists() else None
    if target == "fsdp":
        tree = read_dcp(folder / "pytorch_model_fsdp_0")
        if (folder / "optimizer_0").exists():
            tree |= read_dcp(folder / "optimizer_0")
    else:
        tree = read_dcp(folder)
    # A DCP keeps the keys of the job that saved it.
    tree = tree.get("app", tree)
    optimizer = tree.pop("optimizer", None) or tree.pop("optim", None)
    weights = tree.get("model") or {k: v for k, v in tree.items() if torch.is_tensor(v)}
    return weights, optimizer


def slots_of(optimizer):
    """Named `state.<parameter>.<slot>`, as in a flattened optimizer and in the right answers."""
    if "state" not in optimizer:
        return {name: value for name, value in optimizer.items() if name.startswith("state.")}
    return {
        f"state.{name}.{slot}": value
        for name, slots in optimizer["state"].items()
        for slot, value in slots.items()
    }
