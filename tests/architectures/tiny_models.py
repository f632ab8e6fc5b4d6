"""Small live models of any type that transformers has, with no two weights alike."""

import copy
import re
import warnings

import torch
import transformers

from command.inputs import save_dcp
from transformers_table import builds

#: The first pattern that matches the name of a whole-number setting gives its new value.
SIZES = {
    r"token_(id|index)$": 1,
    r"^(n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace)$": 1,
    r"kv_shared": 0,
    r"per_tok$|top_?k$|^moe_k$|^(n|num)_(\w+_)?layers?$|^(en|de)coder_layers$|^depth$": 2,
    r"heads?$|^(n|num|moe_num)_(local_|routed_)?experts$": 4,
    r"head_dim$|^d_kv$": 8,
    r"lora_rank$": 12,
    r"intermediate_size|ffn_dim|^d_ff$": 20,
    r"(hidden|embedding|projection)_(size|dim)$|^(d_model|n_embd|embed_dim|dim)$": 32,
    r"positions$|^max_position_embeddings$": 48,
    r"vocab_size": 72,
}
MOST_PARAMETERS = 10e6


def _smaller(settings):
    layers = settings.get("num_hidden_layers")
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            value = _smaller(value)
        elif type(value) is int:
            value = next(
                (size for pattern, size in SIZES.items() if re.search(pattern, key)), value
            )
        elif isinstance(value, list) and len(value) == layers:
            value = [value[0], next((one for one in value if one != value[0]), value[0])]
        if key not in ("output_attentions", "per_layer_config"):
            small[key] = value
    return small


def tiny_model(model_type, class_name=None, **settings):
    """Without a class name, this takes the type's first class that has a head."""
    classes = builds.classes_of(model_type)
    name = class_name or next((name for name in classes if "For" in name), next(iter(classes)))
    config_class = transformers.CONFIG_MAPPING[model_type]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = config_class.from_dict(_smaller(config_class().to_dict()) | settings)
        with torch.device("meta"):
            if classes[name](copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
                raise ValueError(f"{name} stays large")
        return randomized(classes[name](config).eval())


def randomized(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.uniform_(-0.2, 0.2)
    return model


def save_run(weights, folder, config=None, **more):
    """What FSDP saves of a model, with a config beside it if one is given."""
    save_dcp({"model": dict(weights), **more}, folder)
    if config:
        config.save_pretrained(folder)


def blank_copy(weights):
    return {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
