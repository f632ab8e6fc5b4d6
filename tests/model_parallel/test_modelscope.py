"""Reading and writing ModelScope's rank files with the command."""

import shutil
from pathlib import Path

import pytest
import torch

from checks import assert_same_tensors, names_in, read_file
from model_parallel.tensor_ranks import (
    GLM_CUTS,
    UPSTREAM,
    assert_ranks,
    cut,
    glm_weights,
    rank_files,
    rank_name,
    read_json,
    save_ranks,
    saved_ranks,
    update_json,
    upstream_ranks,
    write_json,
)

GPT3 = "megatron/ms_gpt3_tp4_module_fp16"
PLUG = "megatron/ms_plug_tp4_strided"
TRACKER = "latest_checkpointed_iteration.txt"


def degrees(ranks):
    keys = ["world_size", "tensor_model_parallel_size", "checkpoint_tensor_model_parallel_size"]
    return dict.fromkeys(keys, ranks)


@pytest.mark.parametrize(("case", "ranks"), UPSTREAM)
def test_gpt3_equals_what_modelscope_makes_of_it(reshard, cases, case, ranks):
    reshard("convert", cases.input(f"megatron/{case}"), "out", "--to", "modelscope", "--tp", ranks)
    assert_ranks("out", upstream_ranks(cases, case, ranks))


@pytest.mark.parametrize(
    "case",
    ["ms_glm_tp2_strided", "ms_glm_tp2_relative", "ms_glm_tp4_trainer", "ms_plug_tp4_strided"],
)
def test_splitting_the_whole_model_gives_what_the_real_ranks_held(reshard, cases, case):
    want = saved_ranks(cases.input(f"megatron/{case}"))
    save_ranks("whole", [cases.expected(f"megatron/{case}")])
    reshard("convert", "whole", "out", "--tp", len(want))
    assert_ranks("out", want)


@pytest.mark.parametrize(("before", "after"), [(1, 3), (2, 3), (3, 2), (6, 1)])
def test_a_degree_need_not_be_a_power_of_two(reshard, before, after):
    weights = glm_weights()
    save_ranks("in", cut(weights, GLM_CUTS, before))
    reshard("convert", "in", "out", "--tp", after)
    assert_ranks("out", cut(weights, GLM_CUTS, after))


@pytest.mark.parametrize("ranks", [1, 2])
def test_tied_names_stay_tied(reshard, cases, ranks):
    reshard("convert", cases.input(PLUG), "out", "--tp", ranks)
    states = saved_ranks("out")
    assert len(states) == ranks
    for state in states:
        embedding = state["bert.embeddings.word_embeddings.weight"]
        assert state["cls.predictions.decoder_weight"].data_ptr() == embedding.data_ptr()


def test_the_recorded_degrees_are_brought_up_to_date(reshard, cases):
    source = cases.copy(GPT3, "in")
    update_json(
        source / "configuration.json",
        model={"type": "gpt3", "world_size": 4, "model_parallel_size": 4},
        megatron=degrees(4) | {"seed": 7},
    )
    reshard("convert", source, "out", "--tp", 2)

    assert names_in("out") == ["config.json", "configuration.json", "model"]
    assert Path("out/config.json").read_bytes() == (source / "config.json").read_bytes()
    assert read_json("out/configuration.json") == read_json(source / "configuration.json") | {
        "model": {"type": "gpt3", "world_size": 2, "model_parallel_size": 2},
        "megatron": degrees(2) | {"seed": 7},
    }
    fields = torch.load(rank_files(source)[0], map_location="cpu") | {"module": None}
    for rank in range(2):
        written = read_file(f"out/model/{rank_name(rank)}")
        assert written | {"module": None} == fields | {"mp_world_size": 2}


def test_a_new_megatron_section_has_the_defaults_that_it_displaces(reshard, cases):
    reshard("convert", cases.input("megatron/ms_glm_tp2_strided"), "out", "--tp", 1)
    section = read_json("out/configuration.json")["megatron"]
    assert section == degrees(1) | {"version": "v1", "seed": 1234}


def test_the_trainers_form_is_kept_without_its_rng_state(reshard, cases):
    case = "megatron/ms_glm_tp4_trainer"
    result = reshard("convert", cases.input(case), "out", "--tp", 2)
    assert "np_rng_state" in result.stderr
    assert names_in("out") == ["2", TRACKER]
    assert Path("out", TRACKER).read_text() == "2"
    root = read_file(f"out/2/{rank_name(1)}")
    assert (sorted(root), root["iteration"]) == (["iteration", "module"], 2)
    assert_ranks("out", cut(cases.expected(case), GLM_CUTS, 2))


def test_fields_that_modelscope_could_not_load_are_left_out(reshard):
    weights = glm_weights()
    save_ranks("in", [weights], args=Path("x"), keyed={Path("x"): 1}, held={Path("x")}, epoch=3)
    reshard("convert", "in", "out", "--tp", 2)
    assert sorted(read_file(f"out/{rank_name(0)}")) == ["epoch", "module"]


def test_an_optimizer_without_names_must_be_left_out_by_the_user(reshard):
    weights = glm_weights()
    optimizer = {"state": {0: {"exp_avg": torch.zeros(3)}}}
    save_ranks("in", cut(weights, GLM_CUTS, 2), optimizer=optimizer)
    reshard.refuses("convert", "in", "out", "--tp", 1, saying=["--no-optimizer"])
    reshard("convert", "in", "out", "--tp", 1, "--no-optimizer")
    assert_ranks("out", [weights])
    assert_same_tensors(reshard.merged("in"), weights)


