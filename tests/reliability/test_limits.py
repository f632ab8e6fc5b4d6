"""The limits on side files and patterns. Each job runs under a memory cap of 1 GiB."""

import os
import resource
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard as api
from checks import assert_same_tensors, names_in, read_tensors
from reliability.side_inputs import FP8, adapter, bridge, quantized


def run_capped(reshard, job):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = job.run(reshard.limited(f"-v {1 << 20}"))
    # Work that grows with the square of these inputs would take minutes.
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before.ru_utime < 5
    return result


def assert_refused(reshard, job, cause):
    result = run_capped(reshard, job)
    assert (result.returncode, names_in(".")) == (2, ["in"]), result.stderr[:1000]
    error = result.stderr.partition("error: ")[2]
    assert error.startswith(str(job.side_file)) and cause in error, error[:1000]


def with_size(job, size_bytes):
    os.truncate(job.side_file, size_bytes)
    return job


def nested(value, depth):
    return nested([value], depth - 1) if depth else value


def groups(count, size_of):
    weights = [{"type": "float", "num_bits": 8, "group_size": size_of(n)} for n in range(count)]
    listed = {str(number): {"weights": one} for number, one in enumerate(weights)}
    return FP8 | {"quant_method": "compressed-tensors", "config_groups": listed}


def marked(text):
    job = adapter()._replace(side_file=Path("in/.reshard-unfinished-1"))
    return job.with_text(text)


def patterns(*expressions):
    return adapter().with_settings(rank_pattern=dict.fromkeys(expressions, 2))


DOUBLINGS = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
YAML_BOMBS = {
    "size": (lambda: "#" * (17 << 20), "the limit for such a file"),
    "values": (lambda: f"a: [{'[],' * 5_000_000}]", "200000 values"),
    "doubling aliases": (lambda: f"a0: &a0 0\n{DOUBLINGS}", "200000 values"),
    "long aliases": (lambda: f"a: &a {'x' * 10**6}\nb: [{'*a,' * 10**5}]", "of text"),
    "nesting": (lambda: f"a: {'[' * 10**6}", "200 deep"),
}


@pytest.mark.parametrize("bomb", YAML_BOMBS)
def test_a_bomb_in_yaml_is_refused(reshard, cases, bomb):
    text, cause = YAML_BOMBS[bomb]
    assert_refused(reshard, bridge(cases).with_text(text()), cause)


def test_tag_directives_are_refused(reshard, cases):
    job = bridge(cases)
    job.side_file.write_text("".join(f"%TAG !{n}! a\n" for n in range(500_000)) + "---\na: 1")
    assert_refused(reshard, job, "%TAG")


def test_yaml_within_the_limits_is_carried(reshard, cases):
    job = bridge(cases)
    fields = "".join(f"  field{n}: {n}\n" for n in range(95_000))
    job.side_file.write_text(job.side_file.read_text().replace("\ntrain:\n", f"\ntrain:\n{fields}"))
    assert run_capped(reshard, job).returncode == 0
    assert "field94999: 94999" in Path("out/iter_0000002/run_config.yaml").read_text()


