"""The real engine loads what `convert` wrote, has the case's state bit for bit, and trains on."""

import json
from pathlib import Path

import pytest

from recipes.zero.runs import OPTIONS, OWN_ADAM, OWN_SCHEDULER, run_of


def rewrite(name, *args, **changes):
    words = [name, *(f"{key}{value}" for key, value in changes.items() if key in OPTIONS)]
    return pytest.param(name, args, changes, id="-".join(words))


@pytest.mark.parametrize(
    ("name", "args", "changes"),
    [
        rewrite("zero2-dp4-bf16", dp=3),
        rewrite("zero3-dp4-bf16", dp=3),
        rewrite("zero3-dp4-bf16", dp=2, stage=2),
        rewrite(
            "zero2-dp4-bf16", "--sub-group-size", 70, dp=2, stage=3, zero={"sub_group_size": 70}
        ),
        rewrite("zero3-dp3-fp16-subgroups", dp=2),
        rewrite("zero2-dp3-round-robin", dp=4),
        rewrite("zero2-dp3-round-robin", "--no-round-robin", dp=2, zero={}),
        rewrite("zero3-dp2-exclude-frozen", dp=3),
        rewrite("bf16opt-dp3", dp=2),
        rewrite("stage0-dp2-fp32", "--optimizer-order", "model", dp=2, stage=2),
        rewrite("old-0.8-zero2-dp3-tied", dp=2, stage=3),
        rewrite("universal-from-zero2", dp=2),
        rewrite("universal-from-zero3", dp=2),
        rewrite("moe-ep2-dp4-zero2", dp=2),
        rewrite("moe-ep2-dp4-zero2", dp=6),
        rewrite("pipe-pp2-dp2-zero1", dp=2, pp=1),
        rewrite("pipe-pp2-dp2-zero1", "--stage-layers", "3,2,2", dp=1, pp=3),
        rewrite("3d-pp2-tp2-dp2", dp=1),
        rewrite("3d-pp2-tp2-dp2", dp=1, pp=1),
        rewrite("3d-pp2-tp2-dp2", "--stage-layers", "3,3,2", dp=1, tp=1, pp=3),
        rewrite("zero2-dp2-step-in-group", dp=3),
        rewrite("zero3-dp2-float32-kept", dp=3, stage=2, zero={}),
        rewrite("old-0.19-zero3-dp4-ulysses", dp=3, sequence_ranks=1),
        rewrite("autotp-bigcode-tp2", dp=2, tp=1),
        rewrite("old-0.19-autotp-sections-tp2", dp=1, tp=4),
        rewrite("zero2-dp4-bf16", "--no-optimizer", dp=2),
        rewrite("zero2-dp3-round-robin", "--no-optimizer", dp=2),
        rewrite("bf16opt-dp3", "--no-optimizer", dp=2),
        # Not the case with buffers, which DeepSpeed then rounds to float32.
        rewrite("zero3-dp3-fp16-subgroups", "--no-optimizer", dp=2),
    ],
)
def test_the_engine_resumes(resume, name, args, changes):
    resume(name, *args, **changes)


def test_tensor_ranks_are_joined_and_the_engines_own_save_is_cut_again(resume):
    resume("mpu-tp2-dp2-zero1", dp=2, tp=1, save_to="joined")
    resume("mpu-tp2-dp2-zero1", dp=1, tp=2, source="joined")


def test_autotp_ranks_are_joined_and_cut_again(resume, reshard):
    resume("autotp-llama-tp2-dp2-zero2", dp=2, tp=1, save_to="joined")
    resume("autotp-llama-tp2-dp2-zero2", dp=1, tp=2, source=Path("out").rename("ours"))
    # Without tensor parallelism the engine records no cuts.
    Path("rules.json").write_text(reshard("inspect", "ours", "--rules").stdout)
    resume("autotp-llama-tp2-dp2-zero2", "--rules", "rules.json", dp=1, tp=2, source="joined")


def test_a_job_without_alignment_loads_the_gaps_of_a_newer_release(resume):
    resume("zero2-dp2-cpu-adam", dp=3, zero={})


def test_deepspeeds_own_adam_and_scheduler_take_over(resume):
    config = OWN_ADAM | OWN_SCHEDULER
    job = config | {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}
    Path("job.json").write_text(json.dumps(job))
    resume(
        "zero2-dp2-step-in-group", "--like", "job.json", dp=3, config=config, counts_in_group=False
    )


def test_the_judge_notices_state_in_another_order(resume):
    with pytest.raises(Exception, match="wrong values in"):
        resume("zero2-dp3-round-robin", "--no-round-robin", dp=2)


@pytest.mark.parametrize("had_deepspeeds_scheduler", [False, True])
def test_the_trainer_resumes_on_more_ranks(
    reshard, cases, ranks, tmp_path, had_deepspeeds_scheduler
):
    name = "trainer-llama-zero3-dp2"
    case = cases.folder / "deepspeed" / name
    source = saved = case / "input" / "checkpoint-3"
    if had_deepspeeds_scheduler:
        job = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}} | OWN_SCHEDULER
        Path("job.json").write_text(json.dumps(job))
        reshard("convert", saved, source := "other", "--like", "job.json")
    like = ["--like", saved] if had_deepspeeds_scheduler else []
    reshard("convert", source, "checkpoint-3", "--dp", 3, *like)
    run = run_of(name).changed(dp=3)
    ranks("zero.transformers_jobs:resume_trainer", 3, folder=tmp_path, case=case, run=run)
    assert json.loads(Path("checkpoint-4/trainer_state.json").read_text())["global_step"] == 4
