"""torch.save files as plain data, and several of them joined into one."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from reshard import _arrays, _core
from reshard._errors import DamagedError, ReshardError, UsageError

if TYPE_CHECKING:
    import torch


@dataclass
class SavedObject:
    """Stands for an object, a class or a function that was neither imported nor called.

    The object's attributes can be read from it, such as a loss scaler's `cur_scale`.
    """

    saved_type: str
    # None for the class or the function itself.
    saved_arguments: tuple[Any, ...] | None = None
    saved_state: Any = None
    # What it held, if it was a container.
    saved_items: list[Any] | None = None
    saved_pairs: dict[Any, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        # Python looks up such names as __deepcopy__ here, and a file must not answer for them.
        if not name.startswith("__"):
            state = self.saved_state
            # An object with __slots__ saves two dicts.
            for fields in state if isinstance(state, tuple) else [state]:
                if isinstance(fields, dict) and name in fields:
                    return fields[name]
        raise AttributeError(f"the saved object has no attribute {name!r}")

    def __hash__(self) -> int:
        return hash(self.saved_type)


def load(path: str, ignored_keys: Sequence[str]) -> dict[Any, Any]:
    """Its tensors are still unread; `joined` reads them."""
    try:
        return _core.read_torch_dict(path, ignored_keys, _make)
    except ReshardError:
        raise
    except (TypeError, ValueError) as error:
        raise DamagedError(f"{path}: it holds a value that Python cannot make: {error}") from error


def _make(
    module: str,
    name: str,
    arguments: tuple[Any, ...] | None = None,
    state: Any = None,
    items: list[Any] | None = None,
    pairs: dict[Any, Any] | None = None,
) -> object:
    import torch

    match module, name, arguments:
        case "torch", _, None if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        case "torch", "Size", (tuple(sizes),):
            return torch.Size(sizes)
        case "collections", "OrderedDict", ():
            return OrderedDict(pairs or {})
        case "builtins" | "__builtin__", "set" | "frozenset", (list(members),):
            return set(members) if name == "set" else frozenset(members)
        case "_codecs", "encode", (str(text), "latin1"):
            return text.encode("latin1")
        case _, "ZeroStageEnum", (int(stage),):
            return stage
    return SavedObject(
        f"{module}.{name}", *(joined([part]) for part in (arguments, state, items, pairs))
    )


def joined(values: Sequence[Any], path: tuple[object, ...] = ()) -> Any:
    """DeepSpeed's rule: tensors join on axis 0, dicts have the last one's keys, lists join item by
    item, and anything else is the first one's.
    """
    first = values[0]
    for value in values:
        if type(value) is not type(first):
            raise _mismatch(path, f"a {type(first).__name__}", f"a {type(value).__name__}")
    if isinstance(first, dict):
        return type(first)((key, joined(_under(key, values), (*path, key))) for key in values[-1])
    if type(first) in (list, tuple):
        for value in values:
            if len(value) != len(first):
                raise _mismatch(path, f"{len(first)} items", f"{len(value)}")
        rows = enumerate(zip(*values, strict=True))
        return type(first)(joined(row, (*path, index)) for index, row in rows)
    if path[-1:] == ("step",) and "state" in path:
        _require_same_step(values, path)
    return _joined_tensors(values, path) if isinstance(first, _core.Tensor) else first


def _under(key: object, dicts: Sequence[dict[Any, Any]]) -> list[Any]:
    """A dict that lacks the key drops what those before it had there."""
    return [one[key] for one in takewhile(lambda one: key in one, reversed(dicts))][::-1]


def _joined_tensors(pieces: Sequence[_core.Tensor], path: tuple[object, ...]) -> torch.Tensor:
    import torch

    first = pieces[0]
    for piece in pieces:
        if _kind_of(piece) != _kind_of(first):
            raise _mismatch(path, f"{first.dtype}{first.shape}", f"{piece.dtype}{piece.shape}")
    if not first.shape:
        return _arrays.read_torch(first)
    rows = [piece.shape[0] for piece in pieces]
    dtype = getattr(torch, first.dtype)
    whole = torch.empty((sum(rows), *first.shape[1:]), dtype=dtype, device="cpu")
    _core.read(list(map(_arrays.request_for, pieces, whole.split(rows))), True, 0)
    return whole


def _kind_of(tensor: _core.Tensor) -> object:
    return tensor.dtype, len(tensor.shape), tensor.shape[1:]


def _require_same_step(steps: Sequence[Any], path: tuple[object, ...]) -> None:
    counts = [
        _arrays.read_torch(step).tolist() if isinstance(step, _core.Tensor) else step
        for step in steps
    ]
    if any(count != counts[0] for count in counts[1:]):
        raise DamagedError(f"the files are from different saves: {_label(path)} is {counts}")


def _mismatch(path: tuple[object, ...], first: str, other: str) -> UsageError:
    return UsageError(
        f"the files cannot be joined: {_label(path)} has {first} in one, and {other} in another"
    )


def _label(path: tuple[object, ...]) -> str:
    return repr(".".join(map(str, path)))
