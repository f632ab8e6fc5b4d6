"""An engine's state as whole tensors, gathered from memory. Every rank must take part."""

import re
from collections import defaultdict

import torch
import torch.distributed as dist

from recipes.answers import whole
from recipes.zero.models import cut_axis
from recipes.zero.places import put_in_place
from recipes.zero.shims import deepspeed

MOMENTS = ("exp_avg", "exp_avg_sq")


def inner_optimizer(engine):
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def _weights(module, run):
    if run.model != "pipeline":
        with deepspeed.zero.GatheredParameters(list(module.parameters()), enabled=run.stage == 3):
            return {name: whole(tensor) for name, tensor in module.state_dict().items()}
    return {
        f"{number}.{key}": whole(tensor)
        for number, layer in enumerate(module.forward_funcs, module._local_start)
        if isinstance(layer, torch.nn.Module)
        for key, tensor in layer.state_dict().items()
    }


def _joined(piece, group):
    pieces = [torch.empty_like(piece) for _ in range(group.size())]
    dist.all_gather(pieces, piece.detach(), group)
    return torch.cat(pieces)


def _optimizer_tensors(engine, run):
    """Yields each trained parameter with its master copy, or None, and then its moments."""
    outer, inner = engine.optimizer, inner_optimizer(engine)

    def moments(key):
        return [inner.state[key][slot] for slot in MOMENTS]

    trained = [parameter for parameter in engine.module.parameters() if parameter.requires_grad]
    if run.stage == 3:
        for parameter in trained:
            state = [deepspeed.utils.safe_get_full_optimizer_state(parameter, m) for m in MOMENTS]
            yield parameter, deepspeed.utils.safe_get_full_fp32_param(parameter), *state
    elif outer is inner:
        yield from ((parameter, None, *moments(parameter)) for parameter in trained)
    elif hasattr(outer, "fp32_groups"):
        for parameters, masters in zip(outer.fp16_groups, outer.fp32_groups, strict=True):
            for parameter, master in zip(parameters, masters, strict=True):
                yield parameter, master, *moments(master)
    else:
        groups = getattr(outer, "bit16_groups", None) or outer.bf16_groups
        for number, parameters in enumerate(groups):
            (master,) = inner.param_groups[number]["params"]
            ranks = outer.real_dp_process_group[number]
            flats = [_joined(piece, ranks) for piece in (master, *moments(master))]
            # DeepSpeed's own accessors are wrong under round robin. A weight is a view of its
            # group's buffer, so it knows its place itself.
            for parameter in parameters:
                place = parameter.storage_offset(), parameter.numel()
                yield parameter, *(flat.narrow(0, *place).view_as(parameter) for flat in flats)


def _own_state(engine, run, with_optimizer):
    names = defaultdict(list)
    for name, parameter in engine.module.named_parameters(remove_duplicate=False):
        if run.model != "pipeline" or parameter not in names:
            names[parameter].append(name)
    state = {"model": _weights(engine.module, run), "master": {}, "optimizer": {}}
    for parameter, master, *moments in _optimizer_tensors(engine, run) if with_optimizer else ():
        if master is not None:
            state["master"] |= {name: whole(master) for name in names[parameter]}
        for slot, tensor in zip(MOMENTS, moments, strict=True):
            state["optimizer"][f"state.{names[parameter][0]}.{slot}"] = whole(tensor)
    if run.has_fused_weights:
        return {part: put_in_place(tensors, engine.places) for part, tensors in state.items()}
    return state


def _global_name(name, rank, run):
    first_expert = rank % run.ep * run.experts // run.ep
    return re.sub(r"(?<=deepspeed_experts\.)\d+", lambda n: str(first_expert + int(n[0])), name)


def _whole_tensors(by_rank, run):
    shares = defaultdict(dict)
    for rank, tensors in enumerate(by_rank):
        for name, tensor in tensors.items():
            name = _global_name(name, rank, run)
            first = shares[name].setdefault(rank % run.tp, tensor)
            # This buffer follows each rank's own batches.
            assert name == "running" or torch.equal(first, tensor), f"copies of {name} differ"
    tensors = {}
    for name, pieces in shares.items():
        if (axis := None if run.has_fused_weights else cut_axis(name)) is None:
            assert all(torch.equal(pieces[0], one) for one in pieces.values()), name
        tensors[name] = pieces[0] if axis is None else torch.cat(list(pieces.values()), axis)
    return tensors


def live_state(engine, run, with_optimizer=True):
    """The "model", "master" and "optimizer" parts that the engine has, each by tensor name."""
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, _own_state(engine, run, with_optimizer))
    parts = {part: _whole_tensors([state[part] for state in states], run) for part in states[0]}
    if not run.saves_frozen:
        parts["model"] = {n: t for n, t in parts["model"].items() if not re.search(run.frozen, n)}
    return {part: tensors for part, tensors in parts.items() if tensors}
