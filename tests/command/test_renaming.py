"""--rename gives tensors the user's own names."""

import random
import re

import pytest
import torch
from safetensors.torch import save_file

import reshard as package
from checks import assert_same_tensors, read_tensors
from command.inputs import save_dcp


def renamed(reshard, names, *rules):
    weights = {name: torch.tensor([float(i)]) for i, name in enumerate(names)}
    save_file(weights, "in.safetensors")
    merged = reshard.merged("in.safetensors", *(f"--rename={rule}" for rule in rules))
    return sorted(merged, key=lambda name: merged[name].item())


def test_the_first_rule_that_matches_a_whole_name_counts(reshard):
    names = ["net.3.a.w", "net.3.a.b", "head", "the.head"]
    rules = ["net.*.*.w=layers.*.*.weight", "net.*=other.*", "head=lm_head.weight"]
    assert renamed(reshard, names, *rules) == [
        "layers.3.a.weight",
        "other.3.a.b",
        "lm_head.weight",
        "the.head",
    ]


@pytest.mark.parametrize("seed", range(15))
def test_a_star_takes_what_a_lazy_regular_expression_would(reshard, seed):
    generator = random.Random(seed)
    pattern = "*".join(
        "".join(generator.choices("ab.", k=generator.randint(0, 2))) for _ in range(3)
    )
    names = list({"".join(generator.choices("ab.", k=generator.randint(1, 6))) for _ in range(60)})
    regex = re.compile("(.*?)".join(map(re.escape, pattern.split("*"))))
    expected = [
        match.expand(r"<\1|\2>") if (match := regex.fullmatch(name)) else name for name in names
    ]
    assert renamed(reshard, names, f"{pattern}=<*|*>") == expected


def test_the_optimizer_follows(reshard):
    state = {"net.w": {"step": torch.tensor(2.0), "exp_avg": torch.rand(3)}}
    optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": ["net.w"]}]}
    save_dcp({"model": {"net.w": torch.rand(3)}, "optimizer": optimizer}, "in")
    package.convert("in", "out", rename={"net.*": "model.*"}, verify=True)
    expected = {f"state.model.w.{slot}": tensor for slot, tensor in state["net.w"].items()}
    assert_same_tensors(reshard.merged("out", "--part", "optimizer"), expected)
    reshard("diff", "in", "out", "--rename", "net.*=model.*")


def test_bad_rules_are_refused_and_idle_ones_reported(reshard):
    save_file({"a": torch.rand(1), "b": torch.rand(1)}, "in.safetensors")
    merge = ("merge", "in.safetensors", "out", "--rename")
    reshard.refuses(*merge, "*=c", saying=["collide", "--rename"])
    reshard.refuses(*merge, "a=*.b", saying=["more '*'"])
    reshard.refuses(*merge, "a", saying=["FROM=TO"])
    assert "'c' matched no name" in reshard(*merge, "c=d").stderr
    assert sorted(read_tensors("out")) == ["a", "b"]
