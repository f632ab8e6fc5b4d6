"""Reads a tensor into a new NumPy array or torch tensor, with no copy in between."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from reshard import _core
from reshard._errors import UnsupportedError

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray


def read_numpy(tensor: _core.Tensor) -> NDArray[Any]:
    import numpy as np

    if tensor.dtype.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (it teaches NumPy these names)
    try:
        dtype = np.dtype(tensor.dtype)
    except TypeError:
        raise UnsupportedError(f"NumPy has no {tensor.dtype}; read it with .torch()") from None
    array = np.empty(tensor.shape, dtype)
    _core.read([(tensor, array.ctypes.data, list(array.strides))], False, 0)
    return array


def read_torch(tensor: _core.Tensor) -> torch.Tensor:
    import torch

    result = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device="cpu")
    _core.read([request_for(tensor, result)], False, 0)
    return result


def request_for(tensor: _core.Tensor, target: torch.Tensor) -> tuple[_core.Tensor, int, list[int]]:
    """`target` is in host memory, and has the tensor's dtype and shape."""
    return tensor, target.data_ptr(), [step * target.element_size() for step in target.stride()]
