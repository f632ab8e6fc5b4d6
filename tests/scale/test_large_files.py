"""Offsets and counts past 32 bits. The files are mostly holes, so they take little disk."""

import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open

import reshard as package
from bench.save_input import SparseFile, SparseFileSystem, unallocated_zeros

COLUMNS = 1 << 16
ROWS = (1 << 16) + 8
# Around element 2^31 and element 2^32.
MARKED_ROWS = (0, (1 << 15) - 1, 1 << 15, (1 << 16) - 1, 1 << 16, ROWS - 1)


def mark_of(row):
    return torch.randint(1, 256, (COLUMNS,), dtype=torch.uint8, generator=torch.manual_seed(row))


def marked_weights():
    large = unallocated_zeros((ROWS, COLUMNS), torch.uint8)
    for row in MARKED_ROWS:
        large[row] = mark_of(row)
    return {"large": large, "past": torch.arange(1000.0)}


def assert_marked(rows_at, past):
    for row in MARKED_ROWS:
        assert torch.equal(rows_at(row), mark_of(row))
    assert not rows_at(ROWS - 2).any()
    assert torch.equal(past, torch.arange(1000.0))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    with SparseFile(open(folder / "large.pt", "wb", buffering=0)) as stream:
        torch.save(marked_weights(), stream)
    writer = dcp.FileSystemWriter(folder / "dcp", sync_files=False)
    writer.fs = SparseFileSystem()
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(marked_weights(), storage_writer=writer, no_dist=True)
    return folder


@pytest.fixture
def out(reshard):
    """Outputs have no holes, so they must not wait for the end of the session."""
    yield Path("out")
    shutil.rmtree("out", ignore_errors=True)


@pytest.mark.parametrize("name", ["large.pt", "dcp"])
def test_slices_come_from_past_four_gibibytes(large, name):
    model = package.open(large / name, framework="torch").model
    assert_marked(lambda row: model["large"][row], model["past"][...])
    want = torch.stack([mark_of(1 << 16)[-3:], torch.zeros(3, dtype=torch.uint8)])
    assert torch.equal(model["large"][1 << 16 :, -3:][:2], want)


def test_torch_loads_a_storage_of_more_than_2_to_the_32_elements(reshard, large, out):
    report = reshard.json("merge", large / "dcp", out / "whole.pt")
    assert report["checked_bytes"] == ROWS * COLUMNS + 4000
    loaded = torch.load(out / "whole.pt", weights_only=True, mmap=True)
    assert_marked(lambda row: loaded["large"][row], loaded["past"])
    assert reshard.json("verify", out / "whole.pt")["checked_bytes"] >= ROWS * COLUMNS


def test_safetensors_loads_one_too(reshard, large, out):
    reshard("merge", large / "large.pt", out / "whole.safetensors")
    with safe_open(out / "whole.safetensors", "pt") as file:
        assert_marked(lambda row: file.get_slice("large")[row], file.get_tensor("past"))
    reshard("diff", large / "dcp", out / "whole.safetensors")


def save_llama_405b(folder):
    hidden, inner, vocabulary, layers = 16384, 53248, 128256, 126
    layer = {
        **{f"self_attn.{kind}_proj": (hidden, hidden) for kind in "qo"},
        **{f"self_attn.{kind}_proj": (1024, hidden) for kind in "kv"},
        **{f"mlp.{kind}_proj": (inner, hidden) for kind in ("gate", "up")},
        "mlp.down_proj": (hidden, inner),
        **{f"{kind}_layernorm": (hidden,) for kind in ("input", "post_attention")},
    }
    shards = [
        {f"model.layers.{i}.{key}": shape for key, shape in layer.items()} for i in range(layers)
    ]
    shards.append(
        {
            "model.embed_tokens": (vocabulary, hidden),
            "model.norm": (hidden,),
            "lm_head": (vocabulary, hidden),
        }
    )
    folder.mkdir()
    files = {}
    for number, shapes in enumerate(shards, start=1):
        path, header, end = folder / f"model-{number:05}-of-{len(shards):05}.safetensors", {}, 0
        for key, shape in shapes.items():
            offsets = [end, end := end + 2 * math.prod(shape)]
            header[f"{key}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(path, 8 + len(text) + end)
        files |= dict.fromkeys(header, path.name)
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "num_attention_heads": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    ("args", "suffix", "files"),
    [
        ("merge in out --format torch --max-shard-size 1000GB", ".bin", 1),
        ("convert in out --to megatron --tp 8 --pp 14 --names te", ".pt", 112),
        ("convert in out --to dcp --dp 128", ".distcp", 128),
    ],
)
def test_a_dry_run_lists_the_files_of_405_billion_parameters(reshard, args, suffix, files):
    parameters = 405_853_388_800
    save_llama_405b(Path("in"))
    assert reshard.json("inspect", "in")["parameters"] == parameters
    report = reshard.limited("-n 256").json(*args.split(), "--dry-run")
    assert sum(file["path"].endswith(suffix) for file in report["files"]) == files
    assert 2 * parameters < report["bytes"] < 2.01 * parameters
    assert not Path("out").exists()
