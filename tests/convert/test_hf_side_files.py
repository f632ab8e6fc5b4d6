"""--to hf: the config, the tokenizer and the other files beside the weights."""

import json
from pathlib import Path

import pytest
import torch

from checks import names_in
from convert.folders import TO_HF, read_json, save_checkpoint

WEIGHTS = {"a.weight": torch.ones(2)}
CONFIG = {"model_type": "custom", "dtype": "float32"}
SERVING_FILES = [
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
]


def add_files(folder, names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(json.dumps({"from": f"{folder}/{name}"}))


def test_what_serving_needs_is_copied_and_nothing_else(reshard):
    save_checkpoint("in", WEIGHTS, CONFIG)
    add_files("in", [*SERVING_FILES, "trainer_state.json", "train.py"])
    result = reshard("convert", "in", "out", *TO_HF)
    copied = [*SERVING_FILES, "config.json"]
    assert names_in("out") == sorted([*copied, "model.safetensors"])
    for name in copied:
        assert Path("out", name).read_bytes() == Path("in", name).read_bytes()
    assert "warning" not in result.stderr
    assert "trainer_state.json" in result.stderr


def test_named_chat_templates_are_copied(reshard):
    save_checkpoint("in", WEIGHTS, CONFIG)
    template = "additional_chat_templates/tool_use.jinja"
    add_files("in", ["tokenizer.json", "chat_template.jinja", template])
    reshard("convert", "in", "out", *TO_HF)
    assert Path("out", template).is_file()


@pytest.mark.parametrize(
    ("file", "auto_map", "code"),
    [
        ("config.json", {"AutoModel": "modeling_x.X"}, ["modeling_x.py", "imported_by_it.py"]),
        ("tokenizer_config.json", {"AutoTokenizer": ["tokenization_x.X"]}, ["tokenization_x.py"]),
        ("tokenizer_config.json", {"AutoTokenizer": ["bpe.X", None]}, ["bpe.py"]),
        ("preprocessor_config.json", {"AutoProcessor": "processing_x.X"}, ["processing_x.py"]),
    ],
    ids=["model", "tokenizer", "tokenizer-by-another-name", "processor"],
)
def test_code_that_an_auto_map_names_is_copied(reshard, file, auto_map, code):
    save_checkpoint("in", WEIGHTS, CONFIG)
    Path("in", file).write_text(json.dumps(CONFIG | {"auto_map": auto_map}))
    add_files("in", [*code, "train.py"])
    Path("in", code[0]).write_text("from .imported_by_it import Layer\n")
    reshard("convert", "in", "out", *TO_HF)
    assert {name for name in names_in("out") if name.endswith(".py")} == set(code)


def test_a_missing_config_is_said_even_when_quiet(reshard):
    save_checkpoint("in", WEIGHTS)
    add_files("in", ["tokenizer.json"])
    (warning,) = reshard("convert", "in", "out", *TO_HF, "--quiet").stderr.splitlines()
    assert "config.json" in warning
    assert "--like" in warning


@pytest.mark.parametrize("present", [[], ["chat_template.jinja"]], ids=["none", "template"])
def test_a_missing_vocabulary_is_said_even_when_quiet(reshard, present):
    save_checkpoint("in", WEIGHTS, CONFIG)
    add_files("in", present)
    warning = reshard("convert", "in", "out", *TO_HF, "--quiet").stderr
    assert "tokenizer" in warning
    assert "--like" in warning


def test_a_damaged_config_is_refused_by_name(reshard):
    save_checkpoint("in", WEIGHTS)
    Path("in/config.json").write_text('{"model_type": ')
    reshard.refuses("convert", "in", "out", *TO_HF, saying=["config.json"])


def test_two_tokenizers_are_never_mixed(reshard):
    save_checkpoint("in", WEIGHTS, CONFIG)
    add_files("in", ["tokenizer.json", "added_tokens.json", "generation_config.json"])
    add_files("base", ["special_tokens_map.json", "vocab.json"])
    result = reshard("convert", "in", "out", *TO_HF, "--like", "base")
    assert read_json("out/tokenizer.json") == {"from": "in/tokenizer.json"}
    assert read_json("out/generation_config.json") == {"from": "in/generation_config.json"}
    assert not {"special_tokens_map.json", "vocab.json"} & set(names_in("out"))
    assert "not checked" in result.stderr
