"""A live mixture of experts stacks its experts; save_pretrained gives each its own tensors."""

import pytest
import torch.distributed.checkpoint as dcp
from transformers import AutoConfig, AutoModelForCausalLM

from checks import assert_same_tensors, read_tensors
from command.inputs import save_dcp
from convert.folders import TO_HF, load_model
from reshard.dcp import Reader

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 10, "mlp_only_layers": [0]},
    "phimoe": {"num_local_experts": 3},
    # This one is published stacked.
    "gpt_oss": {"num_local_experts": 3, "head_dim": 4},
}

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def new_model(family):
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("guide", ["config", "base"])
@pytest.mark.parametrize("family", FAMILIES)
def test_experts_are_written_as_save_pretrained_writes_them(reshard, family, guide):
    model = new_model(family)
    model.save_pretrained("theirs")
    save_dcp({"model": model.state_dict()}, "whole")
    # Cuts the stacks between the experts.
    reshard("convert", "whole", "in", "--dp", 2)
    if guide == "config":
        model.config.save_pretrained("in")
    reshard("convert", "in", "out", *TO_HF, *(["--like", "theirs"] if guide == "base" else []))
    assert_same_tensors(read_tensors("out"), read_tensors("theirs"))
    assert_same_tensors(load_model("out").state_dict(), model.state_dict())


def test_a_base_with_stacked_experts_is_followed(reshard):
    model = new_model("qwen3_moe")
    model.save_pretrained("base", save_original_format=False)
    save_dcp({"model": model.state_dict()}, "in")
    reshard("convert", "in", "out", *TO_HF, "--like", "base")
    assert_same_tensors(read_tensors("out"), model.state_dict())


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_published_model_becomes_a_dcp_that_the_live_model_loads(reshard, family):
    model = new_model(family)
    model.save_pretrained("in")
    reshard("convert", "in", "out", "--to", "dcp", "--dp", 2)
    weights = new_model(family).state_dict()
    stored = dcp.FileSystemReader("out").read_metadata().state_dict_metadata
    assert [name for name in weights if f"model.{name}" not in stored] == []
    dcp.load({"model": weights}, checkpoint_id="out")
    assert_same_tensors(weights, model.state_dict())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reader_serves_a_live_model_from_published_experts(tmp_path, family):
    model = new_model(family)
    model.save_pretrained(tmp_path)
    loaded = new_model(family).state_dict()
    dcp.load(loaded, storage_reader=Reader(tmp_path))
    assert_same_tensors(loaded, model.state_dict())
