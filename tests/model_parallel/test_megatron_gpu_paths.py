"""Files that Megatron writes only on GPUs. recipes/megatron/imitations.py makes them."""

from pathlib import Path

import pytest
import torch

from checks import assert_same_tensors
from model_parallel.megatron_runs import (
    edit_ranks,
    edit_weights,
    set_args,
    without_padding,
)
from recipes.megatron.spelling import as_local

REMAINDERS = [
    f"megatron/{form}_remainders" for form in ("dist021_buckets", "dist021_named", "torch021")
]
FP8, DISTRIBUTED = "megatron/dist021_pp2_fp8_buckets", "megatron/torch_tp2_dp2_distopt"


def comparable(tensors):
    return without_padding({as_local(name): tensor for name, tensor in tensors.items()})


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
@pytest.mark.parametrize("name", REMAINDERS)
def test_master_weights_keep_every_bit_at_another_degree(reshard, cases, name, to):
    result = reshard("convert", cases.input(name), "out", "--to", to, "--tp", 1, "--verify")
    assert "without --use-precision-aware-optimizer" in result.stderr
    got = reshard.merged("out", "--part", "master")
    assert_same_tensors(comparable(got), comparable(cases.expected(name, "master")))
    reshard("verify", "out")


@pytest.mark.parametrize("name", [*REMAINDERS, FP8])
def test_another_framework_gets_the_whole_master_weights(reshard, cases, name):
    reshard("convert", cases.input(name), "out", "--to", "dcp", "--dp", 3, "--verify")
    assert_same_tensors(reshard.merged("out"), cases.expected(name, "master"))


def test_whole_master_weights_are_not_taken_for_remainders(reshard, cases):
    set_args(cases.copy(DISTRIBUTED, "run"), use_precision_aware_optimizer=True)
    got = reshard.merged("run", "--part", "master")
    assert_same_tensors(got, cases.expected(DISTRIBUTED, "master"))


def test_a_number_that_is_no_remainder_is_refused(reshard, cases):
    def spoil(state):
        state[0]["param_torch:bfloat16"]["param"][-1] = 0.5

    edit_ranks(cases.copy(REMAINDERS[2], "run"), spoil, "distrib_optim.pt")
    reshard.refuses("merge", "run", "out", "--part", "master", saying=["remainders", "embedding"])


def test_the_checksums_of_remainders_are_checked(reshard, cases):
    file = cases.copy(REMAINDERS[2], "run") / "iter_0000002/mp_rank_01/distrib_optim.pt"
    remainders = torch.load(file)[0]["param_torch:bfloat16"]["param"][-8:].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(remainders, bytes(len(remainders))))
    reshard.refuses("merge", "run", "out", "--part", "master", saying=["distrib_optim.pt", "crc"])


def test_remainders_are_not_placed_in_buckets_of_unknown_sizes(reshard, cases):
    set_args(cases.copy(REMAINDERS[2], "run"), overlap_grad_reduce=True)
    reshard.refuses("merge", "run", "out", "--part", "master", saying=["overlap_grad_reduce"])


def test_fp8_buffers_go_only_where_state_has_names(reshard, cases):
    command = ["convert", cases.input(FP8), "out", "--pp", 1]
    reshard.refuses(*command, "--to", "megatron", saying=["fp8_param_gather", "megatron-dist"])
    reshard(*command)
    assert_same_tensors(reshard.merged("out", "--part", "master"), cases.expected(FP8, "master"))


def test_a_weight_that_is_saved_as_an_object_is_not_dropped(reshard, cases):
    """Transformer Engine pickles a Float8Tensor as a call of its own."""
    name = "decoder.layers.1.mlp.linear_fc2.weight"
    cases.copy(DISTRIBUTED, "run")
    edit_weights("run", lambda weights, rank: weights.update({name: Path("codes")}))
    reshard.refuses("merge", "run", "out", saying=[name, "torch_dist"])


@pytest.mark.parametrize(
    "setting",
    [
        {"optimizer": "dist_muon"},
        {"use_layer_wise_distributed_optimizer": True},
        {"overlap_param_gather_with_optimizer_step": True},
        {"fp8_param_gather": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_an_optimizer_of_another_layout_is_refused_by_its_setting(reshard, cases, setting):
    set_args(cases.copy(DISTRIBUTED, "run"), **setting)
    reshard.refuses("convert", "run", "out", "--tp", 1, saying=[*setting, "--no-optimizer"])
    reshard("convert", "run", "out", "--tp", 1, "--no-optimizer")


@pytest.mark.parametrize("setting", ["gtp_weight_remat_size", "moe_mlp_glu_interleave_size"])
def test_weights_that_are_cut_otherwise_are_refused_by_their_setting(reshard, cases, setting):
    set_args(cases.copy("megatron/torch_tp2_ep2_mixtral", "run"), **{setting: 2})
    reshard.refuses("merge", "run", "out", saying=[setting])
