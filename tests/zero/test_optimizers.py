"""Adam's step and the scheduler, in the files for a job that has other ones than the source."""

import json
from pathlib import Path

import pytest
import torch

from checks import assert_same_tensors
from convert.trees import TARGETS, read_training_state
from zero.saved import MODEL_FILES, OPTIMIZER_FILES, edit, model_file, zero_states

CPU_ADAM = "deepspeed/zero2-dp2-cpu-adam"
IN_GROUP = "deepspeed/zero2-dp2-step-in-group"
TORCH_ADAM = "deepspeed/zero2-dp3-param-alignment"
TRAINER = "deepspeed/trainer-gpt2-zero2-dp3"
FSDP_TRAINER = "fsdp/trainer-llama-tied-fsdp2"
MEGATRON = "megatron/torch_tp2_dp2_distopt"
LISTS = ("base_lrs", "_last_lr", "lr_lambdas")
TO_ZERO = ("--to", "deepspeed", "--zero-stage", 2, "--no-round-robin")


def adam_in(folder: Path | str) -> dict:
    return zero_states(folder)[0]["base_optimizer_state"]


def write_config(**config: object) -> str:
    Path("job.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | config))
    return "job.json"


def edit_groups(folder: Path | str, **settings: object) -> None:
    def change(saved: dict) -> None:
        for group in saved["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]:
            group.update(settings)

    edit(folder, OPTIMIZER_FILES, change)


def next_rates(path: Path | str, groups: int) -> list[float]:
    """What the Trainer's kind of scheduler sets after one more step, if a rate equals its step."""
    parameters = [{"params": [torch.zeros(1)]} for _ in range(groups)]
    optimizer = torch.optim.AdamW(parameters, lr=1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
    scheduler.load_state_dict(torch.load(path, weights_only=True))
    optimizer.step()
    scheduler.step()
    return [group["lr"] for group in optimizer.param_groups]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("case", "steps"),
    [(CPU_ADAM, 3), (IN_GROUP, 3), ("deepspeed/zero2-dp4-fused-adam", 3), (MEGATRON, 2)],
)
def test_torch_gets_a_float32_step_for_each_parameter(reshard, cases, case, steps, target):
    reshard("convert", cases.input(case), "out", "--to", target, "--verify")
    _, optimizer = read_training_state("out", target)
    got = {name: state["step"] for name, state in optimizer["state"].items()}
    assert_same_tensors(got, dict.fromkeys(got, torch.tensor(float(steps))))
    assert {group.get("step", steps) for group in optimizer["param_groups"]} == {steps}


@pytest.mark.parametrize("case", [CPU_ADAM, IN_GROUP])
def test_a_digest_takes_the_step_as_it_is_saved(reshard, cases, case):
    """Digests that users have stored must not change."""
    reshard("merge", cases.input(case), "state.safetensors", "--part", "optimizer")
    got = reshard.json("inspect", cases.input(case), "--digest")["digests"]["optimizer"]
    (want,) = reshard.json("inspect", "state.safetensors", "--digest")["digests"].values()
    assert got == want


@pytest.mark.parametrize("source", [CPU_ADAM, IN_GROUP, TORCH_ADAM])
@pytest.mark.parametrize("like", [CPU_ADAM, IN_GROUP, TORCH_ADAM])
def test_like_gives_the_step_the_jobs_place_and_type(reshard, cases, source, like):
    reshard("convert", cases.input(source), "out", "--like", cases.input(like), "--verify")
    got, want = adam_in("out"), adam_in(cases.input(like))
    for number, group in enumerate(want["param_groups"]):
        assert repr(got["state"][number].get("step")) == repr(want["state"][number].get("step"))
        for key in {"step", "bias_correction"} & group.keys():
            assert got["param_groups"][number][key] == group[key]


def test_like_also_tells_the_adam_of_a_pytorch_job(reshard, cases):
    source, like = cases.input(TORCH_ADAM), cases.input(IN_GROUP)
    reshard("convert", source, "out", "--to", "fsdp-full", "--like", like, "--verify")
    _, got = read_training_state("out", "fsdp-full")
    assert {tuple(state) for state in got["state"].values()} == {("exp_avg", "exp_avg_sq")}
    assert {(group["step"], group["bias_correction"]) for group in got["param_groups"]} == {
        (3, True)
    }


def test_a_config_with_deepspeeds_adam_gets_an_int_in_each_state(reshard, cases):
    job = write_config(optimizer={"type": "AdamW"})
    reshard("convert", cases.input(MEGATRON), "out", "--to", "deepspeed", "--like", job, "--verify")
    got = adam_in("out")
    assert {repr(state["step"]) for state in got["state"].values()} == {"2"}
    assert all(group["bias_correction"] for group in got["param_groups"])


def test_of_two_counters_the_one_that_went_on_counts(reshard, cases):
    edit_groups(cases.copy(CPU_ADAM, "in"), step=50)
    reshard("convert", "in", "out", "--to", "fsdp-full")
    _, got = read_training_state("out", "fsdp-full")
    assert {float(state["step"]) for state in got["state"].values()} == {50}


def test_ranks_whose_groups_are_at_different_steps_are_refused(reshard, cases):
    edit(
        cases.copy(IN_GROUP, "in"),
        "*rank_1_" + OPTIMIZER_FILES,
        lambda saved: saved["optimizer_state_dict"]["base_optimizer_state"]["param_groups"][
            0
        ].update(step=4),
    )
    reshard.refuses("convert", "in", "out", "--dp", 3, saying=["zero_pp_rank_1", "steps"])


def test_a_setting_that_the_new_adam_would_ignore_is_refused(reshard, cases):
    edit_groups(cases.copy(CPU_ADAM, "uncorrected"), bias_correction=False)
    reshard.refuses("convert", "uncorrected", "out", "--to", "dcp", saying=["bias_correction"])
    edit_groups(cases.copy(TORCH_ADAM, "maximizing"), maximize=True)
    like = cases.input(CPU_ADAM)
    reshard.refuses("convert", "maximizing", "out", "--like", like, saying=["maximize"])


@pytest.mark.parametrize("target", ["fsdp", "fsdp-full"])
@pytest.mark.parametrize(("case", "steps"), [(CPU_ADAM, 3), (TORCH_ADAM, 3), (MEGATRON, 2)])
def test_the_trainer_gets_a_scheduler_that_goes_on(reshard, cases, case, steps, target):
    """The sources have DeepSpeed's own scheduler, none at all, and Megatron's."""
    assert "scheduler" in reshard("convert", cases.input(case), "out", "--to", target).stderr
    groups = len(read_training_state("out", target)[1]["param_groups"])
    assert next_rates("out/scheduler.pt", groups) == [steps + 1] * groups


def test_accelerates_scheduler_counts_a_step_for_each_rank(reshard, cases):
    reshard("convert", cases.input(CPU_ADAM), "out", "--to", "fsdp", "--dp", 4)
    assert torch.load("out/scheduler.bin")["last_epoch"] == 3 * 4


def test_a_counter_from_an_earlier_conversion_does_not_stay_behind(reshard, cases):
    file = next(cases.copy(FSDP_TRAINER, "in").rglob("scheduler.pt"))
    torch.save(torch.load(file) | {"last_batch_iteration": 0}, file)
    reshard("convert", "in", "first", *TO_ZERO)
    reshard("convert", "in", "out", "--to", "deepspeed", "--like", "first")
    assert model_file("out")["lr_scheduler"]["last_batch_iteration"] == 2


def regrouped(reshard, folder, change):
    """A FULL save of the Trainer's run, whose two groups `change` has edited."""
    reshard("convert", folder, "job", "--to", "fsdp-full", "--force")
    state = torch.load("job/optimizer.bin")
    change(state["param_groups"])
    torch.save(state, "job/optimizer.bin")


def join_groups(groups):
    groups[0]["params"] += groups.pop()["params"]


@pytest.mark.parametrize("target", ["fsdp", "fsdp-full"])
def test_the_groups_become_those_of_the_new_job(reshard, cases, target):
    regrouped(reshard, cases.input(FSDP_TRAINER), join_groups)
    scheduler = torch.load("job/scheduler.pt")
    torch.save(scheduler | {key: scheduler[key][:1] for key in LISTS}, "job/scheduler.pt")
    like = cases.input(FSDP_TRAINER)
    reshard("convert", "job", "out", "--to", target, "--like", like, "--verify")
    reshard("convert", like, "want", "--to", target)
    got, want = (read_training_state(at, target)[1]["param_groups"] for at in ("out", "want"))
    assert [group["params"] for group in got] == [group["params"] for group in want]
    assert [group["weight_decay"] for group in got] == [want[0]["weight_decay"]] * 2
    assert torch.load("out/scheduler.pt") == scheduler


def test_groups_with_different_settings_are_not_mixed(reshard, cases):
    regrouped(reshard, cases.input(FSDP_TRAINER), lambda groups: groups[1].update(lr=9.0))
    Path("job").rename("in")
    regrouped(reshard, cases.input(FSDP_TRAINER), join_groups)
    reshard.refuses("convert", "in", "out", "--like", "job", saying=["different settings"])


def test_accelerates_scheduler_file_also_becomes_the_trainers(reshard, cases):
    folder = cases.copy(TRAINER, "in", "checkpoint-3")
    want = torch.load((folder / "scheduler.pt").rename(folder / "scheduler.bin"))
    reshard("convert", "in", "out", "--to", "fsdp")
    assert torch.load("out/scheduler.pt") == want


@pytest.mark.parametrize("case", [TRAINER, FSDP_TRAINER])
def test_deepspeeds_own_scheduler_gets_its_counter(reshard, cases, case):
    job = write_config(scheduler={"type": "WarmupLR"})
    reshard("convert", cases.input(case), "out", "--to", "deepspeed", "--like", job)
    assert model_file("out")["lr_scheduler"] == {"last_batch_iteration": 2}


def test_a_scheduler_for_an_unknown_job_has_both_counters(reshard, cases):
    reshard("convert", cases.input(FSDP_TRAINER), "out", *TO_ZERO)
    got = model_file("out")["lr_scheduler"]
    assert (got["last_epoch"], got["last_batch_iteration"]) == (3, 2)


def test_a_trainer_that_had_deepspeeds_scheduler_can_go_on_with_its_own(reshard, cases):
    job = write_config(scheduler={"type": "WarmupLR"})
    reshard("convert", cases.input(TRAINER), "own", "--like", job)
    assert not Path("own/scheduler.pt").exists()
    reshard("convert", "own", "out", "--like", cases.input(TRAINER))
    assert next_rates("out/scheduler.pt", 2) == [4, 4]
    assert model_file("out")["lr_scheduler"] == torch.load("out/scheduler.pt")


def test_a_scheduler_of_an_unknown_kind_is_not_translated(reshard, cases):
    edit(cases.copy(CPU_ADAM, "in"), MODEL_FILES, lambda saved: saved.update(lr_scheduler={"t": 3}))
    reshard.refuses("convert", "in", "out", "--like", cases.input(CPU_ADAM), saying=["scheduler"])
