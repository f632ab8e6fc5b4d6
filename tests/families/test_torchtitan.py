"""torchtitan's names. The expected tensors follow the adapters of its releases 0.4 and 0.3."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp

from checks import assert_same_tensors, read_tensors
from families import models

FAMILIES = {
    "llama": models.Model("llama", {}),
    "qwen3": models.Model("qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": models.Model("qwen3_moe", models.QWEN | {"norm_topk_prob": True}),
    "deepseek_v3": models.MODELS["deepseek_v3"],
    "deepseek_v2": models.MODELS["deepseek_v2"],
    "gpt_oss": models.MODELS["gpt_oss"],
}
RENAMED = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "o_proj": "wo",
    "q_a_layernorm": "q_norm",
    "kv_a_layernorm": "kv_norm",
    r"\b(q|k|v|q_a|q_b|kv_a|kv_b)_proj\w*": r"w\1",
    r"mlp\.gate\.e_score_correction_bias": "moe.expert_bias_E",
    r"mlp\.(gate|router)\.": "moe.router.gate.",
    r"mlp\.(?=experts|shared)": "moe.",
    r"mlp\.": "feed_forward.",
    r"gate_proj\.": "w1.",
    r"up_proj\.": "w3.",
    r"down_proj\.": "w2.",
}


def paired(rows):
    """The halves of each head of 8 rows become neighbours."""
    return rows.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)


def as_release_03(live):
    kind = live.config.model_type
    tensors = {}
    for name, tensor in live.state_dict().items():
        for old, new in RENAMED.items():
            name = re.sub(old, new, name)
        if kind == "llama" and re.search(r"\.w[qk]\.", name):
            tensor = paired(tensor)
        if not kind.startswith("deepseek"):
            name = re.sub(r"\.(w[qkv])\.", r".qkv_linear.\1.", name)
        layer, is_stack, stack = name.partition("moe.experts.")
        experts = f"{layer}moe.routed_experts.inner_experts."
        if not is_stack:
            tensors[name] = tensor
        elif kind == "gpt_oss":
            own = {"gate_up_proj": "mlp1_weight_EGD", "gate_up_proj_bias": "mlp1_bias_EG"}
            own |= {"down_proj": "mlp2_weight_EDF", "down_proj_bias": "mlp2_bias_ED"}
            tensors[experts + own[stack]] = tensor.mT if tensor.dim() == 3 else tensor
        elif stack == "down_proj":
            tensors[experts + "w2_EDF"] = tensor
        else:
            tensors[experts + "w1_EFD"], tensors[experts + "w3_EFD"] = tensor.chunk(2, 1)
    if kind == "deepseek_v2":
        tensors |= {f"layers.{layer}.moe.expert_bias_E": torch.zeros(16) for layer in (1, 2, 3)}
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def as_release_04(live):
    old, tensors = as_release_03(live), {}
    for name, tensor in old.items():
        if re.search(r"\.w3[._]|qkv_linear\.w[kv]\.", name):
            continue
        if ".qkv_linear." in name:
            parts = [old[name.replace(".wq.", f".w{one}.")].unflatten(0, (2, -1)) for one in "qkv"]
            name, tensor = name.replace(".wq.", ".wqkv."), torch.cat(parts, 1).flatten(0, 1)
        elif ".w1" in name:
            tensor = torch.stack([tensor, old[name.replace(".w1", ".w3")]], tensor.dim() - 2)
        elif ".mlp1" in name:
            tensor = tensor.unflatten(1, (-1, 2)).transpose(1, 2)
        name = re.sub(r"\.(w1|mlp1)(?=[._])", ".w13", name.replace(".mlp2", ".w2"))
        name = re.sub(r"_bias_E[GD]$", ".bias", re.sub(r"(_weight)?_E[FDG]{2}$", ".weight", name))
        name = name.replace("moe.", "feed_forward.").replace("inner_experts.", "")
        tensors[name.replace("wkv_b", "inner_attention.wkv_b")] = tensor.contiguous()
    return tensors


def load_as(want, folder):
    got = {name: torch.empty_like(tensor) for name, tensor in want.items()}
    assert dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.keys() == got.keys()
    dcp.load(got, checkpoint_id=folder)
    return got


@pytest.mark.parametrize("name", FAMILIES)
def test_the_newest_names_are_written_unless_a_save_has_others(reshard, name):
    live = models.save(FAMILIES[name], "base")
    reshard("convert", "base", "new", "--to", "torchtitan", "--verify")
    assert_same_tensors(load_as(as_release_04(live), "new"), as_release_04(live))
    dcp.save(as_release_03(live), checkpoint_id="job")
    reshard("convert", "base", "old", "--to", "torchtitan", "--like", "job", "--verify")
    assert_same_tensors(load_as(as_release_03(live), "old"), as_release_03(live))


@pytest.mark.parametrize("release", [as_release_03, as_release_04])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_run_becomes_the_files_that_transformers_saves(reshard, name, release):
    live = models.save(FAMILIES[name], "base")
    dcp.save(release(live), checkpoint_id="step-5")
    reshard.refuses("convert", "step-5", "out", "--to", "hf", saying=["--like"])
    reshard("convert", "step-5", "out", "--to", "hf", "--like", "base")
    assert_same_tensors(read_tensors("out"), read_tensors("base"))


def test_a_router_bias_that_transformers_lacks_is_dropped_only_while_it_is_zero(reshard):
    live = models.save(FAMILIES["qwen3_moe"], "base")
    for value in (0, 1):
        biases = {f"layers.{i}.moe.expert_bias_E": torch.full((8,), value / 2) for i in range(4)}
        dcp.save(as_release_03(live) | biases, checkpoint_id=f"run{value}")
    reshard("convert", "run0", "out", "--to", "hf", "--like", "base")
    assert_same_tensors(read_tensors("out"), read_tensors("base"))
    reshard.refuses("convert", "run1", "no", "--to", "hf", "--like", "base", saying=["bias"])
    reshard("convert", "base", "start", "--to", "torchtitan", "--like", "run1")
    assert reshard.json("diff", "start", "run0")["equal"]


def test_a_family_that_torchtitan_lacks_is_refused_by_its_blocks(reshard):
    models.save(models.MODELS["qwen2_moe"], "base")
    reshard.refuses("convert", "base", "out", "--to", "torchtitan", saying=["shared expert"])
