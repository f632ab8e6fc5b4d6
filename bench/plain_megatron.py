"""What users run today: torch.load every rank of a Megatron Llama, cat, chunk, and save."""

import argparse
import copy
import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

Weights = dict[str, torch.Tensor]

TRACKER = "latest_checkpointed_iteration.txt"
ITERATION = 1

_VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight")
_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")


def rank_file(folder: Path, rank: int, stage: int | None = None) -> Path:
    name = f"mp_rank_{rank:02}" + ("" if stage is None else f"_{stage:03}")
    return folder / f"iter_{ITERATION:07}" / name / "model_optim_rng.pt"


def shifted(name: str, layers: int) -> str:
    return _LAYER.sub(lambda number: str(int(number[0]) + layers), name)


def _axis(name: str) -> int:
    return 1 if "linear_proj" in name or "linear_fc2" in name else 0


def _joined(name: str, parts: list[torch.Tensor]) -> torch.Tensor:
    if "layernorm" in name or len(parts) == 1:
        return parts[0]
    if "linear_fc1" in name:
        parts = [part.chunk(2)[half] for half in (0, 1) for part in parts]
    return torch.cat(parts, _axis(name))


def _part(name: str, whole: torch.Tensor, rank: int, tp: int) -> torch.Tensor:
    if "layernorm" in name:
        return whole
    sections = whole.chunk(2 if "linear_fc1" in name else 1)
    return torch.cat([section.chunk(tp, _axis(name))[rank] for section in sections])


def load(folder: Path) -> tuple[Weights, argparse.Namespace]:
    def read(path: Path) -> Any:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, weights_only=True)

    ranks = [read(path) for path in sorted(folder.glob("iter_*/*/model_optim_rng.pt"))]
    args = ranks[0]["args"]
    pp = args.pipeline_model_parallel_size
    weights: Weights = {}
    for stage in range(pp):
        shares = [rank["model"] for rank in ranks[stage::pp]]
        for name in [name for name in shares[0] if not name.endswith("_extra_state")]:
            whole = _joined(name, [share.pop(name) for share in shares])
            if name in _VOCABULARY:
                whole = whole[: args.vocab_size]
            weights[shifted(name, stage * args.num_layers // pp)] = whole
    return weights, args


def save_megatron(
    weights: Weights, args: argparse.Namespace, folder: Path, tp: int, stage: int | None = None
) -> None:
    args = copy.copy(args)
    args.tensor_model_parallel_size = tp
    padding = -args.vocab_size % (args.make_vocab_size_divisible_by * tp)
    args.padded_vocab_size = args.vocab_size + padding
    weights = weights | {
        name: torch.nn.functional.pad(weights[name], (0, 0, 0, padding))
        for name in _VOCABULARY
        if name in weights
    }
    for rank in range(tp):
        model = {name: _part(name, whole, rank, tp) for name, whole in weights.items()}
        path = rank_file(folder, rank, stage)
        path.parent.mkdir(parents=True)
        state = {"args": args, "checkpoint_version": 3.0, "iteration": ITERATION, "model": model}
        torch.save(state, path)
    (folder / TRACKER).write_text(str(ITERATION))


def save_hugging_face(weights: Weights, args: argparse.Namespace, folder: Path) -> None:
    tensors = {
        "model.embed_tokens": weights["embedding.word_embeddings.weight"],
        "model.norm": weights["decoder.final_layernorm.weight"],
        "lm_head": weights["output_layer.weight"],
    }
    groups, head = args.num_query_groups, args.kv_channels
    rows = [args.num_attention_heads // groups * head, head, head]
    for index in range(args.num_layers):
        old = f"decoder.layers.{index}.{{}}.weight".format
        blocks = weights.pop(old("self_attention.linear_qkv")).unflatten(0, (groups, -1))
        query, key, value = (part.flatten(0, 1) for part in blocks.split(rows, 1))
        gate, up = weights[old("mlp.linear_fc1")].chunk(2)
        layer = {
            "self_attn.q_proj": query,
            "self_attn.k_proj": key,
            "self_attn.v_proj": value,
            "self_attn.o_proj": weights[old("self_attention.linear_proj")],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": weights[old("mlp.linear_fc2")],
            "input_layernorm": weights[old("input_layernorm")],
            "post_attention_layernorm": weights[old("pre_mlp_layernorm")],
        }
        tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    folder.mkdir(parents=True)
    named = {f"{name}.weight": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": args.vocab_size,
        "hidden_size": args.hidden_size,
        "intermediate_size": args.ffn_hidden_size,
        "num_hidden_layers": args.num_layers,
        "num_attention_heads": args.num_attention_heads,
        "num_key_value_heads": groups,
    }
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tp", type=int, help="the new degree; without it, write Hugging Face")
    options = parser.parse_args()
    weights, args = load(options.checkpoint)
    if options.tp:
        args.pipeline_model_parallel_size = 1
        save_megatron(weights, args, options.out, options.tp)
    else:
        save_hugging_face(weights, args, options.out)


if __name__ == "__main__":
    main()
