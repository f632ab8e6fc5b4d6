"""Blocks that a plain GPT model lacks. Each is right, or is refused with its tensor's name."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from checks import assert_same_tensors, read_tensors
from model_parallel.megatron_runs import edit_weights, rank_files, read_rank, set_args

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

LLAMA = "megatron/torch_tp2_llama"
MAMBA_ROWS = {"z": 8, "x": 8, "B": 2, "C": 2, "dt": 4}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def save_dist(tensors):
    """A torch_dist folder without args."""
    dcp.save(tensors, checkpoint_id="run/release")
    torch.save({"checkpoint_version": 3.0}, "run/release/common.pt")
    Path("run/release/metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))


def load_dist(run):
    items = dcp.FileSystemReader(f"{run}/release").read_metadata().state_dict_metadata
    tensors = {key: torch.empty(one.size) for key, one in items.items() if hasattr(one, "size")}
    dcp.load(tensors, checkpoint_id=f"{run}/release")
    return tensors


@pytest.mark.parametrize("is_base_tied", [False, True])
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_value_head_is_whole_on_every_rank(reshard, cases, outputs, is_base_tied):
    head = {"output_layer.weight": noise(outputs, 32), "output_layer.bias": torch.zeros(outputs)}
    set_args(cases.copy(LLAMA, "run"), untie_embeddings_and_output_weights=not is_base_tied)
    edit_weights("run", lambda weights, rank: weights.update(head))
    assert_same_tensors(reshard.merged("run"), cases.expected(LLAMA) | head)
    reshard("convert", "run", "out", "--tp", 4)
    for file in rank_files("out"):
        assert_same_tensors({name: read_rank(file)["model"][name] for name in head}, head)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_value_head_is_not_padded_when_the_embedding_is_left_out(reshard, cases, outputs):
    head = {"output_layer.weight": noise(outputs, 32)}
    set_args(cases.copy(LLAMA, "run"), vocab_size=None)
    edit_weights("run", lambda weights, rank: weights.update(head))
    reshard("convert", "run", "out", "--to", "megatron-dist", "--exclude", "embedding.*")
    assert_same_tensors(reshard.merged("out", "--include", "output_layer.*"), head)


def test_a_small_head_that_differs_between_ranks_needs_a_rule(reshard, cases):
    cases.copy(LLAMA, "run")
    edit_weights("run", lambda one, rank: one.update({"output_layer.weight": noise(2, 32) + rank}))
    reshard.refuses("merge", "run", "out", saying=["output_layer.weight", "--rules"])


@pytest.mark.parametrize("tower_layers", [1, 3])
def test_a_plain_mlp_beside_gated_ones_is_cut_as_a_plain_one(reshard, cases, tower_layers):
    cuts = {"fc1.weight": (0, 12, 32), "fc1.bias": (0, 12), "fc2.weight": (1, 32, 12)}
    tower = {
        f"vision_model.decoder.layers.{layer}.mlp.linear_{leaf}": (axis, noise(*shape) + layer)
        for layer in range(tower_layers)
        for leaf, (axis, *shape) in cuts.items()
    }

    def pieces(rank, ranks):
        return {name: one.chunk(ranks, axis)[rank].clone() for name, (axis, one) in tower.items()}

    edit_weights(cases.copy(LLAMA, "run"), lambda weights, rank: weights.update(pieces(rank, 2)))
    assert_same_tensors(reshard.merged("run"), cases.expected(LLAMA) | pieces(0, 1))
    reshard("convert", "run", "out", "--tp", 4)
    last = read_rank(rank_files("out")[3])["model"]
    assert_same_tensors({name: last[name] for name in tower}, pieces(3, 4))


def test_sections_are_joined_and_stored_apart_again(reshard):
    name = "decoder.layers.0.mixer.in_proj.weight"
    whole = noise(24, 4)
    parts = dict(zip(MAMBA_ROWS, whole.split(list(MAMBA_ROWS.values())), strict=True))
    stored = {f"{name}.{section}": rows.clone() for section, rows in parts.items()}
    save_dist(stored)
    assert_same_tensors(reshard.merged("run"), {name: whole})
    reshard("convert", "run", "out", "--verify")
    assert_same_tensors(load_dist("out"), stored)


def test_sections_of_an_unknown_kind_stay_as_they_are_stored(reshard):
    stem = "decoder.layers.0.self_attention.in_proj.weight"
    stored = {f"{stem}.{one}": noise(2, 4) for one in ("query", "key", "value", "g", "gate")}
    save_dist(stored)
    reshard("convert", "run", "out", "--tp", 2)
    assert_same_tensors(load_dist("out"), stored)


def test_torch_dist_keeps_its_keys_whatever_the_block(reshard):
    """With latent attention the norms keep their own names, which no other layer's do."""
    stored = {
        "decoder.layers.0.pre_mlp_layernorm.weight": noise(4),
        "decoder.layers.0.mlp.linear_fc1.weight": noise(8, 4),
        "decoder.layers.0.self_attention.linear_kv_down_proj.weight": noise(2, 4),
    }
    save_dist(stored)
    reshard("convert", "run", "out")
    assert_same_tensors(load_dist("out"), stored)


