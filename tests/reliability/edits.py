"""Changes to a checkpoint's values that leave its files well-formed."""

import zipfile
from contextlib import contextmanager

import torch

from reshard.compat.deepspeed import _saved

ZERO2 = "deepspeed/zero2-dp4-bf16"
MODEL_FILE = "global_step3/mp_rank_00_model_states.pt"


def optimizer_file(rank):
    return f"global_step3/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


@contextmanager
def edited_tensor(path, find):
    """Yields the tensor that `find` picks from a torch.save file, and stores it again in place."""
    tensor = find(_saved.joined([_saved.load(str(path), [])]))
    before = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
    yield tensor
    after = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    (name,) = (name for name, data in records.items() if "/data/" in name and before in data)
    records[name] = records[name].replace(before, after, 1)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, data)


def master_of(tree):
    return tree["optimizer_state_dict"]["single_partition_of_fp32_groups"][0]


def moment_of(tree):
    return tree["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["exp_avg"]
