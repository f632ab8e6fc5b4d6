"""Help, usage errors, and what the command prints."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
import torch

from checks import REPOSITORY, assert_same_tensors, names_in, read_tensors
from command.inputs import SHARDED, TRAINER, random_weights

VERBS = ["merge", "convert", "inspect", "verify", "diff", "merge-weights"]


def test_the_version_is_the_projects(reshard):
    cmake = (REPOSITORY / "CMakeLists.txt").read_text()
    version = re.search(r"project\(reshard VERSION ([\d.]+)", cmake)[1]
    assert reshard("--version").stdout == f"reshard {version}\n"


@pytest.mark.parametrize("verb", [[], *([verb] for verb in VERBS)], ids=str)
def test_the_examples_in_the_help_work(reshard, cases, verb):
    examples = re.findall(r"^  reshard (.*)", reshard(*verb, "--help").stdout, re.MULTILINE)
    assert examples
    for number, example in enumerate(examples):
        cases.copy(TRAINER, f"{number}/run/checkpoint-500", inner="checkpoint-3")
        torch.save({"state_dict": random_weights()}, f"{number}/last.ckpt")
        torch.save(random_weights(), f"{number}/model.pt")
        cases.copy("torch/hf-safetensors-tied", f"{number}/base-model")
        Path(f"{number}/base-model/tokenizer.json").write_text("{}")
        cases.copy("megatron/torch_tp2_llama", f"{number}/megatron-run")
        if example.startswith("diff"):
            for out in ("model", "resumed/checkpoint-500"):
                reshard("convert", "run", out, "--dp", 3, cwd=str(number))
        args = shlex.split(example.partition(">")[0])
        assert "warning" not in reshard(*args, cwd=str(number)).stderr


@pytest.mark.parametrize(
    ("line", "saying"),
    [
        ("", VERBS),
        ("marge in.pt out", ["marge"]),
        ("merge in.pt", ["OUT"]),
        ("merge in.pt out more", ["more"]),
        ("merge in.pt out --dtpye bf16", ["--dtpye"]),
        ("merge in.pt out --part weights", ["weights", "optimizer"]),
        ("merge in.pt out --threads 0", ["--threads"]),
        ("merge in.pt out --threads two", ["--threads", "two"]),
        ("merge in.pt out --max-shard-size 5XB", ["5XB", "5GB"]),
        ("merge in.pt out --max-shard-size 0", ["--max-shard-size"]),
        ("merge in.pt out --model-index -1", ["--model-index"]),
        ("merge in.pt out --tag latest", ["--tag"]),
        ("merge in.pt ''", ["empty"]),
        ("merge '' out", ["empty"]),
    ],
)
def test_a_usage_error_names_what_was_wrong(reshard, line, saying):
    torch.save(random_weights(), "in.pt")
    reshard.refuses(*shlex.split(line), saying=saying)


def test_options_may_come_first_and_take_an_equals_sign(reshard):
    torch.save(random_weights(), "-in.pt")
    reshard("merge", "--include", "head.bias", "--dtype=bf16", "--", "-in.pt", "out")
    want = {"head.bias": random_weights()["head.bias"].bfloat16()}
    assert_same_tensors(read_tensors("out"), want)


def test_the_summary_says_what_was_written_and_checked(reshard, cases):
    result = reshard("merge", cases.input(SHARDED), "out")
    assert re.match(r"wrote 4 tensors \(.*\) to out/model\.safetensors", result.stdout)
    assert "2.2 kB passed its checksums" in result.stdout
    assert not re.search("[\r\x1b]", result.stdout + result.stderr)


def test_the_summary_admits_what_had_no_checksums(reshard, cases):
    result = reshard("merge", cases.input("torch/no-crc"), "out")
    assert "unchecked" in result.stdout
    assert "passed" not in result.stdout


@pytest.mark.parametrize("verb", ["merge", "merge-weights"])
def test_quiet_prints_nothing(reshard, cases, verb):
    result = reshard(verb, cases.input(TRAINER), "out", "--quiet")
    assert result.stdout + result.stderr == ""
    assert names_in("out") == ["model.safetensors"]


def test_quiet_still_prints_errors(reshard):
    reshard.refuses("merge", "absent", "out", "--quiet", saying=["absent"])


def test_a_dry_run_writes_nothing_and_foretells_the_files(reshard, cases):
    args = ("merge", cases.input(TRAINER), "out", "--max-shard-size", "10kB")
    text = reshard(*args, "--dry-run").stdout
    foretold = reshard.json(*args, "--dry-run")["files"]
    assert names_in(".") == []
    reshard(*args)
    written = {str(file): file.stat().st_size for file in Path("out").iterdir()}
    assert {file["path"]: file["bytes"] for file in foretold} == written
    assert [path for path in written if path not in text] == []


@pytest.mark.parametrize(
    ("case", "word"),
    [("fsdp/bad-truncated-distcp", "__1_0.distcp"), ("torch/meta", "odd.weight")],
)
def test_a_dry_run_finds_what_the_headers_show(reshard, cases, case, word):
    reshard.refuses("merge", cases.input(case), "out", "--dry-run", saying=[word])


def test_an_error_is_json_on_request(reshard, cases):
    result = reshard.run("merge", cases.input("fsdp/bad-flipped-bit"), "out", "--json")
    error = json.loads(result.stdout)["error"]
    assert (result.returncode, error["kind"]) == (2, "damaged")
    assert "__1_0.distcp" in error["message"]


@pytest.mark.parametrize("name", ["\x1b[2Jx", "x\rfake", "\x9b2Jx", "\x1b]0;title\x07"], ids=repr)
def test_control_codes_in_names_never_reach_the_terminal(reshard, name):
    weights = {f"{name}.weight": torch.tensor([1e9]), f"_orig_mod.{name}.weight": torch.ones(1)}
    file = f"{name}.pt"
    torch.save({"model": weights, name: 1}, file)
    results = [
        reshard("inspect", file, "--tensors"),
        reshard("merge", file, f"{name}.out", "--keep-wrappers"),
        reshard.run("merge", file, "overflows", "--keep-wrappers", "--dtype", "fp16"),
        reshard.run("merge", file, "collides"),
        reshard.run("merge", f"absent{name}", "out"),
    ]
    for result in results:
        assert not re.search("[\x07\x1b\x9b]|\nfake", result.stdout + result.stderr)
    assert read_tensors(f"{name}.out").keys() == weights.keys()
    listed = reshard.json("inspect", file, "--tensors")["tensors"]
    assert {entry["name"] for entry in listed} == weights.keys()


def test_a_path_that_is_not_utf8_is_read_and_still_gives_valid_json(reshard, cases):
    name = os.fsdecode(b"caf\xe9")
    cases.copy(SHARDED, name)
    assert reshard.json("inspect", name)["parameters"] == 544
    assert_same_tensors(reshard.merged(name), cases.expected(SHARDED))


def test_a_closed_pipe_is_no_error(reshard, cases):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        reshard("inspect", cases.input(TRAINER), "--tensors", stdout=pipe)
        reshard("merge", cases.input(TRAINER), "out", stdout=pipe, stderr=pipe)
    assert_same_tensors(read_tensors("out"), cases.expected(TRAINER))
