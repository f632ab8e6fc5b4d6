"""Multimodal models. Megatron runs their language model, and Bridge's source gives the tower."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from checks import assert_same_tensors, read_tensors
from families import models
from families.jobs import assert_close, import_model
from model_parallel.megatron_runs import rank_files, read_rank
from recipes.megatron.layout import Layout

VISION = {"depth": 2, "hidden_size": 12, "intermediate_size": 14, "num_heads": 2, "patch_size": 2}
VISION |= {"out_hidden_size": 20, "num_position_embeddings": 9, "deepstack_visual_indexes": [0, 1]}
SECTIONS = {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
TEXT = {
    "qwen2_5_vl": SECTIONS | {"hidden_size": 32},
    "qwen3_vl": SECTIONS,
    "qwen3_vl_moe": SECTIONS | models.QWEN,
    "qwen3_5": models.DELTA,
    "qwen3_5_moe": models.DELTA | models.QWEN,
}
LOADER = transformers.AutoModelForImageTextToText


def save(model_type, folder):
    text = models.config_for(f"{model_type}_text", TEXT[model_type]).to_dict()
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(VISION)
    )
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    live = models.with_random_weights(LOADER.from_config(config, **eager))
    live.save_pretrained(folder)
    return live


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
@pytest.mark.parametrize("model_type", TEXT)
def test_a_model_with_a_tower_comes_back_whole(reshard, model_type, to):
    save(model_type, "base")
    import_model(reshard, "base", "run", to, Layout(tp=2, pp=2))
    reshard("convert", "run", "moved", "--to", "megatron", "--tp", 1, "--verify")
    reshard("convert", "moved", "back", "--to", "hf")
    got, want = read_tensors("back"), read_tensors("base")
    rounded = [name for name in want if "linear_attn.norm" in name]
    for name in rounded:
        torch.testing.assert_close(got.pop(name), want.pop(name))
    assert_same_tensors(got, want)


def test_a_rebuilt_tower_has_its_heads_one_after_the_other_on_the_first_stage(reshard):
    live = save("qwen3_vl", "base")
    import_model(reshard, "base", "run", "megatron", Layout(tp=2, pp=2))
    first, last, second, _ = (read_rank(file)["model"] for file in rank_files("run"))
    assert not [
        name
        for name in last
        if not name.startswith("language_model.") and "_extra_state" not in name
    ]
    block = live.model.visual.blocks[1]
    layer = "vision_model.decoder.layers.1"
    for head, rank in enumerate([first, second]):
        want = torch.cat([rows.chunk(2)[head] for rows in block.attn.qkv.weight.chunk(3)])
        assert torch.equal(rank[f"{layer}.self_attention.linear_qkv.weight"], want)
        want = block.mlp.linear_fc1.weight.chunk(2)[head]
        assert torch.equal(rank[f"{layer}.mlp.linear_fc1.weight"], want)


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_the_language_model_is_that_of_the_family_without_a_tower(reshard, model_type):
    live = save(model_type, "base")
    import_model(reshard, "base", "run", "megatron", Layout())
    reshard(
        "convert", "run", "text", "--exclude", "vision_model.*", "--strip-prefix", "language_model."
    )
    reshard.refuses("convert", "text", "out", "--to", "hf", saying=["vision tower", "--like"])
    reshard("convert", "text", "whole", "--to", "hf", "--like", "base")
    assert_close(models.logits_of(models.load("whole", LOADER)), models.logits_of(live))
    (Path("text") / "config.json").unlink()
    reshard("convert", "text", "alone", "--to", "hf")
    assert_close(models.logits_of(models.load("alone")), models.logits_of(live))


def test_a_tower_that_has_lost_a_block_is_refused(reshard):
    save("qwen3_vl", "base")
    lost = ["--exclude", "*.blocks.1.*", "--names", "te"]
    reshard.refuses(
        "convert", "base", "out", "--to", "megatron", *lost, saying=["tower", "1 block"]
    )


def test_experts_may_be_transposed_as_in_the_released_files(reshard):
    save("qwen3_vl_moe", "base")
    import_model(reshard, "base", "want", "megatron", Layout())
    tensors = read_tensors("base")
    turned = {name: one.mT.contiguous() for name, one in tensors.items() if ".experts." in name}
    save_file(tensors | turned, "base/model.safetensors")
    import_model(reshard, "base", "got", "megatron", Layout())
    assert reshard.json("diff", "got", "want")["equal"]
