"""`verify` passes what the frameworks wrote, and lists all that is wrong with the rest."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import reshard as package
from checks import list_cases
from command.inputs import (
    HF_SHARDS,
    SHARDED,
    TRAINER,
    edited_metadata,
    flip_bit_of,
    flip_bit_of_record,
    random_weights,
    save_dcp,
    zero_items,
)
from recipes.make_damaged import truncate
from reliability.edits import ZERO2, edited_tensor, master_of, moment_of, optimizer_file

CASES = list_cases()
GOOD = [pytest.param(case, id=case.name) for case in CASES if case.parts]
# Their files are sound, and only need an option.
UNDECIDED = ("two-tags", "unknown_tensor")
BAD = [
    pytest.param(case, id=case.name)
    for case in CASES
    if "/bad" in case.name and not case.name.endswith(UNDECIDED)
]


@pytest.fixture
def problems(reshard):
    def find(*args):
        result = reshard.run("verify", *args, "--json")
        verdict = json.loads(result.stdout)
        assert result.returncode == (0 if verdict["ok"] else 1), result.stderr
        assert verdict["ok"] == (not verdict["problems"])
        return verdict["problems"]

    return find


def text_of(problems, kind):
    chosen = [problem for problem in problems if problem["kind"] == kind]
    return "\n".join(line for one in chosen for line in [one["message"], *one["details"]])


@pytest.mark.parametrize("case", GOOD)
def test_what_a_framework_wrote_has_no_problems(problems, cases, case):
    path = cases.folder / case.name / case.description["path"]
    args = case.description.get("args", [])
    args = [path.parent / word if word.endswith(".json") else word for word in args]
    found = problems(path, *args)
    has_odd_values = case.name in ("torch/dtypes", "fsdp/dcp-odd-tensors-w3")
    assert [one for one in found if not has_odd_values or one["kind"] != "not_finite"] == []
    assert problems(path, *args, "--quick") == []


@pytest.mark.parametrize("case", BAD)
def test_each_damaged_case_is_found(problems, cases, case):
    found = json.dumps(problems(cases.folder / case.name / case.description["path"])).lower()
    words = [word for word in case.description["refuse"] if not word.startswith("--")]
    assert found != "[]"
    assert [word for word in words if word.lower() not in found] == []


def test_all_faults_of_a_zero_checkpoint_come_in_one_pass(problems, cases):
    folder = cases.copy(ZERO2, "in")
    shutil.copy(folder / optimizer_file(0), folder / optimizer_file(7))
    (folder / optimizer_file(0)).unlink()
    truncate(folder / optimizer_file(1), keep=0.5)
    flip_bit_of_record(folder / optimizer_file(2), "/data/1", 3)
    with edited_tensor(folder / optimizer_file(3), moment_of) as moment:
        moment[5] = torch.nan
    found = problems("in")
    for kind, rank in [("missing", 0), ("damaged", 1), ("checksum", 2), ("not_finite", 3)]:
        assert optimizer_file(rank) in text_of(found, kind)
    assert optimizer_file(7) in json.dumps(found)


def test_all_faults_of_a_dcp_come_in_one_pass(problems):
    weights = {f"w{i}": torch.randn(64) for i in range(7)}
    weights["w0"][3] = torch.inf
    save_dcp(weights, "in", single_file_per_rank=False)
    with edited_metadata("in") as metadata:
        files = {i.fqn: Path("in", at.relative_path) for i, at in metadata.storage_data.items()}
        for name in ("w5", "w6"):
            metadata.state_dict_metadata[name].size = torch.Size([65])
    zero_items("in", lambda name: name == "w4")
    files["w1"].rename("in/__9_0.distcp")
    truncate(files["w2"], keep=0.5)
    flip_bit_of(files["w3"], weights["w3"])
    found = problems("in")
    kinds = ["not_finite", "missing", "damaged", "checksum", "damaged"]
    for number, kind in enumerate(kinds):
        assert str(files[f"w{number}"]) in text_of(found, kind)
    assert "__9_0.distcp" in text_of(found, "surplus")
    assert all(f"'{name}'" in text_of(found, "damaged") for name in ("w5", "w6"))


def test_nan_and_inf_are_counted_by_tensor_and_rank_file(problems, cases):
    folder = cases.copy(ZERO2, "in")
    with edited_tensor(folder / optimizer_file(0), moment_of) as moment:
        moment[5:8] = torch.tensor([torch.nan, -torch.inf, torch.nan])
    (found,) = problems("in")
    assert (found["kind"], found["tensor"]) == ("not_finite", "state.embed.weight.exp_avg")
    assert found["details"] == [f"2 NaN and 1 Inf in in/{optimizer_file(0)}"]
    assert problems("in", "--quick") == []


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", "float8_e5m2", "float8_e4m3fn"]
)
def test_every_code_that_is_not_finite_is_counted(problems, dtype):
    dtype = getattr(torch, dtype)
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (300_001 * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    torch.save({"w": codes.view(dtype), "fine": torch.ones(9).to(dtype)}, "in.pt")
    wide = codes.view(dtype).double()
    counts = [(int(wide.isnan().sum()), "NaN"), (int(wide.isinf().sum()), "Inf")]
    (found,) = problems("in.pt")
    assert found["message"] == f"'w' has {' and '.join(f'{n} {what}' for n, what in counts if n)}:"


def test_a_master_weight_that_does_not_round_to_the_models_is_named(problems, cases):
    with edited_tensor(cases.copy(ZERO2, "in") / optimizer_file(0), master_of) as master:
        master[2] += 0.5
    (found,) = problems("in")
    assert (found["kind"], found["tensor"]) == ("master", "embed.weight")
    assert "1 element" in found["message"]


def test_a_dcp_file_of_another_step_shows_in_the_optimizers_counters(problems):
    for step in (1, 2):
        state = {name: {"step": torch.tensor(float(step))} for name in "abcdefgh"}
        weights = {name: torch.ones(2) for name in state}
        tree = {"model": weights, "optimizer": {"state": state}}
        save_dcp(tree, f"step{step}", thread_count=2)
    shutil.copy("step1/__0_1.distcp", "step2")
    assert "step 1: step2/__0_1.distcp" in text_of(problems("step2", "--quick"), "mixed")


def test_a_flipped_bit_in_what_no_model_needs_is_found(problems, cases):
    torch.save({"model": random_weights(), "rng": torch.arange(99, dtype=torch.uint8)}, "in.pt")
    flip_bit_of("in.pt", torch.arange(99, dtype=torch.uint8))
    assert "in.pt" in text_of(problems("in.pt"), "checksum")
    folder = cases.copy(TRAINER, "in", inner="checkpoint-3")
    flip_bit_of_record(folder / "rng_state_1.pth", "/data/0", 9)
    truncate(folder / "trainer_state.json", keep=0.5)
    found = problems("in")
    assert "rng_state_1.pth" in text_of(found, "checksum")
    assert "trainer_state.json" in text_of(found, "damaged")


def test_a_shard_of_an_earlier_export_is_surplus(problems, cases):
    save_file(random_weights(), cases.copy(HF_SHARDS, "in") / "model-00003-of-00003.safetensors")
    found = problems("in/model.safetensors.index.json")
    assert "00003-of-00003" in text_of(found, "surplus")


def test_it_says_what_it_could_not_check(reshard, cases):
    assert "safetensors" in reshard("verify", cases.input(HF_SHARDS)).stdout
    assert "--quick reads no data" in reshard("verify", cases.input(SHARDED), "--quick").stdout
    assert "--rules" in reshard("verify", cases.input("megatron/bad_torch_unknown_tensor")).stdout
    reshard.refuses("verify", "absent", saying=["absent"])


def test_python_gets_what_the_command_prints(reshard, cases):
    path = cases.input("fsdp/bad-flipped-bit")
    verdict = package.verify(path)
    assert verdict == json.loads(reshard.run("verify", path, "--json").stdout)
    assert verdict.keys() == package.Verdict.__annotations__.keys()
    assert (verdict["ok"], package.verify(path, quick=True)["ok"]) == (False, True)


@pytest.mark.parametrize(
    ("case", "gone"),
    [
        (TRAINER, ["pytorch_model_fsdp_0"]),
        (HF_SHARDS, ["model.safetensors.index.json"]),
        ("fsdp/trainer-lora-fsdp2", ["rng_state_2.pth"]),
        ("fsdp/ranks-dtensor-w3", ["model_*_rank_1.pt", "optim_*_rank_2.pt", "extra_*_rank_0.pt"]),
        ("megatron/dist012_tp2_pp2_gpt2", ["metadata.json"]),
    ],
)
def test_what_only_the_framework_needs_is_missed_too(problems, cases, case, gone):
    folder = cases.copy(case, "in")
    for pattern in gone:
        path = next(folder.rglob(pattern))
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    missing = text_of(problems("in", "--quick"), "missing")
    assert missing
    assert all(name.rpartition("*")[2] in missing for name in gone if name.endswith(("pt", "pth")))


@pytest.mark.parametrize(
    ("case", "file", "over", "kind"),
    [
        ("megatron/torch_tp2_dp2_distopt", "mp_rank_00/distrib_optim.pt", "mp_rank_01", "master"),
        ("megatron/torch_tp2_llama", "mp_rank_00/model_optim_rng.pt", "mp_rank_01", "mixed"),
        ("deepspeed/zero3-dp2-fp32", "*rank_0_*optim*", "*rank_1_*optim*", "mixed"),
    ],
)
def test_one_ranks_file_copied_over_anothers_is_found(problems, cases, case, file, over, kind):
    folder = cases.copy(case, "in")
    shutil.copy(next(folder.rglob(file)), next(folder.rglob(over)))
    assert text_of(problems("in"), kind)


def test_what_is_saved_beside_the_model_need_not_be_finite(reshard):
    ema = {name: tensor * torch.nan for name, tensor in random_weights().items()}
    torch.save({"model": random_weights(), "ema": ema, "best": torch.tensor(torch.inf)}, "in.pt")
    assert "'ema.head.bias'" in reshard("verify", "in.pt", "--key", "model").stderr
    assert "'best'" not in reshard.run("verify", "in.pt").stdout
