"""The right answers, gathered from the live model rather than from any checkpoint code.

Gathering is collective: every rank must call it, and every rank gets whole tensors.
"""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

_WRAPPERS = ("_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod.")


def without_wrappers(name):
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def whole(tensor):
    """A contiguous copy of all of a tensor or a DTensor."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _prefixed_modules(model):
    for name, module in model.named_modules():
        yield f"{name}." if name else "", module


def flat_parameters(model):
    """Yields (name prefix, module, flat parameter) for each FSDP1 unit that has parameters."""
    for prefix, module in _prefixed_modules(model):
        if isinstance(module, FullyShardedDataParallel) and module._handle:
            yield without_wrappers(prefix), module, module._handle.flat_param


def live_weights(model):
    """Parameters and persistent buffers by name. A tied weight appears under each of its names."""
    persistent = {
        without_wrappers(prefix + name)
        for prefix, module in _prefixed_modules(model)
        for name in module._buffers
        if name not in module._non_persistent_buffers_set
    }
    # Does nothing to a model without FSDP1 units.
    with FullyShardedDataParallel.summon_full_params(model):
        tensors = list(model.named_parameters(remove_duplicate=False))
        tensors += [
            item for item in model.named_buffers() if without_wrappers(item[0]) in persistent
        ]
        return {without_wrappers(name): whole(tensor) for name, tensor in tensors}


def _local_slots(optimizer, parameter):
    state = optimizer.state.get(parameter, {})
    return {
        slot: value for slot, value in state.items() if slot != "step" and torch.is_tensor(value)
    }


def _concatenated_slots(optimizer, parameter):
    """Each slot's flat pieces in rank order. A rank that holds none of a parameter has no slots."""
    pieces = [None] * dist.get_world_size()
    dist.all_gather_object(pieces, _local_slots(optimizer, parameter))
    return {
        slot: torch.cat([piece[slot] for piece in pieces if slot in piece])
        for slot in sorted(set().union(*pieces))
    }


def _fsdp1_slots(model, optimizer):
    for prefix, module, flat in flat_parameters(model):
        if module._use_orig_params:
            per_parameter = [_concatenated_slots(optimizer, original) for original in flat._params]
        else:
            buffers = _concatenated_slots(optimizer, flat)
            per_parameter, begin = [], 0
            for shape in flat._shapes:
                end = begin + shape.numel()
                per_parameter.append({slot: data[begin:end] for slot, data in buffers.items()})
                begin = end
        for name, shape, slots in zip(flat._fqns, flat._shapes, per_parameter, strict=True):
            yield prefix + name, {slot: data.view(shape) for slot, data in slots.items()}


def live_slots(model, optimizer):
    """The optimizer's tensors other than `step`, named `state.<parameter>.<slot>`."""
    if FullyShardedDataParallel.fsdp_modules(model):
        by_parameter = _fsdp1_slots(model, optimizer)
    else:
        by_parameter = (
            (name, _local_slots(optimizer, parameter))
            for name, parameter in model.named_parameters()
        )
    return {
        f"state.{without_wrappers(name)}.{slot}": whole(tensor)
        for name, slots in by_parameter
        for slot, tensor in slots.items()
    }
