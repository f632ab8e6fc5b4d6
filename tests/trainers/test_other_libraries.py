"""Folders of diffusers and timm, and the files of vLLM's workers."""

import json
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from architectures.tiny_models import randomized, save_run, tiny_model
from checks import assert_same_tensors, names_in, read_tensors
from convert.folders import TO_HF, load_model


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_run_of_diffusers_gets_that_librarys_file_names(reshard, shard_size):
    blocks = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
    model = randomized(
        diffusers.AutoencoderKL(block_out_channels=[16], norm_num_groups=4, **blocks)
    )
    save_run(model.state_dict(), "run")
    model.save_config("run")
    for _ in range(2):
        result = reshard(
            "convert", "run", "out", *TO_HF, "--max-shard-size", shard_size, "--force", "--verify"
        )
    assert "warning" not in result.stderr
    assert Path("out/config.json").read_text() == Path("run/config.json").read_text()
    assert_same_tensors(
        diffusers.AutoencoderKL.from_pretrained("out").state_dict(), model.state_dict()
    )


def test_a_folder_of_timm_stays_one_file_with_its_own_config(reshard):
    """timm cannot judge here, since PyPI's torchvision needs a torch with CUDA."""
    weights = {"conv1.weight": torch.rand(8, 3, 7, 7), "fc.weight": torch.rand(10, 8)}
    save_run({f"timm_model.{name}": tensor for name, tensor in weights.items()}, "run")
    config = json.dumps({"architecture": "resnet18", "num_classes": 10, "pretrained_cfg": {}})
    Path("run/config.json").write_text(config)
    reshard.refuses("convert", "run", "out", *TO_HF, "--max-shard-size", "1KB", saying=["timm"])
    assert "warning" not in reshard("convert", "run", "out", *TO_HF).stderr
    assert names_in("out") == ["config.json", "model.safetensors"]
    assert Path("out/config.json").read_text() == config
    assert_same_tensors(read_tensors("out"), weights)


def share_of(model, rank, ranks):
    """One worker's state dict, by the source of vLLM 0.36."""
    config, weights = model.config, model.state_dict()
    kv_parts = min(ranks, config.num_key_value_heads)
    share = {}
    for name, tensor in weights.items():

        def sibling(old, new, parts=ranks, name=name):
            return weights[name.replace(old, new)].chunk(parts)[rank * parts // ranks]

        if "q_proj" in name:
            rows = [
                tensor.chunk(ranks)[rank],
                *(sibling("q_proj", one, kv_parts) for one in ("k_proj", "v_proj")),
            ]
            share[name.replace("q_proj", "qkv_proj")] = torch.cat(rows)
            share[name.rpartition("q_proj")[0] + "attn._k_scale"] = torch.tensor(1.0)
        elif "gate_proj" in name:
            rows = [tensor.chunk(ranks)[rank], sibling("gate_proj", "up_proj")]
            share[name.replace("gate_proj", "gate_up_proj")] = torch.cat(rows)
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            share[name] = tensor.chunk(ranks, 1)[rank].contiguous()
        elif "embed_tokens" in name or "lm_head" in name:
            padded = torch.nn.functional.pad(tensor, (0, 0, 0, -len(tensor) % 64))
            share[name] = padded.chunk(ranks)[rank].clone()
        elif not any(part in name for part in ("k_proj", "v_proj", "up_proj")):
            share[name] = tensor
    if config.tie_word_embeddings:
        del share["model.embed_tokens.weight"]
    return share


def save_workers(model, ranks):
    model.config.save_pretrained("in")
    for rank in range(ranks):
        items = list(share_of(model, rank, ranks).items())
        for part in range(2):
            save_file(dict(items[part::2]), f"in/model-rank-{rank}-part-{part}.safetensors")


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize(
    ("model_type", "tied"), [("llama", False), ("qwen2", True), ("qwen3", False)]
)
def test_the_workers_of_vllm_are_joined(reshard, model_type, tied, ranks):
    model = tiny_model(model_type, num_key_value_heads=2, tie_word_embeddings=tied)
    save_workers(model, ranks)
    assert reshard.json("inspect", "in/model-rank-0-part-1.safetensors")["degrees"]["tp"] == ranks
    reshard("convert", "in", "out", *TO_HF)
    assert_same_tensors(load_model("out").state_dict(), model.state_dict())


@pytest.mark.parametrize("lost", ["rank-1-part-0", "rank-1-*", "*-part-1"])
def test_a_lost_file_of_vllm_is_refused(reshard, lost):
    save_workers(tiny_model("llama"), 2)
    for path in Path("in").glob(f"model-{lost}.safetensors"):
        path.unlink()
    reshard.refuses("merge", "in", "out", saying=["in"])


def test_a_layout_of_vllm_that_is_not_known_is_named(reshard):
    save_workers(tiny_model("gemma2"), 2)
    reshard.refuses("merge", "in", "out", saying=["vLLM", "sharded_state", "gemma2"])
    Path("in/config.json").unlink()
    reshard.refuses("merge", "in", "out", saying=["vLLM", "config.json"])
