"""Reads and edits Megatron's files without importing Megatron."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import torch

TRACKER = "latest_checkpointed_iteration.txt"


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        # They are all enums, which are pickled as a call with their value.
        return str if module.startswith("megatron.") else super().find_class(module, name)


def read_rank(file):
    unpickling = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)
    return torch.load(file, weights_only=False, pickle_module=unpickling)


def rank_files(run, name="model_optim_rng.pt"):
    files = sorted(Path(run).glob(f"*/mp_rank_*/{name}"))
    assert files
    return files


def rank_folders(run):
    return [file.parent.name for file in rank_files(run)]


def args_in(run):
    return read_rank(rank_files(run)[0])["args"]


def edit_ranks(run, change, name="model_optim_rng.pt"):
    for file in rank_files(run, name):
        state = read_rank(file)
        change(state)
        torch.save(state, file)


def set_args(run, **values):
    edit_ranks(run, lambda state: vars(state["args"]).update(values))


def edit_weights(run, change):
    """Calls `change(weights, rank)` on the model in each rank's file."""
    for rank, file in enumerate(rank_files(run)):
        state = read_rank(file)
        change(state["model"], rank)
        torch.save(state, file)


def without_padding(tensors, vocabulary=50):
    tables = ("word_embeddings.weight", "output_layer.weight")
    return {
        name: tensor[:vocabulary] if any(table in name for table in tables) else tensor
        for name, tensor in tensors.items()
    }