BOMBS = {
    "adapter size": (lambda: with_size(adapter(), 33 << 20), "the limit for such a file"),
    "adapter nesting": (lambda: adapter().with_settings(bias=nested(0, 300)), "200 deep"),
    "adapter settings": (
        lambda: adapter().with_settings(**dict.fromkeys(map(str, range(10_001)))),
        "10000 settings",
    ),
    "modules to save": (
        lambda: adapter().with_settings(modules_to_save=["a"] * 10_001),
        "10000 modules",
    ),
    "long expression": (lambda: patterns("(" * 10**5 + ")" * 10**5), "4096 characters"),
    "repetitions": (lambda: patterns("((.?){170}){170}"), "4096 characters"),
    "lookaheads": (lambda: patterns("(?=.*[)]?" * 50 + "x" + ")" * 50), "within a lookahead"),
    "back reference": (lambda: patterns("(a)\\" + "1" * 40), "is not read"),
    "expressions": (lambda: patterns(*(f".*{n}" for n in range(10**5))), "100000 characters"),
    "forms of names": (lambda: patterns(*("." * n for n in range(1000))), "100000 characters"),
    "config size": (lambda: with_size(quantized(), 33 << 20), "the limit for such a file"),
    "indentation": (lambda: quantized().with_settings(a=nested([0] * 10**6, 190)), "indentation"),
    "groups": (
        lambda: quantized(1, groups(0, int) | {"config_groups": dict.fromkeys(range(100_001))}),
        "100000 config_groups",
    ),
    "sizes of blocks": (lambda: quantized(1, groups(2000, int)), "1000 sizes of blocks"),
    "huge block": (
        lambda: quantized(1, FP8 | {"weight_block_size": [2**63 - 1] * 2}),
        "larger than any weight",
    ),
    "mark size": (lambda: with_size(marked(""), 65 << 20), "the limit for such a file"),
    "mark names": (lambda: marked("\n" * (40 << 20)), "1000000 names"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_bomb_in_a_side_file_is_refused(reshard, bomb):
    make, cause = BOMBS[bomb]
    assert_refused(reshard, make(), cause)


def test_a_side_file_that_is_only_copied_has_a_limit_on_nesting(reshard):
    job = quantized()._replace(side_file=Path("in/tokenizer.json"))
    assert_refused(reshard, job.with_text("[" * 10**7), "200 deep")


def test_the_state_of_a_weight_in_four_bits_has_a_limit(reshard):
    state = torch.zeros(1 << 20, dtype=torch.uint8)
    save_file({"w": state[:8].clone(), "w.quant_state.bitsandbytes__nf4": state}, "in.safetensors")
    reshard.refuses("merge", "in.safetensors", "out", "--dtype", "bf16", saying=["'w'", "limit"])


def test_many_groups_and_sections_cost_nothing_for_each_weight(reshard):
    job = quantized(2000, groups(20_000, lambda _: 128))
    job.with_settings(a_config={f"{n}_config": {} for n in range(20_000)})
    assert run_capped(reshard, job).returncode == 0


def test_an_adapter_may_have_a_pattern_for_each_module(reshard):
    names = [f"layers.{n}.q_proj" for n in range(5000)]
    weights = {f"{name}.weight": torch.zeros(1, 1) for name in names}
    factors = {f"base_model.model.{name}.lora_{x}.weight" for name in names for x in "AB"}
    job = adapter()._replace(options=("--merge-adapter", "--like", "base.safetensors"))
    save_file(weights, "base.safetensors")
    save_file({name: torch.ones(1, 1) for name in factors}, "in/adapter_model.safetensors")
    # peft's EVA writes plain names, diffusers anchors them, and scripts escape their dots.
    spellings = [lambda name: name, lambda name: f"^{name}", lambda name: name.replace(".", r"\.")]
    alphas = {spellings[n % 3](name): n for n, name in enumerate(names)}
    job.with_settings(r=1, alpha_pattern=alphas, target_modules=names, task_type=None)
    result = run_capped(reshard, job)
    assert result.returncode == 0, result.stderr
    expected = {name: torch.full((1, 1), float(n)) for n, name in enumerate(weights)}
    assert_same_tensors(read_tensors("out"), expected)


@pytest.mark.parametrize("option", ["--rename", "--include", "--exclude"])
def test_the_patterns_of_an_option_have_limits(reshard, option):
    save_file({"w": torch.ones(1)}, "in.safetensors")
    merge = ("merge", "in.safetensors", "out")
    limited = reshard.limited(f"-v {1 << 20}")
    limited.refuses(*merge, option, "*a" * 50_000 + "=b", saying=[option, "limit is 4096"])
    limited.refuses(*merge, *[option, "*=b"] * 10_001, saying=[option, "limit is 10000"])


def test_patterns_never_backtrack(reshard):
    save_file({"a" * 10_000: torch.ones(1)}, "in.safetensors")
    pattern = "*a" * 1000 + "*b*a"
    options = "--rename", f"{pattern}=b", "--exclude", pattern
    assert "matched no name" in reshard("merge", "in.safetensors", "out", *options).stderr


@pytest.mark.filterwarnings("ignore:.*matched no name")
def test_each_tensor_may_be_named_in_an_option(tmp_path):
    names = [f"w{n}" for n in range(20_000)]
    torch.save(dict.fromkeys(names, torch.ones(1)), tmp_path / "in.pt")
    renamings = {"w*1000": "first*"} | {name: f"new.{name}" for name in names}
    out = tmp_path / "out.safetensors"
    api.merge(tmp_path / "in.pt", out, rename=renamings, include=names[:-1], sync=False)
    written = load_file(out).keys()
    assert len(written) == len(names) - 1 and {"first1", "new.w110"} <= written
