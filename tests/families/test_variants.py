"""Families that are another's under other names, and what keeps a model from a family."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from checks import assert_same_tensors, read_tensors
from convert.folders import read_json
from families import models
from families.jobs import import_model
from model_parallel.megatron_runs import args_in, set_args
from recipes.megatron.layout import Layout

MTP_RUN = "modern/torch_mtp_moe"
TO_MEGATRON = ["--to", "megatron", "--names", "te"]


def write_model(folder, tensors, config_of, **settings):
    Path(folder).mkdir()
    save_file({name: one.clone() for name, one in tensors.items()}, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text(Path(config_of, "config.json").read_text())
    models.edit_config(folder, **settings)


def renamed(tensors, patterns):
    for old, new in patterns.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def assert_same_model(reshard, variant, original):
    """Both become the same run, and that becomes the variant's files again."""
    import_model(reshard, original, "want", "megatron", Layout())
    import_model(reshard, variant, "got", "megatron", Layout())
    assert reshard.json("diff", "got", "want")["equal"]
    assert vars(args_in("got")) == vars(args_in("want"))
    reshard("convert", "got", "back", "--to", "hf")
    assert_same_tensors(read_tensors("back"), read_tensors(variant))


@pytest.mark.parametrize("model_type", ["bailing_moe", "bailing_moe_v2", "sarvam_moe"])
def test_bailing_is_glm_with_its_queries_keys_and_values_end_to_end(reshard, model_type):
    models.save(
        models.Model("glm4_moe", models.DEEPSEEK | models.GROUPED | {"use_qk_norm": True}), "glm"
    )
    tensors = read_tensors("glm")
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace(".q_", f".{one}_")) for one in "qkv"]
        tensors[name.replace("q_proj", "query_key_value")] = torch.cat(parts)
    names = {"embed_tokens": "word_embeddings", "self_attn": "attention", "o_proj": "dense"}
    names |= {
        "q_norm": "query_layernorm",
        "k_norm": "key_layernorm",
        "e_score_correction": "expert",
    }
    counts = {"num_experts": 16, "num_shared_experts": 2}
    write_model("own", renamed(tensors, names), "glm", model_type=model_type, **counts)
    assert_same_model(reshard, "own", "glm")


def test_sarvam_with_latent_attention_is_deepseek(reshard):
    settings = models.MODELS["deepseek_v3"].settings | {"q_lora_rank": 0}
    models.save(models.Model("deepseek_v3", settings), "deepseek")
    counts = {"num_experts": 16, "num_shared_experts": 2}
    write_model("own", read_tensors("deepseek"), "deepseek", model_type="sarvam_mla", **counts)
    assert_same_model(reshard, "own", "deepseek")


def test_mimo_takes_the_hidden_state_before_the_embedding(reshard):
    models.save(models.Model("qwen2", {}), "qwen")
    tensors = read_tensors("qwen")
    last = {name: one for name, one in tensors.items() if ".layers.3." in name}
    step = renamed(last, {r"layers\.3": "mtp_layers.0"})
    for name in ("token_layernorm", "hidden_layernorm", "final_layernorm"):
        step[f"model.mtp_layers.0.{name}.weight"] = torch.randn(20)
    hidden, embedded = torch.randn(2, 20, 20)
    step["model.mtp_layers.0.input_proj.weight"] = torch.cat([hidden, embedded], 1)
    write_model("own", tensors | step, "qwen", model_type="mimo", num_nextn_predict_layers=1)
    import_model(reshard, "own", "run", "megatron", Layout(tp=2, pp=2))
    weights = reshard.merged("run")
    assert torch.equal(weights["mtp.layers.0.eh_proj.weight"], torch.cat([embedded, hidden], 1))
    assert torch.equal(
        weights["mtp.layers.0.enorm.weight"], step["model.mtp_layers.0.token_layernorm.weight"]
    )
    reshard("convert", "run", "back", "--to", "hf")
    assert_same_tensors(read_tensors("back"), tensors | step)

    Path("run/config.json").unlink()
    reshard.refuses("convert", "run", "out", "--to", "hf", saying=["multi-token", "--exclude"])
    reshard("convert", "run", "out", "--to", "hf", "--exclude", "*mtp.*")
    assert_same_tensors(read_tensors("out"), tensors)


def test_the_copies_that_multi_token_prediction_has_in_files_must_be_copies(reshard, cases):
    tensors = read_tensors(cases.hf(MTP_RUN))
    copies = {
        "model.layers.2.embed_tokens.weight": tensors["model.embed_tokens.weight"],
        "model.layers.2.shared_head.head.weight": tensors["lm_head.weight"],
    }
    write_model("same", tensors | copies, cases.hf(MTP_RUN))
    reshard("convert", "same", "run", *TO_MEGATRON, "--verify")
    assert reshard.json("diff", "run", cases.input(MTP_RUN))["equal"]
    write_model("other", tensors | {name: -one for name, one in copies.items()}, cases.hf(MTP_RUN))
    reshard.refuses("convert", "other", "out", *TO_MEGATRON, saying=["embed_tokens", "--exclude"])


