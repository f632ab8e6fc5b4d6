"""What a checkpoint offers under the flat keys that a loading job asks for."""

import collections
import datetime
import io
import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from reshard import _core
from reshard._errors import ReshardError, UnsupportedError

Keys = tuple[str | int, ...]
Leaf = _core.Tensor | _core.SavedValue

#: Where jobs commonly keep the two state dicts. Any other key would have to be a guess.
MODEL_KEYS = ("model", "app.model", "")
OPTIMIZER_KEYS = ("optimizer", "optim", "app.optimizer", "app.optim", "")


@dataclass(frozen=True)
class Value:
    """Something other than a tensor."""

    value: object


def flat(keys: Iterable[str | int]) -> str:
    return ".".join(str(key) for key in keys if key != "")


class Contents:
    def __init__(
        self, checkpoint: _core.Checkpoint, model_key: str | None, optimizer_key: str | None
    ) -> None:
        #: A job that wants only the model is not stopped by it.
        self.optimizer_error: ReshardError | None = None
        try:
            trees = checkpoint.trees(True)
        except ReshardError as error:
            trees, self.optimizer_error = checkpoint.trees(False), error

        #: Each leaf once, by its path in the tree that the checkpoint stands for.
        self.leaves: dict[Keys, Leaf] = dict(trees["others"])
        self._by_key = {flat(path): leaf for path, leaf in self.leaves.items()}
        self._loaded: dict[str, object] = {}
        self._model_keys = self._add(trees["model"], model_key, trees["model_key"], MODEL_KEYS)
        optimizer_keys = self._add(
            trees["optimizer"], optimizer_key, trees["optimizer_key"], OPTIMIZER_KEYS
        )
        #: The keys at which torch must ask for the groups as one item.
        self.group_keys = {flat((key, "param_groups")) for key in optimizer_keys}
        self.group_keys &= self._by_key.keys()

    def find(self, key: str) -> _core.Tensor | Value | None:
        key = _core.without_wrappers(key)
        leaf = self._by_key.get(key)
        if isinstance(leaf, _core.Tensor):
            return leaf
        # From torch 2.4 a job asks for each member of a dict on its own.
        for outer, inner in _splits(key):
            saved = self._by_key.get(outer)
            if isinstance(saved, _core.SavedValue):
                value = self._load(outer, saved)
                is_groups = outer in self.group_keys
                return _member(value, inner) or (_setting(value, inner) if is_groups else None)
        return None

    def tie(self, names: Iterable[str]) -> None:
        """Offers a weight under all of these names, if the checkpoint has it under one."""
        for root in self._model_keys:
            keys = [flat((root, _core.without_wrappers(name))) for name in names]
            for leaf in [self._by_key[key] for key in keys if key in self._by_key][:1]:
                for key in keys:
                    self._by_key.setdefault(key, leaf)

    def _add(
        self, leaves: list[tuple[Keys, Leaf]], given: str | None, own: Keys, usual: Iterable[str]
    ) -> list[str]:
        root = own if given is None else tuple(given.split(".")) if given else ()
        roots = list(dict.fromkeys([flat(root), *(usual if given is None else ())]))
        self.leaves.update(((*root, *path), leaf) for path, leaf in leaves)
        for prefix in roots:
            for path, leaf in leaves:
                self._by_key.setdefault(flat((prefix, *path)), leaf)
        return roots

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
