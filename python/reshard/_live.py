"""Moves elements between live torch tensors and the core."""

import ctypes
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from reshard import _core
from reshard._arrays import request_for
from reshard._errors import UsageError

#: The most that is held in host memory on its way to a device.
HOST_BUFFER_BYTES = 32 << 20


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
    is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    return is_dense and not is_subclass and _is_known(tensor.dtype)


def is_in_host_memory(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu"


def view_of(tensor: torch.Tensor) -> _core.Tensor:
    """The tensor's own memory, which the caller keeps alive. A device's is fetched in windows."""
    storage = tensor.untyped_storage()
    view = _core.view_memory(
        storage.data_ptr() if is_in_host_memory(tensor) else _Fetcher(tensor),
        storage.nbytes(),
        dtype_name(tensor.dtype),
        tensor.shape,
        tensor.stride(),
        int(tensor.storage_offset()) * tensor.element_size(),
    )
    view = view.conjugated() if tensor.is_conj() else view
    return view.negated() if tensor.is_neg() else view


def as_tensor(data: bytes | memoryview) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def fill(pairs: Sequence[tuple[_core.Tensor, torch.Tensor]], threads: int) -> None:
    """Reads each source into its target of the same shape, casting as `copy_` would."""
    # Tied weights are one target. It is read once, and the last source wins, as with `copy_`.
    direct = {}
    for source, target in pairs:
        if is_plain(target) and target.numel() > 0 and target.untyped_storage().nbytes() == 0:
            raise UsageError("a tensor's memory has been freed, as FSDP does to gathered weights")
        cast = source.cast(dtype_name(target.dtype)) if _is_plain_memory(target) else None
        if cast is None:
            _fill_through_host(source, target, threads)
            continue
        direct[target.data_ptr(), target.shape, target.stride()] = request_for(cast, target)
        if not target.is_inference():
            torch.autograd.graph.increment_version(target)
    _core.read(list(direct.values()), True, threads)


class _Fetcher:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._bytes = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        # The core's threads do not share the stream on which the tensor may still be written.
        torch.get_device_module(tensor.device).synchronize(tensor.device)

    def __call__(self, offset: int, size: int, address: int) -> None:
        window = (ctypes.c_char * size).from_address(address)
        torch.frombuffer(window, dtype=torch.uint8).copy_(self._bytes[offset : offset + size])


@functools.cache
def _is_known(dtype: torch.dtype) -> bool:
    try:
        _core.view_memory(0, 0, dtype_name(dtype), [0], [1], 0)
    except UsageError:
        return False
    return True


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    if is_lazy or not is_plain(tensor) or not is_in_host_memory(tensor):
        return False
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return not any(size > 1 and step == 0 for size, step in axes)


def _blocks(shape: Sequence[int], most_elements: int) -> Iterator[tuple[list[int], list[int]]]:
    """Origins and shapes that tile `shape` in row-major order."""
    if math.prod(shape) <= most_elements:
        yield [0] * len(shape), list(shape)
        return
    axis = next(at for at in range(len(shape)) if math.prod(shape[at + 1 :]) <= most_elements)
    inner = list(shape[axis + 1 :])
    step = most_elements // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:axis])):
        for begin in range(0, shape[axis], step):
            count = min(step, shape[axis] - begin)
            yield [*outer, begin, *[0] * len(inner)], [*[1] * axis, count, *inner]


def _fill_through_host(source: _core.Tensor, target: torch.Tensor, threads: int) -> None:
    dtype: torch.dtype = getattr(torch, source.dtype)
    blocks = list(_blocks(source.shape, HOST_BUFFER_BYTES // dtype.itemsize))
    buffer = torch.empty(math.prod(blocks[0][1]), dtype=dtype, device="cpu")
    for origin, shape in blocks:
        block = buffer[: math.prod(shape)].view(shape)
        _core.read([request_for(source.slice(origin, shape), block)], True, threads)
        place = tuple(slice(at, at + size) for at, size in zip(origin, shape, strict=True))
        target[place].copy_(block)
