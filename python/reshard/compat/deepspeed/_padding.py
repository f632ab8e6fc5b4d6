"""Cuts the padding off one rank's moments, in stages 1 and 2 and in BF16_Optimizer.

As in DeepSpeed, the master weights stay as they were saved: BF16_Optimizer's keep their padding.
"""

from typing import Any

from reshard import _core

STATE = "optimizer_state_dict"


def paddings_in(saved: dict[Any, Any]) -> list[int]:
    return list(saved.get(STATE, {}).get("group_paddings") or [])


def strip(saved: dict[Any, Any], last_paddings: list[int], dp_index: int, dp_degree: int) -> None:
    """`last_paddings` are those of the last data-parallel rank. BF16_Optimizer, and releases before
    0.16.4, charge that rank with all of the padding, even what lies in the ranks before it.
    """
    state = saved.get(STATE, {})
    base = state.get("base_optimizer_state")
    if not isinstance(base, dict):
        return  # Stage 3 records no padding, and elastic_checkpoint saves none.
    counts = state.get("partition_count")
    for group, (padding, last) in enumerate(zip(paddings_in(saved), last_paddings, strict=False)):
        slots = base.get("state", {}).get(group, {})
        flats = {name: slot for name, slot in slots.items() if name != "step" and _is_flat(slot)}
        length = max((slot.shape[0] for slot in flats.values()), default=0)
        # A group of experts is spread over fewer ranks, and its last one may be another.
        if not isinstance(counts, list) or counts[group] == dp_degree:
            padding = max(padding, last - (dp_degree - 1 - dp_index) * length)
        for name, slot in flats.items():
            slots[name] = slot.slice([0], [max(slot.shape[0] - max(padding, 0), 0)])


def _is_flat(value: object) -> bool:
    return isinstance(value, _core.Tensor) and len(value.shape) == 1
