"""What convert writes beside a Megatron run's weights, and which of a run's saves it reads."""

import shutil
from pathlib import Path

import pytest
import torch

from checks import assert_same_tensors, names_in
from model_parallel.megatron_runs import (
    TRACKER,
    args_in,
    edit_ranks,
    rank_files,
    rank_folders,
    read_rank,
    set_args,
    without_padding,
)

LLAMA = "megatron/torch_tp1_llama"
TIED = "megatron/torch_tp2_pp2_qwen2_tied"
EMBEDDING = "embedding.word_embeddings.weight"


def test_args_and_tracker_describe_the_new_ranks(reshard, cases):
    reshard("convert", cases.input(LLAMA), "out", "--tp", 4, "--pp", 2, "--vpp", 2)
    assert Path("out", TRACKER).read_text() == "2"
    assert names_in("out") == ["iter_0000002", TRACKER]
    assert rank_folders("out") == [f"mp_rank_0{t}_00{p}" for t in range(4) for p in range(2)]
    new = {
        "tensor_model_parallel_size": 4,
        "pipeline_model_parallel_size": 2,
        "virtual_pipeline_model_parallel_size": 2,
        "num_layers_per_virtual_pipeline_stage": 1,
        "world_size": 8,
        "padded_vocab_size": 64,
    }
    kept = {key: getattr(args_in(cases.input(LLAMA)), key) for key in ("vocab_size", "lr", "seed")}
    for state in map(read_rank, rank_files("out")):
        assert {key: getattr(state["args"], key) for key in new | kept} == new | kept
        assert (state["iteration"], state["checkpoint_version"]) == (2, 3.0)
        assert {"model", "model0", "model1"} & state.keys() == {"model0", "model1"}


def test_args_forget_uneven_stages_that_are_gone(reshard, cases):
    reshard("convert", cases.input("megatron/torch_pp3_uneven"), "out", "--pp", 2)
    args = args_in("out")
    assert args.decoder_first_pipeline_num_layers is args.decoder_last_pipeline_num_layers is None


@pytest.mark.parametrize(
    ("options", "rows"),
    [(["--tp", 1], 56), (["--tp", 4], 64), (["--tp", 2, "--vocab-multiple", 128], 256)],
)
def test_the_vocabulary_is_padded_for_the_new_degree(reshard, cases, options, rows):
    reshard("convert", cases.input(TIED), "out", *options)
    got = reshard.merged("out")
    assert len(got[EMBEDDING]) == args_in("out").padded_vocab_size == rows
    assert_same_tensors(without_padding(got), without_padding(cases.expected(TIED)))


def test_an_unrecorded_vocabulary_keeps_its_rows_until_its_size_is_given(reshard, cases):
    source = cases.input("megatron/torch_tp4_swiglu_bias")
    assert "--vocab-size" in reshard("convert", source, "kept", "--tp", 1).stderr
    reshard("convert", source, "cut", "--tp", 1, "--vocab-size", 70)
    assert [len(reshard.merged(out)[EMBEDDING]) for out in ("kept", "cut")] == [96, 72]


def test_the_last_stage_repeats_a_tied_embedding(reshard, cases):
    reshard("convert", cases.input(TIED), "four", "--tp", 1, "--pp", 4)
    first, *middle, last = (read_rank(file)["model"] for file in rank_files("four"))
    assert torch.equal(last["output_layer.weight"], first[EMBEDDING])
    assert not [stage for stage in (first, *middle) if "output_layer.weight" in stage]


@pytest.mark.parametrize(
    ("real", "names"), [("te_tp2_pp2_qwen2", "te"), ("te_ep2_grouped", "te-grouped")]
)
def test_names_can_be_transformer_engines(reshard, cases, real, names):
    name = f"megatron/{real}"
    local = cases.input(f"megatron/{cases.description(name)['derived_from']}")
    reshard("convert", local, "out", "--names", names)
    assert_same_tensors(reshard.merged("out"), cases.expected(name))
    assert args_in("out").transformer_impl == "transformer_engine"


def test_a_model_that_never_trained_in_megatron_is_a_release(reshard, cases):
    reshard("convert", cases.hf(LLAMA), "out", "--to", "megatron", "--tp", 2, "--names", "local")
    assert Path("out", TRACKER).read_text() == "release"
    assert names_in("out") == ["config.json", TRACKER, "release"]
    args = args_in("out")
    assert (args.num_layers, args.num_query_groups, args.padded_vocab_size) == (4, 4, 256)


@pytest.mark.parametrize(
    ("case", "file"),
    [
        ("torch_tp2_llama", "iter_0000002/mp_rank_03/model_optim_rng.pt"),
        ("legacy_tp2_llama", "iter_0000002/mp_rank_03/model_optim_rng.pt"),
        ("dist_ep2_mixtral", "iter_0000002/.metadata"),
    ],
)
def test_without_a_target_the_format_and_the_names_stay(reshard, cases, case, file):
    name = f"megatron/{case}"
    reshard("convert", cases.input(name), "out", "--tp", 4)
    assert Path("out", file).is_file()
    got = reshard.merged("out")
    assert_same_tensors(without_padding(got), without_padding(cases.expected(name)))


