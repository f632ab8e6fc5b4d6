"""Every case in the archives, against the answers taken from the live models."""

import pytest

from checks import assert_same_tensors, list_cases, without_steps

FAMILIES = {"torch", "fsdp", "megatron", "deepspeed"}
CASES = list_cases()
ANSWERS = [
    pytest.param(case, part, id=f"{case.name}-{part}") for case in CASES for part in case.parts
]
REFUSALS = [pytest.param(case, id=case.name) for case in CASES if "refuse" in case.description]


def test_every_case_has_an_answer_or_a_refusal():
    assert {case.name.split("/")[0] for case in CASES} >= FAMILIES
    assert [case.name for case in CASES if bool(case.parts) == ("refuse" in case.description)] == []


@pytest.mark.parametrize("output_format", ["safetensors", "torch"])
@pytest.mark.parametrize(("case", "part"), ANSWERS)
def test_merge_gives_the_live_tensors(reshard, cases, case, part, output_format):
    got = reshard.merged(
        case.description["path"],
        *("--part", part, "--format", output_format, *case.description.get("args", [])),
        cwd=cases.folder / case.name,
    )
    want = cases.expected(case.name, part)
    if part == "optimizer":
        got, want = without_steps(got), without_steps(want)
    assert_same_tensors(got, want)


@pytest.mark.parametrize("case", REFUSALS)
def test_bad_input_is_refused_with_its_cause(reshard, cases, case):
    cases.copy(case.name, "input")
    path, args = case.description["path"], case.description.get("args", [])
    reshard.refuses("merge", path, "new/out", *args, saying=case.description["refuse"])
