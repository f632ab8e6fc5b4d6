"""--like: the base model's side files, and the check of names and shapes against it."""

from pathlib import Path

import pytest
import torch
import transformers

from checks import assert_same_tensors, names_in
from convert.folders import TO_HF, load_model, save_checkpoint
from recipes.models import tiny_llama

CONVERT = ("convert", "in", "out", *TO_HF, "--like", "base")

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYER = SIZES | {"intermediate_size": 20}
FAMILIES = {
    "GPT2LMHeadModel": SIZES,
    "GPTNeoXForCausalLM": LAYER,
    "OPTForCausalLM": SIZES | {"ffn_dim": 20},
    "BertForMaskedLM": LAYER,
    "T5ForConditionalGeneration": SIZES | {"d_ff": 20, "d_kv": 8, "num_decoder_layers": 1},
    "LlavaForConditionalGeneration": {"text_config": LAYER, "vision_config": LAYER},
}


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("shard_size", ["1GB", "8KB"])
def test_the_base_gives_its_side_files_and_none_of_its_weights(reshard, tied, shard_size):
    tiny_llama(tied).save_pretrained("base", max_shard_size=shard_size)
    Path("base/tokenizer.json").write_text("{}")
    weights = tiny_llama(tied).state_dict()
    save_checkpoint("in", weights)
    assert "warning" not in reshard(*CONVERT).stderr
    side_files = ["config.json", "generation_config.json", "tokenizer.json"]
    assert names_in("out") == sorted([*side_files, "model.safetensors"])
    assert_same_tensors(load_model("out").state_dict(), weights)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_live_model_matches_what_save_pretrained_wrote_of_it(reshard, family):
    model_class = getattr(transformers, family)
    config = model_class.config_class.from_dict(
        {k: dict(v) if isinstance(v, dict) else v for k, v in FAMILIES[family].items()}
    )
    model_class(config).save_pretrained("base")
    weights = {name: tensor.clone() for name, tensor in model_class(config).state_dict().items()}
    save_checkpoint("in", weights)
    reshard(*CONVERT)
    assert_same_tensors(load_model("out", model_class).state_dict(), weights)


def test_a_base_published_without_its_prefix_matches(reshard):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))
    model.transformer.save_pretrained("base")
    save_checkpoint("in", model.state_dict())
    reshard(*CONVERT)
    assert_same_tensors(load_model("out").state_dict(), model.state_dict())


def test_every_mismatch_is_listed(reshard):
    model = tiny_llama(tied=False)
    model.save_pretrained("base")
    weights = model.state_dict()
    missing = [name for name in weights if ".layers." in name]
    extra = [f"value_head.{i}.weight" for i in range(30)]
    weights = {name: tensor for name, tensor in weights.items() if name not in missing}
    weights |= {name: torch.ones(2) for name in extra} | {"lm_head.weight": torch.ones(64, 16)}
    save_checkpoint("in", weights)
    reshard.refuses(*CONVERT, saying=[*missing, *extra, "lm_head.weight", "[64, 16]", "[50, 16]"])


def test_the_head_of_an_untied_base_is_required(reshard):
    model = tiny_llama(tied=False)
    model.save_pretrained("base")
    save_checkpoint("in", model.state_dict())
    reshard.refuses(*CONVERT, "--exclude", "lm_head.*", saying=["lm_head.weight", "missing"])


def test_a_base_that_does_not_exist_is_refused(reshard):
    save_checkpoint("in", tiny_llama(tied=False).state_dict())
    reshard.refuses(*CONVERT, saying=["base"])


def test_force_does_not_overwrite_the_base(reshard):
    tiny_llama(tied=False).save_pretrained("base")
    save_checkpoint("in", tiny_llama(tied=False).state_dict())
    reshard.refuses("convert", "in", "base", *TO_HF, "--like", "base", "--force", saying=["base"])
