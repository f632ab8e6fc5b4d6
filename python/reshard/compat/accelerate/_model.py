"""Saves and loads the weights."""

import contextlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.utils.modeling import is_peft_model
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from reshard._errors import UsageError
from reshard._jobs import StrPath
from reshard.compat.accelerate import _modes, _ranks
from reshard.compat.accelerate._parameters import originals
from reshard.compat.accelerate._saves import FULL, MODEL
from reshard.dcp import Reader


def save_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    output_dir: StrPath,
    model_index: int = 0,
    adapter_only: bool = False,
) -> None:
    """Saves as the plugin's state dict type says. Call it on every rank."""
    kind, adapter = fsdp_plugin.state_dict_type, _adapter(model, adapter_only)
    if fsdp_plugin.fsdp_version == 1:
        with _modes.fsdp1_saving(fsdp_plugin, accelerator, model):
            state = _adapter_state(model, adapter) if adapter else model.state_dict()
    elif adapter:
        state = _adapter_state(model, adapter)
        if kind == FULL:
            state = {name: _gathered(value) for name, value in state.items()}
    else:
        state = get_model_state_dict(model, options=_modes.fsdp2_saving(fsdp_plugin))
    MODEL.write(state, output_dir, model_index, kind)


def load_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    input_dir: StrPath,
    model_index: int = 0,
    adapter_only: bool = False,
) -> Any:
    """Loads a save of any type and world size. Call it on every rank.

    Returns what `load_state_dict` returned.
    """
    accelerator.wait_for_everyone()
    kind, adapter = fsdp_plugin.state_dict_type, _adapter(model, adapter_only)
    is_fsdp1 = fsdp_plugin.fsdp_version == 1
    # Before it is wrapped, a model is loaded on rank 0, and wrapping sends it to the others.
    alone = is_fsdp1 and kind == FULL and not FullyShardedDataParallel.fsdp_modules(model)
    if alone and accelerator.process_index != 0:
        if not fsdp_plugin.sync_module_states:
            raise UsageError(
                "only rank 0 loads a model that is not wrapped yet; set `sync_module_states=True` "
                "for the other ranks to get its weights"
            )
        return None

    with contextlib.nullcontext() if alone else _ranks.together():
        reader = _open(MODEL.find(input_dir, model_index, kind), model, adapter)
    with _modes.fsdp1_loading(model) if is_fsdp1 else contextlib.nullcontext():
        if adapter:
            from peft import set_peft_model_state_dict

            state = _adapter_state(model, adapter)
            MODEL.read(state, reader, kind, alone)
            return set_peft_model_state_dict(model, state, adapter_name=adapter)
        state = model.state_dict() if is_fsdp1 else get_model_state_dict(model)
        MODEL.read(state, reader, kind, alone)
        return model.load_state_dict(state) if is_fsdp1 else set_model_state_dict(model, state)


def _adapter(model: Any, adapter_only: bool) -> str | None:
    return model.active_adapter if adapter_only and is_peft_model(model) else None


def _adapter_state(model: nn.Module, adapter: str) -> dict[str, Any]:
    import peft

    get: Callable[..., dict[str, Any]] = peft.get_peft_model_state_dict
    return get(model, adapter_name=adapter)


def _gathered(value: Any) -> Any:
    return value.full_tensor().cpu() if isinstance(value, DTensor) else value


def _open(path: Path, model: nn.Module, adapter: str | None) -> Reader:
    """The live model knows what LOCAL files leave out: names, shapes and ties."""
    parameters = originals(model)
    # peft drops the adapter's name from the keys that it saves.
    dropped = f".{adapter}." if adapter else "."
    listed = [[one.names[0].replace(dropped, "."), one.shape] for one in parameters]
    tied = [one.names for one in parameters if len(one.names) > 1]
    with tempfile.TemporaryDirectory() as scratch:
        shapes = Path(scratch, "shapes-of-the-live-model.json")
        shapes.write_text(json.dumps({"": listed}))
        is_local = path.name.endswith("_rank0.bin")
        return Reader(path, model_key=MODEL.key, tied=tied, shapes=shapes if is_local else None)
