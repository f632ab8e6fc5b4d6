"""What needs no engine: round trips, side files, the choice of a tag, and refusals."""

import json
from pathlib import Path

import pytest
import torch

from checks import assert_same_tensors, list_cases, snapshot, without_steps

# These have no ZeRO state that could be shared out again, or not all of it.
NOT_RESUMABLE = ("stage0", "elastic", "weights-only")
RESUMABLE = [
    pytest.param(case, id=case.name)
    for case in list_cases()
    if case.name.startswith("deepspeed/")
    and case.parts
    and not any(word in case.name for word in NOT_RESUMABLE)
]
ZERO2 = "deepspeed/zero2-dp4-bf16"
TRAINER = "deepspeed/trainer-gpt2-zero2-dp3"
MODEL_FILE = "global_step3/mp_rank_00_model_states.pt"


@pytest.mark.parametrize("case", RESUMABLE)
def test_there_and_back_restores_every_tensor(reshard, cases, case):
    source = cases.folder / case.name / case.description["path"]
    # Experts need a multiple of the ranks that they are spread over.
    between = 6 if "moe" in case.name else 3
    # Universal files have the slots in another order.
    reshard("convert", source, "native", "--dp", 2)
    reshard("convert", "native", "four", "--dp", 4)
    reshard("convert", "four", "between", "--dp", between)
    reshard("convert", "between", "back", "--dp", 4)
    for part in case.parts:
        got = without_steps(reshard.merged("back", "--part", part))
        assert_same_tensors(got, cases.expected(case.name, part))
    assert snapshot("back") == snapshot("four")


@pytest.mark.parametrize("stage", [1, 3])
def test_client_state_and_counters_survive(reshard, cases, stage):
    reshard("convert", cases.input(ZERO2), "between", "--dp", 3, "--zero-stage", stage)
    reshard("convert", "between", "out", "--zero-stage", 2)
    got, want = (torch.load(Path(at, MODEL_FILE)) for at in ("out", cases.input(ZERO2)))
    assert (got["epoch"], got["note"], got["dp_world_size"]) == (7, "kept", 3)
    for key in ("lr_scheduler", "global_steps", "global_samples", "skipped_steps", "shared_params"):
        assert got[key] == want[key]


def test_the_trainers_side_files_survive(reshard, cases):
    source = cases.input(TRAINER) / "checkpoint-3"
    notes = reshard("convert", source, "out", "--dp", 4).stderr
    for name in (
        "config.json",
        "trainer_state.json",
        "scheduler.pt",
        "training_args.bin",
        "latest",
    ):
        assert Path("out", name).read_bytes() == (source / name).read_bytes()
    assert "rng_state_0.pth" in notes


def test_latest_is_the_trainer_folder_with_the_highest_step(reshard, cases):
    cases.copy(TRAINER, "run/checkpoint-9", "checkpoint-3")
    cases.copy("deepspeed/trainer-llama-zero3-dp2", "run/checkpoint-10", "checkpoint-3")
    for step in (9, 10):
        state = Path(f"run/checkpoint-{step}/trainer_state.json")
        state.write_text(json.dumps(json.loads(state.read_text()) | {"global_step": step}))
    want = cases.expected("deepspeed/trainer-llama-zero3-dp2")
    assert_same_tensors(reshard.merged("run", "--tag", "latest"), want)
    assert_same_tensors(reshard.merged("run", "--tag", "checkpoint-9"), cases.expected(TRAINER))


@pytest.mark.parametrize(
    ("case", "args", "saying"),
    [
        ("pipe-pp2-dp2-zero1", ["--pp", 3], ["--stage-layers"]),
        ("pipe-pp2-dp2-zero1", ["--pp", 3, "--stage-layers", "2,2,2"], ["add up to 7"]),
        ("pipe-pp2-dp2-zero1", ["--zero-stage", 2], ["pipeline", "stage 1"]),
        ("zero2-dp4-bf16", ["--pp", 2], ["not from a DeepSpeed pipeline"]),
        ("zero2-dp4-bf16", ["--sub-group-size", 9], ["--zero-stage 3"]),
        ("moe-ep2-dp4-zero2", ["--dp", 3], ["--dp 3", "multiple"]),
        ("moe-ep2-dp4-zero2", ["--zero-stage", 3], ["MoE", "stage 3"]),
        ("mpu-tp2-dp2-zero1", ["--tp", 4], ["--tp"]),
        ("zero2-dp2-elastic", ["--dp", 3], ["elastic_checkpoint", "--like"]),
        ("stage0-dp2-fp32", ["--dp", 3], ["--zero-stage"]),
    ],
)
def test_what_cannot_resume_is_refused(reshard, cases, case, args, saying):
    reshard.refuses("convert", cases.input(f"deepspeed/{case}"), "out", *args, saying=saying)


def test_an_optimizer_of_unknown_order_is_refused(reshard, cases):
    flattened = cases.input("fsdp/dcp-titan-w2")
    args = "--to", "deepspeed", "--zero-stage", 2, "--no-round-robin"
    reshard.refuses("convert", flattened, "out", *args, saying=["by position", "--like"])


def test_a_pipeline_that_cannot_show_a_lost_layer_warns(reshard, cases):
    args = "merge", cases.input("deepspeed/pipe-pp3-stage0"), "out", "--quiet"
    assert "lost layer" in reshard(*args).stderr


def test_offload_to_nvme_is_refused(reshard, cases):
    (cases.copy("deepspeed/zero3-dp4-bf16", "in") / "global_step3" / "offloaded_tensors").mkdir()
    reshard.refuses("merge", "in", "out", saying=["NVMe"])


def test_autoep_is_refused(reshard, cases):
    path = cases.copy(ZERO2, "in") / MODEL_FILE
    torch.save(torch.load(path) | {"ds_autoep_layers": [{"moe_layer_id": 0}]}, path)
    reshard.refuses("merge", "in", "out", saying=["AutoEP"])
