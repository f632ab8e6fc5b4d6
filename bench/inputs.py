"""The checkpoints that the benchmark reads, and their cache."""

import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from bench.errors import BenchError

Shapes = dict[str, tuple[int, ...]]

_ELEMENT_BYTES = {"bfloat16": 2, "float32": 4}
_SMALL_WIDTH_DIVISOR = 16

HEADS, KV_HEADS = 32, 4
EXPERTS = 128
DEEPSEEK_HEADS = 16
ZERO_TAG = "global_step1"


def llama_shapes(layers: int) -> Shapes:
    """The weights of TinyLlama 1.1B, which has 22 layers and untied embeddings."""
    vocab, hidden, intermediate = 32000, 2048, 5632
    kv_width = hidden // HEADS * KV_HEADS
    layer: Shapes = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv_width, hidden),
        "self_attn.v_proj": (kv_width, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes: Shapes = {"model.embed_tokens.weight": (vocab, hidden)}
    for index in range(layers):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    return shapes | {"model.norm.weight": (hidden,), "lm_head.weight": (vocab, hidden)}


def moe_shapes(layers: int) -> Shapes:
    """The live weights of a Qwen3-MoE, in which each layer's experts are two stacks."""
    hidden, width = 1024, 384
    layer: Shapes = {f"self_attn.{name}_proj.weight": (hidden, hidden) for name in "qkvo"} | {
        "self_attn.q_norm.weight": (128,),
        "self_attn.k_norm.weight": (128,),
        "mlp.experts.gate_up_proj": (EXPERTS, 2 * width, hidden),
        "mlp.experts.down_proj": (EXPERTS, hidden, width),
        "mlp.gate.weight": (EXPERTS, hidden),
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
    }
    shapes: Shapes = {"model.embed_tokens.weight": (32000, hidden)}
    for index in range(layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes | {"model.norm.weight": (hidden,), "lm_head.weight": (32000, hidden)}


def deepseek_shapes(layers: int, dense: int, experts: int, width: int, unit: int) -> Shapes:
    """The live weights of a DeepSeek-V3. `width` is an expert's, and `unit` scales the rest."""
    hidden, rank = 28 * unit, 2 * unit
    heads = {"nope": 2 * unit, "rope": unit, "value": 2 * unit}
    attention: Shapes = {
        "q_a_proj": (3 * rank, hidden),
        "q_a_layernorm": (3 * rank,),
        "q_b_proj": (DEEPSEEK_HEADS * (heads["nope"] + heads["rope"]), 3 * rank),
        "kv_a_proj_with_mqa": (rank + heads["rope"], hidden),
        "kv_a_layernorm": (rank,),
        "kv_b_proj": (DEEPSEEK_HEADS * (heads["nope"] + heads["value"]), rank),
        "o_proj": (hidden, DEEPSEEK_HEADS * heads["value"]),
    }

    def mlp(prefix: str, width: int) -> Shapes:
        inputs: Shapes = {f"{prefix}.{one}_proj.weight": (width, hidden) for one in ("gate", "up")}
        return inputs | {f"{prefix}.down_proj.weight": (hidden, width)}

    routed = mlp("mlp.shared_experts", width) | {
        "mlp.experts.gate_up_proj": (experts, 2 * width, hidden),
        "mlp.experts.down_proj": (experts, hidden, width),
        "mlp.gate.weight": (experts, hidden),
        "mlp.gate.e_score_correction_bias": (experts,),
    }
    shapes: Shapes = {"model.embed_tokens.weight": (256 * unit, hidden)}
    for index in range(layers):
        layer = {f"self_attn.{name}.weight": shape for name, shape in attention.items()}
        layer |= mlp("mlp", 72 * unit) if index < dense else routed
        layer |= {f"{one}_layernorm.weight": (hidden,) for one in ("input", "post_attention")}
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes | {"model.norm.weight": (hidden,), "lm_head.weight": (256 * unit, hidden)}


def deepseek_config(shapes: Shapes) -> dict[str, int]:
    """The settings that such weights need."""

    def attention(name: str) -> tuple[int, ...]:
        return shapes[f"model.layers.0.self_attn.{name}.weight"]

    stacks = [shape for name, shape in shapes.items() if name.endswith("experts.down_proj")]
    layers = sum(name.endswith("o_proj.weight") for name in shapes)
    value_size = attention("o_proj")[1] // DEEPSEEK_HEADS
    return {
        "vocab_size": shapes["lm_head.weight"][0],
        "hidden_size": shapes["lm_head.weight"][1],
        "num_hidden_layers": layers,
        "first_k_dense_replace": layers - len(stacks),
        "num_attention_heads": DEEPSEEK_HEADS,
        "q_lora_rank": attention("q_b_proj")[1],
        "kv_lora_rank": attention("kv_b_proj")[1],
        "qk_nope_head_dim": value_size,
        "qk_rope_head_dim": value_size // 2,
        "v_head_dim": value_size,
        "n_routed_experts": stacks[0][0],
        "moe_intermediate_size": stacks[0][2],
    }


@dataclass(frozen=True)
class Grid:
    """Megatron's tensor and pipeline degrees."""

    tp: int
    pp: int = 1


@dataclass(frozen=True)
class Input:
    """A DCP of `{"model": weights}`, or the same model as Megatron or DeepSpeed saves."""

    name: str
    shapes: Shapes
    dtype: str = "bfloat16"
    # The dimension along which matrices are cut.
    shard_dim: int = 0
    # Zeros stored as holes, which take almost no disk, in place of random values.
    sparse: bool = False
    # Also "optimizer": AdamW, whose two slots have the weights' dtype.
    with_optimizer: bool = False
    megatron: Grid | None = None
    # With float32 master weights and AdamW's two slots.
    zero_stage: int | None = None
    # With a config.json that names this type.
    model_type: str | None = None

    @property
    def size_bytes(self) -> int:
        numel = sum(map(math.prod, self.shapes.values()))
        weight_bytes = numel * _ELEMENT_BYTES[self.dtype]
        if self.zero_stage:
            state_bytes = 3 * numel * _ELEMENT_BYTES["float32"]
            return state_bytes if self.zero_stage == 3 else state_bytes + weight_bytes
        return 3 * weight_bytes if self.with_optimizer else weight_bytes

    @property
    def saver(self) -> str:
        if self.zero_stage:
            return "bench.save_deepspeed"
        return "bench.save_megatron" if self.megatron else "bench.save_input"

    def small(self) -> "Input":
        """The same tensors, much narrower."""
        shapes = {
            name: tuple(size // _SMALL_WIDTH_DIVISOR for size in shape)
            for name, shape in self.shapes.items()
        }
        return replace(self, name=f"{self.name}-small", shapes=shapes)


ROWS = Input("rows-bf16", llama_shapes(layers=22))
COLUMNS = replace(ROWS, name="columns-bf16", shard_dim=1)
ROWS_FP32 = replace(ROWS, name="rows-fp32", dtype="float32")
TRAINING = Input("training-bf16", llama_shapes(layers=5), with_optimizer=True)
TENFOLD = Input("tenfold-sparse", llama_shapes(layers=247), sparse=True)
ONE_TENSOR = Input("one-tensor-sparse", {"weight": (50_000, 50_000)}, sparse=True)
MEGATRON_TP1 = replace(ROWS, name="megatron-tp1", megatron=Grid(tp=1))
MEGATRON_TP4 = replace(ROWS, name="megatron-tp4", megatron=Grid(tp=4))
MEGATRON_TP4_PP2 = replace(ROWS, name="megatron-tp4-pp2", megatron=Grid(tp=4, pp=2))
ZERO2 = Input("zero2-bf16", llama_shapes(layers=4), zero_stage=2)
ZERO3 = replace(ZERO2, name="zero3-bf16", zero_stage=3)

MOE = Input("moe-bf16", moe_shapes(layers=6), model_type="qwen3_moe")
DEEPSEEK = Input(
    "deepseek-bf16",
    deepseek_shapes(layers=6, dense=1, experts=64, width=512, unit=64),
    model_type="deepseek_v3",
)
# It has as many layers and experts as DeepSeek-V3.
DEEPSEEK_COUNTS = replace(
    DEEPSEEK,
    name="deepseek-counts",
    shapes=deepseek_shapes(layers=61, dense=3, experts=256, width=32, unit=16),
)

_DCP = (
    MOE,
    DEEPSEEK,
    DEEPSEEK_COUNTS,
    ROWS,
    COLUMNS,
    ROWS_FP32,
    TRAINING,
    TENFOLD,
    ONE_TENSOR,
)
_MEGATRON = (MEGATRON_TP1, MEGATRON_TP4, MEGATRON_TP4_PP2)
BY_NAME = {
    variant.name: variant
    for full in (*_DCP, *_MEGATRON, ZERO2, ZERO3)
    for variant in (full, full.small())
}


def require_free_space(folder: Path, size_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < size_bytes:
        raise BenchError(
            f"{folder}: needs {size_bytes / 1e9:.1f} GB free, but has {free_bytes / 1e9:.1f} GB"
        )


def cached(spec: Input, work: Path) -> Path:
    """The folder of the checkpoint under `work`. Saves it first if it is not there."""
    saver = [spec.saver, spec.name]
    return saved_once(work / "inputs" / spec.name, saver, 0 if spec.sparse else spec.size_bytes)


def saved_once(folder: Path, saver: list[str], size_bytes: int) -> Path:
    """`saver` is a module and its arguments, less the folder."""
    if folder.exists():
        return folder
    print(f"saving {folder}", file=sys.stderr)
    # An interrupted save must not pass for a cached input.
    staging = folder.with_suffix(".partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    require_free_space(staging, size_bytes)
    subprocess.run([sys.executable, "-m", *saver, staging], check=True)
    staging.rename(folder)
    # Writing back later would slow whichever contender happened to be running.
    os.sync()
    return folder
