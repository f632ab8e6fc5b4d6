"""A saved tree, searched by the flat keys that a loading job asks for."""

import collections
import datetime
import io
import itertools
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from reshard import _core
from reshard._errors import UnsupportedError

Keys = tuple[str | int, ...]
Leaf = _core.Tensor | _core.SavedValue


@dataclass(frozen=True)
class Value:
    """Something other than a tensor."""

    value: object


Found = _core.Tensor | Value


def flat(keys: Iterable[str | int]) -> str:
    return ".".join(str(key) for key in keys if key != "")


class Tree:
    def __init__(self, leaves: list[tuple[Keys, Leaf]]) -> None:
        self.leaves = leaves
        self._by_key = {flat(path): leaf for path, leaf in leaves}
        for key, leaf in list(self._by_key.items()):
            self._by_key.setdefault(_core.without_wrappers(key), leaf)
        self._loaded: dict[str, object] = {}

    def find(self, key: str, root: str = "") -> Found | None:
        """What the job has at `key`, if it keeps this tree at `root`."""
        prefix = f"{root}." if root else ""
        spellings = dict.fromkeys([key, _core.without_wrappers(key)])
        found = (self._find(one[len(prefix) :]) for one in spellings if one.startswith(prefix))
        return next(filter(None, found), None)

    def tie(self, names: Iterable[str]) -> None:
        """Offers a leaf under all of these names, if it is there under one."""
        keys = [_core.without_wrappers(name) for name in names]
        if saved := next((self._by_key[key] for key in keys if key in self._by_key), None):
            for key in keys:
                self._by_key.setdefault(key, saved)

    def _find(self, key: str) -> Found | None:
        leaf = self._by_key.get(key)
        if isinstance(leaf, _core.Tensor):
            return leaf
        # From torch 2.4 a job asks for each member of a dict on its own.
        for outer, inner in _splits(key):
            saved = self._by_key.get(outer)
            if isinstance(saved, _core.SavedValue):
                value = self._load(outer, saved)
                is_groups = outer == "param_groups" and isinstance(value, list)
                return _member(value, inner) or (_setting(value, inner) if is_groups else None)
        return None

    def _load(self, key: str, saved: _core.SavedValue) -> object:
        if key not in self._loaded:
            try:
                with torch.serialization.safe_globals(_harmless_classes()):
                    self._loaded[key] = torch.load(io.BytesIO(saved.bytes()), weights_only=True)
            except pickle.UnpicklingError as error:
                raise UnsupportedError(
                    f"{key!r} cannot be made without running code from the checkpoint; if you "
                    "trust that, allow its classes with torch.serialization.add_safe_globals"
                ) from error
        return self._loaded[key]


class NumberedOptimizer(Tree):
    """An optimizer as `Optimizer.state_dict()` has it: parameters counted through the groups."""

    def _find(self, key: str) -> Found | None:
        if slot := re.fullmatch(r"state\.([0-9]+)\.(.+)", key):
            names = [name for group in self._groups() for name in group["params"]]
            at = int(slot[1])
            return super()._find(f"state.{names[at]}.{slot[2]}") if at < len(names) else None
        outer, _, inner = key.partition(".")
        if outer != "param_groups" or not self._groups():
            return None
        count = itertools.count()
        groups = [
            group | {"params": [next(count) for _ in group["params"]]} for group in self._groups()
        ]
        return _member(groups, inner)

    def _groups(self) -> Any:
        groups = super()._find("param_groups")
        return groups.value if isinstance(groups, Value) else []


def _harmless_classes() -> list[Any]:
    """Those that training state often has, and that torch does not allow yet."""
    allowed = torch.serialization.get_safe_globals()
    wanted = [io.BytesIO, datetime.timedelta, collections.defaultdict, frozenset, bytes]
    # The context would also withdraw what was allowed before it.
    return [one for one in wanted if one not in allowed]


def _splits(key: str) -> Iterator[tuple[str, str]]:
    parts = key.split(".")
    for at in range(len(parts), 0, -1):
        yield ".".join(parts[:at]), ".".join(parts[at:])


def _member(value: object, key: str) -> Value | None:
    if not key:
        return Value(value)
    if isinstance(value, Mapping):
        members = {str(name): member for name, member in value.items()}
    elif isinstance(value, list):
        members = {str(position): member for position, member in enumerate(value)}
    else:
        return None
    found = (_member(members[outer], inner) for outer, inner in _splits(key) if outer in members)
    return next(filter(None, found), None)


def _setting(groups: Any, key: str) -> Value | None:
    """A flattened optimizer asks for "<parameter>.<setting>"."""
    parameter, _, setting = key.rpartition(".")
    found = (_member(group, setting) for group in groups if parameter in group["params"])
    return next(found, None)
