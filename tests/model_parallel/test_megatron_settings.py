"""The allow-list of Megatron's settings, held against the pinned release's own source."""

import ast
import importlib.metadata
import re
from fnmatch import fnmatchcase

import pytest
import torch

from checks import REPOSITORY, assert_same_tensors, read_tensors
from convert.folders import read_json
from model_parallel.megatron_runs import args_in, set_args

SOURCE = (REPOSITORY / "src/models/megatron/settings.cc").read_text()
MOE = "megatron/torch_ep2_mixtral"
DENSE = "megatron/torch_tp1_llama"


def list_called(name):
    body = re.search(rf"{name} =(.*?);\n", SOURCE, re.DOTALL)[1]
    return "".join(re.findall(r'^\s*"(.*)"$', body, re.MULTILINE)).split()


MAPPED = list_called("kMappedSettings")
HARMLESS = list_called("kHarmlessSettings")
REFUSED = list_called("kRefusedSettings")
WITH_USUAL_VALUE = re.findall(r'^    \{"(\w+)", ', SOURCE, re.MULTILINE)


def pinned_defaults():
    """Each field of TransformerConfig, with its default as source code."""
    package = importlib.metadata.distribution("megatron-core")
    classes = {
        "model_parallel_config.py": "ModelParallelConfig",
        "transformer/transformer_config.py": "TransformerConfig",
    }
    fields = {}
    for file, name in classes.items():
        tree = ast.parse(package.locate_file(f"megatron/core/{file}").read_text())
        (config,) = (node for node in tree.body if getattr(node, "name", "") == name)
        fields |= {n.target.id: n.value for n in config.body if isinstance(n, ast.AnnAssign)}
    assert len(fields) > 300
    return fields


def is_in(name, globs):
    return any(fnmatchcase(name, glob) for glob in globs)


def test_each_field_of_the_pinned_config_is_mapped_harmless_or_refused():
    known = MAPPED + HARMLESS + REFUSED + WITH_USUAL_VALUE
    assert not [name for name in pinned_defaults() if not is_in(name, known)]


def test_no_refused_setting_is_also_called_harmless():
    assert not [name for name in REFUSED + WITH_USUAL_VALUE if is_in(name, MAPPED + HARMLESS)]


def test_the_pinned_defaults_stop_no_translation(reshard, cases):
    run = cases.copy(MOE, "run")
    defaults = {
        name: node.value
        for name, node in pinned_defaults().items()
        if isinstance(node, ast.Constant) and name not in vars(args_in(run))
    }
    assert defaults
    set_args(run, **defaults)
    reshard("convert", "run", "out", "--to", "hf")
    assert_same_tensors(read_tensors("out"), read_tensors(cases.hf(MOE)))


def test_each_refused_setting_is_named(reshard, cases):
    # The interleaving also decides the layout, so the reader would stop at it first.
    names = [name for name in REFUSED if "interleave_size" not in name] + WITH_USUAL_VALUE
    for start in range(0, len(names), 8):
        some = names[start : start + 8]
        set_args(cases.copy(MOE, f"run{start}"), **dict.fromkeys(some, 3))
        reshard.refuses("convert", f"run{start}", "out", "--to", "hf", saying=some)


@pytest.mark.parametrize(
    "setting", ["rotary_interleaved", "moe_fork_gate", "rotary_fork_scale", "attn_fork_bias"]
)
def test_a_setting_stops_only_a_translation_and_can_be_ignored(reshard, cases, setting):
    set_args(cases.copy(MOE, "run"), **{setting: True})
    export = ["convert", "run", "out", "--to", "hf"]
    reshard.refuses(*export, saying=[setting, "--ignore-setting"])
    reshard.refuses(*export, "--ignore-setting", "another", saying=[setting])

    reshard("convert", "run", "other-degrees", "--tp", 2, "--no-optimizer")
    assert getattr(args_in("other-degrees"), setting) is True

    assert setting in reshard(*export, "--ignore-setting", setting).stderr
    assert_same_tensors(read_tensors("out"), read_tensors(cases.hf(MOE)))


def test_an_unknown_setting_is_harmless_if_it_is_off_or_not_named_like_a_block(reshard, cases):
    settings = {"attn_fork_bias": False, "rotary_fork_scale": None, "wandb_fork_name": "run"}
    set_args(cases.copy(DENSE, "run"), **settings)
    reshard("convert", "run", "out", "--to", "hf")
    assert_same_tensors(read_tensors("out"), read_tensors(cases.hf(DENSE)))


def test_a_setting_that_decides_the_layout_stops_only_a_change_of_it(reshard, cases):
    setting = "moe_mlp_glu_interleave_size"
    set_args(cases.copy(MOE, "run"), **{setting: 2})
    reshard("convert", "run", "one-rank", "--ep", 1, "--no-optimizer")
    cut = ["convert", "run", "cut", "--tp", 2, "--no-optimizer"]
    reshard.refuses(*cut, saying=[setting, "--ignore-setting"])
    reshard(*cut, "--ignore-setting", setting)
    assert reshard.json("diff", "run", "cut", "--part", "model", "--ignore-setting", setting)[
        "equal"
    ]


@pytest.mark.parametrize("value", [torch.tensor(0.5), [0.5], 0, False])
def test_a_value_of_an_odd_type_is_not_taken_for_the_usual_one(reshard, cases, value):
    set_args(cases.copy(DENSE, "run"), rotary_percent=value)
    reshard.refuses("convert", "run", "out", "--to", "hf", saying=["rotary_percent"])


def test_a_mapped_setting_is_carried_over_even_if_it_is_ignored(reshard, cases):
    set_args(cases.copy(DENSE, "run"), use_rope_scaling=True, rope_scaling_factor=8.0)
    ignored = ["--ignore-setting", "use_rope_scaling", "--ignore-setting", "no_such_setting"]
    assert "no_such_setting" not in reshard("convert", "run", "out", "--to", "hf", *ignored).stderr
    assert read_json("out/config.json")["rope_scaling"]["factor"] == 8
