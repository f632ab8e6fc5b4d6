"""What --to dcp, fsdp and fsdp-full carry beside the weights, and what they leave out."""

from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict

from checks import assert_same_tensors, names_in, read_file, without_steps
from command.inputs import SHARDED, TRAINER, save_dcp
from convert.trees import TARGETS, read_dcp, read_training_state, slots_of
from recipes.models import Net
from recipes.training import train, trained_net

FULL_TRAINER = "fsdp/trainer-llama-fsdp1-full"
TITAN = "fsdp/dcp-titan-w2"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", [TRAINER, "fsdp/trainer-lora-fsdp2"])
def test_parameter_groups_are_carried(reshard, cases, case, target):
    reshard("convert", cases.input(case), "out", "--to", target, "--dp", 5)
    _, got = read_training_state("out", target)
    _, want = read_training_state(cases.input(case) / "checkpoint-3", "fsdp")
    assert got["param_groups"] == want["param_groups"]


@pytest.mark.parametrize("target", TARGETS)
def test_each_parameter_keeps_its_own_step_and_a_frozen_one_has_none(reshard, target):
    model = Net()
    model.embed.requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    train(model, optimizer, model.random_batch)
    model.head.requires_grad_(False)
    train(model, optimizer, model.random_batch)
    weights, state = get_state_dict(model, optimizer)
    save_dcp({"model": weights, "optimizer": state}, "in")
    reshard("convert", "in", "out", "--to", target, "--dp", 3)
    _, got = read_training_state("out", target)
    assert_same_tensors(slots_of(got), slots_of(state))
    assert got["param_groups"] == state["param_groups"]


@pytest.mark.parametrize("target", TARGETS)
def test_the_trainers_files_are_copied_and_its_rng_state_is_listed(reshard, cases, target):
    source = cases.input(FULL_TRAINER) / "checkpoint-3"
    result = reshard("convert", source, "out", "--to", target, "--dp", 3)
    for name in ("scheduler.pt", "trainer_state.json", "training_args.bin", "config.json"):
        assert Path("out", name).read_bytes() == (source / name).read_bytes()
    assert not list(Path("out").glob("rng_state*"))
    assert "rng_state_0.pth" in result.stderr
    assert "rng_state_1.pth" in result.stderr


@pytest.mark.parametrize("name", ["scheduler.bin", "scheduler.pt"])
def test_a_scheduler_inside_a_dcp_becomes_a_file(reshard, cases, name):
    result = reshard("convert", cases.input(TITAN), "out", "--to", "fsdp")
    assert read_file(f"out/{name}") == read_dcp(cases.input(TITAN) / "step-3")["lr_scheduler"]
    assert "dataloader" in result.stderr


def test_a_scheduler_with_a_counter_survives_as_a_file(reshard):
    model, optimizer = trained_net()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5]).state_dict()
    torch.save({"model": model.state_dict(), "scheduler": scheduler}, "in.pt")
    reshard("convert", "in.pt", "out", "--to", "fsdp")
    got = torch.load("out/scheduler.bin", weights_only=True)
    assert got == scheduler
    assert type(got["milestones"]) is type(scheduler["milestones"])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", [TRAINER, TITAN])
def test_no_optimizer_leaves_out_all_training_state(reshard, cases, case, target):
    reshard("convert", cases.input(case), "out", "--to", target, "--no-optimizer")
    weights, optimizer = read_training_state("out", target)
    assert_same_tensors(weights, cases.expected(case))
    assert optimizer is None
    assert not {"scheduler.pt", "scheduler.bin", "trainer_state.json"} & set(names_in("out"))
    assert ("config.json" in names_in("out")) == (case == TRAINER)


@pytest.mark.parametrize("target", TARGETS)
def test_a_cast_leaves_the_step_counters_alone(reshard, cases, target):
    reshard("convert", cases.input(SHARDED), "out", "--to", target, "--dtype", "bf16")
    weights, optimizer = read_training_state("out", target)
    assert_same_tensors(weights, {n: t.bfloat16() for n, t in cases.expected(SHARDED).items()})
    assert {slots["step"].dtype for slots in optimizer["state"].values()} == {torch.float32}


