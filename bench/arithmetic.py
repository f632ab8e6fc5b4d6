"""Prepares the input of a job that computes, runs peft on it, or checks the job's output.

The folder has a model in `base`, from which this makes `source`. A program of its own, so that the
process that measures never holds PyTorch.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from bench.check_output import read_merged
from bench.inputs import BY_NAME, HEADS, KV_HEADS

Tensors = dict[str, torch.Tensor]

BLOCK = 128
PEFT_PREFIX = "base_model.model."
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# The three other checkpoints of an average are the base times these.
FACTORS = {"b": 0.5, "c": -1.0, "d": 2.0}


def is_linear(name: str) -> bool:
    return name.endswith("_proj.weight")


def llama_config(base: Tensors) -> dict[str, object]:
    vocabulary, hidden = base["lm_head.weight"].shape
    return {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": base["model.layers.0.mlp.up_proj.weight"].shape[0],
        "num_hidden_layers": sum(name.endswith("o_proj.weight") for name in base),
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "tie_word_embeddings": False,
    }


def save(folder: Path, tensors: Tensors, config: dict[str, object], prefix: str = "") -> None:
    folder.mkdir(parents=True)
    save_file(tensors, folder / f"{prefix}model.safetensors")
    (folder / f"{prefix}config.json").write_text(json.dumps(config))


def quantized_parts(kind: str, name: str, weight: torch.Tensor) -> Tensors:
    rows, columns = weight.shape
    if kind == "from-fp8":
        scales = torch.rand(-(-rows // BLOCK), -(-columns // BLOCK))
        return {name: weight.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    groups = (1, rows, columns // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*groups, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(118, 130, groups, dtype=torch.uint8),
    }


def prepare(kind: str, folder: Path, base: Tensors, rank: int) -> None:
    source = folder / "source"
    config = llama_config(base)
    (folder / "base/config.json").write_text(json.dumps(config))
    linear = {name: weight for name, weight in base.items() if is_linear(name)}
    if kind == "lora":
        factors = {}
        for name, weight in linear.items():
            module = PEFT_PREFIX + name.removesuffix(".weight")
            factors[f"{module}.lora_A.weight"] = torch.randn(rank, weight.shape[1]) / 10
            factors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], rank) / 10
        targets = sorted({name.split(".")[-2] for name in linear})
        fields = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
        save(source, factors, fields, "adapter_")
    elif kind == "average":
        for one, factor in FACTORS.items():
            save(source / one, {name: weight * factor for name, weight in base.items()}, config)
    elif kind != "to-fp8":
        tensors = {name: weight for name, weight in base.items() if name not in linear}
        for name, weight in linear.items():
            tensors |= quantized_parts(kind, name, weight)
        settings = {"quant_method": kind.removeprefix("from-"), "weight_block_size": [BLOCK] * 2}
        save(source, tensors, {"quantization_config": settings, "tie_word_embeddings": False})


def merge_with_peft(folder: Path, out: Path) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.bfloat16)
    PeftModel.from_pretrained(base, folder / "source").merge_and_unload().save_pretrained(out)


def dequantized_fp8(tensors: Tensors, name: str) -> torch.Tensor:
    rows, columns = tensors[name].shape
    scales = tensors[f"{name}_scale_inv"].repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return tensors[name].float() * scales[:rows, :columns]


def expected_weight(kind: str, name: str, weight: torch.Tensor, source: Tensors) -> torch.Tensor:
    if kind == "average":
        return weight.float() * (1 + sum(FACTORS.values())) / 4
    if not is_linear(name) or kind == "to-fp8":
        return weight.float()
    if kind == "from-fp8":
        return dequantized_fp8(source, name)
    if kind == "lora":
        module = PEFT_PREFIX + name.removesuffix(".weight")
        return weight + source[f"{module}.lora_B.weight"] @ source[f"{module}.lora_A.weight"]
    blocks = source[f"{name}_blocks"].int()
    values = torch.stack([E2M1[blocks & 15], E2M1[blocks >> 4]], -1).flatten(-2)
    scaled = values * torch.exp2(source[f"{name}_scales"][..., None] - 127.0)
    return scaled.flatten(-2).transpose(1, 2)


def wrong_weights(kind: str, folder: Path, out: Path) -> Iterator[str]:
    """Looks at one layer in ten, and at all that lies outside the layers."""
    source, found = read_merged(folder / "source"), read_merged(out)
    for name, weight in read_merged(folder / "base").items():
        if ".layers." in name and not name.split(".")[2].endswith("1"):
            continue
        is_fp8 = kind == "to-fp8" and is_linear(name)
        result = dequantized_fp8(found, name) if is_fp8 else found[name].float()
        tolerance = 0.07 if is_fp8 else 2**-8
        expected = expected_weight(kind, name, weight, source)
        if not torch.allclose(result, expected, rtol=tolerance, atol=1e-4):
            yield name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind")
    parser.add_argument("folder", type=Path)
    parser.add_argument("action", choices=["prepare", "peft", "check"])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--out", type=Path)
    parser.add_argument(
        "--shapes", choices=BY_NAME, help="take only this input's shapes as the base"
    )
    args = parser.parse_args()
    if args.action == "prepare" and args.shapes:
        shapes = BY_NAME[args.shapes].shapes.items()
        base = {name: torch.empty(shape, device="meta") for name, shape in shapes}
        prepare(args.kind, args.folder, base, args.rank)
    elif args.action == "prepare":
        prepare(args.kind, args.folder, read_merged(args.folder / "base"), args.rank)
    elif args.action == "peft":
        merge_with_peft(args.folder, args.out)
    elif name := next(wrong_weights(args.kind, args.folder, args.out), None):
        sys.exit(f"{args.out}: {name} is not what PyTorch computes")


if __name__ == "__main__":
    main()
