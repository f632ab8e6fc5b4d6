"""Less usual runs go on with the losses of a run that never stopped, or are refused."""

import shutil
from pathlib import Path

import pytest
import torch

from checks import names_in
from recipes.zero.runs import BF16_OPTIMIZER, NO_DECAY, Run

FUSED = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}
OPTIONS = {"dp": "--dp", "pp": "--pp", "stage": "--zero-stage"}


@pytest.fixture
def train(reshard, ranks):
    def run_job(job, setup, run, out="unbroken.pt", **folders):
        paths = {key: Path(name).resolve() for key, name in (folders | {"out": out}).items()}
        world = run.world if job == "zero" else 1
        ranks(f"zero.odd_jobs:{job}", world, setup=setup, run=run, **paths)

    return run_job


@pytest.fixture
def assert_goes_on(reshard, train):
    def check(setup, run, *args, **changes):
        options = [word for key, value in changes.items() for word in (OPTIONS[key], value)]
        reshard("convert", "in", "out", "--to", "deepspeed", "--verify", *options, *args)
        train("zero", setup, run.changed(**changes), out="resumed.pt", load="out")
        atol = 1e-4 if run.dtype == "fp32" else 0
        resumed, unbroken = map(torch.load, ("resumed.pt", "unbroken.pt"))
        torch.testing.assert_close(resumed, unbroken, atol=atol, rtol=0)

    return check


@pytest.mark.parametrize(
    ("setup", "run", "args", "changes"),
    [
        ("nadam", Run(2, 2, "fp32"), [], {"dp": 1}),
        ("embedding first", Run(3, 2, "fp32", frozen="embed"), [], {"dp": 1}),
        ("plain", Run(2, 2, "fp32", tied=True, frozen="embed", saves_frozen=False), [], {"dp": 1}),
        ("two ties", Run(1, 1, "fp32", "pipeline"), ["--stage-layers", "3,3"], {"pp": 2}),
        ("biases first", Run(1, 1, "bf16", "pipeline", pp=2, config=BF16_OPTIMIZER), [], {"pp": 1}),
    ],
)
def test_from_zero(train, assert_goes_on, setup, run, args, changes):
    train("zero", setup, run, save="in")
    assert_goes_on(setup, run, *args, **changes)


def test_from_pytorch(train, assert_goes_on):
    run = Run(2, 1, "fp32", groups=NO_DECAY, config=FUSED)
    train("plain_torch", "plain", run, save="in")
    assert_goes_on("plain", run, dp=run.dp, stage=run.stage)


@pytest.mark.parametrize(
    ("setup", "run", "stateless"),
    [
        ("unused", Run(2, 2, "fp32"), "blocks.0.unused"),
        ("embedding first", Run(3, 2, "fp32", frozen="embed"), "embed.weight"),
    ],
)
def test_like_tells_an_unused_parameter_from_a_frozen_one(
    reshard, train, assert_goes_on, setup, run, stateless
):
    train("zero", setup, run, save="like")
    train("plain_torch", setup, run, save="in")
    job = ("convert", "in", "out", "--to", "deepspeed", "--zero-stage", run.stage)
    reshard.refuses(*job, saying=[stateless, "--like"])
    assert_goes_on(setup, run, "--like", "like", dp=2)


def test_what_stage_3_would_not_load_is_named(reshard, train):
    train("zero", "embedding left out", Run(2, 1, "fp32"), save="in")
    reshard.refuses("convert", "in", "out", "--zero-stage", 3, saying=["embed.weight"])


def test_stages_that_train_their_own_copy_of_a_tied_module_stay_apart(reshard, train):
    train("zero", "untied bias", Run(1, 1, "fp32", "pipeline", pp=2), save="in")
    reshard.refuses("convert", "in", "out", "--pp", 1, saying=["2.bias", "tied"])
    reshard("convert", "in", "out", "--dp", 2, "--verify")


def test_muons_state_is_refused_and_its_master_weights_are_read(reshard, train):
    run = Run(2, 2, config={"optimizer": {"type": "Muon", "params": {"lr": 0.01}}})
    train("zero", "muon", run, save="in")
    reshard.refuses("convert", "in", "out", "--dp", 3, saying=["Muon"])
    reshard("merge", "in", "masters", "--part", "master")
    reshard("diff", "in", "masters", "--part", "model", "--dtype", "bf16")


def test_optimizer_files_of_another_step_than_the_model_file_are_noticed(reshard, cases):
    folder = cases.copy("deepspeed/zero2-dp2-two-tags", "in")
    for path in folder.glob("global_step9/*optim*"):
        shutil.copy(path, folder / "global_step10")
    reshard.refuses("convert", "in", "out", "--dp", 3, saying=["model_states.pt", "another step"])
    reshard.refuses("merge", "in", "out", "--part", "master", saying=["another step"])


def test_the_scheduler_loses_the_groups_that_deepspeed_drops(reshard, cases):
    source = cases.input("fsdp/trainer-lora-fsdp2")
    reshard("convert", source, "out", "--to", "deepspeed", "--zero-stage", 2, "--no-round-robin")
    saved = torch.load(next(source.rglob("scheduler.pt")))
    in_engine = torch.load(next(Path("out").rglob("*model_states.pt")))["lr_scheduler"]
    assert len(saved["base_lrs"]) == 2
    for scheduler in (torch.load("out/scheduler.pt"), in_engine):
        assert scheduler["base_lrs"] == saved["base_lrs"][:1]
        assert len(scheduler["lr_lambdas"]) == 1


def test_float32_weights_in_a_bfloat16_job_keep_its_file_names(reshard, cases):
    path = cases.copy("deepspeed/zero2-dp4-bf16", "in") / "global_step3/mp_rank_00_model_states.pt"
    masters = reshard.merged("in", "--part", "master", "--dtype", "fp32")
    torch.save(torch.load(path) | {"module": masters}, path)
    reshard("convert", "in", "out", "--dp", 1)
    assert "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt" in names_in("out/global_step3")


@pytest.mark.parametrize("case", ["zero2-dp3-fp16", "zero3-dp4-bf16"])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_cast_model_is_the_rounded_master_weights(reshard, cases, case, dtype):
    reshard("convert", cases.input(f"deepspeed/{case}"), "out", "--dtype", dtype, "--verify")
    reshard("verify", "out")
