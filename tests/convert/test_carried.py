"""What a run needs beside its weights comes along, and the run's own files beat the base's."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file

from checks import names_in
from command.inputs import random_weights, save_dcp
from convert.folders import TO_HF, load_model, read_json
from recipes.models import tiny_llama


def write_files(folder, files):
    for name, value in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(value if isinstance(value, str) else json.dumps(value))


@pytest.mark.parametrize(
    "job", [("merge",), ("merge", "--max-shard-size", 200), ("convert", *TO_HF)], ids=str
)
def test_a_header_keeps_its_metadata(reshard, job):
    metadata = {"ss_network_dim": "8", "modelspec.title": "día\n1"}
    save_file(random_weights(), "in.safetensors", metadata=metadata)
    reshard(*job, "in.safetensors", "out", "--dtype", "bf16")
    files = list(Path("out").glob("*.safetensors"))
    assert files
    for file in files:
        assert safe_open(file, "pt").metadata() == metadata | {"format": "pt"}


def test_metadata_that_have_no_place_are_named(reshard):
    save_file(random_weights(), "in.safetensors", metadata={"ss_network_dim": "8"})
    assert "ss_network_dim" in reshard("merge", "in.safetensors", "out.pt").stderr


def test_a_sharded_lightning_save_keeps_its_meta_file(reshard):
    save_dcp({"state_dict": random_weights()}, "in.ckpt")
    torch.save({"epoch": 2, "global_step": 9}, "in.ckpt/meta.pt")
    reshard("convert", "in.ckpt", "out.ckpt", "--dp", 2)
    assert Path("out.ckpt/meta.pt").read_bytes() == Path("in.ckpt/meta.pt").read_bytes()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_job_finds_each_plain_value_of_a_dcp_under_its_key(reshard):
    def values(number):
        return {"progress": {"step": number, "best": {"loss": number / 4}}, "rates": [number, 1]}

    save_dcp({"model": random_weights(), **values(7)}, "in")
    reshard("convert", "in", "out", "--dp", 2)
    keys = [dcp.FileSystemReader(p).read_metadata().state_dict_metadata for p in ("in", "out")]
    assert keys[0].keys() == keys[1].keys()
    loaded = values(0)
    dcp.load(loaded, checkpoint_id="out", no_dist=True)
    assert loaded == values(7)


def test_the_modules_of_sentence_transformers_come_along(reshard):
    tiny_llama(tied=False).model.save_pretrained("in")
    paths = ["", "1_Pooling", "2_Dense"]
    files = {
        "modules.json": [{"idx": number, "path": path} for number, path in enumerate(paths)],
        "config_sentence_transformers.json": {"similarity_fn_name": "dot"},
        "sentence_bert_config.json": {"do_lower_case": True},
        "1_Pooling/config.json": {"pooling_mode_lasttoken": True},
        "2_Dense/config.json": {"out_features": 3},
    }
    write_files("in", files | {"eval/results.csv": "private"})
    save_file({"linear.weight": torch.rand(3, 16)}, "in/2_Dense/model.safetensors")
    result = reshard("convert", "in", "out", *TO_HF)
    assert {name: read_json(f"out/{name}") for name in files} == files
    assert names_in("out/2_Dense") == ["config.json", "model.safetensors"]
    assert not Path("out/eval").exists()
    assert "eval/" in result.stderr


def test_the_base_fills_only_what_the_run_lacks(reshard):
    tiny_llama(tied=False).save_pretrained("base")
    run = tiny_llama(tied=False, rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    run.save_pretrained("run")
    of_base = {"tokenizer.json": {}, "tokenizer_config.json": {"eos_token": "old"}}
    write_files("base", of_base | {"chat_template.jinja": "old"})
    write_files("run", {"tokenizer_config.json": {"eos_token": "new", "chat_template": "new"}})
    reshard("convert", "run", "out", *TO_HF, "--like", "base")
    assert read_json("out/tokenizer_config.json")["eos_token"] == "new"
    assert Path("out/tokenizer.json").exists()
    assert not Path("out/chat_template.jinja").exists(), "it would override the run's template"
    tokens = torch.arange(12)[None]
    assert torch.equal(load_model("out")(tokens).logits, run(tokens).logits)


def test_the_bases_generation_config_does_not_hide_a_new_end_token(reshard):
    tiny_llama(tied=False, eos_token_id=2).save_pretrained("base")
    tiny_llama(tied=False, eos_token_id=5).save_pretrained("run")
    Path("run/generation_config.json").unlink()
    reshard("convert", "run", "out", *TO_HF, "--like", "base")
    assert load_model("out").generation_config.eos_token_id == 5
