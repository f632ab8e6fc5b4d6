"""Finds where AutoTP put each element of a weight, without trusting what it records.

Every element starts with a value of its own. After the engine has cut the model, a shard's values
tell where in the whole weight they came from.
"""

import re
from dataclasses import dataclass

import torch
import torch.distributed as dist

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Place:
    whole_shape: torch.Size
    # For each element of this rank's shard, its position in the flattened whole.
    positions: torch.Tensor


def make_distinct(model: torch.nn.Module) -> Tensors:
    """Gives the parameters such values, and returns copies of them under all of their names."""
    for parameter in model.parameters():
        steps = torch.randperm(parameter.numel()).view_as(parameter)
        parameter.data = (steps / parameter.numel() - 0.5) * 0.4
    named = model.named_parameters(remove_duplicate=False)
    return {name: parameter.detach().clone() for name, parameter in named}


def places_in(wholes: Tensors, model: torch.nn.Module) -> dict[str, Place]:
    places = {}
    for name, whole in wholes.items():
        shard = model.get_parameter(name).detach().flatten()
        values, order = whole.flatten().sort()
        positions = order[torch.searchsorted(values, shard)]
        assert torch.equal(whole.flatten()[positions], shard), name
        places[name] = Place(whole.shape, positions)
    return places


def put_in_place(shards: Tensors, places: dict[str, Place]) -> Tensors:
    """The whole weights or slots, from the shards of all ranks. Every rank must take part."""
    wholes = dict(shards)
    for name, shard in shards.items():
        if place := places.get(re.sub(r"^state\.(.*)\.\w+$", r"\1", name)):
            everyones = [None] * dist.get_world_size()
            dist.all_gather_object(everyones, (place.positions, shard.flatten()))
            positions, values = map(torch.cat, zip(*everyones, strict=True))
            whole = torch.full([place.whole_shape.numel()], torch.nan, dtype=shard.dtype)
            whole[positions] = values
            assert torch.equal(whole[positions], values), f"copies of {name} differ"
            assert not whole.isnan().any(), f"no rank has some of {name}"
            wholes[name] = whole.view(place.whole_shape)
    return wholes
