"""Partition rules: the user's file, `inspect --rules`, and tensors that have none."""

import json
from pathlib import Path

import pytest
import torch

import reshard as package
from checks import assert_same_tensors
from model_parallel.tensor_ranks import (
    GLM_CUTS,
    assert_ranks,
    cut,
    glm_weights,
    random_weights,
    rank_name,
    save_ranks,
    write_json,
)

MIXER = "transformer.layers.0.mixer.in_proj.weight"
MIXER_RULE = {"match": "*.in_proj.weight", "axis": 0, "sections": [4, 1, 1]}
CUTS = GLM_CUTS | {MIXER: (0, [4, 1, 1])}


def rules_file(*rules, **fields):
    return write_json("rules.json", {"version": 1, "rules": rules, **fields})


@pytest.fixture
def with_mixer(reshard):
    """Saves "in": two ranks of a known model with one tensor that is not known."""
    weights = glm_weights() | random_weights({MIXER: (36, 12)})
    save_ranks("in", cut(weights, CUTS, 2))
    return weights


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"match": "a", "axes": 0}, ['"axes"', "axis"]),
        ({"axis": 0}, ['"match"']),
        ({"match": [], "axis": 0}, ['"match"']),
        ({"match": ["a", 3], "axis": 0}, ['"match"']),
        ({"match": "a"}, ['"axis"', '"replicated"']),
        ({"match": "a", "axis": 0, "replicated": True}, ['"axis"', '"replicated"']),
        ({"match": "a", "replicated": "yes"}, ['"replicated"']),
        ({"match": "a", "axis": -1}, ['"axis"']),
        ({"match": "a", "axis": True}, ['"axis"']),
        ({"match": "a", "axis": 0, "sections": 0}, ['"sections"']),
        ({"match": "a", "axis": 0, "sections": []}, ['"sections"']),
        ({"match": "a", "axis": 0, "sections": [2, 0.5]}, ['"sections"']),
        ({"match": "a", "replicated": True, "sections": 2}, ['"sections"']),
        ({"match": "a", "axis": 1, "vocabulary": True}, ['"vocabulary"']),
        ("a", ["object"]),
    ],
)
def test_a_mistake_in_a_rule_names_the_rule_and_the_key(reshard, with_mixer, rule, words):
    rules = rules_file(MIXER_RULE, rule)
    reshard.refuses("merge", "in", "out", "--rules", rules, saying=[rules, "rule 2", *words])


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ('{\n"version": 1,\n"rules": [}\n}', "line 3"),
        ('{"rules": []}', '"version"'),
        ('{"version": 2, "rules": []}', '"version"'),
        ('{"version": 1}', '"rules"'),
        ('{"version": 1, "rules": [], "rule": []}', '"rule"'),
        ('{"version": 1, "rules": [], "rules": []}', "twice"),
        ('{"version": 1, "rules": [], "tensor_ranks": 0}', '"tensor_ranks"'),
        ("[]", "object"),
    ],
)
def test_a_mistake_in_the_file_names_the_line_or_the_key(reshard, with_mixer, text, word):
    Path("rules.json").write_text(text)
    reshard.refuses("merge", "in", "out", "--rules", "rules.json", saying=["rules.json", word])


@pytest.mark.parametrize(
    ("change", "word"), [({"axis": 2}, "axis 2"), ({"sections": 5}, "proportions")]
)
def test_a_rule_that_does_not_fit_names_the_tensor(reshard, with_mixer, change, word):
    rules = rules_file(MIXER_RULE | change)
    reshard.refuses("merge", "in", "out", "--rules", rules, saying=[MIXER, word])


def test_a_rule_with_unequal_sections_adds_to_the_built_in_ones(reshard, with_mixer):
    rules = rules_file(MIXER_RULE)
    assert_same_tensors(reshard.merged("in", "--rules", rules), with_mixer)
    reshard("convert", "in", "out", "--tp", 3, "--rules", rules)
    assert_ranks("out", cut(with_mixer, CUTS, 3))


def test_a_users_rule_beats_a_built_in_one(reshard):
    weights = glm_weights()
    save_ranks("in", cut(weights, {"query_key_value.weight": (0, [1])} | GLM_CUTS, 2))
    rules = rules_file({"match": "*.query_key_value.weight", "axis": 0})
    assert_same_tensors(reshard.merged("in", "--rules", rules), weights)


