"""Megatron's other names for the tensors of its local layers. Needs only Python."""

import re

_FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
_LEGACY = {
    "language_model.encoder.": "decoder.",
    "language_model.": "",
    "final_norm.": "final_layernorm.",
    "input_norm.": "input_layernorm.",
    "post_attention_norm.": "pre_mlp_layernorm.",
    "post_attention_layernorm.": "pre_mlp_layernorm.",
    "query_key_value.": "linear_qkv.",
    "self_attention.dense.": "self_attention.linear_proj.",
    "dense_h_to_4h.": "linear_fc1.",
    "dense_4h_to_h.": "linear_fc2.",
}


def _replace_all(name, pairs):
    for old, new in pairs:
        name = name.replace(old, new)
    return name


def as_local(name):
    """From the spelling of torch_dist or of the legacy model."""
    unfused = [(fused, local) for local, fused in _FUSED_NORMS.items()]
    return _replace_all(name, [*unfused, *_LEGACY.items()])


def as_in_torch_dist(name):
    return _replace_all(name, _FUSED_NORMS.items())


def as_in_transformer_engine(name, has_experts):
    """Its experts are grouped, and the norm before them stays a module."""
    if has_experts and "pre_mlp_layernorm." in name:
        return name
    name = re.sub(r"local_experts\.(\d+)\.(\w+\.weight)", r"\2\1", name)
    return as_in_torch_dist(re.sub(r"local_experts\.\d+\.", "", name))
