"""Saves and loads the weights."""

import contextlib
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel

from reshard._errors import UsageError
from reshard._options import StrPath
from reshard.compat.accelerate import _adapter, _modes, _ranks
from reshard.compat.accelerate._parameters import originals
from reshard.compat.accelerate._saves import MODEL, Form
from reshard.dcp import Reader
from reshard.dcp._tree import flat


def save_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    output_dir: StrPath,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    """Saves as the plugin's state dict type says. Call it on every rank.

    With `use_dcp=False`, SHARDED is one torch.save file for each rank.
    """
    is_fsdp1 = fsdp_plugin.fsdp_version == 1
    with (
        _modes.fsdp1_saving(fsdp_plugin, accelerator, model)
        if is_fsdp1
        else contextlib.nullcontext()
    ):
        if _adapter.active_adapter(model, adapter_only):
            state = _adapter.state_to_save(fsdp_plugin, model)
        elif is_fsdp1:
            state = model.state_dict()
        else:
            state = get_model_state_dict(model, options=_modes.fsdp2_saving(fsdp_plugin))
    MODEL.write(state, output_dir, model_index, MODEL.form_for(fsdp_plugin, use_dcp))


def load_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    input_dir: StrPath,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> Any:
    """Loads a save of any type and world size. Call it on every rank.

    Returns what `load_state_dict` returned.
    """
    accelerator.wait_for_everyone()
    form = MODEL.form_for(fsdp_plugin, use_dcp)
    adapter = _adapter.active_adapter(model, adapter_only)
    is_fsdp1 = fsdp_plugin.fsdp_version == 1
    # Before it is wrapped, a model is loaded on rank 0, and wrapping sends it to the others.
    alone = is_fsdp1 and form == Form.FULL and not FullyShardedDataParallel.fsdp_modules(model)
    if alone and accelerator.process_index != 0:
        if not fsdp_plugin.sync_module_states:
            raise UsageError(
                "only rank 0 loads a model that is not wrapped yet; set `sync_module_states=True` "
                "for the other ranks to get its weights"
            )
        return None

    with contextlib.nullcontext() if alone else _ranks.together():
        reader = _open(MODEL.find(input_dir, model_index, form), model, adapter)
    fill = functools.partial(MODEL.read, reader=reader, form=form, alone=alone)
    with _modes.fsdp1_loading(model) if is_fsdp1 else contextlib.nullcontext():
        if adapter:
            saved = [flat(path[1:]) for path in reader.read_metadata().planner_data.values()]
            return _adapter.load(model, is_fsdp1, saved, fill)
        state = model.state_dict() if is_fsdp1 else get_model_state_dict(model)
        fill(state)
        return model.load_state_dict(state) if is_fsdp1 else set_model_state_dict(model, state)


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
