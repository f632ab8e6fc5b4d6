"""Saves one input in Megatron's `torch` format, with PyTorch alone."""

import argparse
from pathlib import Path

import torch

from bench.inputs import BY_NAME, HEADS, KV_HEADS, Grid, Shapes
from bench.plain_megatron import save_megatron


def args_for(shapes: Shapes, grid: Grid) -> argparse.Namespace:
    vocab, hidden = shapes["lm_head.weight"]
    return argparse.Namespace(
        num_layers=sum(name.endswith("q_proj.weight") for name in shapes),
        hidden_size=hidden,
        ffn_hidden_size=shapes["model.layers.0.mlp.up_proj.weight"][0],
        num_attention_heads=HEADS,
        group_query_attention=True,
        num_query_groups=KV_HEADS,
        kv_channels=hidden // HEADS,
        vocab_size=vocab,
        make_vocab_size_divisible_by=128,
        max_position_embeddings=2048,
        position_embedding_type="rope",
        rotary_base=10000,
        normalization="RMSNorm",
        layernorm_epsilon=1e-5,
        swiglu=True,
        add_bias_linear=False,
        untie_embeddings_and_output_weights=True,
        pipeline_model_parallel_size=grid.pp,
    )


def stage_shapes(args: argparse.Namespace, stage: int) -> Shapes:
    hidden, stages = args.hidden_size, args.pipeline_model_parallel_size
    qkv_heads = args.num_attention_heads + 2 * args.num_query_groups
    layer: Shapes = {
        "input_layernorm": (hidden,),
        "self_attention.linear_proj": (hidden, hidden),
        "self_attention.linear_qkv": (qkv_heads * args.kv_channels, hidden),
        "pre_mlp_layernorm": (hidden,),
        "mlp.linear_fc1": (2 * args.ffn_hidden_size, hidden),
        "mlp.linear_fc2": (hidden, args.ffn_hidden_size),
    }
    shapes: Shapes = {"embedding.word_embeddings": (args.vocab_size, hidden)} if stage == 0 else {}
    for index in range(args.num_layers // stages):
        shapes |= {f"decoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    if stage == stages - 1:
        shapes |= {"decoder.final_layernorm": (hidden,), "output_layer": (args.vocab_size, hidden)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[name for name, spec in BY_NAME.items() if spec.megatron])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    spec = BY_NAME[options.name]
    grid = spec.megatron
    assert grid
    args, dtype = args_for(spec.shapes, grid), getattr(torch, spec.dtype)
    for stage in range(grid.pp):
        weights = {
            name: torch.empty(shape).uniform_(-0.05, 0.05).to(dtype)
            for name, shape in stage_shapes(args, stage).items()
        }
        save_megatron(weights, args, options.folder, grid.tp, stage if grid.pp > 1 else None)


if __name__ == "__main__":
    main()
