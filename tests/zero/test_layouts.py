"""Layouts of newer releases, and of code that needs a GPU. The latter are edited CPU saves."""

import json
from pathlib import Path

import pytest
import torch

from checks import assert_same_tensors, without_steps
from zero.saved import MODEL_FILES, OPTIMIZER_FILES, edit, model_file, set_zero_config, zero_states

ZERO2 = "deepspeed/zero2-dp2-cpu-adam"
ZERO3 = "deepspeed/zero3-dp4-bf16"
FLOAT32 = "deepspeed/zero3-dp2-float32-kept"
SUB_GROUPS = "deepspeed/zero3-dp3-fp16-subgroups"


def write_config(**config: object) -> str:
    Path("job.json").write_text(json.dumps({"bf16": {"enabled": True}} | config))
    return "job.json"


def flat_names(folder: Path | str) -> list[list[str]]:
    return [list(shapes) for shapes in model_file(folder)["param_shapes"]]


def test_gaps_that_are_all_zero_stay_so(reshard, cases):
    reshard("convert", cases.input(ZERO2), "out", "--dp", 3)
    want = [[0] * len(names) for names in flat_names("out")]
    assert [state["param_alignment_paddings"] for state in zero_states("out")] == [want] * 3


def test_a_source_without_gaps_gets_no_list_of_them(reshard, cases):
    reshard("convert", cases.input("deepspeed/zero2-dp4-bf16"), "out", "--dp", 1)
    assert "param_alignment_paddings" not in zero_states("out")[0]


@pytest.mark.parametrize(
    "zero", [{"stage": 2}, {"stage": 3, "offload_param": {"device": "cpu"}}], ids=str
)
def test_float32_parameters_rejoin_the_others_where_the_job_casts_them(reshard, cases, zero):
    reshard("convert", cases.input(FLOAT32), "out", "--like", write_config(zero_optimization=zero))
    in_order = list(model_file("out")["module"])
    assert flat_names("out") == [
        [name for name in in_order if ("bias" in name or "norm" in name) == is_second]
        for is_second in (False, True)
    ]


def test_a_config_names_the_parameters_that_stay_in_float32(reshard, cases):
    job = write_config(
        zero_optimization={"stage": 3}, data_types={"keep_in_fp32_modules": ["blocks*up.w"]}
    )
    reshard("convert", cases.input(ZERO2), "out", "--like", job, "--verify")
    name = "blocks.0.up.weight"
    assert flat_names("out")[1] == [name]
    assert torch.equal(reshard.merged("out")[name], cases.expected(ZERO2, "master")[name])


def test_a_float32_parameter_in_a_group_of_another_order_needs_like(reshard, cases):
    def reverse_model(saved: dict) -> None:
        saved["module"] = dict(reversed(saved["module"].items()))

    edit(cases.copy(FLOAT32, "in"), MODEL_FILES, reverse_model)
    reshard.refuses("convert", "in", "out", "--zero-stage", 2, saying=["up.bias", "--like"])
    reshard("convert", "in", "out", "--dp", 3, "--verify")


def test_mics_has_only_the_files_of_one_shard_group(reshard, cases):
    edit(cases.copy(ZERO3, "in"), MODEL_FILES, lambda saved: saved.update(dp_world_size=8))
    set_zero_config("in", mics_shard_size=4)
    assert_same_tensors(reshard.merged("in"), cases.expected(ZERO3))
    assert "mics_shard_size" in reshard("convert", "in", "out", "--verify").stderr
    assert [state["partition_count"] for state in zero_states("out")] == [8] * 8
    reshard.refuses("convert", "out", "again", "--like", "in", saying=["MiCS"])


def test_a_lost_file_of_a_sequence_rank_is_named(reshard, cases):
    name = "bf16_zero_pp_rank_3_mp_rank_01_optim_states.pt"
    next(cases.copy("deepspeed/old-0.19-zero3-dp4-ulysses", "in").rglob(name)).unlink()
    reshard.refuses("merge", "in", "out", saying=[name])


def test_twin_flow_keeps_the_moments_that_were_saved(reshard, cases):
    set_zero_config(cases.copy(SUB_GROUPS, "in"), offload_optimizer={"device": "cpu", "ratio": 0.8})
    edit(
        "in",
        OPTIMIZER_FILES,
        lambda saved: saved["optimizer_state_dict"]["optimizer_state_dict"]["state"].pop(0),
    )
    lost = flat_names("in")[0]
    reshard.refuses("convert", "in", "out", "--zero-stage", 2, saying=["Twin-Flow", *lost])
    want = cases.expected(SUB_GROUPS, "optimizer")
    want = {name: want[name] for name in want if name[6:].rpartition(".")[0] not in lost}
    for target in ("deepspeed", "fsdp-full"):
        assert "Twin-Flow" in reshard("convert", "in", target, "--to", target, "--quiet").stderr
        assert_same_tensors(without_steps(reshard.merged(target, "--part", "optimizer")), want)