def test_a_tower_of_local_layers_keeps_its_format(reshard, cases):
    name = "vision_model.decoder.layers.0.input_layernorm.weight"
    cases.copy("megatron/torch_tp1_llama", "run")
    edit_weights("run", lambda weights, rank: weights.update({name: noise(16).bfloat16()}))
    reshard.refuses("convert", "run", "out", "--to", "megatron-dist", saying=[name])
    reshard("convert", "run", "out", "--verify")


def test_a_save_of_the_job_says_whether_layers_are_stacked(reshard, cases):
    options = ["--to", "megatron-dist", "--names", "local"]
    options += ["--like", cases.input("megatron/dist_ep2_dense_first")]
    reshard("convert", cases.hf("megatron/dist_ep2_mixtral"), "out", *options)
    assert "decoder.layers.1.mlp.router.weight" in load_dist("out")


def test_nemos_wrapper_is_no_part_of_the_names(reshard):
    save_dist({"module.decoder.layers.mlp.linear_fc2.weight": noise(1, 4, 2)})
    want = {"decoder.layers.0.mlp.linear_fc2.weight": noise(1, 4, 2)[0]}
    assert_same_tensors(reshard.merged("run"), want)


def test_megatron_fsdp_keeps_its_own_names_only_for_its_own_job(reshard):
    weights = {f"module.decoder.layers.0.mlp.linear_fc1.weight_{half}": noise(2) for half in "wv"}
    args = argparse.Namespace(num_attention_heads=4, ckpt_format="fsdp_dtensor")
    dcp.save({"model": weights, "args": args}, checkpoint_id="run")
    whole = {"decoder.layers.0.mlp.linear_fc1.weight": torch.cat(list(weights.values()))}
    assert_same_tensors(reshard.merged("run"), whole)
    assert_same_tensors(reshard.merged("run", "--key", "model"), weights)
    reshard("convert", "run", "out", "--dp", 2, "--verify")


def test_torchtitans_present_names_are_translated(reshard, cases):
    name = "megatron/meta_llama3_mp4"
    weights = {}
    for key, tensor in cases.expected(name).items():
        for projection in ("wq", "wk", "wv"):
            key = key.replace(f".{projection}.", f".qkv_linear.{projection}.")
        weights[key.replace("output.", "lm_head.")] = tensor
    dcp.save(weights, checkpoint_id="run")
    Path("base").mkdir()
    shutil.copy(cases.hf(name) / "config.json", "base")
    reshard("convert", "run", "out", "--to", "hf", "--like", "base")
    assert_same_tensors(read_tensors("out"), read_tensors(cases.hf(name)))


def test_the_optimizer_of_megatron_fsdp_follows_its_weights(reshard):
    name = "decoder.layers.0.mlp.linear_fc1.weight"
    weights = {f"module.{name}_{half}": noise(2, 3) for half in "wv"}
    state = {
        f"module.module.{key}": {"exp_avg": -weight, "step": torch.tensor(3.0)}
        for key, weight in weights.items()
    }
    groups = {f"module.module.module.{name}": {"lr": 0.5}}
    args = argparse.Namespace(num_attention_heads=4, ckpt_format="fsdp_dtensor")
    optimizer = {"state": state, "param_to_group_meta": groups}
    dcp.save({"model": weights, "optimizer": optimizer, "args": args}, checkpoint_id="run")
    merged = reshard.merged("run", "--part", "optimizer")
    assert torch.equal(merged[f"state.{name}.exp_avg"], -torch.cat(list(weights.values())))
    reshard("convert", "run", "out", "--to", "fsdp-full")
    (group,) = torch.load("out/optimizer.bin")["param_groups"]
    assert (group["lr"], group["params"]) == (0.5, [name])
