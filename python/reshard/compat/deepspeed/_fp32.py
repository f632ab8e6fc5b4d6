"""The functions of zero_to_fp32.py."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from reshard import _arrays, _core
from reshard._errors import NotFoundError, UsageError
from reshard._jobs import result_from
from reshard._options import StrPath, request

if TYPE_CHECKING:
    import torch


class NoFolderError(NotFoundError, FileNotFoundError):
    """DeepSpeed's callers catch FileNotFoundError."""


class _Float32:
    """Stands for torch.float32 as a default, since writing files needs no torch."""

    def __repr__(self) -> str:
        return "torch.float32"


_FLOAT32 = _Float32()
_OUTPUT_DTYPES = ("float32", "fp32", "float16", "fp16", "bfloat16", "bf16")
_LONGEST_TAG = 4096


class UnreadTensor:
    """What `lazy_mode` gives for each name."""

    def __init__(self, tensor: _core.Tensor) -> None:
        import torch

        self._tensor = tensor
        self.shape = torch.Size(tensor.shape)
        self.dtype: torch.dtype = getattr(torch, tensor.dtype)

    def contiguous(self) -> torch.Tensor:
        """Reads it, anew each time."""
        return _arrays.read_torch(self._tensor)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: StrPath,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    """The master weights, floating buffers as float32, and all else in its own dtype.

    The names of a tied weight share one tensor. With `lazy_mode`, `.contiguous()` reads a value.
    """
    folder = _tag_folder(checkpoint_dir, tag)
    weights = _core.zero_fp32_weights(folder, bool(exclude_frozen_parameters))
    make = UnreadTensor if lazy_mode else _arrays.read_torch
    made = {tensor: make(tensor) for tensor in dict.fromkeys(weights.values())}
    return {name: made[tensor] for name, tensor in weights.items()}


def convert_zero_checkpoint_to_state_dict(
    checkpoint_dir: StrPath,
    output_dir: StrPath,
    dtype: torch.dtype | str | _Float32 = _FLOAT32,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes those as pytorch_model.bin or model.safetensors, or as shards with an index.

    Every floating tensor is cast to `dtype`.
    """
    name = str(dtype).removeprefix("torch.").lower()
    if name not in _OUTPUT_DTYPES:
        raise UsageError(f"dtype must be one of {', '.join(_OUTPUT_DTYPES)}, not {dtype!r}")
    options = {
        "dtype": name,
        "format": "safetensors" if safe_serialization else "torch",
        "max_shard_size": max_shard_size,
    }
    job = request(_core.Verb.MERGE, [_tag_folder(checkpoint_dir, tag), output_dir], options)
    result_from(_core.zero_to_fp32(job, bool(exclude_frozen_parameters)))


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: StrPath,
    output_dir: StrPath,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """The same in float32."""
    convert_zero_checkpoint_to_state_dict(
        checkpoint_dir,
        output_dir,
        _FLOAT32,
        max_shard_size,
        safe_serialization,
        tag,
        exclude_frozen_parameters,
    )


def _tag_folder(checkpoint_dir: StrPath, tag: str | None) -> str:
    """With neither a tag nor `latest`, where DeepSpeed gives up, the core looks for the save."""
    latest = os.path.join(checkpoint_dir, "latest")
    if tag is None and os.path.isfile(latest):
        with open(latest, "rb") as file:
            tag = os.fsdecode(_core.decode_text(file.read(_LONGEST_TAG)).strip())
    folder = os.path.join(checkpoint_dir, tag) if tag else os.fspath(checkpoint_dir)
    if not os.path.isdir(folder):
        raise NoFolderError(f"{folder}: there is no such folder")
    return folder
