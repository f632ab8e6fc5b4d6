"""A case's expected/hf: its weights under transformers' names, proved by equal logits."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from recipes.megatron.spelling import as_local

# Megatron's module, and its name in a Llama and in GPT-2.
_MODULES = {
    "word_embeddings": ("model.embed_tokens", "transformer.wte"),
    "position_embeddings": (None, "transformer.wpe"),
    "final_layernorm": ("model.norm", "transformer.ln_f"),
    "output_layer": ("lm_head", "lm_head"),
    "input_layernorm": ("input_layernorm", "ln_1"),
    "pre_mlp_layernorm": ("post_attention_layernorm", "ln_2"),
    "q_layernorm": ("self_attn.q_norm", None),
    "k_layernorm": ("self_attn.k_norm", None),
    "linear_qkv": (None, "attn.c_attn"),
    "linear_proj": ("self_attn.o_proj", "attn.c_proj"),
    "linear_fc1": (None, "mlp.c_fc"),
    "linear_fc2": ("mlp.down_proj", "mlp.c_proj"),
    "router": ("mlp.gate", None),
}
_MIXTRAL = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def config_from_args(model_type, args):
    config = {
        "model_type": model_type,
        "vocab_size": args.vocab_size or args.padded_vocab_size,
        "tie_word_embeddings": not args.untie_embeddings_and_output_weights,
    }
    epsilon = getattr(args, "norm_epsilon", None) or args.layernorm_epsilon
    if model_type == "gpt2":
        return config | {
            "n_layer": args.num_layers,
            "n_embd": args.hidden_size,
            "n_head": args.num_attention_heads,
            "n_inner": args.ffn_hidden_size,
            "n_positions": args.max_position_embeddings,
            "layer_norm_epsilon": epsilon,
            "activation_function": "gelu",
        }
    heads = args.num_attention_heads
    config |= {
        "num_hidden_layers": args.num_layers,
        "hidden_size": args.hidden_size,
        "intermediate_size": args.ffn_hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": args.num_query_groups if args.group_query_attention else heads,
        "head_dim": args.kv_channels,
        "max_position_embeddings": args.max_position_embeddings,
        "rms_norm_eps": epsilon,
        "rope_theta": float(args.rotary_base),
    }
    if model_type == "llama":
        config |= dict.fromkeys(("attention_bias", "mlp_bias"), args.add_bias_linear)
    if model_type == "mixtral":
        config["num_local_experts"] = args.num_experts
    if model_type == "qwen3_moe":
        pattern = args.moe_layer_freq if isinstance(args.moe_layer_freq, list) else []
        config |= {
            "num_experts": args.num_experts,
            "moe_intermediate_size": args.moe_ffn_hidden_size,
            "norm_topk_prob": True,
            "mlp_only_layers": [layer for layer, is_sparse in enumerate(pattern) if not is_sparse],
        }
    if args.num_experts:
        config["num_experts_per_tok"] = args.moe_router_topk
    return config


def _queries_keys_values(fused, heads, groups):
    by_group = fused.unflatten(0, (groups, heads // groups + 2, -1))
    return [rows.flatten(0, 2) for rows in (by_group[:, :-2], by_group[:, -2:-1], by_group[:, -1:])]


def _in_gpt2_layer(module, tensor, config):
    if module == "linear_qkv":
        tensor = torch.cat(_queries_keys_values(tensor, config["n_head"], config["n_head"]))
    return {_MODULES[module][1]: tensor.t()}


def _in_llama_layer(module, tensor, config):
    if module == "linear_qkv":
        counts = config["num_attention_heads"], config["num_key_value_heads"]
        parts = zip("qkv", _queries_keys_values(tensor, *counts), strict=True)
        return {f"self_attn.{letter}_proj": part for letter, part in parts}
    if module == "linear_fc1":
        return dict(zip(("mlp.gate_proj", "mlp.up_proj"), tensor.chunk(2), strict=True))
    return {_MODULES[module][0]: tensor}


def from_megatron(weights, config):
    is_gpt2 = config["model_type"] == "gpt2"
    layers = "transformer.h" if is_gpt2 else "model.layers"
    in_layer = _in_gpt2_layer if is_gpt2 else _in_llama_layer
    renames = _MIXTRAL if config["model_type"] == "mixtral" else {}
    translated = {}
    for name, tensor in weights.items():
        *_, module, kind = as_local(name).split(".")
        layer, *expert = re.findall(r"\.(\d+)(?=\.)", name) or [None]
        if layer is None:
            rows = config["vocab_size"] if module in ("word_embeddings", "output_layer") else None
            translated[f"{_MODULES[module][is_gpt2]}.{kind}"] = tensor[:rows]
            continue
        for inner, part in in_layer(module, tensor, config).items():
            words = [renames.get(word, word) for word in inner.split(".")]
            if expert:
                words[1:1] = ["experts", *expert]
            translated[".".join([layers, layer, *words, kind])] = part
    return translated


def save_proved(weights, config, probe):
    """Writes expected/hf in the current folder, and checks it against the probe's logits."""
    folder = Path("expected/hf")
    folder.mkdir(parents=True)
    copies = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    config = config | {
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]],
        "torch_dtype": str(next(iter(weights.values())).dtype).removeprefix("torch."),
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        got = model(probe["tokens"]).logits
    torch.testing.assert_close(got, probe["logits"][..., : got.shape[-1]], rtol=0, atol=1e-4)
