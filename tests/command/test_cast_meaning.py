"""A cast changes the precision of a model, and never which model it is."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from checks import assert_same_tensors, read_tensors, without_steps
from command.inputs import TRAINER, random_weights, save_dcp
from recipes.models import tiny_llama

SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2}
MODELS = {
    "deepseek_v3": SMALL
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 8}
    | {"moe_intermediate_size": 8, "n_routed_experts": 2, "num_experts_per_tok": 1}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"q_lora_rank": 8, "kv_lora_rank": 8},
    "t5": {"vocab_size": 32, "d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1},
    "rwkv": SMALL,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("model_type", MODELS)
def test_a_cast_model_loads_as_transformers_would_cast_it(reshard, model_type, dtype):
    config = transformers.AutoConfig.for_model(model_type, **MODELS[model_type])
    model = transformers.AutoModel.from_config(config)
    for tensor in model.state_dict().values():
        tensor.normal_()
    model.save_pretrained("in")
    reshard("convert", "in", "out", "--dtype", str(dtype).removeprefix("torch."), "--verify")
    got, want = (transformers.AutoModel.from_pretrained(p, dtype=dtype) for p in ("out", "in"))
    assert_same_tensors(got.state_dict(), want.state_dict())
    assert dtype in {tensor.dtype for tensor in read_tensors("out").values()}


def test_the_first_glob_that_matches_decides(reshard):
    weights = random_weights() | {"gate.expert_bias": torch.randn(4)}
    save_file(weights, "in.safetensors")
    globs = ["*.0.bias=fp32", "*.bias=fp16", "*.expert_bias=fp16"]
    got = reshard.merged("in.safetensors", "--dtype", "bf16", *(f"--dtype-of={g}" for g in globs))
    want = {n: w.half() if n.endswith("bias") else w.bfloat16() for n, w in weights.items()}
    assert_same_tensors(got, want | {"encoder.0.bias": weights["encoder.0.bias"]})


def test_both_names_of_a_tied_weight_get_one_type(reshard):
    shared = torch.randn(4, 4)
    torch.save({"embed.weight": shared, "head.weight": shared}, "in.pt")
    got = reshard.merged("in.pt", "--dtype-of", "head.*=bf16")
    assert_same_tensors(got, dict.fromkeys(["embed.weight", "head.weight"], shared.bfloat16()))


@pytest.mark.parametrize("text", ["fp16", "=fp16", "a=fp17", "a=int8"])
def test_a_malformed_override_is_refused(reshard, text):
    save_file(random_weights(), "in.safetensors")
    reshard.refuses("merge", "in.safetensors", "out", "--dtype-of", text, saying=["--dtype-of"])


def test_a_glob_that_matches_nothing_gets_a_warning(reshard):
    save_file(random_weights(), "in.safetensors")
    report = reshard.json("merge", "in.safetensors", "out", "--dtype-of", "nope=fp16")
    assert report["warnings"] == ["--dtype-of 'nope' matched no name"]


@pytest.mark.parametrize("target", ["dcp", "fsdp", "fsdp-full"])
def test_moments_are_cast_only_by_name(reshard, cases, target):
    moments = without_steps(cases.expected(TRAINER, "optimizer"))
    job = ("convert", cases.input(TRAINER), "--to", target, "--dtype", "fp16", "--verify")
    reshard(*job, "kept")
    assert_same_tensors(without_steps(reshard.merged("kept", "--part", "optimizer")), moments)
    assert {tensor.dtype for tensor in reshard.merged("kept").values()} == {torch.float16}

    reshard(*job, "cast", "--dtype-of", "*.exp_avg=bf16")
    want = {n: m.bfloat16() if n.endswith(".exp_avg") else m for n, m in moments.items()}
    assert_same_tensors(without_steps(reshard.merged("cast", "--part", "optimizer")), want)


def test_a_glob_for_some_weights_does_not_reach_their_moments(reshard, cases):
    reshard("convert", cases.input(TRAINER), "out", "--dtype-of", "*norm*=fp16", "--verify")
    assert reshard.merged("out")["model.norm.weight"].dtype == torch.float16
    got = reshard.merged("out", "--part", "optimizer")
    assert_same_tensors(without_steps(got), without_steps(cases.expected(TRAINER, "optimizer")))


def test_a_cast_does_not_untie_a_head_that_is_stored_twice(reshard):
    model = tiny_llama(tied=True)
    save_dcp(model.state_dict(), "in")
    model.config.save_pretrained("in")
    reshard("convert", "in", "out", "--to", "hf", "--dtype", "bf16", "--dtype-of", "*embed*=fp32")
    assert transformers.AutoConfig.from_pretrained("out").tie_word_embeddings
    assert "lm_head.weight" not in read_tensors("out")


def test_the_tables_of_an_8_bit_optimizer_are_not_cast(reshard):
    state = {"w": {"state1": torch.ones(4, dtype=torch.uint8), "absmax1": torch.rand(1)}}
    optimizer = {"state": state, "param_groups": [{"params": ["w"]}]}
    torch.save({"model": {"w": torch.ones(4)}, "optimizer": optimizer}, "in.pt")
    job = ("merge", "in.pt", "out", "--part", "optimizer", "--dtype-of", "state.*=fp16")
    reshard.refuses(*job, saying=["absmax1", "quantized"])


def test_zeros_moments_can_be_narrowed_for_another_framework(reshard, cases):
    source = cases.input("deepspeed/zero3-dp2-fp32")
    reshard("convert", source, "out", "--to", "dcp", "--dtype-of", "state.*=bf16", "--verify")
    moments = without_steps(reshard.merged("out", "--part", "optimizer"))
    assert {moment.dtype for moment in moments.values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    "scale", ["weight_scale", "weight_scale_inv", "scale_weight", "weight_quantizer._scale"]
)
def test_float8_codes_are_not_cast_without_their_scale(reshard, scale):
    layer = {"up.weight": torch.randn(4, 4).to(torch.float8_e4m3fn), f"up.{scale}": torch.rand(1)}
    norm = torch.rand(4)
    save_file(layer | {"norm.weight": norm}, "in.safetensors")
    refused = ["merge", "in.safetensors", "out"]
    reshard.refuses(*refused, "--dtype-of", "up.weight=bf16", saying=["'up.weight'"])
    if "quantizer" in scale:
        reshard.refuses(*refused, "--dtype", "bf16", saying=["'up.weight'"])
    else:
        plain = reshard.merged("in.safetensors", "--dtype", "fp32")["up.weight"]
        assert torch.equal(plain, layer["up.weight"].float() * layer[f"up.{scale}"])
    got = reshard.merged("in.safetensors", "--dtype-of", "norm.*=bf16")
    assert_same_tensors(got, layer | {"norm.weight": norm.bfloat16()})


def codes(dtype):
    return torch.randint(100, (8, 4), dtype=torch.uint8).view(dtype)


QUANTIZED = {
    "bitsandbytes-4bit": {"weight": codes(torch.uint8), "weight.absmax": torch.rand(2)},
    "bitsandbytes-under-fsdp": {"weight": codes(torch.float16), "weight.quant_map": torch.rand(16)},
    "bitsandbytes-8bit": {"weight": codes(torch.int8), "SCB": torch.rand(8)},
    "squeezellm": {"qweight": codes(torch.int32), "lookup_table": torch.rand(8, 16).half()},
    "gptq": {"qweight": codes(torch.int32), "scales": torch.rand(1, 8).half()},
    "compressed-tensors": {"weight_packed": codes(torch.int32), "weight_scale": torch.rand(8, 1)},
}


@pytest.mark.parametrize("scheme", QUANTIZED)
def test_a_layer_of_integer_codes_stays_as_it_is(reshard, scheme):
    layer = {f"up.{name}": tensor for name, tensor in QUANTIZED[scheme].items()}
    others = {"up.bias": torch.rand(8), "norm.scale": torch.rand(8)}
    save_file(layer | others, "in.safetensors")
    got = reshard.merged("in.safetensors", "--dtype", "bf16")
    assert_same_tensors(got, layer | {name: tensor.bfloat16() for name, tensor in others.items()})
    reshard.refuses("merge", "in.safetensors", "out", "--dtype-of", "*=bf16", saying=["quantized"])


@pytest.mark.parametrize("target", ["hf", "dcp", "fsdp-full", "deepspeed"])
def test_no_target_takes_a_cast_that_overflows(reshard, target):
    save_file({"wide.weight": torch.tensor([[1.0, -7e4]])}, "in.safetensors")
    job = ("convert", "in.safetensors", "out", "--to", target, "--dtype")
    reshard.refuses(*job, "fp16", saying=["'wide.weight'"])
    reshard(*job, "bf16")
    assert Path("out").is_dir()
