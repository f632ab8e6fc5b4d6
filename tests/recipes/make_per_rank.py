"""Checkpoints in which each rank calls torch.save on its own sharded state dict."""

import json
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

from recipes.answers import live_slots, live_weights
from recipes.case import Case, Saved, main
from recipes.sharding import trained_fsdp1, trained_fsdp2


def like_verl(version=2, with_optimizer=False, **setup):
    """The file names and contents that verl and SkyRL use."""
    if version == 1:
        model, optimizer = trained_fsdp1(**setup)
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    else:
        model, optimizer = trained_fsdp2(**setup)
    rank, world = dist.get_rank(), dist.get_world_size()
    suffix = f"world_size_{world}_rank_{rank}.pt"
    torch.save(model.state_dict(), f"input/model_{suffix}")
    if with_optimizer:
        torch.save(optimizer.state_dict(), f"input/optim_{suffix}")
        torch.save({"lr_scheduler": {"last_epoch": 3}}, f"input/extra_state_{suffix}")
    if rank == 0:
        config = {"FSDP_version": version, "world_size": world}
        Path("input/fsdp_config.json").write_text(json.dumps(config))
    return Saved(live_weights(model), live_slots(model, optimizer) if with_optimizer else None)


def like_accelerate(**setup):
    """The file names and the calls of accelerate's use_dcp=False, which came after 1.14."""
    model, optimizer = trained_fsdp2(**setup)
    weights, state = get_state_dict(model, optimizer)
    torch.save(weights, f"input/pytorch_model_fsdp_0_rank{dist.get_rank()}.bin")
    torch.save(state, f"input/optimizer_0_rank{dist.get_rank()}.bin")
    return Saved(live_weights(model), live_slots(model, optimizer))


EVEN_2X2 = partial(like_verl, mesh={"fsdp": 2, "tp": 2}, depth=1, dim=12, hidden=20, vocab=24)

CASES = {
    "ranks-dtensor-w3": Case(
        "verl-style per-rank DTensor files, FSDP2, 3 ranks: uneven and empty shards, replicated "
        "buffers, AdamW.",
        partial(like_verl, with_optimizer=True, buffers=True),
        world=3,
        needs="For the optimizer only: its state is keyed by position; position i is the i-th "
        "DTensor of the model file.",
    ),
    "ranks-dtensor-tp-2x2": Case(
        "Per-rank DTensor files, FSDP2 x tensor parallel: _StridedShard, and meshes that differ "
        "between tensors.",
        partial(like_verl, mesh={"fsdp": 2, "tp": 2}, dim=13, hidden=22),
        world=4,
    ),
    "ranks-dtensor-fsdp1-hsdp": Case(
        "Per-rank DTensor files from FSDP1 hybrid sharding on a 2x2 mesh: (Replicate, Shard).",
        partial(like_verl, version=1, mesh={"replica": 2, "fsdp": 2}, depth=1),
        world=4,
    ),
    "ranks-shardedtensor-w3": Case(
        "Per-rank ShardedTensor files from FSDP1 without a device mesh, 3 ranks.",
        partial(like_verl, version=1, buffers=True),
        world=3,
    ),
    "ranks-accelerate-no-dcp-w2": Case(
        "Per-rank DTensor files under the names of accelerate's use_dcp=False, model and AdamW.",
        partial(like_accelerate, depth=1),
        world=2,
    ),
    "ranks-dtensor-tp-torch26": Case(
        "Per-rank DTensor files by torch 2.6, FSDP2 x tensor parallel: the mesh is a tensor of "
        "ranks.",
        EVEN_2X2,
        world=4,
    ),
    "ranks-dtensor-tp-torch210": Case(
        "Per-rank DTensor files by torch 2.10, FSDP2 x tensor parallel: the mesh is a layout with "
        "shape and stride.",
        EVEN_2X2,
        world=4,
    ),
}

if __name__ == "__main__":
    main(CASES, __doc__)
