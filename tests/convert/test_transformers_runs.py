"""Real transformers runs, from the sharded save to the served model or the resumed run."""

from functools import partial

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from checks import Command
from convert.accelerate_jobs import results_of
from convert.folders import load_model
from convert.transformers_jobs import PROMPT, finetune, train_llama


@pytest.fixture(scope="module")
def distilgpt2():
    files = ["config.json", "generation_config.json", "model.safetensors", "merges.txt"]
    files += ["tokenizer.json", "tokenizer_config.json", "vocab.json"]
    return snapshot_download("distilbert/distilgpt2", allow_patterns=files)


@pytest.fixture(scope="module")
def runs(distilgpt2, tmp_path_factory):
    """The folder where two ranks saved, and what their jobs returned."""
    folder = tmp_path_factory.mktemp("runs")
    jobs = {
        "logits": partial(finetune, distilgpt2, "gpt2"),
        "weights": partial(train_llama, "llama", "SHARDED"),
    }
    return folder, results_of(jobs, 2, folder)


def test_a_finetuned_distilgpt2_gives_the_live_models_logits(reshard, distilgpt2, runs):
    folder, live = runs
    result = reshard("convert", folder / "gpt2", "out", "--to", "hf", "--like", distilgpt2)
    assert "warning" not in result.stderr
    tokens = AutoTokenizer.from_pretrained("out")(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        torch.testing.assert_close(
            load_model("out")(tokens).logits, live["logits"], rtol=1e-5, atol=1e-4
        )
        assert not torch.allclose(load_model(distilgpt2)(tokens).logits, live["logits"], atol=0.1)


@pytest.fixture(scope="module")
def resumed(executable, runs):
    folder, _ = runs
    jobs = {}
    for to, kind in {"fsdp": "SHARDED", "fsdp-full": "FULL"}.items():
        Command(executable)("convert", "llama/checkpoint-3", to, "--to", to, "--dp", 3, cwd=folder)
        jobs[to] = partial(train_llama, "resumed", kind, resume_from=to)
    return results_of(jobs, 3, folder)


@pytest.mark.parametrize("to", ["fsdp", "fsdp-full"])
def test_a_trainer_moved_from_2_ranks_to_3_ends_with_the_same_weights(runs, resumed, to):
    _, unbroken = runs
    torch.testing.assert_close(resumed[to], unbroken["weights"], rtol=1e-3, atol=1e-4)
