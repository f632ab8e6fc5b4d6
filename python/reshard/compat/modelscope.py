"""ModelScope's `megatron_utils`, with the core reading and writing the files."""

import importlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from reshard import _core
from reshard._errors import DamagedError, NotFoundError, UsageError
from reshard._jobs import result_from

__all__ = ["convert_megatron_checkpoint", "init_megatron_util", "is_megatron_initialized"]

_AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]

# For a configuration.json without a "megatron" section, by the type of its model.
_DEFAULTS: Mapping[str, Mapping[str, object]] = {
    "gpt-moe": {"version": "moe", "world_size": 8},
    "plug": {"version": "v1", "world_size": 8, "tensor_model_parallel_size": 8, "seed": 1234},
    "mglm-text-summarization": {"version": "v1", "seed": 1234},
}

_is_initialized = False


def convert_megatron_checkpoint(model: Any, checkpoint_dir: _AnyPath, target_dir: _AnyPath) -> None:
    """Writes this rank's file into `target_dir`, for WORLD_SIZE tensor-parallel ranks.

    Call it on every rank, each with its own `model`. Only the shapes of its tensors are used, and
    the marks that say how its parameters are cut. The ranks do not wait for each other.
    """
    world_size = _number_in_environment("WORLD_SIZE")
    rank = _number_in_environment("RANK", default=0 if world_size == 1 else None)
    required = _shapes_of(model.named_parameters())
    # The files need have neither buffers nor the second name of a tied parameter.
    optional = _shapes_of(model.named_parameters(remove_duplicate=False))
    optional |= _shapes_of(model.named_buffers(remove_duplicate=False))
    folders = os.fsdecode(checkpoint_dir), os.fsdecode(target_dir)
    cuts = _cuts_of(model.named_parameters(remove_duplicate=False))
    result_from(_core.write_modelscope_rank(*folders, rank, world_size, required, optional, cuts))


def init_megatron_util(
    megatron_cfg: Mapping[str, Any] | None = None, model_dir: _AnyPath | None = None, **kwargs: Any
) -> None:
    """Starts `megatron_util` with `megatron_cfg`, or else what `model_dir` configures.

    Keywords override either.
    """
    global _is_initialized
    if megatron_cfg is None:
        if model_dir is None:
            raise UsageError("init_megatron_util needs megatron_cfg or model_dir")
        megatron_cfg = _configured_in(Path(os.fsdecode(model_dir)))
    try:
        megatron_util = importlib.import_module("megatron_util")
    except ModuleNotFoundError as error:
        if error.name != "megatron_util":
            raise
        raise ModuleNotFoundError(
            "init_megatron_util needs ModelScope's megatron_util, which is not installed; "
            "ModelScope's installation guide says where to get it",
            name=error.name,
        ) from None
    megatron_util.initialize_megatron({**megatron_cfg, **kwargs})
    _is_initialized = True


def is_megatron_initialized() -> bool:
    """Whether this module's `init_megatron_util` has succeeded."""
    return _is_initialized


def _number_in_environment(name: str, default: int | None = None) -> int:
    text = os.environ.get(name)
    if text is None and default is not None:
        return default
    if text is None or not text.strip().isdecimal():
        found = "not set" if text is None else repr(text)
        raise UsageError(f"{name} is {found}, but must be a whole number, as torchrun sets it")
    return int(text)


def _shapes_of(tensors: Iterable[tuple[str, Any]]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors}


def _cuts_of(parameters: Iterable[tuple[str, Any]]) -> dict[str, tuple[int, int]]:
    """The axis and the number of fused sections of each parameter that Megatron's layers marked."""
    cuts = {}
    for name, parameter in parameters:
        # These are set on the object itself. `stride` is the older spelling, and also a method.
        marks = getattr(parameter, "__dict__", {})
        axis = marks.get("partition_dim", -1)
        stride = marks.get("partition_stride", marks.get("stride", 1))
        if axis >= 0 and stride >= 1:
            cuts[name] = axis, stride
    return cuts


def _configured_in(model_dir: Path) -> Mapping[str, Any]:
    # ModelScope also takes the file itself.
    path = model_dir if model_dir.is_file() else model_dir / "configuration.json"
    try:
        # Given bytes, json skips a byte order mark.
        configuration = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise NotFoundError(f"{path}: there is no such file") from None
    except ValueError as error:
        raise DamagedError(f"{path}: it is not JSON: {error}") from None
    if not isinstance(configuration, dict):
        raise DamagedError(f"{path}: it is not a JSON object")

    if (section := configuration.get("megatron")) is not None:
        if not isinstance(section, dict):
            raise DamagedError(f'{path}: "megatron" should be an object, and is {section!r}')
        return section
    for key in ("model", "pipeline"):
        if isinstance(owner := configuration.get(key), dict) and "type" in owner:
            return _DEFAULTS.get(str(owner["type"]), {})
    return {}
