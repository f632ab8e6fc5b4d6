"""`--dtype` on quantized weights. Each scheme is judged by its own library."""

import json
from pathlib import Path

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from arithmetic.models import EXPERTS, WIDE, build, shaken
from checks import assert_same_tensors, read_tensors
from convert.folders import load_model, read_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CAST = ("convert", "in", "out", "--dtype", "bf16")
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def save_quantized(tensors, settings=None):
    """Each tensor is in a shard of its own, so that no scale lies beside its codes."""
    Path("in").mkdir()
    for number, (name, tensor) in enumerate(tensors.items(), 1):
        shard = f"in/model-{number:05}-of-{len(tensors):05}.safetensors"
        save_file({name: tensor.contiguous()}, shard)
    if settings:
        Path("in/config.json").write_text(json.dumps({"quantization_config": settings}))


def fp8_codes(*shape):
    return (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)


def assert_cast_gives(reshard, expected):
    reshard(*CAST, "--verify")
    assert_same_tensors(
        read_tensors("out"), {n: t.bfloat16().contiguous() for n, t in expected.items()}
    )
    if Path("in/config.json").exists():
        assert "quantization_config" not in read_json("out/config.json")
    assert_same_tensors(reshard.merged("in", "--dtype", "bf16"), read_tensors("out"))
    reshard("diff", "in", "out", "--dtype", "bf16")


@pytest.mark.parametrize(
    ("leaf", "shape", "grid", "block", "settings"),
    [
        ("weight_scale_inv", (200, 300), (2, 3), (128, 128), FP8_BLOCKS),
        ("weight_scale_inv", (3, 130, 256), (3, 2, 2), (128, 128), FP8_BLOCKS),
        ("scale", (256, 384), (2, 3), (128, 128), None),
        ("weight_scale", (20, 30), (20, 1), (1, 30), {"quant_method": "fbgemm_fp8"}),
        ("weight_scale", (20, 30), (20,), (1, 30), None),
        ("weight_scale", (20, 30), (), (20, 30), {"quant_method": "compressed-tensors"}),
    ],
)
def test_fp8(reshard, leaf, shape, grid, block, settings):
    codes, scales = fp8_codes(*shape), torch.rand(grid) / 100
    tensors = {"a.weight": codes, f"a.{leaf}": scales, "a.input_scale": torch.ones(())}
    save_quantized(tensors, settings)
    scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
    spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    assert_cast_gives(reshard, {"a.weight": codes.float() * spread[..., : shape[-2], : shape[-1]]})


