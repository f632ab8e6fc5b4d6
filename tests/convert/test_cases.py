"""Every case in the archives, converted to every training format and read back by torch."""

import pytest
from transformers import AutoConfig

from checks import assert_same_tensors, list_cases, read_tensors, snapshot, without_steps
from convert.trees import TARGETS, read_training_state, slots_of
from recipes.answers import without_wrappers
from recipes.make_torch import Phase, Settings

CASES = list_cases()
READABLE = [pytest.param(case, id=case.name) for case in CASES if case.parts]
TRANSLATED = [pytest.param(case, id=case.name) for case in CASES if case.has_hf]
DAMAGED = [pytest.param(case, id=case.name) for case in CASES if not case.parts]

# Their files lack what another optimizer needs: the settings, or the names.
WEIGHTS_ONLY = {"deepspeed/zero2-dp2-elastic", "deepspeed/pipe-pp3-stage0"}
UNUSUAL_STEPS = {
    "deepspeed/zero2-dp2-two-tags": 10,
    "deepspeed/zero2-dp11": 10,
    # These optimizers take one step without gradients, to allocate their state.
    "deepspeed/old-0.8-zero2-dp3-tied": 4,
    "deepspeed/stage0-dp2-bf16": 4,
}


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
    parts = case.parts
    if case.name in WEIGHTS_ONLY:
        args, parts = [*args, "--no-optimizer"], ["model"]
    if case.name.startswith("torch/training"):
        args = [*args, "--optimizer-order", "model"]
    out = tmp_path / "out"
    reshard("convert", path, out, "--to", target, "--dp", 3, *args, cwd=cases.folder / case.name)
    weights, optimizer = read_training_state(out, target)
    # Under mixed precision, PyTorch's optimizers work on the float32 weights.
    best = cases.expected(case.name, "master" if "master" in parts else "model")
    want = {name: best[name] for name in cases.expected(case.name)}
    if (case.name, target) == ("fsdp/adapter-fsdp2-full", "fsdp"):
        # An adapter has other names when it is SHARDED, so the case has that save too.
        want, _ = read_training_state(cases.folder / case.name / "sharded", target)
    assert_same_tensors(unwrapped(weights), want)
    if "optimizer" in parts:
        slots = unwrapped(slots_of(optimizer))
        want = without_steps(cases.expected(case.name, "optimizer"))
        assert_same_tensors(without_steps(slots), want)
        steps = {name: float(value) for name, value in slots.items() if name.endswith(".step")}
        taken = 2 if case.name.startswith("megatron/") else UNUSUAL_STEPS.get(case.name, 3)
        assert steps == {name.rpartition(".")[0] + ".step": taken for name in want}


def test_a_dcp_made_from_megatron_needs_none_of_its_classes(reshard, cases):
    reshard("convert", cases.input("megatron/torch_tp2_gpt2_adam"), "out", "--to", "dcp")
    stored = b"".join(snapshot("out").values())
    assert b"num_attention_heads" in stored
    assert b"megatron.core" not in stored


@pytest.mark.parametrize("case", TRANSLATED)
def test_the_translation_has_the_tensors_and_settings_that_gave_equal_logits(reshard, cases, case):
    reshard("convert", cases.input(case.name), "out", "--to", "hf")
    assert_same_tensors(read_tensors("out"), read_tensors(cases.hf(case.name)))
    got, want = (AutoConfig.from_pretrained(at).to_dict() for at in ("out", cases.hf(case.name)))
    # Meta's files do not record the context length.
    unknown = {"max_position_embeddings"} if "/meta_" in case.name else set()
    for key in {"_name_or_path", *unknown}:
        del got[key], want[key]
    assert got == want


@pytest.mark.parametrize("case", DAMAGED)
def test_bad_input_is_refused_with_its_cause(reshard, cases, case):
    cases.copy(case.name, "input")
    path, saying = case.description["path"], case.description["refuse"]
    reshard.refuses("convert", path, "new/out", "--to", "fsdp", "--dp", 3, saying=saying)
