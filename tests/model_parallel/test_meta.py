"""Meta's consolidated.NN.pth."""

from pathlib import Path

import pytest
import torch

from checks import assert_same_tensors, read_tensors
from model_parallel.tensor_ranks import cut, random_weights, read_json, update_json, write_json

LLAMA2 = "megatron/meta_llama2_mp2"
LLAMA3 = "megatron/meta_llama3_mp4"
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def answer(cases, case):
    """The Hugging Face folder that gives the same logits."""
    return cases.folder / case / "expected" / "hf"


def base_model(cases, case, **changes):
    Path("base").mkdir()
    write_json("base/config.json", read_json(answer(cases, case) / "config.json") | changes)
    return "base"


@pytest.mark.parametrize("case", [LLAMA2, LLAMA3])
@pytest.mark.parametrize("path", ["in", "in/consolidated.00.pth"])
def test_a_single_file_is_translated(reshard, cases, case, path):
    Path("in").mkdir()
    torch.save(cases.expected(case), "in/consolidated.00.pth")
    write_json("in/params.json", read_json(cases.input(case) / "params.json"))
    reshard("convert", path, "out", "--to", "hf")
    assert_same_tensors(read_tensors("out"), read_tensors(answer(cases, case)))
    want, config = read_json(answer(cases, case) / "config.json"), read_json("out/config.json")
    assert {key: config[key] for key in want} == want


def test_naming_one_shard_means_them_all(reshard, cases):
    merged = reshard.merged(cases.input(LLAMA3) / "consolidated.02.pth")
    assert_same_tensors(merged, cases.expected(LLAMA3))


@pytest.mark.parametrize("case", [LLAMA2, LLAMA3])
def test_without_params_it_merges_but_translates_only_with_like(reshard, cases, case):
    source = cases.copy(case, "in")
    (source / "params.json").unlink()
    assert_same_tensors(reshard.merged(source), cases.expected(case))
    reshard.refuses("convert", source, "out", "--to", "hf", saying=["--like"])
    reshard("convert", source, "out", "--to", "hf", "--like", base_model(cases, case))
    assert_same_tensors(read_tensors("out"), read_tensors(answer(cases, case)))


@pytest.mark.parametrize("with_params", [True, False])
def test_the_first_shard_alone_is_not_taken_for_the_model(reshard, cases, with_params):
    source = cases.copy(LLAMA2, "in")
    (source / "consolidated.01.pth").unlink()
    if not with_params:
        (source / "params.json").unlink()
    reshard.refuses("merge", source, "out", saying=["consolidated.01.pth"])


def test_scaled_rope_needs_like_for_its_factor(reshard, cases):
    source = cases.copy(LLAMA3, "in")
    update_json(source / "params.json", use_scaled_rope=True)
    for target in ["hf", "megatron"]:
        reshard.refuses("convert", source, "out", "--to", target, saying=["scaled_rope", "--like"])
    base = base_model(cases, LLAMA3, rope_scaling=LLAMA3_SCALING)
    reshard("convert", source, "out", "--to", "hf", "--like", base)
    assert read_json("out/config.json")["rope_scaling"] == LLAMA3_SCALING
    assert_same_tensors(read_tensors("out"), read_tensors(answer(cases, LLAMA3)))


def test_key_heads_that_several_shards_repeat_are_refused(reshard, cases):
    source = cases.copy(LLAMA3, "in")
    update_json(source / "params.json", n_kv_heads=2)
    reshard.refuses("merge", source, "out", saying=["wk.weight", "n_kv_heads", "repeat"])


def test_heads_wider_than_the_hidden_size_implies_are_counted_from_params(reshard):
    shapes = {"attention.wq": (16, 8), "attention.wk": (16, 8), "attention.wo": (8, 16)}
    weights = random_weights({f"layers.0.{name}.weight": shape for name, shape in shapes.items()})
    shards = cut(weights, {("wq.weight", "wk.weight"): (0, [1]), "wo.weight": (1, [1])}, 4)
    Path("in").mkdir()
    write_json("in/params.json", {"dim": 8, "n_heads": 4, "head_dim": 4})
    for rank, shard in enumerate(shards):
        if rank == 2:
            reshard.refuses("merge", "in", "out", saying=["consolidated.02.pth"])
        torch.save(shard, f"in/consolidated.{rank:02}.pth")
    assert_same_tensors(reshard.merged("in"), weights)


@pytest.mark.parametrize("case", [LLAMA2, LLAMA3])
def test_it_becomes_megatrons_model(reshard, cases, case):
    reshard("convert", cases.input(case), "out", "--to", "megatron", "--tp", 2, "--names", "local")
    want = read_tensors(answer(cases, case))
    groups = read_json(answer(cases, case) / "config.json")["num_key_value_heads"]

    def of_layer(name):
        return want[f"model.layers.1.{name}_proj.weight"]

    blocks = [of_layer(f"self_attn.{name}").unflatten(0, (groups, -1)) for name in "qkv"]
    layer = {
        "self_attention.linear_qkv": torch.cat(blocks, 1).flatten(0, 1),
        "mlp.linear_fc1": torch.cat([of_layer("mlp.gate"), of_layer("mlp.up")]),
        "mlp.linear_fc2": of_layer("mlp.down"),
    }
    cuts = {"qkv": (0, [1]), "fc1": (0, [1, 1]), "fc2": (1, [1])}
    for rank, share in enumerate(cut(layer, cuts, 2)):
        path = f"out/release/mp_rank_{rank:02}/model_optim_rng.pt"
        model = torch.load(path, weights_only=False)["model"]
        assert_same_tensors({key: model[f"decoder.layers.1.{key}.weight"] for key in share}, share)

    reshard("convert", "out", "back", "--to", "hf")
    assert_same_tensors(read_tensors("back"), want)


def test_its_own_format_cannot_be_written(reshard, cases):
    reshard.refuses("convert", cases.input(LLAMA3), "out", "--tp", 2, saying=["--to"])
