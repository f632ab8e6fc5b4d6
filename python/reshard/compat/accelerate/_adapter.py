"""Saves and loads only the adapter of a peft model.

Under FSDP2 a FULL save has the live model's names, such as "lora_A.default.weight". Every other
save has the names that peft gives, such as "lora_A.weight". Either loads under any plugin.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from accelerate.utils.modeling import is_peft_model
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)

from reshard._core import without_wrappers
from reshard.compat.accelerate import _modes, _ranks
from reshard.compat.accelerate._parameters import originals
from reshard.compat.accelerate._saves import FULL

State = dict[str, Any]


def active_adapter(model: Any, adapter_only: bool) -> str | None:
    return model.active_adapter if adapter_only and is_peft_model(model) else None


def state_to_save(plugin: Any, model: Any) -> State:
    """Collective. FSDP1 must be in the mode for saving."""
    is_full = plugin.state_dict_type == FULL
    if plugin.fsdp_version == 2 and is_full:
        options = replace(_modes.fsdp2_saving(plugin), ignore_frozen_params=True)
        return get_model_state_dict(model, options=options)
    live = model.state_dict()
    # Only rank 0 has a FULL state dict. But every rank helps to compute a prompt.
    if is_full and _ranks.rank() != 0 and not model.active_peft_config.is_prompt_learning:
        return {}
    return _saved_by_peft(model, live)


def load(model: Any, is_fsdp1: bool, saved: Collection[str], fill: Callable[[State], None]) -> Any:
    """Collective. `saved` has the names in the files, and `fill` reads them into a state dict."""
    if any(model.active_adapter in name.split(".") for name in saved):
        return _load_live_names(model, is_fsdp1, saved, fill)
    live = model.state_dict()
    state = _saved_by_peft(model, live)
    fill(state)
    # peft 0.22 mistakes FSDP1's wrapper for a model without its prefix, and then loads nothing.
    filled = set(map(id, state.values()))
    if is_fsdp1 and filled <= set(map(id, live.values())):
        own = {name: tensor for name, tensor in live.items() if id(tensor) in filled}
        return model.load_state_dict(own, strict=False)

    from peft import set_peft_model_state_dict

    return set_peft_model_state_dict(model, state, adapter_name=model.active_adapter)


def _load_live_names(
    model: Any, is_fsdp1: bool, saved: Collection[str], fill: Callable[[State], None]
) -> Any:
    """Takes whatever the save has, and fails if that lacks a weight that trains."""
    trained = {name for one in originals(model) if one.trains for name in one.names}
    wanted = trained | set(map(without_wrappers, saved))
    live = model.state_dict() if is_fsdp1 else get_model_state_dict(model)
    state = {name: tensor for name, tensor in live.items() if without_wrappers(name) in wanted}
    fill(state)
    if is_fsdp1:
        return model.load_state_dict(state, strict=False)
    return set_model_state_dict(model, state, options=StateDictOptions(strict=False))


def _saved_by_peft(model: Any, live: State) -> State:
    import peft

    get: Callable[..., State] = peft.get_peft_model_state_dict
    return get(model, state_dict=live, adapter_name=model.active_adapter)
