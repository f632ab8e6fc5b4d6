"""Every case in the archives, converted to every training format and read back by torch."""

import pytest

from checks import assert_same_tensors, list_cases, without_steps
from convert.trees import TARGETS, read_training_state, slots_of
from recipes.answers import without_wrappers
from recipes.make_torch import Phase, Settings

CASES = list_cases()
READABLE = [pytest.param(case, id=case.name) for case in CASES if case.parts]
DAMAGED = [pytest.param(case, id=case.name) for case in CASES if not case.parts]


@pytest.fixture(autouse=True)
def saving_scripts_classes(monkeypatch):
    """Some cases hold objects of the script that saved them, and a DCP carries those along."""
    for cls in (Phase, Settings):
        monkeypatch.setattr(f"__main__.{cls.__name__}", cls, raising=False)


def unwrapped(tensors):
    """A job that resumes asks for the names that it saved, so convert keeps their wrappers."""
    return {without_wrappers(name): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", READABLE)
def test_torch_reads_the_live_tensors(reshard, cases, tmp_path, case, target):
    path, args = case.description["path"], case.description.get("args", [])
    out = tmp_path / "out"
    reshard("convert", path, out, "--to", target, "--dp", 3, *args, cwd=cases.folder / case.name)
    weights, optimizer = read_training_state(out, target)
    assert_same_tensors(unwrapped(weights), cases.expected(case.name))
    if "optimizer" in case.parts:
        slots = unwrapped(slots_of(optimizer))
        want = without_steps(cases.expected(case.name, "optimizer"))
        assert_same_tensors(without_steps(slots), want)
        steps = {name: float(value) for name, value in slots.items() if name.endswith(".step")}
        assert steps == {name.rpartition(".")[0] + ".step": 3 for name in want}


@pytest.mark.parametrize("case", DAMAGED)
def test_bad_input_is_refused_with_its_cause(reshard, cases, case):
    cases.copy(case.name, "input")
    path, saying = case.description["path"], case.description["refuse"]
    reshard.refuses("convert", path, "new/out", "--to", "fsdp", "--dp", 3, saying=saying)