def test_without_options_the_format_and_the_degree_stay(reshard, cases):
    reshard("convert", cases.input(PLUG), "out")
    assert_ranks("out/model", saved_ranks(cases.input(PLUG)))


def test_a_plain_state_dict_is_cut_into_a_model_folder(reshard):
    weights = glm_weights()
    torch.save(weights, "whole.pt")
    reshard("convert", "whole.pt", "out", "--to", "modelscope", "--tp", 2)
    assert_ranks("out/model", cut(weights, GLM_CUTS, 2))


def test_an_order_of_qkv_rows_that_would_be_lost_is_refused(reshard, cases):
    source = cases.input("megatron/legacy_tp2_pp2_gpt2")
    reshard("convert", source, "told_by_names", "--to", "modelscope", "--tp", 2)
    assert_same_tensors(reshard.merged("told_by_names"), reshard.merged(source))
    source = cases.input("megatron/legacy_v0_tp2_gpt2")
    reshard.refuses("convert", source, "out", "--to", "modelscope", saying=["checkpoint_version 0"])


def test_a_degree_that_does_not_divide_is_refused_with_those_that_do(reshard, cases):
    save_ranks("in", [glm_weights()])
    reshard.refuses(
        "convert", "in", "out", "--tp", 4, saying=["word_embeddings.weight", "be 1, 2, 3, 6\n"]
    )
    # Eight divides every shape, but not the heads.
    source = cases.input("megatron/ms_gpt3_tp1")
    reshard.refuses("convert", source, "out", "--tp", 8, saying=["4 attention heads", "1, 2, 4\n"])


def expert_file(expert, rank):
    return f"layer_0_expert_{expert}_mp_rank_{rank:02}_model_states.pt"


@pytest.mark.parametrize("case", ["modern/ms_gpt_moe", "modern/ms_gpt_moe_2022"])
def test_a_gpt_moe_is_merged_and_split_into_the_files_that_it_had(reshard, cases, case):
    source = cases.input(case)
    reshard("convert", source, "one", "--tp", 1, "--verify")
    reshard("convert", "one", "two", "--tp", 2, "--verify")
    files = sorted(file.relative_to(source) for file in source.rglob("*.pt"))
    assert sorted(file.relative_to("two") for file in Path("two").rglob("*.pt")) == files
    for file in files:
        torch.testing.assert_close(
            torch.load("two" / file), torch.load(source / file), rtol=0, atol=0
        )


def test_the_config_says_whether_tensor_ranks_cut_the_experts(reshard, cases):
    case = "modern/ms_gpt_moe"
    reshard("convert", cases.input(case), "one", "--tp", 1)
    write_json("one/config.json", {"enable_expert_tensor_parallelism": True})
    reshard("convert", "one", "two", "--tp", 2)
    whole = cases.expected(case)
    for name, tensor in torch.load(f"two/model/{expert_file(1, 1)}").items():
        axis = 0 if "h_to_4h" in name else 1 if name.endswith("weight") else None
        assert torch.equal(tensor, whole[name] if axis is None else whole[name].chunk(2, axis)[1])
    Path("two/config.json").unlink()
    assert reshard.json("diff", "two", cases.input(case))["equal"]


@pytest.mark.parametrize("path", ["in", "in/model"])
def test_a_lost_or_misplaced_expert_is_named(reshard, cases, path):
    model = cases.copy("modern/ms_gpt_moe", "in") / "model"
    (model / expert_file(1, 1)).unlink()
    reshard.refuses("merge", path, "out", saying=[expert_file(1, 1)])
    (model / expert_file(1, 1)).write_bytes((model / expert_file(0, 1)).read_bytes())
    reshard.refuses("merge", path, "out", saying=[expert_file(1, 1)])


@pytest.mark.parametrize("kept", [1, 2, 3])
def test_the_shapes_tell_that_the_last_ranks_are_missing(reshard, kept):
    save_ranks("in", cut(glm_weights(), GLM_CUTS, 6)[:kept])
    reshard.refuses("merge", "in", "out", saying=[rank_name(kept)])


@pytest.mark.parametrize("stale", [1, 4])
def test_the_shapes_beat_a_stale_configuration(reshard, cases, stale):
    case = "megatron/ms_gpt3_tp2"
    cases.copy(case, "in/model")
    write_json("in/configuration.json", {"megatron": degrees(stale)})
    assert_same_tensors(reshard.merged("in"), cases.expected(case))


def test_a_stale_configuration_does_not_hide_missing_ranks(reshard, cases):
    source = cases.copy(GPT3, "in")
    update_json(source / "configuration.json", megatron=degrees(2))
    for path in rank_files(source)[2:]:
        path.unlink()
    reshard.refuses("merge", source, "out", saying=[rank_name(2)])


def test_a_file_left_over_from_a_higher_degree_is_refused(reshard, cases):
    source = cases.copy("megatron/ms_gpt3_tp2", "in")
    shutil.copy(source / rank_name(1), source / rank_name(2))
    reshard.refuses("merge", source, "out", saying=[rank_name(2)])


def test_ranks_of_different_steps_are_refused(reshard):
    states = cut(glm_weights(), GLM_CUTS, 2)
    save_ranks("in", states, global_steps=5)
    save_ranks("in", states[:1], global_steps=6)
    reshard.refuses("merge", "in", "out", saying=[rank_name(1), "global_steps"])


def test_a_tensor_that_one_rank_lacks_is_refused(reshard):
    states = cut(glm_weights(), GLM_CUTS, 2)
    del states[1]["word_embeddings.weight"]
    save_ranks("in", states)
    reshard.refuses("merge", "in", "out", saying=["word_embeddings.weight", "1 of 2"])
