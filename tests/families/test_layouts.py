"""Megatron-Bridge, Megatron-FSDP and heads other than a vocabulary."""

from pathlib import Path

import pytest
import torch
import transformers
import yaml

from checks import assert_same_tensors, read_tensors, without_steps
from convert.folders import read_json
from families import models
from families.jobs import LOGITS, assert_close, import_model, run_job
from model_parallel.megatron_runs import TRACKER
from recipes.megatron.layout import Layout

WITH_OPTIMIZER = "megatron/dist021_tp2_without_args"


def run_config_in(run):
    (file,) = Path(run).glob("*/run_config.yaml")
    return yaml.safe_load(file.read_text())


def without_args(run):
    """Leaves a save as Bridge itself writes it, with only run_config.yaml to describe it."""
    (file,) = Path(run).glob("*/common.pt")
    state = torch.load(file, weights_only=False)
    del state["args"]
    torch.save(state, file)


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next", "gpt_oss", "nemotron_h_moe"])
def test_the_run_config_for_bridge_describes_the_model(reshard, name):
    live = models.save(models.MODELS[name], "base")
    reshard("convert", "base", "run", "--to", "megatron-bridge", "--tp", 2, "--pp", 2, "--verify")
    assert Path("run", TRACKER).read_text() == "0"
    assert torch.load("run/latest_train_state.pt")["step"] == 0
    config = run_config_in("run")
    assert config["model"]["_target_"].startswith("megatron.bridge.models.")
    assert config["model"]["tensor_model_parallel_size"] == 2
    assert type(config["model"]["layernorm_epsilon"]) is float
    assert not config["checkpoint"]["save_optim"]

    without_args("run")
    Path("run/config.json").unlink()
    reshard("convert", "run", "back", "--to", "hf")
    assert_close(models.logits_of(models.load("back")), models.logits_of(live))


def test_a_run_keeps_its_run_config_and_its_counters_on_other_ranks(reshard, cases):
    source = cases.input(WITH_OPTIMIZER)
    reshard("convert", source, "out", "--to", "megatron-bridge", "--tp", 1, "--pp", 2, "--verify")
    old, new = run_config_in(source), run_config_in("out")
    assert new["optimizer"] == old["optimizer"]
    assert new["checkpoint"]["save_optim"] and not new["checkpoint"]["save_rng"]
    assert new["model"]["transformer"]["pipeline_model_parallel_size"] == 2
    was, now = (torch.load(Path(run, "iter_0000002/train_state.pt")) for run in (source, "out"))
    assert all(now[key] == was[key] for key in ("step", "consumed_train_samples"))


def test_gemma_3_of_bridge_has_two_bases_and_scales_one(reshard):
    rope = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
    window = {"sliding_window": 3, "sliding_window_pattern": 2, "query_pre_attn_scalar": 25}
    live = models.save(models.Model("gemma3_text", rope | window), "base")
    reshard("convert", "base", "run", "--to", "megatron-bridge")
    config = run_config_in("run")
    assert "_target_" not in config["model"]
    config["model"] |= {
        "_target_": "megatron.bridge.models.gemma.gemma3_provider.Gemma3ModelProvider",
        "rotary_base": [50, 300],
        "rope_scaling_factor": 8.0,
        "window_size": 3,
        "interleaved_attn_pattern": [1, 1],
        "window_attn_skip_freq": None,
    }
    Path("run/iter_0000000/run_config.yaml").write_text(yaml.safe_dump(config))
    without_args("run")
    Path("run/config.json").unlink()
    reshard("convert", "run", "back", "--to", "hf")
    assert_close(models.logits_of(models.load("back")), models.logits_of(live))


def test_zero_centred_norms_become_those_of_a_llama(reshard, cases):
    reshard("convert", cases.input("modern/bridge_1p"), "out", "--to", "hf", "--verify")
    probe = cases.expected("modern/bridge_1p", "logits")
    assert_close(models.load("out")(probe["tokens"]).logits, probe["logits"])


def test_a_norm_that_gains_1_is_exact_in_a_narrow_model(reshard):
    live = models.build(models.MODELS["qwen3_next"]).bfloat16()
    live.save_pretrained("base")
    import_model(reshard, "base", "run", "megatron", Layout())
    name = "decoder.layers.0.self_attention.out_norm.weight"
    want = live.model.layers[0].linear_attn.norm.weight.float() - 1
    assert torch.equal(reshard.merged("run")[name], want)


