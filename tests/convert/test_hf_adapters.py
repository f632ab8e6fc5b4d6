"""--to hf for PEFT adapters, judged by peft."""

import copy

import peft
import pytest
import torch
from transformers import LlamaForSequenceClassification

from checks import assert_same_tensors, names_in, read_tensors
from convert.folders import TO_HF, save_checkpoint
from recipes.models import tiny_llama

LORA = "fsdp/trainer-lora-fsdp2"
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | options)


ADAPTERS = {
    "lora": lora(),
    "dora": lora(use_dora=True),
    "all-biases": lora(bias="all"),
    "own-biases": lora(bias="lora_only"),
    "whole-modules": lora(modules_to_save=["lm_head"]),
    "trainable-tokens": lora(trainable_token_indices=[1, 2]),
    "ia3": peft.IA3Config(target_modules=["k_proj", "up_proj"], feedforward_modules=["up_proj"]),
    "loha": peft.LoHaConfig(r=2, target_modules=["q_proj"]),
    "lokr": peft.LoKrConfig(r=2, target_modules=["q_proj"]),
    "oft": peft.OFTConfig(oft_block_size=4, target_modules=["q_proj"]),
    "norms": peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def adapted(base, config):
    """As if trained: no weight of the adapter is zero or one."""
    model = peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    return model.eval()


def test_the_trainers_adapter_loads_in_peft(reshard, cases):
    lora(task_type="CAUSAL_LM").save_pretrained("base")
    reshard("convert", cases.input(LORA), "out", *TO_HF, "--like", "base")
    assert names_in("out") == ADAPTER_FILES
    model = peft.PeftModel.from_pretrained(tiny_llama(tied=False), "out")
    assert_same_tensors(peft.get_peft_model_state_dict(model), cases.expected(LORA))


def test_a_missing_adapter_config_is_said_and_an_adapter_is_never_sharded(reshard, cases):
    job = ("convert", cases.input(LORA), "out", *TO_HF)
    reshard.refuses(*job, "--max-shard-size", "100", saying=["peft reads no shards"])
    result = reshard(*job, "-q")
    assert names_in("out") == ["adapter_model.safetensors"]
    assert "adapter_config.json" in result.stderr


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_whole_peft_model_gives_the_adapter_that_peft_saves(reshard, kind):
    base = tiny_llama(tied=False, attention_bias=True)
    base.save_pretrained("base")
    model = adapted(base, ADAPTERS[kind])
    model.save_pretrained("theirs")
    save_checkpoint("in", model.state_dict())
    model.peft_config["default"].save_pretrained("in")
    reshard("convert", "in", "out", *TO_HF)
    assert names_in("out") == ADAPTER_FILES
    tokens = torch.arange(10)[None]
    loaded = peft.PeftModel.from_pretrained(base, "out")
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)
    # With bias="lora_only", peft 0.18 itself loses the trained biases.
    if kind != "own-biases":
        assert read_tensors("out").keys() <= read_tensors("theirs").keys()
    reshard("convert", "in", "checked", *TO_HF, "--like", "base")


def test_a_classifiers_new_head_need_not_be_in_the_base(reshard):
    base = tiny_llama(tied=False)
    base.save_pretrained("base")
    model = adapted(LlamaForSequenceClassification(base.config), lora(task_type="SEQ_CLS"))
    model.save_pretrained("theirs")
    save_checkpoint("in", model.state_dict())
    model.peft_config["default"].save_pretrained("in")
    reshard("convert", "in", "out", *TO_HF, "--like", "base")
    assert_same_tensors(read_tensors("out"), read_tensors("theirs"))


def test_an_adapter_for_another_base_is_refused(reshard, cases):
    base = tiny_llama(tied=False)
    del base.model.layers[1]
    base.save_pretrained("base")
    saying = ["layers.1.self_attn.q_proj", "layers.1.self_attn.v_proj"]
    reshard.refuses("convert", cases.input(LORA), "out", *TO_HF, "--like", "base", saying=saying)


def test_of_two_adapters_one_must_be_chosen(reshard):
    model = adapted(tiny_llama(tied=False), lora())
    model.add_adapter("second", lora())
    save_checkpoint("in", model.state_dict())
    reshard.refuses("convert", "in", "out", *TO_HF, saying=["default", "second", "--exclude"])
    reshard("convert", "in", "out", *TO_HF, "--include", "*.second*")
    want = peft.get_peft_model_state_dict(model, adapter_name="second")
    assert_same_tensors(read_tensors("out"), want)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "embed_tokens"]], ids=str)
def test_embeddings_stay_with_the_adapter_once_tokens_were_added(reshard, targets):
    base = tiny_llama(tied=False)
    base.save_pretrained("base")
    base.resize_token_embeddings(53, mean_resizing=False)
    model = adapted(base, lora(target_modules=targets))
    save_checkpoint("in", model.state_dict())
    model.peft_config["default"].save_pretrained("in")
    reshard("convert", "in", "out", *TO_HF, "--like", "base", "--verify")
    want = peft.get_peft_model_state_dict(model, save_embedding_layers=True)
    # peft forgets the grown head if the embedding is adapted, but does load it.
    want["base_model.model.lm_head.weight"] = model.get_output_embeddings().weight
    assert_same_tensors(read_tensors("out"), want)


def test_verls_adapter_config_is_found_one_level_down(reshard):
    model = adapted(tiny_llama(tied=False), lora(lora_alpha=5))
    save_checkpoint("actor", model.state_dict())
    model.peft_config["default"].save_pretrained("actor/lora_adapter")
    reshard("convert", "actor", "out", *TO_HF, "--verify")
    assert peft.PeftConfig.from_pretrained("out").lora_alpha == 5
    assert_same_tensors(read_tensors("out"), peft.get_peft_model_state_dict(model))


def test_a_prompt_that_peft_computes_when_it_saves_is_refused(reshard):
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    )
    save_checkpoint("in", adapted(tiny_llama(tied=False), config).state_dict())
    reshard.refuses("convert", "in", "out", *TO_HF, saying=["computed", "save_pretrained"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["POLY", "FROD", "GLORA", "PEANUT", "PSOFT", "SHADOW"])
def test_names_inside_an_adapter_are_not_taken_for_its_name(reshard, method):
    if method not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        pytest.skip(f"peft {peft.__version__} does not have this method")
    targets = {} if method == "SHADOW" else {"target_modules": ["q_proj"]}
    ranks = {} if method == "FROD" else {"r": 2}
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](task_type="CAUSAL_LM", **targets, **ranks)
    model = peft.get_peft_model(tiny_llama(tied=False), config, adapter_name="mine")
    want = peft.get_peft_model_state_dict(model, adapter_name="mine")
    for source, weights in {"saved": want, "live": model.state_dict()}.items():
        save_checkpoint(source, weights)
        config.save_pretrained(source)
        reshard("convert", source, f"{source}-out", *TO_HF)
        got = read_tensors(f"{source}-out")
        assert_same_tensors({name: got[name] for name in want}, want)
