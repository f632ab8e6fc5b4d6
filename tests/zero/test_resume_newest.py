"""Jobs that only DeepSpeed 0.20 can run resume from what `convert` wrote."""

import json
from pathlib import Path

FLOAT32 = "zero3-dp2-float32-kept"


def test_parameters_stay_aligned(resume):
    resume("zero2-dp3-param-alignment", dp=2)


def test_a_config_turns_alignment_on(resume):
    zero = {"parameter_alignment": True}
    Path("job.json").write_text(
        json.dumps({"bf16": {"enabled": True}, "zero_optimization": {"stage": 2} | zero})
    )
    resume("zero2-dp4-tiny-group", "--like", "job.json", dp=3, zero=zero)


def test_float32_parameters_keep_their_sub_groups(resume):
    resume(FLOAT32, dp=3)
    resume(FLOAT32, "--no-optimizer", dp=1)


def test_like_tells_which_parameters_stay_in_float32(resume, cases):
    resume(FLOAT32, dp=2, stage=2, zero={}, save_to="cast")
    resume(FLOAT32, "--like", cases.input(f"deepspeed/{FLOAT32}"), dp=3, source="cast")


def test_sequence_ranks_resume_at_another_degree(resume):
    resume("old-0.19-zero3-dp4-ulysses", dp=2)


def test_like_gives_the_maps_of_fused_weights(resume, cases):
    name = "autotp-bigcode-tp2"
    resume(name, dp=1, tp=1, save_to="joined")
    resume(name, "--like", cases.input(f"deepspeed/{name}"), dp=1, tp=2, source="joined")


def test_codegens_fused_weight_is_cut_for_another_degree(resume):
    resume("autotp-codegen-tp2", dp=1, tp=4)


def test_like_follows_a_release_that_also_cuts_the_head(resume, cases):
    like = cases.input("deepspeed/autotp-codegen-tp2")
    resume("old-0.19-autotp-codegen-tp2", "--like", like, dp=1, tp=2)
