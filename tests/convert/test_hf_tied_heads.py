"""--to hf: vLLM reads only the embedding of a model whose config ties the head to it."""

import pytest
import torch

from checks import assert_same_tensors, read_tensors
from convert.folders import TO_HF, load_model, read_json, save_checkpoint
from recipes.models import tiny_llama

HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize("stored", [[HEAD, EMBEDDING], [EMBEDDING], [HEAD]], ids="+".join)
def test_a_tied_model_is_written_as_save_pretrained_writes_it(reshard, stored):
    model = tiny_llama(tied=True)
    model.save_pretrained("theirs")
    weights = {
        name: tensor.clone()
        for name, tensor in model.state_dict().items()
        if name in stored or name not in (HEAD, EMBEDDING)
    }
    save_checkpoint("in", weights, model.config)
    reshard("convert", "in", "out", *TO_HF)
    assert_same_tensors(read_tensors("out"), read_tensors("theirs"))
    assert_same_tensors(load_model("out").state_dict(), model.state_dict())


def test_a_head_that_differs_in_its_last_element_is_kept_and_untied(reshard):
    model = tiny_llama(tied=True)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    weights[HEAD][-1, -1] += 1
    save_checkpoint("in", weights, model.config)
    assert HEAD in reshard("convert", "in", "out", *TO_HF, "--quiet").stderr
    assert read_json("out/config.json")["tie_word_embeddings"] is False
    assert_same_tensors(load_model("out").state_dict(), weights)


@pytest.mark.parametrize("has_config", [True, False])
def test_an_equal_head_is_kept_unless_a_config_ties_it(reshard, has_config):
    model = tiny_llama(tied=False)
    weights = model.state_dict()
    weights[HEAD] = weights[EMBEDDING]
    save_checkpoint("in", weights, model.config if has_config else None)
    reshard("convert", "in", "out", *TO_HF)
    assert_same_tensors(read_tensors("out"), weights)


def test_a_tied_model_stays_tied_through_a_cast(reshard):
    model = tiny_llama(tied=True)
    save_checkpoint("in", {n: t.clone() for n, t in model.state_dict().items()}, model.config)
    reshard("convert", "in", "out", *TO_HF, "--dtype", "bf16")
    assert HEAD not in read_tensors("out")
    assert_same_tensors(load_model("out").state_dict(), model.to(torch.bfloat16).state_dict())
