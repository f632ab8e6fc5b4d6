"""A checkpoint as lazy mappings of tensors."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import cached_property
from numbers import Integral
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from reshard import _arrays, _core
from reshard._errors import UsageError
from reshard._options import StrPath, request, takes_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from reshard import _keywords

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

Framework = Literal["numpy", "torch"]


class LazyTensor:
    """A tensor that is still on the disk. Indexing it reads just the elements asked for."""

    def __init__(self, tensor: _core.Tensor, framework: Framework) -> None:
        self._tensor = tensor
        self._framework = framework

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape)

    @property
    def dtype(self) -> str:
        """PyTorch's name for it, such as "bfloat16"."""
        return self._tensor.dtype

    @property
    def nbytes(self) -> int:
        return self._tensor.nbytes

    def numpy(self, index: object = ...) -> NDArray[Any]:
        return _arrays.read_numpy(_select(self._tensor, index))

    def torch(self, index: object = ...) -> torch.Tensor:
        return _arrays.read_torch(_select(self._tensor, index))

    def __getitem__(self, index: object) -> Any:
        """Takes integers, slices with positive steps, None and `...`."""
        return self.torch(index) if self._framework == "torch" else self.numpy(index)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"LazyTensor({self.dtype}{list(self.shape)})"


class Checkpoint:
    """Each part maps the names that `merge` writes to tensors, and is empty if it is absent."""

    def __init__(self, native: _core.Checkpoint, framework: Framework) -> None:
        self._native = native
        self._framework = framework

    @property
    def path(self) -> Path | str:
        """A URL stays a string, since a Path would drop one of its slashes."""
        path = self._native.path
        return path if _core.scheme_of(path) else Path(path)

    @property
    def format(self) -> str:
        return self._native.format

    @cached_property
    def model(self) -> Mapping[str, LazyTensor]:
        return self._part("model")

    @cached_property
    def master(self) -> Mapping[str, LazyTensor]:
        return self._part("master")

    @cached_property
    def optimizer(self) -> Mapping[str, LazyTensor]:
        """Keyed by "state.<parameter>.<slot>"."""
        return self._part("optimizer")

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, format={self.format!r})"

    def _part(self, part: str) -> Mapping[str, LazyTensor]:
        tensors = self._native.tensors(part).items()
        return MappingProxyType({name: LazyTensor(one, self._framework) for name, one in tensors})


@takes_options(_core.Verb.OPEN)
def open(
    checkpoint: StrPath,
    *,
    framework: Framework = "numpy",
    **options: Unpack[_keywords.Open],
) -> Checkpoint:
    """Opens a checkpoint of any format. `framework` says what indexing a tensor gives."""
    if framework not in ("numpy", "torch"):
        raise UsageError(f"framework must be 'numpy' or 'torch', not {framework!r}")
    source = request(_core.Verb.OPEN, [], options)
    return Checkpoint(open_native(checkpoint, source), framework)


def open_native(checkpoint: StrPath, source: _core.Request) -> _core.Checkpoint:
    native = _core.Checkpoint(checkpoint, source)
    for warning in native.warnings:
        warnings.warn(warning, stacklevel=3)
    return native


def _expanded(index: object, rank: int) -> list[Any]:
    """The index with a term for every axis."""
    terms: list[Any] = list(index) if isinstance(index, tuple) else [index]
    ellipses = [at for at, term in enumerate(terms) if term is Ellipsis]
    missing = rank - sum(term is not None and term is not Ellipsis for term in terms)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ...")
    if missing < 0:
        raise IndexError(f"too many indices for a tensor of {rank} dimensions")
    at = ellipses[0] if ellipses else len(terms)
    return [*terms[:at], *[slice(None)] * missing, *terms[at + 1 :]]


def _select(tensor: _core.Tensor, index: object) -> _core.Tensor:
    sizes = iter(enumerate(tensor.shape))
    shape = []
    for term in _expanded(index, len(tensor.shape)):
        if term is None:
            shape.append(1)
            continue
        axis, size = next(sizes)
        if isinstance(term, slice):
            positions = range(size)[term]
            if positions.step < 0:
                raise IndexError("a step must be positive")
            shape.append(len(positions))
        elif isinstance(term, bool) or not isinstance(term, Integral):
            raise IndexError(f"only integers, slices, None and ... can index, not {term!r}")
        elif not -size <= int(term) < size:
            raise IndexError(f"index {term} is out of range for axis {axis} of size {size}")
        else:
            positions = range(size)[int(term) :][:1]
        step = positions.step if len(positions) > 1 else 1
        tensor = tensor.stepped(axis, positions.start, len(positions), step)
    return tensor.reshape(shape)
