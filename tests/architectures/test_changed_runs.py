"""--like takes what a run really changes about its base, and nothing else."""

import pytest
import torch
from safetensors.torch import save_file

from architectures.tiny_models import randomized, save_run, tiny_model
from checks import assert_same_tensors, read_tensors
from convert.folders import TO_HF, load_model, read_json

CONVERT = ("convert", "run", "out", *TO_HF, "--like", "base", "--verify")


def assert_loads_as(model):
    assert read_json("out/config.json")["architectures"] == [type(model).__name__]
    assert_same_tensors(load_model("out", type(model)).state_dict(), model.state_dict())


def add_to_base(tensors):
    save_file(read_tensors("base") | tensors, "base/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("tokens", [80, 64], ids=["grown", "shrunk"])
@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llama", None),
        ("bert", "BertForMaskedLM"),
        ("bart", "BartForConditionalGeneration"),
        ("llava", None),
    ],
)
def test_another_vocabulary_goes_into_the_config(reshard, model_type, name, tokens):
    model = tiny_model(model_type, name)
    model.save_pretrained("base")
    model.resize_token_embeddings(tokens, mean_resizing=False)
    save_run(randomized(model).state_dict(), "run")
    reshard(*CONVERT)
    assert_loads_as(model)


@pytest.mark.parametrize(
    ("model_type", "old", "new", "labels"),
    [
        ("llama", "LlamaForCausalLM", "LlamaForSequenceClassification", 1),
        ("gemma2", "Gemma2ForCausalLM", "Gemma2ForSequenceClassification", 1),
        ("qwen2", "Qwen2ForCausalLM", "Qwen2ForTokenClassification", 1),
        ("qwen3", "Qwen3ForCausalLM", "Qwen3Model", 2),
        ("mixtral", "MixtralForCausalLM", "MixtralForSequenceClassification", 3),
        ("bert", "BertForPreTraining", "BertForSequenceClassification", 5),
        ("bert", "BertForPreTraining", "BertForMaskedLM", 2),
        ("bert", "BertModel", "BertForTokenClassification", 9),
        ("vit", "ViTForImageClassification", "ViTForImageClassification", 7),
        ("t5", "T5ForConditionalGeneration", "T5ForSequenceClassification", 3),
    ],
)
def test_another_head_goes_into_the_config(reshard, model_type, old, new, labels):
    tiny_model(model_type, old).save_pretrained("base")
    model = tiny_model(model_type, new, num_labels=labels, id2label=None, label2id=None)
    save_run(model.state_dict(), "run")
    reshard(*CONVERT)
    assert_loads_as(model)
    model.save_pretrained("theirs")
    assert_same_tensors(read_tensors("out"), read_tensors("theirs"))


def test_a_head_that_the_run_untied_is_kept(reshard):
    tiny_model("llama", tie_word_embeddings=True).save_pretrained("base")
    model = tiny_model("llama", tie_word_embeddings=False)
    save_run(model.state_dict(), "run")
    reshard(*CONVERT)
    assert read_json("out/config.json")["tie_word_embeddings"] is False
    assert_loads_as(model)


def test_a_value_head_beside_the_model_is_kept_with_a_warning(reshard):
    model = tiny_model("llama")
    model.save_pretrained("base")
    head = {"v_head.summary.weight": torch.rand(1, 32), "v_head.summary.bias": torch.rand(1)}
    save_run(model.state_dict() | head, "run")
    assert "v_head.summary" in reshard(*CONVERT, "--quiet").stderr
    assert_same_tensors(read_tensors("out"), model.state_dict() | head)


def test_only_what_transformers_never_loads_comes_from_the_base(reshard):
    model = tiny_model("deepseek_v3")
    model.save_pretrained("base")
    layer = {n: t for n, t in read_tensors("base").items() if ".layers.1." in n}
    # The layer after the last predicts further tokens, and only servers use it.
    predictor = {name.replace(".layers.1.", ".layers.2."): t + 1 for name, t in layer.items()}
    add_to_base(predictor)
    save_run(randomized(model).state_dict(), "run")
    reshard(*CONVERT, "--dtype", "fp64")
    model.save_pretrained("theirs")
    expected = {name: t.double() for name, t in (read_tensors("theirs") | predictor).items()}
    assert_same_tensors(read_tensors("out"), expected)


@pytest.mark.parametrize(
    "lost", ["model.layers.46.", "model.layers.46.mlp.gate.weight", "model.norm."]
)
def test_what_a_run_has_lost_never_comes_from_the_base(reshard, lost):
    """GLM-4.5 ignores layer 46, which is one of its ordinary layers in the larger size."""
    model = tiny_model("glm4_moe", num_hidden_layers=48)
    model.save_pretrained("base")
    save_run({n: t for n, t in model.state_dict().items() if not n.startswith(lost)}, "run")
    reshard.refuses(*CONVERT, saying=[lost, "missing"])


def test_a_lost_head_does_not_pass_for_another_class(reshard):
    model = tiny_model("llama")
    model.save_pretrained("base")
    save_run({n: t for n, t in model.state_dict().items() if n != "lm_head.weight"}, "run")
    reshard.refuses(*CONVERT, saying=["lm_head.weight", "missing"])


def test_the_bases_predictor_is_neither_renamed_nor_resized(reshard):
    model = tiny_model("glm4_moe")
    model.save_pretrained("base")
    predictor = {"model.layers.2.embed_tokens.weight": torch.rand(72, 32)}
    add_to_base(predictor)
    model.resize_token_embeddings(80, mean_resizing=False)
    save_run(model.state_dict(prefix="model."), "run")
    reshard(*CONVERT, "--strip-prefix", "model")
    model.save_pretrained("theirs")
    assert_same_tensors(read_tensors("out"), read_tensors("theirs") | predictor)
    assert read_json("out/config.json")["vocab_size"] == 80


def test_a_reward_head_does_not_keep_the_problem_of_a_classifier(reshard):
    name = "BertForSequenceClassification"
    tiny_model("bert", name, problem_type="single_label_classification").save_pretrained("base")
    model = tiny_model("bert", name, num_labels=1, id2label=None, label2id=None)
    save_run(model.state_dict(), "run")
    reshard(*CONVERT)
    assert_loads_as(model)


def test_a_lost_module_does_not_pass_for_another_class(reshard):
    model = tiny_model("bert", "BertForSequenceClassification")
    model.save_pretrained("base")
    save_run({n: t for n, t in model.state_dict().items() if "pooler" not in n}, "run")
    reshard.refuses(*CONVERT, saying=["bert.pooler.dense.weight", "missing"])


def test_a_flag_that_also_scales_the_output_stays(reshard):
    model = tiny_model("switch_transformers", "SwitchTransformersForConditionalGeneration")
    model.lm_head.weight = torch.nn.Parameter(torch.rand_like(model.lm_head.weight))
    save_run(model.state_dict(), "run", model.config)
    reshard("convert", "run", "out", *TO_HF)
    assert read_json("out/config.json")["tie_word_embeddings"] is True
    assert_loads_as(model)
