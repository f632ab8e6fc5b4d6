"""Watches what save_pretrained makes of a model's tensors."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from transformers_table import builds

Step = tuple[Any, ...]
#: A stack of this many experts shows as much as a longer one.
EXPERTS = 2
#: Stands for the number of each expert or shard in a name. No real index is this large.
EACH = "90000"


@dataclass(frozen=True)
class Saved:
    """Some live tensors, and those that the files have for them.

    `steps` lead from the files to the live tensors. If there are none, only the name changes. With
    a "stack" or "shards", EACH in the files' names stands for the number of each piece.
    """

    live: tuple[str, ...]
    files: tuple[str, ...]
    steps: tuple[Step, ...] = ()


def is_stack(name: str, tensor: torch.Tensor) -> bool:
    return tensor.ndim == 3 and "experts." in name


def tensors_of(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """The state dict, and the bias that another config could give each linear layer."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and f"{name}.weight" in shapes:
            shapes.setdefault(f"{name}.bias", torch.Size([module.out_features]))
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    return {
        name: tensor.new_empty(EXPERTS, *tensor.shape[1:]) if is_stack(name, tensor) else tensor
        for name, tensor in tensors.items()
    }


def transforms_of(model: PreTrainedModel) -> list[Any]:
    return list(get_model_conversion_mapping(model, add_legacy=False))


def usual_transforms(model: PreTrainedModel) -> list[Any]:
    """What save_pretrained undoes in a model that was not loaded from files."""
    return [one for one in transforms_of(model) if not isinstance(one, loading.PrefixChange)]


def _key_of(model: PreTrainedModel, section: Any, key: str) -> str:
    return f"{builds.path_of(model.config, section) or ''}{section.attribute_map.get(key, key)}"


def _shares(model: PreTrainedModel, live: Sequence[str]) -> list[str] | None:
    """The settings in whose proportion queries, keys and values share a fused tensor."""
    if [re.search(r"\b([qkv])_proj\b|$", name)[1] for name in live] != ["q", "k", "v"]:  # type: ignore[index]
        return None
    config = model.get_submodule(live[0].rsplit(".", 2)[0]).config
    heads = ["num_attention_heads", "num_key_value_heads", "num_key_value_heads"]
    layers: list[Any] = [model.get_submodule(name.rpartition(".")[0]) for name in live]
    rows = [layer.out_features for layer in layers]
    if len({size / getattr(config, key, 1) for size, key in zip(rows, heads, strict=True)}) > 1:
        return None
    return [_key_of(model, config, key) for key in heads]


def _steps_of(operation: Any, model: PreTrainedModel, live: Sequence[str]) -> list[Step]:
    """Describes one of the operations with which transformers loads."""
    match type(operation).__name__:
        case "MergeModulelist" if operation.dim == 0:
            return [("stack",)]
        case "Concatenate" if operation.num_shards_attribute:
            section = model.config.get_text_config()
            return [("shards", _key_of(model, section, operation.num_shards_attribute))]
        case "Concatenate":
            return [("join", operation.dim)]
        case "Chunk":
            return [("split", operation.dim)]
        case "Split":
            return [("split", operation.dim, _shares(model, live) or [])]
        case "Transpose":
            return [("transpose", operation.dim0, operation.dim1)]
        case "Interleave" if not operation.inverse:
            return [("deinterleave", operation.dim)]
        case "PermuteForRope" if not operation.inverse:
            section = getattr(model.config, operation.subconfig_key or "", model.config)
            parts = operation.permute_layer_names or [""]
            turned = sum(any(part in name for part in parts) for name in live)
            return [("unpair", _key_of(model, section, "num_attention_heads"), turned)]
        case "ErnieFuseAndSplitTextVisionExperts" if operation.stack_dim == 0:
            return [("stack",), ("join", operation.concat_dim), ("split", 0)]
        case name:
            return [("unknown", name)]


def _summed_up(names: Sequence[str], lists: int) -> tuple[str, ...]:
    """Sums up lists of names that are numbered from zero, and that lie end to end."""
    patterns = []
    for first, second in zip(
        names[:: len(names) // lists], names[1 :: len(names) // lists], strict=True
    ):
        place = next(i for i, (a, b) in enumerate(zip(first, second, strict=True)) if a != b)
        patterns.append(f"{first[:place]}{EACH}{first[place + 1 :]}")
    return tuple(patterns)


def saved(model: PreTrainedModel, transforms: list[Any], used: set[int]) -> Iterator[Saved]:
    """Undoes the transforms, and adds the position of each that had an effect to `used`."""
    tensors = tensors_of(model)
    live_names = {id(tensor): name for name, tensor in tensors.items()}
    backward = [transform.reverse_transform() for transform in transforms]
    conversions = []
    convert = loading.WeightConverter.convert

    def watch(converter: Any, *arguments: Any, **options: Any) -> Any:
        inputs = [converter.collected_tensors.get(key, []) for key in converter.source_patterns]
        live = tuple(live_names[id(tensor)] for group in inputs for tensor in group)
        try:
            results = convert(converter, *arguments, **options)
        except (IndexError, RuntimeError, ValueError):
            if not all(name.endswith(".bias") for name in live):
                raise
            return {}  # The model cannot have this bias.
        # New objects tell the results apart from the inputs.
        results = {name: torch.empty(0, device="meta") for name in results}
        conversions.append((converter, live, list(results.values())))
        return results

    vars(model)["_weight_conversions"] = [
        mock.Mock(reverse_transform=lambda one=one: one) for one in backward
    ]
    with mock.patch.object(loading.WeightConverter, "convert", watch):
        files = loading.revert_weight_conversion(model, tensors)
    used.update(i for i, transform in enumerate(backward) if transform.was_used())

    file_names = {id(tensor): name for name, tensor in files.items()}
    for key, name in live_names.items():
        if key in file_names:
            yield Saved((name,), (file_names[key],))
    for converter, live, results in conversions:
        names = tuple(file_names.get(id(tensor), "") for tensor in results)
        forward = next(
            a
            for a, b in zip(transforms, backward, strict=True)
            if b.source_patterns == converter.source_patterns
            and b.scope_prefix == converter.scope_prefix
        )
        if all(getattr(one, "check_dims", False) for one in forward.operations):
            yield Saved(live, names)
            continue
        steps = tuple(step for one in forward.operations for step in _steps_of(one, model, live))
        if steps[0][0] in ("stack", "shards"):
            names = _summed_up(names, len(converter.target_patterns))
        yield Saved(live, names, steps)


class Loader:
    """Tells where from_pretrained puts a tensor."""

    def __init__(self, model: PreTrainedModel) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
        self._prefix = model.base_model_prefix
        self._live = tensors_of(model)

    def live_name(self, name: str) -> str:
        """The first live tensor that is filled from a tensor of this name."""
        result, _ = loading.rename_source_key(
            name.replace(EACH, "0"), self._renamings, self._converters, self._prefix, self._live
        )
        return name if result not in self._live and name in self._live else str(result)

    def loads(self, row: Saved) -> bool:
        return self.live_name(row.files[0]) == row.live[0]
