"""DCP as torch 2.1 to 2.3 write it: ShardedTensors under accelerate's folder names.

FSDP1 needs a GPU in those versions, so the model is trained whole and cut into the row chunks that
FSDP1 makes. The files themselves are written by that torch's DCP.
"""

import math
from functools import partial

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards

from recipes.answers import live_slots, live_weights
from recipes.case import Case, Saved, main
from recipes.training import trained_net


def sharded_by_rows(tensor):
    if tensor.ndim == 0:
        return tensor
    rank = dist.get_rank()
    rows_per_rank = math.ceil(len(tensor) / dist.get_world_size())
    first_row = rank * rows_per_rank
    local = tensor[first_row : first_row + rows_per_rank].clone()
    offsets = [first_row] + [0] * (tensor.ndim - 1)
    shards = [Shard.from_tensor_and_offsets(local, offsets, rank)] if len(local) else []
    return init_from_local_shards(shards, *tensor.shape)


def old_dcp(**net):
    model, optimizer = trained_net(**net)
    parameters = dict(model.named_parameters())
    weights = {
        name: sharded_by_rows(tensor) if name in parameters else tensor
        for name, tensor in model.state_dict().items()
    }
    state = {
        name: {slot: sharded_by_rows(tensor) for slot, tensor in optimizer.state[parameter].items()}
        for name, parameter in parameters.items()
    }
    groups = [optimizer.param_groups[0] | {"params": list(parameters)}]
    dcp.save_state_dict({"model": weights}, dcp.FileSystemWriter("input/pytorch_model_fsdp_0"))
    dcp.save_state_dict(
        {"optimizer": {"state": state, "param_groups": groups}},
        dcp.FileSystemWriter("input/optimizer_0"),
    )
    return Saved(live_weights(model), live_slots(model, optimizer))


CASES = {
    "dcp-old-torch21": Case(
        "Model and AdamW DCPs by torch 2.1: TensorProperties from the sharded-tensor module, "
        "param_groups as one item.",
        partial(old_dcp, depth=1, buffers=True),
        world=3,
    ),
    "dcp-old-torch23": Case(
        "Model and AdamW DCPs by torch 2.3: no StorageMeta, param_groups as one item.",
        partial(old_dcp, depth=1),
        world=2,
    ),
}

if __name__ == "__main__":
    main(CASES, __doc__)