def test_the_file_may_come_from_a_windows_editor(reshard, with_mixer):
    text = json.dumps({"version": 1, "rules": [MIXER_RULE]}, indent=1)
    Path("rules.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same_tensors(reshard.merged("in", "--rules", "rules.json"), with_mixer)


@pytest.mark.parametrize(
    "case", ["ms_plug_tp4_strided", "meta_llama2_mp2", "torch_tp4_swiglu_bias"]
)
def test_inspect_prints_a_file_that_works(reshard, cases, case):
    source = cases.input(f"megatron/{case}")
    printed = reshard("inspect", source, "--rules").stdout
    assert reshard("inspect", "--rules", source).stdout == printed
    assert "unmatched" not in json.loads(printed)
    # The last rule hides the built-in ones, so the printed ones must suffice.
    rules = rules_file(*json.loads(printed)["rules"], {"match": "*", "replicated": True})
    assert_same_tensors(
        reshard.merged(source, "--rules", rules), cases.expected(f"megatron/{case}")
    )


def test_inspect_lists_what_has_no_rule_until_the_user_adds_one(reshard, with_mixer):
    printed = json.loads(reshard("inspect", "in", "--rules").stdout)
    assert printed["unmatched"] == [MIXER]
    printed["rules"].append(MIXER_RULE)
    edited = write_json("edited.json", printed)
    assert_same_tensors(reshard.merged("in", "--rules", edited), with_mixer)

    again = json.loads(reshard("inspect", "in", "--rules", edited, "--rules").stdout)
    assert "unmatched" not in again
    assert MIXER_RULE | {"match": [MIXER_RULE["match"]]} in again["rules"]


@pytest.mark.parametrize("options", [[], ["--replicas", "first"]])
@pytest.mark.parametrize("verb", ["merge", "convert"])
def test_a_tensor_that_differs_and_has_no_rule_is_refused(reshard, with_mixer, verb, options):
    reshard.refuses(verb, "in", "out", *options, saying=[MIXER, "--rules"])


def test_it_can_be_left_out(reshard, with_mixer):
    del with_mixer[MIXER]
    assert_same_tensors(reshard.merged("in", "--exclude", MIXER), with_mixer)


def test_python_refuses_it_too_and_reads_the_rest(with_mixer):
    model = package.open("in", framework="torch").model
    with pytest.raises(package.AmbiguousError, match=MIXER):
        model[MIXER][:1]
    name = "transformer.layers.0.attention.query_key_value.weight"
    assert torch.equal(model[name][:], with_mixer[name])
    ruled = package.open("in", framework="torch", rules=rules_file(MIXER_RULE)).model
    assert torch.equal(ruled[MIXER][:], with_mixer[MIXER])


def test_equal_copies_without_a_rule_count_as_whole_unless_they_are_constant(reshard):
    weights = glm_weights() | random_weights({MIXER: (36, 12)})
    save_ranks("in", cut(weights, GLM_CUTS, 2))
    reshard("convert", "in", "out", "--tp", 3)
    assert_ranks("out", cut(weights, GLM_CUTS, 3))

    save_ranks("fresh", cut(weights | {MIXER: torch.zeros(36, 12)}, GLM_CUTS, 2))
    reshard.refuses("convert", "fresh", "other", "--tp", 3, saying=[MIXER, "--rules"])


def test_a_whole_tensor_without_a_rule_is_not_cut_by_a_guess(reshard):
    save_ranks("in", [glm_weights() | random_weights({MIXER: (36, 12)})])
    reshard.refuses("convert", "in", "out", "--tp", 2, saying=[MIXER, "--rules"])


def test_replicas_first_takes_rank_zero_and_reports_the_drift(reshard):
    norm = "transformer.layers.0.input_layernorm.weight"
    weights = glm_weights() | {norm: torch.ones(12)}
    states = cut(weights, GLM_CUTS, 2)
    states[1][norm][5] += 0.125
    save_ranks("in", states)
    reshard.refuses("merge", "in", "out", saying=[norm, "0.125", "--replicas first"])
    warning = reshard("convert", "in", "out", "--tp", 3, "--replicas", "first", "--quiet").stderr
    assert norm in warning
    assert "0.125" in warning
    assert_ranks("out", cut(weights, GLM_CUTS, 3))


def test_tensor_ranks_says_what_neither_files_nor_shapes_do(reshard):
    weights = random_weights({"table": (4, 6)})
    save_ranks("in", cut(weights, {"table": (1, [1])}, 2))
    rule = {"match": "table", "axis": 1}

    def given(**fields):
        return "--rules", rules_file(rule, **fields)

    reshard.refuses("merge", "in", "out", *given(), saying=["--source-ranks 2"])
    assert_same_tensors(reshard.merged("in", *given(), "--source-ranks", 2), weights)
    assert_same_tensors(reshard.merged("in", *given(tensor_ranks=2)), weights)
    reshard.refuses("merge", "in", "out", *given(tensor_ranks=3), saying=[rank_name(2)])
    reshard.refuses("merge", "in", "out", *given(tensor_ranks=1), saying=[rank_name(1)])
