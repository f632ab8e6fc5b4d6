"""Models that transformers built, on their way to Megatron and back."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

from checks import assert_same_tensors, read_tensors
from convert.folders import load_model, read_json, save_checkpoint
from model_parallel.megatron_runs import args_in, rank_folders, set_args

SIZES = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 36, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 8}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0}
LLAMA3_ROPE |= {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
MODELS = {
    "llama": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", SIZES | {"rope_parameters": LLAMA3_ROPE, "max_position_embeddings": 16384}),
    "mistral": ("mistral", SIZES | {"sliding_window": None}),
    "qwen2": ("qwen2", SIZES | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", SIZES | {"rms_norm_eps": 0.01}),
    "mixtral": ("mixtral", SIZES | {"num_local_experts": 4}),
    "qwen3_moe": (
        "qwen3_moe",
        SIZES
        | {
            "num_experts": 4,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 12,
            "mlp_only_layers": [0],
        },
    ),
    "gpt2": (
        "gpt2",
        {"vocab_size": 50, "n_embd": 24, "n_head": 6, "n_layer": 2, "n_positions": 64},
    ),
}
TO_MEGATRON = ("--to", "megatron", "--tp", 3, "--pp", 2, "--names", "local")


def build(kind, **changes):
    """Saves it as base/. No two tensors are alike, not even norms and biases."""
    model_type, settings = MODELS[kind]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | changes))
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained("base")
    return model


@torch.no_grad()
def assert_same_logits(folder, model):
    tokens = torch.arange(48).view(1, -1)
    torch.testing.assert_close(load_model(folder)(tokens).logits, model.eval()(tokens).logits)


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
@pytest.mark.parametrize("kind", MODELS)
def test_the_way_back_needs_only_the_args(reshard, kind, to):
    model = build(kind)
    reshard("convert", "base", "run", "--to", to, "--tp", 3, "--pp", 2, "--names", "local")
    Path("run/config.json").unlink()
    reshard("convert", "run", "back", "--to", "hf")
    assert_same_tensors(read_tensors("back"), read_tensors("base"))
    assert_same_logits("back", model)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_stacked_experts_of_a_live_model_are_taken_apart(reshard, kind):
    model = build(kind)
    live = model.state_dict()
    assert live["model.layers.1.mlp.experts.gate_up_proj"].dim() == 3
    save_checkpoint("live", live, model.config)
    for source in ("live", "base"):
        reshard("convert", source, f"{source}-run", *TO_MEGATRON, "--ep", 2)
    assert_same_tensors(reshard.merged("live-run"), reshard.merged("base-run"))
    reshard("convert", "live-run", "back", "--to", "hf")
    assert_same_tensors(read_tensors("back"), read_tensors("base"))


def test_a_sliding_window_makes_a_llama_a_mistral(reshard):
    model = build("mistral", sliding_window=5)
    reshard("convert", "base", "run", *TO_MEGATRON)
    assert args_in("run").window_size == (4, 0)
    Path("run/config.json").unlink()
    reshard("convert", "run", "back", "--to", "hf")
    assert_same_logits("back", model)


def test_distilgpt2_comes_back_bit_for_bit(reshard):
    files = ["config.json", "model.safetensors"]
    base = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    reshard("convert", base, "run", "--to", "megatron", "--tp", 2, "--pp", 2, "--names", "local")
    assert len(rank_folders("run")) == 4
    assert args_in("run").padded_vocab_size == 50432
    Path("run/config.json").unlink()
    reshard("convert", "run", "back", "--to", "hf")
    # The published file also has each layer's causal mask, which is no weight.
    weights = {k: v for k, v in read_tensors(base).items() if not k.endswith(".attn.bias")}
    assert_same_tensors(read_tensors("back"), weights)
    assert_same_logits("back", AutoModelForCausalLM.from_pretrained(base))


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("rotary_interleaved", True),
        ("activation_func_clamp_value", 7.0),
        ("softmax_scale", 0.1),
        ("rotary_percent", 0.5),
        ("rotary_seq_len_interpolation_factor", 2),
        ("position_embedding_type", "yarn"),
        ("no_rope_freq", 2),
        ("squared_relu", True),
        ("apply_residual_connection_post_layernorm", True),
        ("window_size", (4, 4)),
        ("moe_router_score_function", "sigmoid"),
        ("moe_router_pre_softmax", True),
        ("moe_router_topk_scaling_factor", 2.5),
    ],
)
def test_args_that_transformers_cannot_express_are_refused_by_name(reshard, cases, setting, value):
    set_args(cases.copy("megatron/torch_ep2_mixtral", "run"), **{setting: value})
    reshard.refuses("convert", "run", "out", "--to", "hf", saying=[setting])


@pytest.mark.parametrize(
    ("case", "setting", "value"),
    [
        ("torch_tp1_llama", "hidden_act", "gelu"),
        ("torch_tp1_llama", "rope_scaling", {"rope_type": "dynamic", "factor": 4.0}),
        ("torch_tp1_llama", "rope_scaling", LLAMA3_ROPE | {"high_freq_factor": 2.0}),
        ("torch_tp1_llama", "partial_rotary_factor", 0.5),
        ("torch_tp1_llama", "model_type", "granite"),
        ("torch_tp2_pp2_qwen2_tied", "use_sliding_window", True),
        ("torch_tp2_gpt2_adam", "activation_function", "relu"),
        ("torch_tp2_gpt2_adam", "scale_attn_by_inverse_layer_idx", True),
    ],
)
def test_a_config_that_megatron_cannot_express_is_refused_by_name(
    reshard, cases, case, setting, value
):
    config = cases.copy(f"megatron/{case}", "base", "../expected/hf") / "config.json"
    config.write_text(json.dumps(read_json(config) | {setting: value}))
    reshard.refuses("convert", "base", "out", "--to", "megatron", saying=[setting])


def test_a_base_model_of_other_settings_is_refused(reshard, cases):
    name = "megatron/torch_tp1_llama"
    set_args(cases.copy(name, "run"), rotary_base=500)
    command = ["convert", "run", "out", "--to", "hf", "--like", cases.hf(name)]
    reshard.refuses(*command, saying=["another model", "500"])


@pytest.mark.parametrize(
    ("kind", "saying"), [("mistral", "model_type"), ("llama3", "attention_bias")]
)
def test_a_config_that_would_drop_the_biases_is_refused(reshard, kind, saying):
    build("llama")
    reshard("convert", "base", "run", *TO_MEGATRON)
    Path("run/config.json").unlink()
    build(kind, rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    reshard.refuses("convert", "run", "out", "--to", "hf", "--like", "base", saying=[saying])