def test_a_config_loses_the_multi_token_prediction_that_the_run_lacks(reshard, cases):
    like = ["--like", cases.hf(MTP_RUN), "--exclude", "mtp.*"]
    reshard("convert", cases.input(MTP_RUN), "out", "--to", "hf", *like)
    assert read_json("out/config.json")["num_nextn_predict_layers"] == 0


ERNIE = {
    "moe_num_experts": 6,
    "moe_k": 2,
    "moe_intermediate_size": 6,
    "head_dim": None,
    "hidden_size": 24,
}
V2_GROUPS = models.MODELS["deepseek_v2"].settings | models.GROUPED
V3 = models.MODELS["deepseek_v3"].settings


@pytest.mark.parametrize(
    ("model_type", "settings", "setting"),
    [
        ("ernie4_5_moe", ERNIE, "moe_router_score_function"),
        (
            "deepseek_v2",
            V2_GROUPS | {"topk_method": "group_limited_greedy"},
            "moe_router_group_topk",
        ),
        ("deepseek_v3", V3 | {"num_experts_per_tok": 6}, "moe_router_group_topk"),
        ("deepseek_v3", V3 | {"norm_topk_prob": False}, "moe_router_pre_softmax"),
    ],
)
def test_a_router_that_megatron_computes_otherwise_needs_consent(
    reshard, model_type, settings, setting
):
    models.save(models.Model(model_type, settings), "base")
    reshard.refuses("convert", "base", "run", *TO_MEGATRON, saying=[setting, "--ignore-setting"])
    consent = ["--ignore-setting", setting]
    assert setting in reshard("convert", "base", "run", *TO_MEGATRON, *consent, "--verify").stderr
    reshard.refuses("convert", "run", "back", "--to", "hf", "--like", "base", saying=[setting])
    reshard("convert", "run", "back", "--to", "hf", *consent)
    assert_same_tensors(read_tensors("back"), read_tensors("base"))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("deepseek_v3", {"mscale": 0.5, "mscale_all_dim": 0.0}),
        ("deepseek_v3", {"rope_type": "rope"}),
        ("deepseek_v3", {"moe_shared_expert_gate": True, "rotary_interleaved": True}),
        ("glm_moe_dsa", {"dsa_indexer_rope_interleaved": False}),
        ("glm_moe_dsa", {"dsa_indexer_scoring_relu": False}),
        ("gpt_oss", {"glu_linear_offset": 0.0}),
        ("gpt_oss", {"softmax_type": "off-by-one"}),
        ("qwen3_next", {"experimental_attention_variant": "gdn2"}),
    ],
)
def test_a_setting_that_no_family_has_is_named(reshard, name, change):
    models.save(models.MODELS[name], "base")
    reshard("convert", "base", "run", *TO_MEGATRON)
    set_args("run", **change)
    word = {"rope_type": "mscale_all_dim"}.get(
        last := list(change)[-1], last.removesuffix("_all_dim")
    )
    reshard.refuses("convert", "run", "out", "--to", "hf", saying=[word])


def test_a_setting_without_a_flag_is_pointed_out(reshard):
    models.save(models.MODELS["kimi_k2"], "base")
    assert "in code: beta_fast = 1.0" in reshard("convert", "base", "run", *TO_MEGATRON).stderr


@pytest.mark.parametrize("name", ["exaone4", "olmoe", "gemma"])
def test_a_model_that_megatrons_own_layers_cannot_run_is_pointed_out(reshard, name):
    models.save(models.MODELS[name], "base")
    assert (
        "warning: Megatron's own layers lack"
        in reshard("convert", "base", "run", *TO_MEGATRON).stderr
    )


@pytest.mark.parametrize(
    ("name", "lost", "word"),
    [
        ("deepseek_v3", "e_score", "bias"),
        ("gpt_oss", "sinks", "sinks"),
        ("qwen3", "[qk]_norm", "norms"),
    ],
)
def test_a_block_that_all_layers_have_lost_is_missed(reshard, name, lost, word):
    models.save(models.MODELS[name], "whole")
    tensors = {key: one for key, one in read_tensors("whole").items() if not re.search(lost, key)}
    write_model("base", tensors, "whole")
    for target in (TO_MEGATRON, ["--to", "torchtitan"]):
        reshard.refuses("convert", "base", "out", *target, saying=["lacks", word])


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("exaone_moe", "swiglu_limits", [0, 0, 7, 7]),
        ("exaone_moe", "sliding_windows", [3, 8, 0, 3]),
        ("nemotron_h", "time_step_limit", [0, 0.1]),
        ("glm_moe_dsa", "indexer_types", ["full", "shared"] * 2),
        ("gemma2", "hidden_activation", "gelu"),
    ],
)
def test_a_key_that_megatron_has_no_form_for_is_named(reshard, name, key, value):
    models.save(models.MODELS[name], "base")
    models.edit_config("base", **{key: value})
    reshard.refuses("convert", "base", "out", *TO_MEGATRON, saying=[key])
