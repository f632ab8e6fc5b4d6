"""A peft adapter in accelerate's files, where its names depend on the type and on the FSDP."""

import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist

from checks import Command, assert_same_tensors, read_file, read_tensors, without_steps
from compat.jobs import HAS_1_16, THEIRS, Job, Outcomes, named, needs_1_16
from convert.folders import save_checkpoint
from convert.trees import read_training_state, slots_of
from recipes.models import adapted_net, tiny_llama
from recipes.training import train

CASE = "fsdp/adapter-fsdp2-full"
TARGET_OF = {"SHARDED": "fsdp", "FULL": "fsdp-full"}


@pytest.fixture
def full(cases):
    return cases.input(CASE)


@pytest.fixture
def sharded(cases):
    return cases.folder / CASE / "sharded"


def adapter_in(weights):
    return {name: tensor for name, tensor in weights.items() if ".default" in name}


def assert_same_state(got, want):
    assert_same_tensors(got[0], want[0])
    assert_same_tensors(slots_of(got[1]), slots_of(want[1]))


def test_full_becomes_the_sharded_save_of_the_same_job(reshard, full, sharded):
    result = reshard("convert", full, "out", "--to", "fsdp", "--dp", 2, "--verify")
    assert_same_state(read_training_state("out", "fsdp"), read_training_state(sharded, "fsdp"))
    assert "base_model.model.head.weight" in result.stderr
    reshard("diff", full, sharded)


def test_sharded_takes_the_live_names_from_a_full_save_of_the_new_job(reshard, full, sharded):
    reshard("convert", sharded, "out", "--to", "fsdp-full", "--like", full, "--verify")
    weights, optimizer = read_training_state(full, "fsdp-full")
    assert_same_state(read_training_state("out", "fsdp-full"), (adapter_in(weights), optimizer))


def test_without_like_full_keeps_the_sources_names_and_says_who_loads_them(reshard, full, sharded):
    result = reshard("convert", sharded, "out", "--to", "fsdp-full")
    assert_same_state(read_training_state("out", "fsdp-full"), read_training_state(sharded, "fsdp"))
    assert "FSDP1 loads" in result.stderr
    reshard("convert", full, "same", "--to", "fsdp-full")
    assert_same_state(*(read_training_state(at, "fsdp-full") for at in ("same", full)))


def test_either_form_is_exported_as_peft_saves_it(reshard, full, sharded):
    for number, source in enumerate((full, sharded)):
        reshard("convert", source, f"out{number}", "--to", "hf")
        assert_same_tensors(read_tensors(f"out{number}"), read_training_state(sharded, "fsdp")[0])


def test_an_adapter_comes_back_from_deepspeed(reshard, full, sharded):
    reshard("convert", full, "job", "--to", "deepspeed", "--zero-stage", 3, "--exclude", "*head*")
    reshard("convert", sharded, "zero", "--to", "deepspeed", "--like", "job", "--dp", 2)
    reshard("convert", "zero", "out", "--to", "fsdp", "--verify")
    assert_same_state(read_training_state("out", "fsdp"), read_training_state(sharded, "fsdp"))
    result = reshard("convert", "zero", "whole", "--to", "fsdp-full")
    want = adapter_in(read_file(full / "pytorch_model_fsdp.bin"))
    assert_same_tensors(read_file("whole/pytorch_model_fsdp.bin"), want)
    assert "skips under FSDP1" in result.stderr


def test_a_whole_peft_model_stays_whole_unless_the_job_saves_only_its_adapter(reshard, sharded):
    model = adapted_net()
    torch.save(model.state_dict(), "in.pt")
    reshard("convert", "in.pt", "whole", "--to", "fsdp")
    assert_same_tensors(read_training_state("whole", "fsdp")[0], model.state_dict())
    reshard("convert", "in.pt", "out", "--to", "fsdp", "--like", sharded, "--verify")
    assert_same_tensors(
        read_training_state("out", "fsdp")[0], peft.get_peft_model_state_dict(model)
    )
    job = ("convert", sharded, "back", "--like", "whole")
    reshard.refuses(*job, saying=["up.base_layer.weight' is missing"])


def test_another_adapter_than_the_jobs_is_refused(reshard, full):
    torch.save(adapted_net(rank=2).state_dict(), "in.pt")
    job = ("convert", "in.pt", "out", "--to", "fsdp-full", "--like", full, "--exclude", "*.down.*")
    reshard.refuses(*job, saying=["up.lora_A", "[2, 14]", "down.lora_B.default.weight' is missing"])


