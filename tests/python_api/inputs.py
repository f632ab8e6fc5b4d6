"""Tensors and small steps that the tests of the package share."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from reshard.dcp import Reader

DTYPES = [
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
]


def random_bits(dtype, *shape):
    """Any pattern of bits, NaNs included."""
    dtype = getattr(torch, dtype)
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(2 if dtype == torch.bool else 256, size, dtype=torch.uint8).view(dtype)


def odd_tensors():
    base = torch.randn(6, 10)
    return {
        **{dtype: random_bits(dtype, 5, 3) for dtype in DTYPES},
        "transposed": base.t(),
        "stepped": base[1::2, 2::3],
        "expanded": torch.randn(1, 4).expand(3, 4),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": torch.randn(4, dtype=torch.complex64).conj(),
        "negative": torch.randn(4, dtype=torch.complex64).conj().imag,
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "scalar": torch.randn(()),
        "empty": torch.randn(0, 4),
        "windows": torch.randn(700, 1000).t(),
    }


def blank(tensors):
    return {name: torch.zeros(one.shape, dtype=one.dtype) for name, one in tensors.items()}


def load(tree, path, planner=None, **options):
    dcp.load(tree, storage_reader=Reader(path, **options), planner=planner)
    return tree


def refusal(tree, path, **options):
    """This rank's own error, which torch wraps."""
    with pytest.raises(dcp.CheckpointException) as raised:
        load(tree, path, **options)
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    return raised.value.failures[rank][0]


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def source_options(cases, case):
    """The path and the keywords that stand for a case's command line."""
    folder, args = cases.folder / case.name, case.description.get("args", [])
    options = {
        flag[2:].replace("-", "_"): value for flag, value in zip(args[::2], args[1::2], strict=True)
    }
    if "shapes" in options:
        options["shapes"] = folder / options["shapes"]
    return folder / case.description["path"], options
