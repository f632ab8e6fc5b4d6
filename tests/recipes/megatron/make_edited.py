"""Cases that are edited copies of the others: spellings that cannot run here, and damage."""

from recipes.megatron import cpu_shim  # noqa: F401

# isort: split
import argparse
import io
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from recipes.make_damaged import truncate
from recipes.megatron import folders
from recipes.megatron.spelling import as_in_transformer_engine

SAVE = Path("input/iter_0000002")
TRACKER = Path("input/latest_checkpointed_iteration.txt")


@dataclass(frozen=True)
class Edit:
    about: str
    base: str
    apply: Callable[[], None]
    refuse: list[str] | None = None


def rank_file(rank):
    return SAVE / f"mp_rank_{rank}" / "model_optim_rng.pt"


def rewrite(files, change):
    for file in files:
        state = torch.load(file, weights_only=False)
        change(state)
        torch.save(state, file)


def rewrite_ranks(change):
    rewrite(sorted(SAVE.glob("*/model_optim_rng.pt")), change)


def respell_for_transformer_engine(has_experts):
    """Its module state is a pickle in older releases, and a byte tensor in newer ones."""
    spell = partial(as_in_transformer_engine, has_experts=has_experts)
    module_state = torch.empty(0, dtype=torch.uint8)
    if has_experts:
        torch.save(None, module_state := io.BytesIO())

    def change(state):
        state["args"].transformer_impl = "transformer_engine"
        state["args"].moe_grouped_gemm = has_experts
        model = state["model"] = {spell(name): one for name, one in state["model"].items()}
        for name in list(model):
            if re.search(r"\.layers\..*_extra_state", name):
                model[name] = model[name.replace("linear_proj", "core_attention")] = module_state

    rewrite_ranks(change)
    weights = folders.load_answer("model")
    folders.save_answer("model", {spell(name): one for name, one in weights.items()})
    if not has_experts:
        SAVE.rename(SAVE.with_name("release"))
        TRACKER.write_text("release")


def _as_in_version_zero(weights, head_size):
    """All queries come first, then all keys, then all values."""
    old = {}
    for name, tensor in weights.items():
        if "query_key_value" in name:
            by_head = tensor.unflatten(0, (-1, 3, head_size))
            tensor = torch.cat(by_head.unbind(1)).flatten(0, 1)
        name = name.replace(".encoder.", ".transformer.").replace(".self_attention.", ".attention.")
        old[name.replace("_norm.", "_layernorm.")] = tensor
    return old


def _piece(name, tensor, rank, tp):
    if re.search("word_embeddings|query_key_value|dense_h_to_4h", name):
        return tensor.chunk(tp)[rank].clone()
    if name.endswith(("dense.weight", "dense_4h_to_h.weight")):
        return tensor.chunk(tp, dim=1)[rank].contiguous()
    return tensor


def go_back_to_version_zero(tp=2):
    saved = torch.load(rank_file("00_000"), weights_only=False)["args"]
    fields = """num_layers hidden_size ffn_hidden_size num_attention_heads max_position_embeddings
        vocab_size padded_vocab_size make_vocab_size_divisible_by fp16"""
    args = argparse.Namespace(**{field: getattr(saved, field) for field in fields.split()})
    args.model_parallel_size, args.layernorm_epsilon = tp, saved.norm_epsilon
    weights = folders.load_answer("model")
    shutil.rmtree(SAVE)
    for rank in range(tp):
        pieces = {name: _piece(name, tensor, rank, tp) for name, tensor in weights.items()}
        tree = {"embedding": {}, "transformer": {}}
        for name, piece in _as_in_version_zero(pieces, saved.kv_channels).items():
            _, part, inner = name.split(".", 2)
            if part == "embedding":
                tree[part][inner.removesuffix(".weight")] = {"weight": piece}
            else:
                tree[part][inner] = piece
        file = rank_file(f"{rank:02}")
        file.parent.mkdir(parents=True)
        state = {"args": args, "iteration": 2, "model": {"language_model": tree}}
        torch.save(state, file, _use_new_zipfile_serialization=False)
    folders.save_answer("model", _as_in_version_zero(weights, saved.kv_channels))


def add_stray_files():
    for name in ("README.md", ".DS_Store"):
        Path("input", name).write_text("This is no rank's file.\n")
    shutil.rmtree("expected/upstream_tp4")