def test_the_tracker_picks_the_iteration_unless_a_tag_is_given(reshard, cases):
    def go_on(state):
        state["iteration"] = 7
        state["model"][EMBEDDING].zero_()

    run = cases.copy(LLAMA, "run")
    edit_ranks(cases.copy(LLAMA, "later"), go_on)
    shutil.move("later/iter_0000002", run / "iter_0000007")
    assert_same_tensors(reshard.merged(run), cases.expected(LLAMA))
    assert not reshard.merged(run, "--tag", "iter_0000007")[EMBEDDING].any()
    (run / TRACKER).write_text("7\n")
    assert not reshard.merged(run)[EMBEDDING].any()
    assert_same_tensors(reshard.merged(run, "--tag", "iter_0000002"), cases.expected(LLAMA))


@pytest.mark.parametrize("case", ["torch_tp2_llama", "legacy_tp2_pp2_gpt2", "torch_pp3_uneven"])
def test_without_args_the_shapes_tell_the_degrees(reshard, cases, case):
    name = f"megatron/{case}"
    edit_ranks(cases.copy(name, "run"), lambda state: state.pop("args"))
    assert_same_tensors(reshard.merged("run"), cases.expected(name))


def test_without_args_a_translation_needs_a_base_model(reshard, cases):
    name = "megatron/torch_tp2_llama"
    edit_ranks(cases.copy(name, "run"), lambda state: state.pop("args"))
    reshard.refuses("convert", "run", "out", "--to", "hf", saying=["--like"])
    reshard("convert", "run", "out", "--to", "hf", "--like", cases.hf(name))
    assert_same_tensors(reshard.merged("out"), reshard.merged(cases.hf(name)))


def test_without_args_a_missing_last_rank_is_noticed(reshard, cases):
    edit_ranks(cases.copy("megatron/torch_tp2_llama", "run"), lambda state: state.pop("args"))
    shutil.rmtree("run/iter_0000002/mp_rank_01")
    reshard.refuses("merge", "run", "out", saying=["mp_rank_01"])


@pytest.mark.parametrize(
    ("case", "options", "saying"),
    [
        ("torch_tp1_llama", ["--tp", 3], ["--tp 3", "8 attention heads", "1, 2, 4"]),
        ("torch_pp3_uneven", ["--pp", 4], ["--pp 4", "6 layers", "1, 2, 3", "--stage-layers"]),
        ("torch_pp3_uneven", ["--pp", 2, "--vpp", 2], ["--vpp 2", "3 layers"]),
        ("torch_ep2_mixtral", ["--ep", 3], ["--ep 3", "4 experts", "1, 2"]),
        ("torch_ep2_mixtral", ["--etp", 2], ["--etp 2", "--tp 1", "megatron-dist"]),
        ("torch_tp1_llama", ["--ep", 2], ["no experts"]),
        ("torch_tp1_llama", ["--stage-layers", "1,2"], ["--stage-layers", "adding up to 4"]),
    ],
)
def test_a_degree_that_does_not_fit_is_refused_with_what_would(
    reshard, cases, case, options, saying
):
    reshard.refuses("convert", cases.input(f"megatron/{case}"), "out", *options, saying=saying)


def test_a_save_whose_ranks_shared_folders_is_refused(reshard, cases):
    set_args(cases.copy("megatron/torch_ep2_mixtral", "run"), expert_tensor_parallel_size=2)
    reshard.refuses("merge", "run", "out", saying=["expert TP 2", "overwrote"])


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("megatron/torch_tp2_gpt2_adam", ["--dtype", "fp16"]),
        ("megatron/torch_tp2_gpt2_adam", ["--names", "te"]),
    ],
)
def test_an_optimizer_that_cannot_be_carried_must_be_left_out(reshard, cases, case, options):
    command = ["convert", cases.input(case), "out", *options]
    reshard.refuses(*command, saying=["cannot be carried", "--no-optimizer"])
    reshard(*command, "--no-optimizer")
    assert not [file for file in rank_files("out") if "optimizer" in read_rank(file)]
    assert args_in("out").no_save_optim


def swap_plain_norms(state):
    norms = state["optimizer"]["fp32_from_fp16_params"][1]
    norms[0], norms[1] = norms[1], norms[0]


def shift_buffer(state):
    (buffer,) = state[0].values()
    buffer["param"] = buffer["param"].roll(64)


@pytest.mark.parametrize("part", ["master", "optimizer"])
@pytest.mark.parametrize(
    ("case", "file", "change"),
    [
        ("torch_tp2_gpt2_adam", "model_optim_rng.pt", swap_plain_norms),
        ("torch_tp2_dp2_distopt", "distrib_optim.pt", shift_buffer),
    ],
)
def test_state_is_not_placed_where_its_master_weights_do_not_round_to_the_models(
    reshard, cases, case, file, change, part
):
    name = f"megatron/{case}"
    edit_ranks(cases.copy(name, "run"), change, file)
    reshard.refuses("merge", "run", "out", "--part", part, saying=["do not round"])
    assert_same_tensors(reshard.merged("run", "--part", "model"), cases.expected(name))
