"""A wrapped model's parameters, as they were before FSDP flattened or sharded them."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from reshard import _core


@dataclass(frozen=True)
class Original:
    #: More than one if the weight is tied.
    names: list[str]
    shape: list[int]
    trains: bool


def originals(model: nn.Module) -> list[Original]:
    """In the order of the unwrapped model, which any wrapping keeps within each flat buffer.

    The order of the live buffers would not do: the model may have been saved wrapped otherwise.
    """
    flattened: dict[nn.Module, dict[str, Hashable]] = defaultdict(dict)
    shapes: dict[Hashable, list[int]] = {}
    trained: set[Hashable] = set()
    handles = [unit._handle for unit in FullyShardedDataParallel.fsdp_modules(model)]
    for flat in (handle.flat_param for handle in handles if handle):
        # Without use_orig_params, a flat buffer is trained or frozen as a whole.
        tensors = flat._params or [flat] * len(flat._shapes)
        for own, shape, tensor in zip(flat._param_infos, flat._shapes, tensors, strict=True):
            flattened[own.module][own.param_name] = own.module, own.param_name
            shapes[own.module, own.param_name] = list(shape)
            if tensor.requires_grad:
                trained.add((own.module, own.param_name))
        for tie in flat._shared_param_infos:
            flattened[tie.module][tie.param_name] = tie.prim_module, tie.prim_param_name

    names: dict[Hashable, list[str]] = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        identities = dict(flattened[module])
        for name, parameter in module._parameters.items():
            if parameter is not None and name != "_flat_param" and name not in identities:
                identities[name] = id(parameter)
                shapes[id(parameter)] = list(parameter.shape)
                if parameter.requires_grad:
                    trained.add(id(parameter))
        for name, identity in identities.items():
            names[identity].append(_core.without_wrappers(f"{path}.{name}" if path else name))
    return [Original(names[identity], shapes[identity], identity in trained) for identity in names]
