"""Saves checkpoints with as many files and tensors as a large run has, but small ones.

No machine here can run a thousand ranks, so one process writes what each would have written, with
the frameworks' own classes. Each function returns the weights that it saved.
"""

import argparse
import io
import json
import pickle
import shutil
import zlib
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from bench.inputs import HEADS, ZERO_TAG, Grid, Shapes
from bench.plain_megatron import Weights, save_megatron, shifted
from bench.save_megatron import args_for, stage_shapes

_WIDTH = 64


def _random(shapes: Shapes) -> Weights:
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def _one_row_for_each_rank(ranks: int, tensors: int) -> Weights:
    return _random(
        {f"layers.{i // 10}.block.{i % 10}.weight": (ranks, _WIDTH) for i in range(tensors)}
    )


def _item_maker() -> Callable[[bytes], bytes]:
    """As torch.save of one row, which would take minutes for a million."""
    row, stream = torch.randn(1, _WIDTH), io.BytesIO()
    torch.save(row, stream)

    def crc(data: bytes) -> bytes:
        return zlib.crc32(data).to_bytes(4, "little")

    head, tail = stream.getvalue().split(row.numpy().tobytes())
    around_crcs = tail.split(crc(row.numpy().tobytes()))
    return lambda data: head + data + crc(data).join(around_crcs)


def save_dcp(folder: Path, ranks: int, tensors: int = 1000) -> Weights:
    weights, item_of = _one_row_for_each_rank(ranks, tensors), _item_maker()
    rows = {name: weight.numpy() for name, weight in weights.items()}
    places = {}
    for rank in range(ranks):
        file = f"__{rank}_0.distcp"
        with open(folder / file, "wb") as stream:
            for name in weights:
                # Each rank sends its own copy of the key, so the pickle does not share them.
                index = dcp.MetadataIndex(f"model.{name}", (rank, 0), rank)
                offset = stream.tell()
                places[index] = _StorageInfo(
                    file, offset, stream.write(item_of(rows[name][rank].tobytes()))
                )
    entries: dict[str, dcp.STORAGE_TYPES] = {
        f"model.{name}": dcp.TensorStorageMetadata(
            dcp.TensorProperties(weight.dtype),
            weight.shape,
            [
                dcp.ChunkStorageMetadata(torch.Size((rank, 0)), torch.Size((1, _WIDTH)))
                for rank in range(ranks)
            ],
        )
        for name, weight in weights.items()
    }
    paths = {f"model.{name}": ("model", name) for name in weights}
    with open(folder / ".metadata", "wb") as stream:
        pickle.dump(dcp.Metadata(entries, paths, places, version="1.0.0"), stream)
    return weights


def save_zero3(folder: Path, ranks: int, tensors: int = 1000) -> Weights:
    weights = _one_row_for_each_rank(ranks, tensors)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    common = {"ds_config": config, "ds_version": "0.19.5"}
    model: dict[str, object] = common | {
        "module": OrderedDict((name, torch.empty(0)) for name in weights),
        "buffer_names": [],
        "optimizer": None,
        "param_shapes": [OrderedDict((name, weight.shape) for name, weight in weights.items())],
        "shared_params": {},
        "lr_scheduler": None,
        "global_steps": 1,
        "dp_world_size": ranks,
        "mp_world_size": 1,
    }
    (tag := folder / ZERO_TAG).mkdir()
    torch.save(model, first := tag / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    groups = torch.optim.AdamW([torch.empty(1)]).state_dict()["param_groups"]
    for rank, flat in enumerate(torch.cat(list(weights.values()), dim=1)):
        state = {"step": torch.tensor(1.0), "exp_avg": flat / 2, "exp_avg_sq": flat.square()}
        saved = {
            "zero_stage": 3,
            "partition_count": ranks,
            "optimizer_state_dict": {"state": {0: state}, "param_groups": groups},
            "fp32_flat_groups": [flat.clone()],
        }
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(common | {"optimizer_state_dict": saved}, tag / f"{stem}_optim_states.pt")
        if rank > 0:
            shutil.copy(first, tag / f"{stem}_model_states.pt")
    (folder / "latest").write_text(ZERO_TAG)
    return weights


def save_megatron_grid(folder: Path, layers: int) -> Weights:
    grid, hidden = Grid(tp=8, pp=16), 2 * HEADS
    args = args_for(
        {"lm_head.weight": (1024, hidden), "model.layers.0.mlp.up_proj.weight": (128, hidden)}, grid
    )
    args.num_layers, args.num_query_groups = layers, grid.tp
    weights: Weights = {}
    for stage in range(grid.pp):
        own = _random(stage_shapes(args, stage))
        save_megatron(own, args, folder, grid.tp, stage)
        weights |= {
            shifted(name, stage * layers // grid.pp): tensor for name, tensor in own.items()
        }
    return weights


def save_moe(folder: Path, layers: int, experts: int = 480) -> Weights:
    hidden, inner, vocabulary = 16, 8, 128
    layer: Shapes = {
        **{f"self_attn.{kind}_proj": (hidden, hidden) for kind in "qkvo"},
        **{f"self_attn.{kind}_norm": (hidden // 2,) for kind in "qk"},
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "mlp.gate": (experts, hidden),
    }
    for expert in range(experts):
        layer |= {f"mlp.experts.{expert}.{kind}_proj": (inner, hidden) for kind in ("gate", "up")}
        layer[f"mlp.experts.{expert}.down_proj"] = (hidden, inner)
    ends: Shapes = {
        "model.embed_tokens": (vocabulary, hidden),
        "model.norm": (hidden,),
        "lm_head": (vocabulary, hidden),
    }
    shards = [
        {f"model.layers.{i}.{key}": shape for key, shape in layer.items()} for i in range(layers)
    ]

    weights: Weights = {}
    files: dict[str, str] = {}
    for number, shapes in enumerate([*shards, ends], start=1):
        own = _random({f"{key}.weight": shape for key, shape in shapes.items()})
        file = f"model-{number:05}-of-{layers + 1:05}.safetensors"
        save_file(own, folder / file, {"format": "pt"})
        weights |= own
        files |= dict.fromkeys(own, file)
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_act": "silu",
        "hidden_size": hidden,
        "head_dim": hidden // 2,
        "intermediate_size": inner,
        "moe_intermediate_size": inner,
        "max_position_embeddings": 128,
        "norm_topk_prob": True,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "num_hidden_layers": layers,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "vocab_size": vocabulary,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    return weights


SAVERS: dict[str, Callable[..., Weights]] = {
    "dcp": save_dcp,
    "zero3": save_zero3,
    "megatron": save_megatron_grid,
    "moe": save_moe,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=SAVERS)
    parser.add_argument("size", type=int, help="its ranks or layers")
    parser.add_argument("folder", type=Path, help="gets checkpoint/ and weights.safetensors")
    parser.add_argument("--tensors", type=int, help="for dcp and zero3 (default 1000)")
    args = parser.parse_args()
    options = {"tensors": args.tensors} if args.tensors else {}
    (args.folder / "checkpoint").mkdir()
    weights = SAVERS[args.kind](args.folder / "checkpoint", args.size, **options)
    save_file(weights, args.folder / "weights.safetensors")


if __name__ == "__main__":
    main()
