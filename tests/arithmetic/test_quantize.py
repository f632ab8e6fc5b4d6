"""`--quantize fp8`. transformers must load the result as the model that went in."""

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

from arithmetic.models import EXPERTS, WIDE, adapted, build
from checks import assert_same_tensors, read_tensors
from convert.folders import load_model, read_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUANTIZE = ("convert", "in", "out", "--quantize", "fp8")
MOE = WIDE | EXPERTS | {"moe_intermediate_size": 128}
SMALL_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "head_dim": 32}


def test_each_block_has_its_own_scale(reshard):
    live = build(**WIDE | {"intermediate_size": 300}).bfloat16()
    name = "model.layers.1.mlp.up_proj.weight"
    live.state_dict()[name][128:256] = 0
    live.save_pretrained("in")
    assert "short blocks" in reshard(*QUANTIZE, "--verify").stderr
    blocks = live.state_dict()[name].float().split(128)
    scales = torch.stack([block.abs().max() / 448 for block in blocks]).view(3, 1)
    scales[1] = 1
    codes = torch.cat([block / scale for block, scale in zip(blocks, scales, strict=True)])
    expected = {name: codes.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    found = read_tensors("out")
    assert_same_tensors({one: found[one] for one in expected}, expected)
    for kept in ("lm_head", "model.embed_tokens", "model.norm"):
        assert torch.equal(found[f"{kept}.weight"], live.state_dict()[f"{kept}.weight"])
        assert kept in read_json("out/config.json")["quantization_config"]["modules_to_not_convert"]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", WIDE | {"tie_word_embeddings": True}),
        ("qwen2_moe", MOE | {"shared_expert_intermediate_size": 128}),
        ("gpt_neox", WIDE),
        ("nemotron_h", WIDE | {"layers_block_type": ["mamba", "attention", "mlp"]} | SMALL_MAMBA),
        ("mixtral", WIDE | {"num_local_experts": 3}),
    ],
)
def test_transformers_loads_the_result(reshard, model_type, settings):
    live = build(model_type, **settings).bfloat16()
    live.save_pretrained("in")
    reshard(*QUANTIZE)
    # Without a GPU, transformers dequantizes what it loads.
    loaded = load_model("out").state_dict()
    torch.testing.assert_close(loaded, live.state_dict(), rtol=0.07, atol=1e-4)

    # With one, it makes these layers, and then needs a scale for each of them.
    config = FineGrainedFP8Config.from_dict(read_json("out/config.json")["quantization_config"])
    layers = replace_with_fp8_linear(
        build(model_type, **settings), config.modules_to_not_convert, config
    )
    scaled = {
        name.removesuffix("_scale_inv") for name in layers.state_dict() if "_scale_inv" in name
    }
    assert scaled == {
        name for name, one in live.state_dict().items() if not torch.equal(one, loaded[name])
    }


def test_a_megatron_run_is_quantized_under_the_names_in_files(reshard):
    build("qwen3_moe", **MOE).save_pretrained("in")
    reshard(*QUANTIZE)
    reshard("convert", "in", "run", "--to", "megatron", "--tp", 2, "--names", "te-grouped")
    reshard("convert", "run", "back", "--to", "hf", "--quantize", "fp8", "--like", "in", "--verify")
    assert_same_tensors(read_tensors("back"), read_tensors("out"))


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_a_block_that_is_not_finite_is_an_error(reshard, value):
    live = build(**WIDE)
    live.model.layers[1].mlp.up_proj.weight.data[200, 5] = value
    live.save_pretrained("in")
    reshard.refuses(*QUANTIZE, saying=["layers.1.mlp.up_proj", "NaN or Inf"])


def test_experts_under_their_names_in_files_are_not_taken_for_lost(reshard):
    build("phimoe", **WIDE, num_local_experts=3).save_pretrained("in")
    reshard(*QUANTIZE, "--verify")


def test_what_cannot_be_quantized_is_refused(reshard):
    build("gpt2").save_pretrained("in")
    reshard.refuses(*QUANTIZE, saying=["no linear layers"])
    reshard.refuses(*QUANTIZE, "--to", "dcp", saying=["--quantize", "hf"])
    adapted(build(), target_modules=["q_proj"]).save_pretrained("adapter")
    reshard.refuses("convert", "adapter", "out", "--quantize", "fp8", saying=["--merge-adapter"])
