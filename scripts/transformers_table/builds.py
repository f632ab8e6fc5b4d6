"""Builds transformers' models on the meta device, where they have names and shapes but no data."""

import copy
import dataclasses
import importlib
import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

#: No model has this size by chance, so it shows which tensors have a row for each label.
LABELS = 37

#: A model asks for a part by one of these roles, when its config chooses the part's type.
ROLES = {
    "base": modeling_auto.MODEL_MAPPING_NAMES,
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "backbone": modeling_auto.MODEL_FOR_BACKBONE_MAPPING_NAMES,
}

#: Where the tensors fit several classes, the first one is taken.
COMMON_HEADS = ("MaskedLM", "CausalLM", "ConditionalGeneration", "SequenceClassification")


def model_types() -> list[str]:
    return sorted(CONFIG_MAPPING.keys())


def names_in(mapping: Any, model_type: str) -> list[str]:
    names = mapping.get(model_type, ())
    return [names] if isinstance(names, str) else list(names)


@cache
def classes_of(model_type: str) -> dict[str, type[PreTrainedModel]]:
    """The classes that take this type's config. The base model comes first."""
    if model_type not in CONFIG_MAPPING:
        return {}
    config_class = CONFIG_MAPPING[model_type]
    mappings = [value for key, value in vars(modeling_auto).items() if key.endswith("_NAMES")]
    listed = [name for mapping in mappings for name in names_in(mapping, model_type)]
    try:
        module = importlib.import_module(
            config_class.__module__.replace("configuration_", "modeling_")
        )
    except ImportError:
        module = transformers
    classes = {}
    for name in [*listed, *([] if module is transformers else module.__all__)]:
        found = getattr(module, name, None) or getattr(transformers, name, None)
        if not isinstance(found, type) or not issubclass(found, PreTrainedModel):
            continue
        # Some text models are also listed under the type of the model that they are a part of.
        is_of_part = found.config_class in config_class.sub_configs.values()
        is_own = found.config_class is config_class and "PreTrained" not in name
        if is_own or (name in listed and not is_of_part):
            classes[name] = found
    base = names_in(ROLES["base"], model_type)[:1]

    def rank(name: str) -> list[bool]:
        return [name not in base, *(not name.endswith(head) for head in COMMON_HEADS)]

    return {name: classes[name] for name in sorted(classes, key=rank)}


def sections_of(config: PreTrainedConfig, path: str = "") -> Iterator[tuple[str, Any]]:
    """A config and all that are nested in it. Each comes with its path, which ends in a dot."""
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            yield from sections_of(value, f"{path}{key}.")


def settings_of(config: PreTrainedConfig) -> dict[str, Any]:
    """Each setting by its dotted path, as config.json would have it."""
    return {
        path + key: value
        for path, section in sections_of(config)
        for key, value in vars(section).items()
        if not key.startswith("_") and not isinstance(value, PreTrainedConfig)
    }


def path_of(config: PreTrainedConfig, section: Any) -> str | None:
    return next((path for path, one in sections_of(config) if one is section), None)


def owner_of(config: PreTrainedConfig, path: str) -> tuple[Any, str]:
    """The section that holds a setting, and the setting's key there."""
    *sections, key = path.split(".")
    for section in sections:
        config = getattr(config, section)
    return config, key


def edited(config: PreTrainedConfig, changes: dict[str, Any]) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for path, value in changes.items():
        section, key = owner_of(config, path)
        vars(section)[key] = value
    return config


def build(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel | None:
    """The model, or None if it rejects the config. A setting that it lacks is made up."""
    config = copy.deepcopy(config)
    module = sys.modules[model_class.__module__]
    while True:
        try:
            # Only running a model needs libraries such as scipy.
            with torch.device("meta"), mock.patch.object(module, "requires_backends", create=True):
                return model_class(config)
        except AttributeError as error:
            lacking = re.search(r"'(\w+Config)' object has no attribute '(\w+)'", str(error))
            owners = [
                one
                for _, one in sections_of(config)
                if lacking and type(one).__name__ == lacking[1]
            ]
            if not lacking or not owners or lacking[2] in vars(owners[0]) or "vocab" in lacking[2]:
                return None
            for owner in owners:
                vars(owner)[lacking[2]] = 0 if re.search("token|dropout", lacking[2]) else 8
        except Exception:  # Each model has its own way of rejecting a config.
            return None


def _unset_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """Values for the settings that a config leaves to its user."""
    values: dict[str, Any] = {}
    for path, section in sections_of(config):
        for field in dataclasses.fields(section):
            kind = str(field.type)
            if vars(section).get(field.name, 0) is not None:
                continue
            if field.name.endswith("layer_types"):
                kinds = ["dense", "sparse"] if "mlp" in field.name else ["full_attention"]
                values[path + field.name] = kinds * getattr(section, "num_hidden_layers", 1)
            elif field.name.endswith("_map"):
                values[path + field.name] = {}
            elif "int" in kind and "list" not in kind and "dict" not in kind:
                values[path + field.name] = 0 if "token" in field.name else 8
    return values


def _optional_parts(config: PreTrainedConfig) -> dict[str, Any]:
    """A config for each tower that the default model does without."""
    return {
        key: section()
        for key, section in config.sub_configs.items()
        if vars(config).get(key, 0) is None and issubclass(section, PreTrainedConfig)
    }


def _stand_ins(config: PreTrainedConfig) -> dict[str, Any]:
    """A ResNet for each part that would need timm. transformers renames nothing in either."""
    stand_ins = {}
    for path, section in sections_of(config):
        if path and any(name.startswith("Timm") for name in classes_of(section.model_type)):
            resnet = transformers.ResNetConfig.from_dict({"out_indices": [2, 3, 4]})
            vars(resnet).update(vars(section) | vars(resnet))
            stand_ins[path[:-1]] = resnet
    return stand_ins


def _default_config(model_type: str) -> PreTrainedConfig | None:
    config_class: Any = CONFIG_MAPPING[model_type]
    # Some types only combine other models, and have no default for them.
    parts = {key: {"model_type": "bert"} for key in config_class.sub_configs}
    for arguments in ({}, parts):
        try:
            config: PreTrainedConfig = config_class(**arguments)
            config.num_labels = LABELS
        except Exception:
            continue
        return config
    return None


def usual_model(model_class: type[PreTrainedModel], model_type: str) -> PreTrainedModel | None:
    """The model of the default config, which is completed first if it must be."""
    config = _default_config(model_type)
    if config is None:
        return None
    config = edited(config, _optional_parts(config))
    config = edited(config, _stand_ins(config))
    unset = _unset_settings(config)
    heads = {path: 8 for path in settings_of(config) if path.endswith("num_attention_heads")}
    attempts = [{}, *({key: value} for key, value in unset.items()), unset, heads]
    return next(filter(None, (build(model_class, edited(config, one)) for one in attempts)), None)


def variants_of(model: PreTrainedModel) -> Iterator[PreTrainedModel]:
    """Models that have other tensors, perhaps: each switch is flipped, and each zero is raised."""
    for path, value in settings_of(model.config).items():
        is_off = value is None and path.endswith(("_rank", "experts"))
        if isinstance(value, bool):
            other: int = not value
        elif (is_off or value in (0, 1)) and not path.endswith("_id") and type(value) is not float:
            other = 4
        else:
            continue
        if variant := build(type(model), edited(model.config, {path: other})):
            yield variant