def test_frozen_codes_without_their_scales_are_refused(reshard, cases):
    def quantize(saved: dict) -> None:
        pieces = saved["frozen_param_fragments"]
        pieces["blocks.0.down.weight"] = (pieces["blocks.0.down.weight"] * 100).to(torch.int8)

    edit(cases.copy(ZERO3, "in"), MODEL_FILES, quantize)
    set_zero_config("in", zero_quantized_nontrainable_weights=True)
    for verb in ("merge", "convert"):
        reshard.refuses(verb, "in", "out", saying=["blocks.0.down.weight", "scales", "--exclude"])
    want = cases.expected(ZERO3)
    del want["blocks.0.down.weight"]
    assert_same_tensors(reshard.merged("in", "--exclude", "blocks.0.down.weight"), want)


def test_zenflows_transposed_state_is_neither_read_nor_written(reshard, cases):
    set_zero_config(cases.copy(ZERO2, "in"), zenflow={})
    reshard.refuses("merge", "in", "out", "--part", "master", saying=["ZenFlow"])
    reshard.refuses("convert", "in", "out", "--to", "dcp", saying=["ZenFlow"])
    job = write_config(zero_optimization={"stage": 2, "zenflow": {}})
    reshard.refuses("convert", cases.input(ZERO2), "out", "--like", job, saying=["ZenFlow"])
    reshard("convert", "in", "out", "--no-optimizer")
    assert_same_tensors(reshard.merged("out"), cases.expected(ZERO2))


def test_muons_state_is_not_cut_for_stage_2(reshard, cases):
    def use_muon(saved: dict) -> None:
        saved["optimizer_state_dict"]["optimizer_state_dict"]["param_groups"][0]["use_muon"] = True

    edit(cases.copy(ZERO3, "in"), OPTIMIZER_FILES, use_muon)
    reshard.refuses("convert", "in", "out", "--zero-stage", 2, saying=["Muon"])


@pytest.mark.parametrize(("case", "changes"), [(ZERO2, "--round-robin"), (ZERO3, "--no-optimizer")])
def test_an_unknown_key_is_refused_when_the_layout_changes(reshard, cases, case, changes):
    edit(
        cases.copy(case, "in"),
        "*rank_1_" + OPTIMIZER_FILES,
        lambda saved: saved["optimizer_state_dict"].update(bucket_order=[1, 0]),
    )
    saying = ["zero_pp_rank_1", "bucket_order"]
    for args in (["--dp", 3], ["--zero-stage", 1], ["--to", "dcp"], [changes]):
        reshard.refuses("convert", "in", "out", *args, saying=saying)
    reshard.refuses("merge", "in", "out", "--part", "master", saying=saying)
    reshard("inspect", "in")
    reshard("convert", "in", "out", "--verify")
    assert [state.get("bucket_order") for state in zero_states("out")][:2] == [None, [1, 0]]


def test_an_unknown_key_that_describes_no_layout_is_carried(reshard, cases):
    harmless = {"last_norm": 0.25, "is_interleaved": False, "order": []}
    edit(
        cases.copy(ZERO2, "in"),
        OPTIMIZER_FILES,
        lambda saved: saved["optimizer_state_dict"].update(harmless),
    )
    reshard("convert", "in", "out", "--dp", 3)
    assert [{key: state[key] for key in harmless} for state in zero_states("out")] == [harmless] * 3


@pytest.mark.parametrize(
    ("model_type", "name", "sub_groups"),
    [
        ("kimi_linear", "dt_bias", 2),
        ("inkling2_text", "mlp.gate.weight", 2),
        ("mamba", "dt_bias", 1),
    ],
)
def test_the_type_of_model_tells_what_stage_3_keeps_in_float32(
    reshard, model_type, name, sub_groups
):
    weights = {"a.weight": torch.ones(4, 2), f"b.{name}": torch.ones(4)}
    Path("run").mkdir()
    torch.save(weights, "run/pytorch_model.bin")
    Path("run/config.json").write_text(json.dumps({"model_type": model_type}))
    reshard("convert", "run", "out", "--to", "deepspeed", "--zero-stage", 3, "--dtype", "bf16")
    assert len(zero_states("out")[0]["fp32_flat_groups"]) == sub_groups