@pytest.mark.parametrize("target", TARGETS)
def test_the_optimizer_follows_a_selection_and_a_renaming(reshard, cases, target):
    args = ("--include", "linear1.*", "--strip-prefix", "linear1.")
    reshard("convert", cases.input(SHARDED), "out", "--to", target, *args)
    weights, optimizer = read_training_state("out", target)
    (group,) = optimizer["param_groups"]
    assert sorted(weights) == sorted(optimizer["state"]) == sorted(group["params"])
    assert sorted(weights) == ["bias", "weight"]


def test_state_kept_by_position_is_named_when_no_shape_repeats(reshard):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 5))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3)).square().sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "in.pt")
    reshard("convert", "in.pt", "out", "--to", "fsdp", "--dp", 2)
    _, got = read_training_state("out", "fsdp")
    assert_same_tensors(slots_of(got), slots_of(get_state_dict(model, optimizer)[1]))


def test_state_kept_by_position_is_not_guessed_at(reshard):
    model = Net()
    groups = [{"params": layer.parameters()} for layer in reversed(model.layers)]
    optimizer = torch.optim.AdamW(groups)
    train(model, optimizer, model.random_batch)
    torch.save({"model": model.layers.state_dict(), "optimizer": optimizer.state_dict()}, "in.pt")
    reshard.refuses("convert", "in.pt", "out", "--to", "fsdp", saying=["--no-optimizer"])


@pytest.mark.parametrize("target", TARGETS)
def test_force_leaves_nothing_of_an_earlier_run_to_be_resumed(reshard, cases, target):
    cases.copy(FULL_TRAINER, "out", inner="checkpoint-3")
    reshard("convert", cases.input(SHARDED), "out", "--to", target, "--no-optimizer", "--force")
    stale = {"optimizer.bin", "rng_state_0.pth", "scheduler.pt", "trainer_state.json"}
    assert not stale & set(names_in("out"))
    assert_same_tensors(reshard.merged("out"), cases.expected(SHARDED))


def test_a_chain_through_every_format_loses_nothing(reshard, cases):
    source = cases.input(TRAINER)
    for ranks, target in enumerate([*TARGETS, *reversed(TARGETS), "fsdp"], start=1):
        reshard("convert", source, source := f"step{ranks}", "--to", target, "--dp", ranks)
    weights, optimizer = read_training_state(source, "fsdp")
    assert_same_tensors(weights, cases.expected(TRAINER))
    want = without_steps(cases.expected(TRAINER, "optimizer"))
    assert_same_tensors(without_steps(slots_of(optimizer)), want)
    assert {"scheduler.pt", "trainer_state.json"} <= set(names_in(source))


@pytest.mark.parametrize(
    ("args", "saying"),
    [
        (["--dp", "0"], "--dp"),
        (["--to", "hf", "--dp", "2"], "--dp"),
        (["--to", "onnx"], "fsdp-full"),
        (["--to", "dcp", "--max-shard-size", "1GB"], "--max-shard-size"),
    ],
)
def test_options_that_do_not_fit_are_refused(reshard, cases, args, saying):
    reshard.refuses("convert", cases.input(SHARDED), "out", *args, saying=[saying])


def test_force_keeps_files_that_only_resemble_a_runs(reshard, cases):
    Path("out/scheduler").mkdir(parents=True)
    mine = ["out/sampler_notes.txt", "out/scheduler/config.json", "out/rng_states.md"]
    for name in mine:
        Path(name).write_text("mine")
    reshard("convert", cases.input(SHARDED), "out", "--to", "fsdp", "--force")
    assert [Path(name).read_text() for name in mine] == ["mine"] * 3


def test_lightnings_scheduler_becomes_the_trainers(reshard):
    scheduler = {"last_epoch": 7, "base_lrs": [0.1]}
    torch.save({"state_dict": Net().state_dict(), "lr_schedulers": [scheduler]}, "in.ckpt")
    reshard("convert", "in.ckpt", "out", "--to", "fsdp-full")
    assert torch.load("out/scheduler.pt") == scheduler
