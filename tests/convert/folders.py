"""Makes the inputs of `convert --to hf`, and loads its output with transformers."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

TO_HF = ("--to", "hf")


def read_json(path):
    return json.loads(Path(path).read_text())


def save_checkpoint(folder, weights, config=None):
    """A training job's folder: the live state dict, and perhaps a config or its JSON."""
    Path(folder).mkdir()
    torch.save(weights, Path(folder, "model.pt"))
    if isinstance(config, dict):
        Path(folder, "config.json").write_text(json.dumps(config))
    elif config:
        config.save_pretrained(folder)


def load_model(folder, model_class=AutoModelForCausalLM):
    """transformers only reports the weights that it had to make up or to ignore."""
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model
