"""What merge does to the files that are already there, and when it cannot finish."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from checks import assert_same_tensors, names_in, read_tensors, snapshot
from command.inputs import HF_SHARDS, SHARDED, TRAINER, random_weights, save_dcp

STYLES = {
    "safetensors": [],
    "safetensors-shards": ["--max-shard-size", "1100"],
    "torch": ["--format", "torch"],
    "torch-shards": ["--format", "torch", "--max-shard-size", "1100"],
}
EARLIER = "fsdp/fsdp1-uneven-w3"


@pytest.mark.parametrize("new", STYLES)
@pytest.mark.parametrize("old", STYLES)
def test_existing_weights_are_neither_replaced_nor_shadowed_without_force(reshard, cases, old, new):
    reshard("merge", cases.input(EARLIER), "out", *STYLES[old])
    reshard.refuses("merge", cases.input(SHARDED), "out", *STYLES[new], saying=["out/", "--force"])


@pytest.mark.parametrize("new", STYLES)
@pytest.mark.parametrize("old", STYLES)
def test_after_force_the_new_weights_are_the_ones_that_load(reshard, cases, old, new):
    reshard("merge", cases.input(EARLIER), "out", *STYLES[old])
    Path("out/config.json").write_text("{}")
    # transformers prefers safetensors, so only these may stay, hidden.
    hidden = names_in("out") if old.startswith("torch") and not new.startswith("torch") else []
    reshard("merge", cases.input(SHARDED), "fresh", *STYLES[new])
    reshard("merge", cases.input(SHARDED), "out", *STYLES[new], "--force")
    assert names_in("out") == sorted({*names_in("fresh"), *hidden, "config.json"})
    assert snapshot("fresh").items() <= snapshot("out").items()


def test_a_named_file_needs_force_too(reshard, cases):
    Path("a.pt").write_text("earlier")
    reshard.refuses("merge", cases.input(SHARDED), "a.pt", saying=["a.pt", "--force"])
    reshard("merge", cases.input(SHARDED), "a.pt", "--force")
    assert_same_tensors(read_tensors("a.pt"), cases.expected(SHARDED))


def test_model_and_optimizer_can_share_a_folder(reshard, cases):
    reshard("merge", cases.input(SHARDED), "out")
    reshard("merge", cases.input(SHARDED), "out", "--part", "optimizer")
    assert names_in("out") == ["model.safetensors", "optimizer.safetensors"]


def test_a_failure_under_force_keeps_the_earlier_output(reshard, cases):
    reshard("merge", cases.input(EARLIER), "out", *STYLES["safetensors-shards"])
    reshard.refuses("merge", cases.input("fsdp/bad-flipped-bit"), "out", "--force", saying=["crc"])


def test_the_output_can_go_into_the_checkpoint_folder(reshard, cases):
    before = snapshot(cases.copy(TRAINER, "in", inner="checkpoint-3"))
    reshard("merge", ".", ".", "--sync", cwd="in")
    assert_same_tensors(read_tensors("in/model.safetensors"), cases.expected(TRAINER))
    Path("in/model.safetensors").unlink()
    assert snapshot("in") == before


@pytest.mark.parametrize(
    ("case", "out", "args"),
    [
        ("torch/plain", "in/model.pt", []),
        ("torch/plain", "link/../in/model.pt", []),
        ("torch/plain", "in/new/../model.pt", []),
        ("torch/hf-safetensors-tied", "in", []),
        ("torch/hf-safetensors-tied", "link", ["--format", "torch"]),
        (HF_SHARDS, "in", []),
        (HF_SHARDS, "in/model-00001-of-00002.safetensors", []),
        ("fsdp/tiny-fsdp1-full", "in/optimizer.bin", []),
        ("fsdp/tiny-fsdp1-full", "in/pytorch_model_fsdp.bin", ["--part", "optimizer"]),
        ("fsdp/ranks-dtensor-w3", "in/optim_world_size_3_rank_1.pt", []),
        ("fsdp/ranks-dtensor-w3", "in/extra_state_world_size_3_rank_1.pt", []),
    ],
)
def test_not_even_force_writes_over_the_input(reshard, cases, case, out, args):
    cases.copy(case, "in")
    Path("link").symlink_to("in")
    reshard.refuses("merge", "in", out, *args, "--force", saying=["part of the checkpoint"])


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_input_is_safe_under_a_second_name(reshard, link):
    torch.save(random_weights(), "in.pt")
    link("in.pt", "alias.pt")
    reshard.refuses("merge", "alias.pt", "in.pt", "--force", saying=["in.pt"])


def test_a_file_that_is_named_like_a_shard_needs_force(reshard, cases):
    name = "model-00001-of-00002.safetensors"
    Path("out").mkdir()
    save_file(random_weights(), f"out/{name}")
    reshard.refuses("merge", cases.input(SHARDED), f"out/{name}", saying=[name, "--force"])


def test_a_file_where_the_folder_should_be_is_refused(reshard, cases):
    Path("out").write_text("mine")
    for out in ("out", "out/deeper"):
        reshard.refuses("merge", cases.input(SHARDED), out, "--force", saying=["not a folder"])


@pytest.mark.parametrize("style", STYLES)
def test_a_write_that_fails_leaves_nothing(reshard, style):
    torch.save(random_weights() | {"large.weight": torch.randn(1 << 20)}, "in.pt")
    args = ("merge", "in.pt", "new/out", *STYLES[style])
    reshard.limited("-f 1024").refuses(*args, saying=["new/out", "too large"])


@pytest.mark.parametrize(("args", "status"), [([], 2), (["--dry-run"], 0)], ids=str)
def test_free_space_is_checked_first(reshard, args, status):
    size = 2 * shutil.disk_usage(".").total
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    Path("in.pt").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate("in.pt", 8 + len(header) + size)
    # The limit keeps a broken check from filling the disk.
    result = reshard.limited("-f 1024").run("merge", "in.pt", "new/out", *args)
    assert (result.returncode, "free space" in result.stderr) == (status, True)
    assert names_in(".") == ["in.pt"]


@pytest.mark.parametrize("args", [[], ["--max-shard-size", "1"]], ids=["one-file", "shards"])
def test_more_files_than_descriptors_are_read_and_written(reshard, args):
    weights = {f"layers.{i}.weight": torch.randn(3) for i in range(200)}
    save_dcp(weights, "in", single_file_per_rank=False)
    limited = reshard.limited("-n 64")
    limited("merge", "in", "out", "--threads", 8, *args)
    assert_same_tensors(read_tensors("out"), weights)
    assert_same_tensors(limited.merged("out"), weights)
