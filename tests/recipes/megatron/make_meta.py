"""Random weights in Meta's layout. A Llama with Meta's conventions runs them shard by shard."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn import functional

from recipes.megatron import folders, hf_answers


@dataclass(frozen=True)
class Release:
    about: str
    shards: int
    dtype: torch.dtype
    vocabulary: int
    params: dict

    @property
    def is_llama2(self):
        return self.params["vocab_size"] == -1


COMMON = {"dim": 32, "n_layers": 2, "norm_eps": 1e-5}
CASES = {
    "meta_llama2_mp2": Release(
        "An embedding cut by columns, and rope.freqs.",
        2,
        torch.float16,
        48,
        COMMON | {"n_heads": 4, "multiple_of": 8, "vocab_size": -1},
    ),
    "meta_llama3_mp4": Release(
        "An embedding cut by rows, and query groups.",
        4,
        torch.bfloat16,
        56,
        COMMON
        | {"n_heads": 8, "n_kv_heads": 4, "multiple_of": 16, "ffn_dim_multiplier": 0.7}
        | {"vocab_size": 56, "rope_theta": 5e5},
    ),
}


def config_of(release):
    params = release.params
    width = int(params.get("ffn_dim_multiplier", 1) * (8 * params["dim"] // 3))
    return {
        "model_type": "llama",
        "vocab_size": release.vocabulary,
        "hidden_size": params["dim"],
        "intermediate_size": math.ceil(width / params["multiple_of"]) * params["multiple_of"],
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params.get("n_kv_heads", params["n_heads"]),
        "head_dim": params["dim"] // params["n_heads"],
        "rms_norm_eps": params["norm_eps"],
        "rope_theta": params.get("rope_theta", 1e4),
    }


def modules_of(release, config):
    """Each one's name, its name in transformers, its shape, and the axis that shards cut."""
    hidden, width = config["hidden_size"], config["intermediate_size"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    table = (release.vocabulary, hidden)
    yield "tok_embeddings", "model.embed_tokens", table, 1 if release.is_llama2 else 0
    yield "norm", "model.norm", (hidden,), None
    yield "output", "lm_head", table, 0
    for layer in range(config["num_hidden_layers"]):
        for name, hf_name, shape, axis in [
            ("attention_norm", "input_layernorm", (hidden,), None),
            ("attention.wq", "self_attn.q_proj", (hidden, hidden), 0),
            ("attention.wk", "self_attn.k_proj", (keys, hidden), 0),
            ("attention.wv", "self_attn.v_proj", (keys, hidden), 0),
            ("attention.wo", "self_attn.o_proj", (hidden, hidden), 1),
            ("ffn_norm", "post_attention_layernorm", (hidden,), None),
            ("feed_forward.w1", "mlp.gate_proj", (width, hidden), 0),
            ("feed_forward.w2", "mlp.down_proj", (hidden, width), 1),
            ("feed_forward.w3", "mlp.up_proj", (width, hidden), 0),
        ]:
            yield f"layers.{layer}.{name}", f"model.layers.{layer}.{hf_name}", shape, axis


def _project(hidden, shard, module):
    return hidden @ shard[f"{module}.weight"].float().T


def _attend(hidden, shard, module, angles):
    def heads(letter):
        rows = _project(hidden, shard, f"{module}.w{letter}")
        return rows.unflatten(-1, (-1, 2 * angles.shape[1])).transpose(1, 2)

    def turned(vectors):
        """Meta turns neighbouring elements together; transformers pairs the two halves."""
        even, odd = vectors[..., ::2], vectors[..., 1::2]
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)

    mixed = functional.scaled_dot_product_attention(
        turned(heads("q")), turned(heads("k")), heads("v"), is_causal=True, enable_gqa=True
    )
    return _project(mixed.transpose(1, 2).flatten(2), shard, f"{module}.wo")


def _feed_forward(hidden, shard, module):
    gate, up = (_project(hidden, shard, f"{module}.{name}") for name in ("w1", "w3"))
    return _project(functional.silu(gate) * up, shard, f"{module}.w2")


def logits_of(shards, embedded, angles, config):
    def normed(hidden, module):
        weight = shards[0][f"{module}.weight"].float()
        return functional.rms_norm(hidden, weight.shape, weight, config["rms_norm_eps"])

    hidden = embedded.float()
    for layer in (f"layers.{number}" for number in range(config["num_hidden_layers"])):
        inner = normed(hidden, f"{layer}.attention_norm")
        hidden = hidden + sum(_attend(inner, one, f"{layer}.attention", angles) for one in shards)
        inner = normed(hidden, f"{layer}.ffn_norm")
        hidden = hidden + sum(_feed_forward(inner, one, f"{layer}.feed_forward") for one in shards)
    return torch.cat([_project(normed(hidden, "norm"), one, "output") for one in shards], dim=-1)


def make(release):
    config = config_of(release)
    head_size = config["head_dim"]
    whole, translated, shards = {}, {}, [{} for _ in range(release.shards)]
    for module, hf_module, shape, axis in modules_of(release, config):
        name = f"{module}.weight"
        tensor = whole[name] = (folders.noise(shape, name) / 4 + (axis is None)).to(release.dtype)
        for rank, shard in enumerate(shards):
            piece = tensor if axis is None else tensor.chunk(release.shards, axis)[rank]
            shard[name] = piece.contiguous().clone()
        if module.endswith((".wq", ".wk")):
            by_head = tensor.unflatten(0, (-1, head_size))
            tensor = torch.cat([by_head[:, ::2], by_head[:, 1::2]], dim=1).flatten(0, 1)
        translated[f"{hf_module}.weight"] = tensor

    tokens = torch.tensor(folders.TOKENS)
    frequencies = config["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
    angles = torch.arange(tokens.shape[1])[:, None] * frequencies
    logits = logits_of(shards, whole["tok_embeddings.weight"][tokens], angles, config)
    probe = {"tokens": tokens, "logits": logits}
    buffers = {"rope.freqs": frequencies.to(release.dtype)} if release.is_llama2 else {}
    Path("input").mkdir()
    folders.write_json("input/params.json", release.params)
    for rank, shard in enumerate(shards):
        torch.save(shard | buffers, f"input/consolidated.{rank:02}.pth")
    folders.save_answer("model", whole | buffers)
    folders.save_answer("logits", probe)
    hf_answers.save_proved(translated, config, probe)
    folders.describe(about=release.about, made_with=f"torch {torch.__version__}", real=False)


if __name__ == "__main__":
    folders.main(CASES, make, __doc__)
