"""`inspect --map`: which file holds which part of the model."""

import re
from pathlib import Path

import pytest


def drawn_rows(text):
    return re.findall(r"^  ([#+.]+) ", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("case", "files"),
    [
        ("deepspeed/zero3-dp4-bf16", 8),
        ("deepspeed/zero3-dp12", 11),
        ("deepspeed/moe-ep2-dp4-zero2", 9),
        ("fsdp/ranks-dtensor-w3", 3),
        ("fsdp/tiny-fsdp2-sharded", 2),
        ("megatron/torch_tp2_gpt2_adam", 2),
    ],
)
def test_every_byte_of_the_model_lies_in_some_file(reshard, cases, case, files):
    drawn = reshard.json("inspect", cases.input(case), "--map")["map"]["model"]
    assert len(drawn["files"]) == files
    assert all(Path(file).is_file() for file in drawn["files"])
    weights = [tensor for tensor in cases.expected(case).values() if tensor.ndim]
    assert sum(row["bytes"] for row in drawn["rows"]) == sum(tensor.nbytes for tensor in weights)
    assert [sum(row["bytes_in_files"]) for row in drawn["rows"]] == [
        row["bytes"] for row in drawn["rows"]
    ]
    text = reshard("inspect", cases.input(case), "--map").stdout
    assert f"model: {files} files" in text
    assert len(drawn_rows(text)[0]) == files


def test_a_pipelines_layers_lie_on_a_diagonal(reshard, cases):
    text = reshard("inspect", cases.input("deepspeed/pipe-pp2-dp2-zero1"), "--map").stdout
    assert drawn_rows(text)[:6] == ["." * at + "#" + "." * (5 - at) for at in range(6)]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_thousand_ranks_fit_a_screen(reshard, cases, stage):
    source = cases.input("deepspeed/zero1-dp2-fp32")
    reshard("convert", source, "out", "--dp", 1024, "--zero-stage", stage)
    text = reshard("inspect", "out", "--map").stdout
    assert "1024 ranks" in text.replace(",", "")
    assert 0 < max(map(len, drawn_rows(text))) <= 64
    assert len(text.splitlines()) <= 60
