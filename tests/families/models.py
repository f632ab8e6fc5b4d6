"""A tiny model of each family, as transformers builds it.

Sizes that could be mistaken for each other differ, so that a lost transpose changes a shape.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from recipes.megatron.layout import Layout

TOKENS = [[3, 41, 7, 0, 19, 28, 45, 11], [9, 9, 30, 2, 44, 17, 5, 36]]
BASE = {
    "vocab_size": 46,
    "hidden_size": 20,
    "intermediate_size": 28,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 16,
    "rope_theta": 300.0,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
ROUTED = {"num_experts_per_tok": 4, "moe_intermediate_size": 6}
QWEN = ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 10}
GROUPED = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
DEEPSEEK = ROUTED | {"n_routed_experts": 16, "n_shared_experts": 2, "first_k_dense_replace": 1}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": None,
    "q_lora_rank": 14,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 3,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
SCALED = {"rope_scaling": YARN | {"mscale": 0.8, "mscale_all_dim": 0.7}}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_conv_kernel_dim": 3,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 5,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 3,
    "partial_rotary_factor": 0.5,
}
MAMBA = {
    "num_hidden_layers": None,
    "rope_theta": None,
    "ssm_state_size": 3,
    "mamba_num_heads": 8,
    "mamba_head_dim": 5,
    "n_groups": 2,
    "chunk_size": 4,
    "time_step_min": 1e-9,
}
WINDOWS = {
    "sliding_window": 3,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention"],
}

DENSE_LAYOUTS = Layout(tp=2), Layout(pp=2, vpp=2)
EXPERT_LAYOUTS = Layout(tp=2, ep=2, etp=1), Layout(tp=2, pp=2)


@dataclass(frozen=True)
class Model:
    model_type: str
    # A setting that is None is left out.
    settings: dict
    # The degrees of a first job, and of one that goes on from it.
    layouts: tuple[Layout, Layout] = EXPERT_LAYOUTS
    # What Megatron has no flags for. See recipes/megatron/family_job.py.
    custom: dict = field(default_factory=dict)
    # Whether a run's own args lead to this family, and not to an earlier one of the same form.
    is_recognised: bool = True


MODELS = {
    "llama": Model("llama", {"attention_bias": True, "mlp_bias": True}, DENSE_LAYOUTS),
    "mistral": Model("mistral", {"sliding_window": 3}, DENSE_LAYOUTS),
    "mixtral": Model("mixtral", {"num_local_experts": 6}),
    "qwen2": Model("qwen2", {}, DENSE_LAYOUTS),
    "qwen3_moe": Model("qwen3_moe", QWEN | {"decoder_sparse_step": 2}),
    "deepseek_v2": Model("deepseek_v2", DEEPSEEK | LATENT | SCALED | {"q_lora_rank": 0}),
    "deepseek_v3": Model("deepseek_v3", DEEPSEEK | GROUPED | LATENT | SCALED),
    "kimi_k2": Model(
        "kimi_k2",
        DEEPSEEK
        | LATENT
        | {"n_group": 1, "topk_group": 1}
        | {"rope_scaling": SCALED["rope_scaling"] | {"beta_fast": 1.0}},
        custom={"config": {"beta_fast": 1.0}},
        is_recognised=False,
    ),
    "glm4_moe": Model(
        "glm4_moe", DEEPSEEK | GROUPED | {"attention_bias": True, "use_qk_norm": True}
    ),
    "glm4_moe_lite": Model("glm4_moe_lite", DEEPSEEK | LATENT, is_recognised=False),
    "glm_moe_dsa": Model(
        "glm_moe_dsa",
        DEEPSEEK | LATENT | {"index_n_heads": 6, "index_head_dim": 12, "index_topk": 5},
        (Layout(ep=2), Layout(pp=2)),
        {"config": {"dsa_indexer_rotate_activation": False}},
    ),
    "qwen2_moe": Model("qwen2_moe", QWEN | {"mlp_only_layers": [2]}),
    "qwen3_next": Model("qwen3_next", QWEN | DELTA),
    "qwen3_5_text": Model("qwen3_5_text", DELTA | {"tie_word_embeddings": True}, DENSE_LAYOUTS),
    "qwen3_5_moe_text": Model("qwen3_5_moe_text", QWEN | DELTA, is_recognised=False),
    "qwen3": Model("qwen3", {"rope_scaling": YARN}, DENSE_LAYOUTS),
    "gpt_oss": Model(
        "gpt_oss",
        WINDOWS
        | {"num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 0.8}
        | {"rope_scaling": YARN | {"truncate": False}},
        # Megatron does not cut experts that have a bias.
        (Layout(tp=2, ep=2, etp=1), Layout(pp=2)),
    ),
    "nemotron": Model("nemotron", {}, DENSE_LAYOUTS),
    "nemotron_h": Model(
        "nemotron_h",
        MAMBA | {"hybrid_override_pattern": "M-*M"},
        (Layout(tp=2), Layout(pp=2, vpp=2)),
    ),
    "nemotron_h_moe": Model(
        "nemotron_h",
        MAMBA
        | DEEPSEEK
        | GROUPED
        | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 10}
        | {"moe_latent_size": 12},
    ),
    "olmoe": Model(
        "olmoe",
        {"num_experts": 6, "num_experts_per_tok": 2, "hidden_size": 24, "head_dim": None},
        custom={"wide_norms": True},
    ),
    "minimax_m2": Model(
        "minimax_m2",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "rotary_dim": 4},
        custom={"wide_norms": True},
    ),
    "hy_v3": Model("hy_v3", ROUTED | {"num_experts": 8}, is_recognised=False),
    "exaone4": Model("exaone4", WINDOWS, DENSE_LAYOUTS, {"post_norms": True, "no_pre_norms": True}),
    "exaone_moe": Model("exaone_moe", ROUTED | GROUPED | WINDOWS | {"num_experts": 16}),
    "gemma": Model(
        "gemma", {"tie_word_embeddings": True}, DENSE_LAYOUTS, {"gemma": True}, is_recognised=False
    ),
    "gemma2": Model(
        "gemma2",
        WINDOWS
        | {"query_pre_attn_scalar": 25, "attn_logit_softcapping": 2.0}
        | {"final_logit_softcapping": 0},
        DENSE_LAYOUTS,
        {"gemma": True, "post_norms": True, "config": {"softmax_scale": 0.2}},
        is_recognised=False,
    ),
}
# Kimi K2 has DeepSeek-V3's code under a name of its own.
BUILT_AS = {"kimi_k2": "deepseek_v3"}


def config_for(model_type, settings):
    """A setting of 0 stands for None in the config."""
    given = {key: value for key, value in (BASE | settings).items() if value is not None}
    fields = {
        key: None if type(value) is int and not value else value for key, value in given.items()
    }
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    return transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(fields)), **tokens)


def with_random_weights(model):
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(0.3 * torch.randn(tensor.shape) + ("norm" in name))
    return model.eval()


def build(model):
    config = config_for(BUILT_AS.get(model.model_type, model.model_type), model.settings)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return with_random_weights(transformers.AutoModelForCausalLM.from_config(config, **eager))


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save(model, folder):
    """Returns the live model."""
    live = build(model)
    live.save_pretrained(folder)
    edit_config(folder, model_type=model.model_type)
    return live


def load(folder, loader=transformers.AutoModelForCausalLM):
    model_type = json.loads(Path(folder, "config.json").read_text())["model_type"]
    if model_type in BUILT_AS:
        edit_config(folder, model_type=BUILT_AS[model_type])
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    live, report = loader.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **eager
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return live


@torch.no_grad()
def logits_of(live):
    return live(torch.tensor(TOKENS), use_cache=False).logits