def test_an_optimizer_that_was_saved_by_position_gets_the_live_names(reshard):
    model = adapted_net()
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    optimizer = torch.optim.AdamW(trained.values())
    train(model, optimizer, model.random_batch)
    model.peft_config["default"].save_pretrained("in")
    saved = peft.get_peft_model_state_dict(model)
    name_of = {tensor.data_ptr(): name for name, tensor in saved.items()}
    in_order = {name_of[one.data_ptr()]: one.detach() for one in trained.values()}
    torch.save(in_order, "in/adapter_model.bin")
    torch.save(optimizer.state_dict(), "in/optimizer.pt")
    reshard("convert", "in", "out", "--to", "fsdp", "--optimizer-order", "model", "--verify")
    weights, state = read_training_state("out", "fsdp")
    assert_same_tensors(weights, saved)
    want = {"state": {name: optimizer.state[one] for name, one in trained.items()}}
    assert_same_tensors(slots_of(state), slots_of(want))
    assert state["param_groups"][0]["params"] == list(trained)


def test_sharded_needs_the_frozen_embedding_that_an_adapter_adapts(reshard):
    config = peft.LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"])
    model = peft.get_peft_model(tiny_llama(tied=False), config)
    save_checkpoint("in", adapter_in(model.state_dict()))
    reshard.refuses(
        "convert", "in", "out", "--to", "fsdp", saying=["embed_tokens.base_layer.weight"]
    )


def adamw_of_trained(parameters):
    return torch.optim.AdamW([one for one in parameters if one.requires_grad], lr=0.5)


def resumes(version, kind, source, name="default"):
    """Runs on every rank. The case and the command lie in the folder above."""
    options = {"use_orig_params": True} if version == 1 else {}
    job = Job(version, kind, partial(adapted_net, name), adamw_of_trained, **options).trained(1)
    # SHARDED has the same names in every job.
    like = ["--like", "job"] if kind == "FULL" else []
    job.save_model(THEIRS, "job", adapter_only=True)
    dist.barrier()
    if dist.get_rank() == 0:
        arguments = ("--to", TARGET_OF[kind], "--dp", 3, *like, "--verify")
        Command(Path("../reshard"))("convert", f"../case/{source}", "out", *arguments)
    dist.barrier()
    job.load_model(THEIRS, "out", adapter_only=True)
    job.load_optimizer(THEIRS, "out")

    def expected(part):
        tensors = adapter_in(read_file(f"../case/expected/{part}.safetensors"))
        return {key.replace(".default", f".{name}"): one for key, one in tensors.items()}

    loaded, want = job.snapshot(), expected("model")
    assert_same_tensors({key: loaded.weights[key] for key in want}, want)
    assert_same_tensors(loaded.slots, without_steps(expected("optimizer")))
    assert (loaded.steps, loaded.settings[0]["lr"]) == ({3}, 0.01)
    assert job.trained(1).snapshot().steps == {4}


RESUMES = named(
    partial(resumes, 1, "SHARDED", "input"),
    partial(resumes, 1, "FULL", "input"),
    partial(resumes, 1, "FULL", "sharded"),
    partial(resumes, 2, "SHARDED", "input"),
    partial(resumes, 2, "SHARDED", "sharded"),
)
RESUMES_FROM_1_16 = named(
    partial(resumes, 2, "FULL", "sharded"),
    partial(resumes, 2, "FULL", "input", "other"),
)


@pytest.fixture(scope="module")
def three_ranks(executable, cases, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    shutil.copytree(cases.folder / CASE, root / "case")
    (root / "reshard").symlink_to(executable)
    return Outcomes(RESUMES | (RESUMES_FROM_1_16 if HAS_1_16 else {}), 3, root)


@pytest.mark.parametrize(
    "scenario", [*RESUMES, *(pytest.param(name, marks=needs_1_16) for name in RESUMES_FROM_1_16)]
)
def test_accelerate_loads_the_adapter_and_its_optimizer_and_trains_on(three_ranks, scenario):
    three_ranks.check(scenario)


def test_tokens_that_a_tied_head_shares_are_no_second_weight(reshard):
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1, 2])
    model = peft.get_peft_model(tiny_llama(tied=True), config)
    live = {name: one for name, one in model.state_dict().items() if ".default" in name}
    saved = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert any("lm_head" in name for name in live.keys() - saved.keys())
    for folder, weights in (("live", live), ("saved", saved)):
        Path(folder).mkdir()
        torch.save(weights, Path(folder, "pytorch_model_fsdp.bin"))
    reshard("convert", "saved", "out", "--to", "fsdp-full", "--like", "live", "--verify")
    want = {name: one for name, one in live.items() if "lm_head" not in name}
    assert_same_tensors(read_file("out/pytorch_model_fsdp.bin"), want)
    reshard("convert", "live", "back", "--to", "fsdp-full", "--like", "saved", "--verify")
    assert_same_tensors(read_file("back/pytorch_model_fsdp.bin"), saved)
