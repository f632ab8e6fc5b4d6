"""Moves elements between live torch tensors and the core."""

import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from reshard import _core
from reshard._arrays import request_for

#: The most that is held in host memory on its way to a device.
HOST_BUFFER_BYTES = 32 << 20


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
    return is_dense and type(tensor) in (torch.Tensor, torch.nn.Parameter)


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
    direct = []
    for source, target in pairs:
        cast = source.cast(dtype_name(target.dtype))
        if cast is not None and _is_plain_memory(target):
            direct.append(request_for(cast, target))
        else:
            _fill_through_host(source, target, threads)
    _core.read(direct, True, threads)


class _Fetcher:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._bytes = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        # The core's threads do not share the stream on which the tensor may still be written.
        torch.get_device_module(tensor.device).synchronize(tensor.device)

    def __call__(self, offset: int, size: int, address: int) -> None:
        window = (ctypes.c_char * size).from_address(address)
        torch.frombuffer(window, dtype=torch.uint8).copy_(self._bytes[offset : offset + size])


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return is_plain(tensor) and is_in_host_memory(tensor) and not is_lazy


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
