"""Saves and loads an optimizer's state and parameter groups."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

from reshard._core import without_wrappers
from reshard._errors import UsageError
from reshard._options import StrPath
from reshard.compat.accelerate import _modes, _ranks
from reshard.compat.accelerate._saves import OPTIMIZER, Form
from reshard.compat.accelerate._slots import with_all_slots
from reshard.dcp import Reader

Group = dict[str, Any]
#: By parameter, then by slot.
State = dict[str, dict[str, Any]]


def save_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Optimizer,
    model: nn.Module,
    output_dir: StrPath,
    optimizer_index: int = 0,
    use_dcp: bool = True,
) -> None:
    """Saves one file under FULL, and else a DCP or a file for each rank. Call it on every rank."""
    if fsdp_plugin.fsdp_version == 1:
        with _modes.fsdp1_saving(fsdp_plugin, accelerator, model):
            state = FullyShardedDataParallel.optim_state_dict(model, optimizer)
    else:
        options = _modes.fsdp2_saving(fsdp_plugin)
        state = get_optimizer_state_dict(model, _unwrapped(optimizer), options=options)
    OPTIMIZER.write(state, output_dir, optimizer_index, OPTIMIZER.form_for(fsdp_plugin, use_dcp))


def load_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Optimizer,
    model: nn.Module,
    input_dir: StrPath,
    optimizer_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    """Loads a save of any type and world size, also before the first step. Call it on every rank.

    As in accelerate, `adapter_only` makes no difference.
    """
    accelerator.wait_for_everyone()
    form, is_fsdp1 = OPTIMIZER.form_for(fsdp_plugin, use_dcp), fsdp_plugin.fsdp_version == 1
    inner = _unwrapped(optimizer)
    with _ranks.together():
        path = OPTIMIZER.find(input_dir, optimizer_index, form)
        reader = Reader(path, optimizer_key=OPTIMIZER.key)
    saved_groups, saved_slots = _read_groups(reader, form), _list_slots(reader)

    mode = _modes.fsdp1_loading(model) if is_fsdp1 else contextlib.nullcontext()
    with mode, with_all_slots(inner):
        get: Any = (
            FullyShardedDataParallel.optim_state_dict if is_fsdp1 else get_optimizer_state_dict
        )
        live = get(model, inner)
        with _ranks.together():
            _refuse(
                path,
                *_group_problems(live["param_groups"], saved_groups),
                *_slot_problems(live["state"], saved_slots),
            )
        state = {
            name: slots
            for name, slots in live["state"].items()
            if without_wrappers(name) in saved_slots
        }
        _refuse(path, *_flat_buffer_problems(model, state) if is_fsdp1 else ())
        groups = list(map(_with_settings, live["param_groups"], saved_groups))
        loaded = {"state": _read_state(state, reader, form), "param_groups": groups}
        if is_fsdp1:
            loaded = FullyShardedDataParallel.optim_state_dict_to_load(model, inner, loaded)
        # The groups list their members in the live order, so names serve as well as positions.
        optimizer.load_state_dict(loaded)


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """The slots of a new optimizer are made by a step.

    accelerate's wrapper would skip that step while it accumulates gradients, and would also step
    the GradScaler.
    """
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _read_groups(reader: Reader, form: Form) -> list[Group]:
    """As one item, since the saved groups may have settings that the live ones lack."""
    tree: dict[str, Any] = {"param_groups": None}
    OPTIMIZER.read(tree, reader._lenient(), form)
    return list(tree["param_groups"])


def _list_slots(reader: Reader) -> dict[str, list[str]]:
    slots: dict[str, list[str]] = {}
    for path in reader.read_metadata().planner_data.values():
        if path[:2] == (OPTIMIZER.key, "state") and len(path) == 4:
            slots.setdefault(without_wrappers(path[2]), []).append(path[3])
    return slots


def _read_state(state: State, reader: Reader, form: Form) -> State:
    def target(value: Any) -> Any:
        # The reader offers a plain number as a tensor.
        if isinstance(value, int | float):
            return torch.zeros((), dtype=torch.float64)
        # FSDP1 gives all parameters of a flat buffer the same step tensor.
        return value.clone() if type(value) is torch.Tensor and value.dim() == 0 else value

    targets = {
        name: {slot: target(value) for slot, value in slots.items() if value is not None}
        for name, slots in state.items()
    }
    if any(targets.values()):
        OPTIMIZER.read({"state": targets}, reader, form)
    return {
        name: {
            slot: type(value)(targets[name][slot])
            if isinstance(value, int | float)
            else targets[name].get(slot)
            for slot, value in slots.items()
        }
        for name, slots in state.items()
    }


def _with_settings(live: Group, saved: Group) -> Group:
    group = {**live, **saved, "params": live["params"]}
    # The reader gives settings as numbers, and a compiled step needs its tensors to stay tensors.
    for name, value in live.items():
        if isinstance(value, torch.Tensor) and not isinstance(group[name], torch.Tensor):
            group[name] = value.new_tensor(group[name]).reshape(value.shape)
    return group


def _group_problems(live: list[Group], saved: list[Group]) -> Iterator[str]:
    if len(live) != len(saved):
        yield f"it has {len(saved)} parameter groups, but the optimizer has {len(live)}"
        return
    for number, (wanted, found) in enumerate(zip(live, saved, strict=True)):
        members = {without_wrappers(str(name)) for name in found["params"]}
        for name in map(without_wrappers, wanted["params"]):
            if name not in members:
                yield f"{name!r} is not in its parameter group {number}"


def _slot_problems(live: State, saved: dict[str, list[str]]) -> Iterator[str]:
    places = {without_wrappers(name): slots for name, slots in live.items()}
    for name, slots in saved.items():
        for slot in slots:
            if slot not in places.get(name, ()):
                yield f"the optimizer has no place for {slot!r} of {name!r}"


def _flat_buffer_problems(model: nn.Module, state: State) -> Iterator[str]:
    """Without use_orig_params, FSDP1 would drop such state, or make up the rest."""
    with_state = set(map(without_wrappers, state))
    for path, unit in model.named_modules():
        if (
            isinstance(unit, FullyShardedDataParallel)
            and unit._handle
            and not unit._use_orig_params
        ):
            prefix = f"{path}." if path else ""
            names = {without_wrappers(prefix + name) for name in unit._handle.flat_param._fqns}
            for name in sorted(names - with_state) if names & with_state else ():
                yield f"{name!r} has no state, but shares a flat buffer with parameters that do"


def _refuse(path: Path, *problems: str) -> None:
    if problems:
        error = UsageError("\n  ".join([f"{path} does not fit the optimizer:", *problems]))
        error.details = problems
        raise error
