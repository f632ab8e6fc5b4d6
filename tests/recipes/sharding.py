"""Shards a `Net` over the running ranks and trains it. Needs torch 2.6 or later."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from recipes.cpu_shims import allow_fsdp1_on_cpu, allow_fsdp2_on_cpu
from recipes.models import Block, Net
from recipes.training import adamw, train


def _device_mesh(sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _trained(model, data_rank=None):
    optimizer = adamw(model)
    train(model, optimizer, model.random_batch, data_rank=data_rank)
    return model, optimizer


def trained_fsdp2(mesh=None, dtype=torch.float32, shard_dim=0, **net):
    """`Net(**net)` under FSDP2, and its AdamW.

    `mesh` gives the sizes of "replica" (optional), "fsdp" and "tp" (optional), in that order. By
    default all ranks shard. Parameters that have the dimension `shard_dim` are cut along it.
    """
    allow_fsdp2_on_cpu()
    sizes = mesh or {"fsdp": dist.get_world_size()}
    data_mesh = full_mesh = _device_mesh(sizes)
    model = Net(**net).to(dtype)
    if "tp" in sizes:
        for layer in model.layers:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(layer, full_mesh["tp"], plan)
        data_mesh = full_mesh[tuple(name for name in sizes if name != "tp")]

    def placement(parameter):
        return Shard(shard_dim if parameter.ndim > shard_dim else 0)

    for module in (*model.layers, model):
        fully_shard(
            module, mesh=data_mesh, shard_placement_fn=placement, reshard_after_forward=False
        )
    return _trained(model, data_rank=dist.get_rank() // sizes.get("tp", 1))


def trained_fsdp1(mesh=None, dtype=torch.float32, **net):
    """`Net(**net)` under FSDP1, and its AdamW.

    `mesh` gives the sizes of "replica" (optional) and "fsdp". With one, the sharded state dict
    holds DTensors; without, ShardedTensors.
    """
    allow_fsdp1_on_cpu()
    hybrid = mesh and "replica" in mesh
    model = FullyShardedDataParallel(
        Net(**net).to(dtype),
        device_id=torch.device("cpu"),
        device_mesh=_device_mesh(mesh) if mesh else None,
        auto_wrap_policy=ModuleWrapPolicy({Block}),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD if hybrid else ShardingStrategy.FULL_SHARD,
    )
    return _trained(model)
