"""Each source, to each target, with each of the main options.

A job may refuse. If it does not, then `verify`, `diff` and a second `convert` must accept what it
wrote. CI runs a seeded sample of the combinations, and `make matrix` runs them all.
"""

import itertools
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch

from checks import list_cases

SAMPLE_SIZE = 400
SOURCES = [case for case in list_cases() if "model" in case.parts]
# For each target: what it needs to be told about any source, and another layout.
TARGETS = {
    "hf": ([], ["--max-shard-size", "4KB"]),
    "dcp": ([], ["--dp", "3"]),
    "fsdp": ([], ["--dp", "5"]),
    "fsdp-full": ([], ["--keep-wrappers"]),
    "fsdp-ranks": ([], ["--dp", "3"]),
    "lightning": ([], ["--keep-wrappers"]),
    "deepspeed": (["--zero-stage", "2", "--no-round-robin"], ["--dp", "3"]),
    "deepspeed --zero-stage 3": ([], ["--dp", "5"]),
    "megatron": (["--names", "local"], ["--tp", "2"]),
    "megatron-dist": (["--names", "te"], ["--pp", "2"]),
    "megatron-bridge": ([], ["--tp", "2"]),
    "torchtitan": ([], ["--dp", "3"]),
    "modelscope": ([], ["--tp", "2"]),
}
VARIANTS = ("plain", "layout", "weights", "cast", "weights-layout", "weights-cast")


def combinations():
    everything = list(itertools.product(SOURCES, TARGETS, VARIANTS))
    if os.environ.get("RESHARD_MATRIX") != "all":
        everything = random.Random(0).sample(everything, SAMPLE_SIZE)
    return [pytest.param(*one, id=f"{one[0].name}-{one[1]}-{one[2]}") for one in everything]


def source_arguments(cases, case):
    """The case's path and options, with the files among them as absolute paths."""
    folder = cases.folder / case.name
    words = [case.description["path"], *case.description.get("args", [])]
    return [folder / word if (folder / word).exists() and word != "." else word for word in words]


def rules_among(words):
    return words[words.index("--rules") :][:2] if "--rules" in words else []


def assert_sound(reshard, *arguments):
    verdict = json.loads(reshard.run("verify", *arguments, "--json").stdout)
    assert verdict["tensors"] > 0
    # Some sources have NaN and Inf on purpose.
    assert [one for one in verdict["problems"] if one["kind"] != "not_finite"] == []


@pytest.mark.parametrize(("case", "target", "variant"), combinations())
def test_a_conversion_is_refused_or_reads_back(reshard, cases, case, target, variant):
    source, *reading = source_arguments(cases, case)
    needed, layout = TARGETS[target]
    cast = ["--dtype", "bf16"] if "cast" in variant else []
    options = [*needed, *cast, *(layout if "layout" in variant else [])]
    options += ["--no-optimizer"] if "weights" in variant else []

    options += ["--to", *target.split(), "--verify"]
    result = reshard.run("convert", source, "out", *reading, *options)
    if result.returncode != 0:
        assert result.returncode == 2
        assert ".reshard-staging" not in result.stderr, "it wrote what it could not read back"
        assert "error: --verify" not in result.stderr
        assert not Path("out").exists()
        return
    rules = rules_among(reading)
    assert_sound(reshard, "out", *rules)
    reshard("diff", source, "out", *reading, *cast)
    # Lightning's file is read as any other of torch.save.
    same_format = ["--to", target] if target == "lightning" else []
    reshard("convert", "out", "again", *rules, *same_format, "--verify")
    reshard("diff", "out", "again", *rules)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt", "folder"])
@pytest.mark.parametrize("case", random.Random(1).sample(SOURCES, 20), ids=lambda case: case.name)
def test_each_merged_part_reads_back(reshard, cases, case, name):
    source, *reading = source_arguments(cases, case)
    for part in case.parts:
        out = Path(part, name)
        reshard("merge", source, out, "--part", part, *reading, "--verify")
        assert_sound(reshard, out)
        reshard("diff", source, out, "--part", part, *reading)


@pytest.mark.parametrize("target", TARGETS)
def test_no_target_passes_by_refusing_everything(reshard, cases, target):
    source = cases.input("megatron/torch_tp2_llama")
    reshard(
        "convert", source, "out", "--to", *target.split(), *TARGETS[target][0], "--no-optimizer"
    )
    reshard("diff", source, "out")


def test_megatron_files_without_args_still_show_how_many_they_are(reshard, cases):
    merged = reshard.merged(cases.input("megatron/torch_pp2_vpp2_qwen3"))
    torch.save(merged, "bare.pt")
    reshard("convert", "bare.pt", "out", "--to", "megatron", "--names", "local", "--tp", 2)
    reshard("convert", "out", "again", "--tp", 1, "--verify")
    shutil.rmtree("out/release/mp_rank_01")
    reshard.refuses("merge", "out", "merged", saying=["mp_rank_01"])


def test_a_filter_that_would_leave_expert_ranks_unequal_is_refused(reshard, cases):
    source = cases.input("megatron/torch_ep2_mixtral")
    reshard.refuses("convert", source, "out", "--exclude", "*experts.0.*", saying=["experts"])