def test_mxfp4(reshard):
    blocks = torch.randint(256, (2, 70, 3, 16), dtype=torch.uint8)
    scales = torch.randint(118, 130, (2, 70, 3), dtype=torch.uint8)
    name = "model.layers.0.mlp.experts.down_proj"
    save_quantized({f"{name}_blocks": blocks, f"{name}_scales": scales}, {"quant_method": "mxfp4"})
    assert_cast_gives(reshard, {name: convert_moe_packed_tensors(blocks, scales)})


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("columns", "group_size"), [(96, 32), (21, None)])
def test_int4(reshard, symmetric, columns, group_size):
    strategy = "group" if group_size else "channel"
    weights = QuantizationArgs(
        num_bits=4, symmetric=symmetric, strategy=strategy, group_size=group_size
    )
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    grid = (11, columns // (group_size or columns))
    plain = {
        "weight": torch.randn(11, columns),
        "weight_scale": (torch.rand(grid) / 2 + 0.1).bfloat16(),
    }
    if not symmetric:
        plain["weight_zero_point"] = torch.randint(-8, 8, grid, dtype=torch.int8)
    packed = PackedQuantizationCompressor.compress(plain, scheme)
    groups = {"group_0": scheme.model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    save_quantized({f"a.{name}": tensor for name, tensor in packed.items()}, settings)
    expected = PackedQuantizationCompressor.decompress(packed, scheme)["weight"]
    assert_cast_gives(reshard, {"a.weight": expected})


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("nested", "storage"), [(False, torch.uint8), (True, torch.uint8), (False, torch.bfloat16)]
)
def test_bitsandbytes(reshard, quant_type, nested, storage):
    codes, state = bnb.quantize_4bit(
        torch.randn(130, 192),
        quant_type=quant_type,
        compress_statistics=nested,
        quant_storage=storage,
    )
    tensors = {f"a.weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    save_quantized({"a.weight": codes} | tensors, {"quant_method": "bitsandbytes"})
    reshard(*CAST[:-1], "fp32")
    expected = {"a.weight": bnb.dequantize_4bit(codes, state)}
    torch.testing.assert_close(read_tensors("out"), expected, rtol=2e-6, atol=0)


def test_a_qlora_run_is_merged(reshard):
    build(**WIDE).save_pretrained("plain")
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = AutoModelForCausalLM.from_pretrained(
        "plain", quantization_config=settings, device_map="cpu"
    )
    base.save_pretrained("base")
    live = shaken(peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj"])))
    live.save_pretrained("adapter")
    reshard("convert", "adapter", "out", "--merge-adapter", "--like", "base", "--verify")
    layer = live.base_model.model.model.layers[1].self_attn.q_proj
    weight = layer.base_layer.weight
    expected = bnb.dequantize_4bit(weight.data, weight.quant_state) + layer.get_delta_weight(
        "default"
    )
    torch.testing.assert_close(load_model("out").model.layers[1].self_attn.q_proj.weight, expected)


@pytest.mark.parametrize("target", [("dcp",), ("megatron", "--names", "te-grouped", "--tp", 2)])
def test_a_quantized_folder_starts_a_run_in_one_command(reshard, target):
    build("qwen3_moe", **WIDE | EXPERTS | {"moe_intermediate_size": 128}).save_pretrained("plain")
    reshard("convert", "plain", "in", "--quantize", "fp8")
    reshard(*CAST)
    reshard("convert", "in", "start", "--dtype", "bf16", "--to", *target, "--verify")
    assert not any("quantiz" in path.read_text() for path in Path("start").rglob("config.json"))
    reshard("convert", "start", "back", "--to", "hf", "--like", "in")
    assert_same_tensors(load_model("back").state_dict(), load_model("out").state_dict())


@pytest.mark.parametrize(
    ("leaves", "settings", "words"),
    [
        ({"qweight": torch.int32, "scales": torch.float16}, {"quant_method": "gptq"}, ["gptq"]),
        (
            {"weight": torch.int8, "SCB": torch.float32},
            {"quant_method": "bitsandbytes"},
            ["bitsandbytes"],
        ),
        ({"weight": torch.float8_e4m3fn}, FP8_BLOCKS, ["a.weight", "scales"]),
        (
            {"weight": torch.float8_e4m3fn, "weight_scale": torch.float32},
            {"quant_method": "compressed-tensors", "transform_config": {"config_groups": 1}},
            ["compressed-tensors"],
        ),
    ],
)
def test_other_schemes_are_refused_by_name(reshard, leaves, settings, words):
    save_quantized({f"a.{leaf}": torch.ones(4, 4).to(t) for leaf, t in leaves.items()}, settings)
    reshard.refuses(*CAST, saying=words)
    reshard.refuses("average", "in", "in", "out", saying=words[:1])


def test_the_file_of_modelopt_counts_as_a_config(reshard):
    save_quantized({"a.weight": fp8_codes(4, 4), "a.weight_scale": torch.ones(())})
    settings = Path("in/hf_quant_config.json")
    settings.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    reshard.refuses(*CAST, saying=["nvfp4"])
    settings.write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    reshard(*CAST)
    assert not Path("out/hf_quant_config.json").exists()


@pytest.mark.parametrize(("settings", "words"), [(None, ["blocks"]), (FP8_BLOCKS, ["do not fit"])])
def test_the_size_of_a_block_is_never_guessed(reshard, settings, words):
    save_quantized(
        {"a.weight": fp8_codes(192, 192), "a.weight_scale_inv": torch.ones(2, 4)}, settings
    )
    reshard.refuses(*CAST, saying=["a.weight", *words])


def test_stacked_experts_start_as_parameters_under_zero(reshard):
    build("qwen3_moe", **EXPERTS).save_pretrained("in")
    result = reshard(*CAST, "--to", "deepspeed", "--zero-stage", 3, "--dp", 2, "--verify")
    assert "as buffers" not in result.stderr
