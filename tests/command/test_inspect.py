"""What inspect says, as text and as JSON."""

from collections import Counter

import pytest
import torch

from checks import list_cases
from command.inputs import SHARDED, TRAINER, random_weights, zero_items
from recipes.models import tiny_llama

GOOD_CASES = [case for case in list_cases() if "model" in case.parts]


def rows_of(text):
    return {line[:12].strip(): line[12:] for line in text.splitlines()}


@pytest.mark.parametrize("case", GOOD_CASES, ids=lambda case: case.name)
def test_the_listed_tensors_are_those_of_the_live_model(reshard, cases, case, monkeypatch):
    monkeypatch.chdir(cases.folder / case.name)
    path, args = case.description["path"], case.description.get("args", [])
    listed = reshard.json("inspect", path, "--tensors", *args)["tensors"]
    got = {
        entry["name"].removeprefix("_orig_mod."): (f"torch.{entry['dtype']}", entry["shape"])
        for entry in listed
        if entry["part"] == "model"
    }
    want = cases.expected(case.name)
    assert got == {name: (str(tensor.dtype), list(tensor.shape)) for name, tensor in want.items()}


def test_the_text_gives_format_degrees_step_parts_and_sizes(reshard, cases):
    rows = rows_of(reshard("inspect", cases.input(SHARDED)).stdout)
    assert "SHARDED_STATE_DICT" in rows["format"]
    assert rows["sharding"].startswith("2 ranks, dp 2")
    assert rows["step"] == "3"
    assert rows["parameters"] == "544"
    assert rows["model"] == "4 tensors: 2.2 kB float32"
    assert rows["optimizer"] == "12 tensors: 4.4 kB float32"


def test_tensors_are_listed_only_on_request(reshard, cases):
    assert "linear1.weight" not in reshard("inspect", cases.input(SHARDED)).stdout
    assert "tensors" not in reshard.json("inspect", cases.input(SHARDED))
    lines = reshard("inspect", cases.input(SHARDED), "--tensors").stdout.splitlines()
    (line,) = (line for line in lines if line.split()[:1] == ["linear1.weight"])
    assert "float32[16, 16]" in line


def test_sizes_are_summed_by_dtype(reshard, cases):
    want = Counter()
    for tensor in cases.expected("fsdp/dcp-odd-tensors-w3").values():
        want[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
    model = reshard.json("inspect", cases.input("fsdp/dcp-odd-tensors-w3"))["parts"]["model"]
    assert {dtype: share["bytes"] for dtype, share in model["dtypes"].items()} == want
    assert model["bytes"] == want.total()


@pytest.mark.parametrize(
    ("case", "name", "ranks", "dp", "tp"),
    [
        (SHARDED, "fsdp", 2, 2, 1),
        ("fsdp/dcp-zstd-w2", "dcp", 2, 2, 1),
        ("fsdp/ranks-dtensor-tp-2x2", "fsdp-ranks", 4, 2, 2),
        ("fsdp/ranks-dtensor-fsdp1-hsdp", "fsdp-ranks", 4, 4, 1),
        ("fsdp/fsdp1-local-state-w3", "fsdp-local", 3, 3, 1),
        # DCP records no mesh, and boxes cut in two dimensions do not give one.
        ("fsdp/dcp-fsdp2-tp2", "dcp", 4, None, None),
    ],
)
def test_format_and_degrees_are_those_of_the_run(reshard, cases, case, name, ranks, dp, tp):
    got = reshard.json("inspect", cases.input(case))
    assert (got["format"], got["ranks"]) == (name, ranks)
    assert (got["degrees"]["dp"], got["degrees"]["tp"]) == (dp, tp)


@pytest.mark.parametrize(
    ("case", "step"), [(TRAINER, 3), ("fsdp/dcp-titan-w2", 3), ("torch/plain", None)]
)
def test_the_step_is_given_where_it_is_recorded(reshard, cases, case, step):
    assert reshard.json("inspect", cases.input(case))["step"] == step


def test_a_tied_weight_counts_once(reshard):
    model = tiny_llama(tied=True)
    torch.save(model.state_dict(), "in.pt")
    got = reshard.json("inspect", "in.pt", "--tensors")
    assert got["parameters"] == model.num_parameters()
    ties = {entry["name"]: entry["tied_to"] for entry in got["tensors"] if entry["tied_to"]}
    assert ties == {"lm_head.weight": "model.embed_tokens.weight"}


def test_a_head_that_the_config_ties_counts_once_though_stored_twice(reshard, cases):
    got = reshard.json("inspect", cases.input(TRAINER))
    assert got["parameters"] == tiny_llama(tied=True).num_parameters()


def test_the_metadata_alone_are_enough(reshard, cases):
    cases.copy(SHARDED, "in")
    before = reshard.json("inspect", "in", "--tensors")
    for folder in ("in/pytorch_model_fsdp_0", "in/optimizer_0"):
        zero_items(folder, lambda key: True)
    after = reshard.json("inspect", "in", "--tensors")
    assert (after["parts"], after["tensors"]) == (before["parts"], before["tensors"])


def test_the_model_is_described_though_the_optimizer_was_half_deleted(reshard, cases):
    (cases.copy(SHARDED, "in") / "optimizer_0" / "__1_0.distcp").unlink()
    result = reshard("inspect", "in")
    assert rows_of(result.stdout)["parameters"] == "544"
    assert "__1_0.distcp" in result.stderr


def test_an_unreadable_tensor_is_listed_with_its_problem(reshard):
    torch.save(random_weights() | {"odd.weight": torch.empty(2, device="meta")}, "in.pt")
    listed = reshard.json("inspect", "in.pt", "--tensors")["tensors"]
    problems = {entry["name"]: entry["problem"] for entry in listed if entry["problem"]}
    assert list(problems) == ["odd.weight"]
    assert "meta" in problems["odd.weight"]


def test_a_missing_file_of_the_model_is_an_error(reshard, cases):
    reshard.refuses("inspect", cases.input("fsdp/bad-missing-distcp"), saying=["__1_0.distcp"])
