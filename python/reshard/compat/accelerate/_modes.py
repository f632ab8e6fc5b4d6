"""Tells FSDP which type of state dict to give or take."""

import contextlib
from typing import Any

from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
)

from reshard.compat.accelerate._saves import FULL, SHARDED

Mode = contextlib.AbstractContextManager[object]


def fsdp1_saving(plugin: Any, accelerator: Any, model: nn.Module) -> Mode:
    configs = plugin.state_dict_config, plugin.optim_state_dict_config
    if plugin.state_dict_type == FULL:
        # FSDP1 cannot offload what it has not sharded.
        many = accelerator.num_processes > 1
        configs = FullStateDictConfig(many, many), FullOptimStateDictConfig(many, many)
    return FullyShardedDataParallel.state_dict_type(model, plugin.state_dict_type, *configs)


def fsdp2_saving(plugin: Any) -> StateDictOptions:
    is_full = plugin.state_dict_type == FULL
    # The writer fetches shards from a device by itself. A whole copy is kept only on rank 0.
    return StateDictOptions(full_state_dict=is_full, cpu_offload=is_full)


def fsdp1_loading(model: nn.Module) -> Mode:
    """Shards, whatever type was saved, so that each rank reads only its own."""
    if not FullyShardedDataParallel.fsdp_modules(model):
        return contextlib.nullcontext()
    return FullyShardedDataParallel.state_dict_type(model, SHARDED)