@pytest.mark.parametrize("more", ["--apply-layernorm-1p", "--hybrid-layer-pattern 'G-*-G-*-'"])
def test_a_save_of_the_job_tells_how_it_keeps_norms_and_layers(reshard, megatron, more):
    is_hybrid = "hybrid" in more
    live = models.save(models.MODELS["qwen3_5_text" if is_hybrid else "qwen3"], "base")
    flags = f"{import_model(reshard, 'base', 'plain', 'megatron-dist', Layout())} {more}"
    if is_hybrid:
        flags = flags.replace("--num-layers 4", "--num-layers 8")
        flags = flags.replace("--experimental-attention-variant gated_delta_net", "")
    run_job(megatron, f"{flags} --no-save-optim", Layout(), {}, ("save", "job", "torch_dist"))
    reshard("convert", "base", "run", "--to", "megatron-dist", "--like", "job", "--verify")
    (logits,) = run_job(megatron, flags, Layout(), {}, ("load", "run"), LOGITS)
    assert_close(logits, models.logits_of(live))


def test_megatron_fsdp_is_exported_as_any_other_run(reshard, cases):
    source = cases.input("modern/fsdp_dtensor")
    reshard("convert", source, "run", "--to", "megatron", "--names", "local", "--verify")
    reshard("convert", "run", "want", "--to", "hf")
    reshard("convert", source, "out", "--to", "hf", "--verify")
    assert_same_tensors(read_tensors("out"), read_tensors("want"))


def test_a_critic_becomes_a_classifier_of_tokens_and_back(reshard, cases):
    case = "modern/torch_value_head_tp2"
    reshard("convert", cases.input(case), "critic", "--to", "hf", "--verify")
    assert read_json("critic/config.json")["architectures"] == ["LlamaForTokenClassification"]
    head = models.load("critic", transformers.AutoModelForTokenClassification).score
    want = cases.expected(case)
    assert torch.equal(head.weight, want["output_layer.weight"].float())
    assert torch.equal(head.bias, want["output_layer.bias"].float())
    reshard("convert", "critic", "run", "--to", "megatron", "--names", "local", "--tp", 2)
    assert reshard.json("diff", "run", cases.input(case))["equal"]


@pytest.mark.parametrize(
    ("case", "part"),
    [
        *((case, "model") for case in ("fsdp_dtensor", "ms_gpt_moe", "ms_gpt_moe_2022")),
        *(("dist_buckets_without_args", part) for part in ("master", "optimizer")),
    ],
)
def test_a_merge_gives_the_live_tensors(reshard, cases, case, part):
    merged = reshard.merged(cases.input(f"modern/{case}"), "--part", part)
    assert_same_tensors(
        without_steps(merged), without_steps(cases.expected(f"modern/{case}", part))
    )


def test_newer_releases_of_bridge_name_the_activation(reshard):
    live = models.save(models.MODELS["nemotron_h"], "base")
    reshard("convert", "base", "run", "--to", "megatron-bridge")
    config = run_config_in("run")
    inner = config["model"] | {"activation_func": "squared_relu"}
    config["model"] = {key: inner[key] for key in ("_target_", "hybrid_layer_pattern")}
    config["model"]["transformer"] = inner
    Path("run/iter_0000000/run_config.yaml").write_text(yaml.safe_dump(config))
    without_args("run")
    reshard("convert", "run", "back", "--to", "hf")
    assert_close(models.logits_of(models.load("back")), models.logits_of(live))
    reshard("convert", "run", "staged", "--to", "megatron-bridge", "--pp", 2)
    model = run_config_in("staged")["model"]
    assert model["hybrid_layer_pattern"] == model["transformer"]["hybrid_layer_pattern"] == "M-|*M"


def test_the_run_config_of_another_model_is_not_taken(reshard):
    models.save(models.Model("qwen3", {"rope_theta": 1e4}), "other")
    reshard("convert", "other", "job", "--to", "megatron-bridge")
    without_args("job")
    models.save(models.Model("qwen3", {}), "base")
    command = ["convert", "base", "out", "--to", "megatron-bridge", "--like", "job"]
    reshard.refuses(*command, saying=["another model", "rotary_base"])


def test_a_run_without_its_multi_token_prediction_says_so(reshard, cases):
    options = ["--to", "megatron-bridge", "--exclude", "mtp.*"]
    reshard("convert", cases.input("modern/torch_mtp_moe"), "out", *options)
    assert not run_config_in("out")["model"].get("mtp_num_layers")


def test_a_run_with_a_config_beside_it_is_still_a_save_of_the_job(reshard):
    models.save(models.MODELS["qwen3"], "base")
    import_model(reshard, "base", "job", "megatron", Layout())
    reshard("convert", "base", "out", "--to", "megatron", "--like", "job")
    assert reshard.merged("out").keys() == reshard.merged("job").keys()