def remove(pattern):
    for path in list(Path("input").rglob(pattern)):
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)


def nudge(file, name):
    rewrite([file], lambda state: state.get("model", state)[name].view(-1)[3].add_(0.5))


def add_unknown_tensor():
    torch.manual_seed(0)
    name = "decoder.layers.0.adapter.mix.weight"
    rewrite_ranks(lambda state: state["model"].update({name: torch.randn(8, 8)}))


LLAMA, TIED, GPT3 = "torch_tp2_llama", "torch_tp2_pp2_qwen2_tied", "ms_gpt3_tp4_module_fp16"
CASES = {
    "te_tp2_pp2_qwen2": Edit(
        "Transformer Engine's names, under release/.",
        TIED,
        partial(respell_for_transformer_engine, has_experts=False),
    ),
    "te_ep2_grouped": Edit(
        "Transformer Engine's grouped experts.",
        "torch_ep2_mixtral",
        partial(respell_for_transformer_engine, has_experts=True),
    ),
    "legacy_v0_tp2_gpt2": Edit(
        "The oldest layout, with no checkpoint_version.",
        "legacy_tp2_pp2_gpt2",
        go_back_to_version_zero,
    ),
    "ms_gpt3_tp2_stray_files": Edit(
        "Other files beside the ranks'.", "ms_gpt3_tp2", add_stray_files
    ),
    "bad_torch_missing_rank": Edit(
        "A rank is gone.", TIED, partial(remove, "mp_rank_01_001"), ["mp_rank_01_001"]
    ),
    "bad_torch_missing_last_ranks": Edit(
        "TP 4 that looks like TP 2.",
        "torch_tp4_swiglu_bias",
        partial(remove, "mp_rank_0[23]"),
        ["mp_rank_02"],
    ),
    "bad_torch_truncated": Edit(
        "Half a file.", LLAMA, partial(truncate, rank_file("01"), 0.5), ["mp_rank_01"]
    ),
    "bad_torch_mixed_iterations": Edit(
        "A file from another iteration.",
        LLAMA,
        partial(rewrite, [rank_file("01")], lambda state: state.update(iteration=1)),
        ["iteration", "mp_rank_01"],
    ),
    "bad_torch_replicas_differ": Edit(
        "A norm that drifted.",
        LLAMA,
        partial(nudge, rank_file("01"), "decoder.layers.1.pre_mlp_layernorm.weight"),
        ["pre_mlp_layernorm"],
    ),
    "bad_torch_tied_copy_differs": Edit(
        "A tied head that drifted.",
        TIED,
        partial(nudge, rank_file("00_001"), "output_layer.weight"),
        ["output_layer"],
    ),
    "bad_torch_unknown_tensor": Edit(
        "A cut tensor without a rule.", LLAMA, add_unknown_tensor, ["adapter.mix.weight"]
    ),
    "bad_dist_missing_file": Edit(
        "A data file is gone.",
        "dist_tp2_pp2_llama",
        partial(remove, "__2_0.distcp"),
        ["__2_0.distcp"],
    ),
    "bad_ms_missing_rank": Edit(
        "A rank is gone.", GPT3, partial(remove, "mp_rank_02_*"), ["mp_rank_02"]
    ),
    "bad_ms_missing_last_ranks": Edit(
        "TP 4 that looks like TP 2.", GPT3, partial(remove, "mp_rank_0[23]_*"), ["mp_rank_02"]
    ),
    "bad_ms_replicas_differ": Edit(
        "Positions that drifted.",
        "ms_gpt3_tp2",
        partial(
            nudge,
            "input/mp_rank_01_model_states.pt",
            "language_model.embedding.position_embeddings.weight",
        ),
        ["position_embeddings"],
    ),
    "bad_meta_missing_last_shards": Edit(
        "Four shards that look like two.",
        "meta_llama3_mp4",
        partial(remove, "consolidated.0[23].pth"),
        ["consolidated.02.pth"],
    ),
}


def make(edit):
    shutil.copytree(Path("..", edit.base), ".", dirs_exist_ok=True)
    edit.apply()
    if edit.refuse:
        shutil.rmtree("expected")
    changes = {"about": edit.about, "real": False, "derived_from": edit.base, "refuse": edit.refuse}
    folders.describe(**json.loads(Path("case.json").read_text()) | changes)


if __name__ == "__main__":
    folders.main(CASES, make, __doc__)
