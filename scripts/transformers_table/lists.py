"""Finds the settings that say how many layers and experts a model has."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from transformers_table import builds, patterns, saves


def _lengths(model: PreTrainedModel) -> dict[str, list[int]]:
    """The length of each list of modules and each stack of experts, by its name's pattern."""
    lengths = defaultdict(list)
    state = model.state_dict()
    owners = {name[: match.end()] for name in state for match in patterns.INDEX.finditer(name)}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.ModuleList):
            # The files cannot show that a member without tensors is there.
            is_full = all(f"{name}.{i}" in owners for i in range(len(module)))
            lengths[patterns.template(name)].append(len(module) if is_full else 0)
    for name, tensor in state.items():
        if saves.is_stack(name, tensor):
            lengths[patterns.template(name)].append(len(tensor))
    return lengths


def _predicted(how: str, value: Any, instances: int) -> list[int] | None:
    if how == "count":
        return [value] * instances if type(value) is int else None
    if not isinstance(value, list | tuple):
        return None
    return [len(value)] * instances if how == "length" else list(value)


def _changed(how: str, value: Any) -> Any:
    if how == "count":
        return value - 1 if value > 1 else 2
    return [*value[:-1]] if how == "length" else [value[0] + 1, *value[1:]]


def counted_lists(model: PreTrainedModel, parts: list[str]) -> Iterator[list[str | int]]:
    """Gives each list's path, how a setting counts it, and that setting's names and default.

    A setting counts only if the list follows it when it changes.
    """
    settings = builds.settings_of(model.config)
    stacks = {patterns.template(name) for name in model.state_dict()}
    modules = dict(model.named_modules(remove_duplicate=False))
    probes: dict[tuple[str, str], dict[str, list[int]]] = {}

    def follows(path: str, how: str, key: str) -> bool:
        value = _changed(how, settings[key])
        if (how, key) not in probes:
            # Some models insist that a list with an entry for each layer has no further ones.
            shorter = {
                k: v[:value]
                for k, v in settings.items()
                if how == "count" and _predicted("length", v, 1) == [settings[key]]
            }
            attempts = (
                builds.build(type(model), builds.edited(model.config, {key: value} | more))
                for more in ({}, shorter)
            )
            other = next(filter(None, attempts), None)
            probes[how, key] = _lengths(other) if other else {}
        found = probes[how, key].get(path)
        return found is not None and found == _predicted(how, value, len(found))

    for path, lengths in _lengths(model).items():
        if 0 in lengths or any(path.startswith(part + ".") for part in parts):
            continue
        stages = [patterns.filled(path, [str(stage)]) for stage in range(len(lengths))]
        has_stages = path.count("#") == 1 and all(stage in modules for stage in stages)
        ways = ["count"] if path in stacks else ["count", "length", *["depths"] * has_stages]
        candidates = [
            (how, key)
            for how in ways
            for key, value in settings.items()
            if _predicted(how, value, len(lengths)) == lengths and not key.endswith("_id")
        ]
        # Most lists are of layers, so those settings are tried first.
        candidates.sort(key=lambda one: (one[0] != "count", "layers" not in one[1]))
        for how, key in candidates:
            if follows(path, how, key):
                section, own = builds.owner_of(model.config, key)
                others = [name for name, same in section.attribute_map.items() if same == own]
                keys = [key, *(key.removesuffix(own) + name for name in others)]
                default = [settings[key]] if how == "count" and "." not in key else []
                yield [path, "rows" if path in stacks else how, *keys, *default]
                break
