"""DeepSpeed's ZeROCheckpoint and zero_to_fp32 functions, with the core reading the files.

They need no DeepSpeed, and run no pickle. Only those that return tensors need torch.
"""

from reshard.compat.deepspeed._checkpoint import ZeROCheckpoint
from reshard.compat.deepspeed._fp32 import (
    convert_zero_checkpoint_to_fp32_state_dict,
    convert_zero_checkpoint_to_state_dict,
    get_fp32_state_dict_from_zero_checkpoint,
)
from reshard.compat.deepspeed._grid import model_3d_desc
from reshard.compat.deepspeed._saved import SavedObject

__all__ = [
    "SavedObject",
    "ZeROCheckpoint",
    "convert_zero_checkpoint_to_fp32_state_dict",
    "convert_zero_checkpoint_to_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "model_3d_desc",
]
