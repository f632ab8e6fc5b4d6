"""accelerate's FSDP checkpoint functions, with the core reading and writing the files.

The merge functions need neither torch nor accelerate, so the others are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

from reshard.compat.accelerate._merge import merge_command, merge_command_parser, merge_fsdp_weights

if TYPE_CHECKING:
    from reshard.compat.accelerate._model import load_fsdp_model, save_fsdp_model
    from reshard.compat.accelerate._optimizer import load_fsdp_optimizer, save_fsdp_optimizer

__all__ = [
    "load_fsdp_model",
    "load_fsdp_optimizer",
    "merge_command",
    "merge_command_parser",
    "merge_fsdp_weights",
    "save_fsdp_model",
    "save_fsdp_optimizer",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "_model" if name.endswith("_model") else "_optimizer"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
