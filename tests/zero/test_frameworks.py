"""A run moves between ZeRO and FSDP2, and to the tools that serve it."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from checks import assert_same_tensors, without_steps
from recipes.zero.runs import RUNS

BEFORE, AFTER = range(3), range(3, 7)


@pytest.fixture(scope="module")
def job(ranks, tmp_path_factory):
    def run(name, world, **arguments):
        folder = tmp_path_factory.mktemp(name)
        ranks(f"zero.framework_jobs:{name}", world, folder=folder, **arguments)
        return folder

    return run


@pytest.fixture(scope="module")
def assert_goes_on(job):
    def losses(folder):
        return load_file(folder / "losses.safetensors")["losses"]

    unbroken = losses(job("fsdp", 1, steps=[*BEFORE, *AFTER]))[AFTER.start :]
    return lambda folder: torch.testing.assert_close(losses(folder), unbroken, atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def from_zero3(job):
    return job("zero", 3, steps=BEFORE, stage=3) / "saved"


@pytest.fixture(scope="module")
def from_fsdp(job):
    return job("fsdp", 2, steps=BEFORE) / "saved"


@pytest.mark.parametrize("target", ["dcp", "fsdp"])
def test_fsdp_goes_on_from_zero(reshard, job, assert_goes_on, from_zero3, tmp_path, target):
    reshard("convert", from_zero3, "out", "--to", target, "--dp", 2)
    assert_goes_on(job("fsdp", 2, steps=AFTER, load=tmp_path / "out", way=target))


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_goes_on_from_fsdp(reshard, job, assert_goes_on, from_fsdp, tmp_path, stage):
    layout = "--zero-stage", stage, "--dp", 3, "--no-round-robin"
    reshard("convert", from_fsdp, "out", "--to", "deepspeed", *layout)
    resumed = job("zero", 3, steps=AFTER, stage=stage, load=tmp_path / "out")
    assert_same_tensors(load_file(resumed / "model.safetensors"), reshard.merged(from_fsdp))
    assert_goes_on(resumed)


@pytest.mark.parametrize("adam", ["deepspeed", "apex"])
def test_a_run_moves_to_another_adam_and_back(
    reshard, job, assert_goes_on, from_fsdp, tmp_path, adam
):
    layout = "--zero-stage", 2, "--dp", 2, "--no-round-robin"
    reshard("convert", from_fsdp, "there", "--to", "deepspeed", *layout)
    assert_goes_on(job("zero", 2, steps=AFTER, stage=2, load=tmp_path / "there", adam=adam))
    saved = job("zero", 2, steps=BEFORE, stage=2, adam=adam) / "saved"
    reshard("convert", saved, "back", "--to", "dcp")
    assert_goes_on(job("fsdp", 1, steps=AFTER, load=tmp_path / "back"))
    assert_goes_on(job("fsdp", 1, steps=AFTER, load=saved, way="reader"))


def test_like_gives_the_stage_and_the_dtype(reshard, job, from_fsdp, tmp_path):
    like = job("zero", 1, steps=range(1), stage=3, dtype="bf16") / "saved"
    reshard("convert", from_fsdp, "out", "--to", "deepspeed", "--like", like, "--dp", 2)
    resumed = job("zero", 2, steps=AFTER, stage=3, dtype="bf16", load=tmp_path / "out")
    masters, weights = load_file(resumed / "master.safetensors"), reshard.merged(from_fsdp)
    assert_same_tensors(masters, {name: weights[name] for name in masters})


def test_fsdp_goes_on_straight_from_a_zero3_folder(job, assert_goes_on, from_zero3):
    assert_goes_on(job("fsdp", 2, steps=AFTER, load=from_zero3, way="reader"))


def test_the_reader_gives_float32_parameters_the_master_weights(reshard, job):
    saved = job("zero", 2, steps=BEFORE, stage=3, dtype="bf16") / "saved"
    resumed = job("fsdp", 3, steps=AFTER, load=saved, way="reader")
    masters = reshard.merged(saved, "--part", "master", "--dtype", "fp32")
    assert_same_tensors(load_file(resumed / "model.safetensors"), masters)
    slots = without_steps(reshard.merged(saved, "--part", "optimizer"))
    assert_same_tensors(load_file(resumed / "optimizer.safetensors"), slots)


def test_the_master_weights_are_those_of_zero_to_fp32(reshard, cases, job):
    names = [
        "zero2-dp4-bf16",
        "zero3-dp4-bf16",
        "zero2-dp3-round-robin",
        "zero3-dp3-fp16-subgroups",
    ]
    checkpoints = {name: cases.input(f"deepspeed/{name}") for name in names}
    folder = job("zero_to_fp32", 1, checkpoints=checkpoints)
    for name, path in checkpoints.items():
        # It casts floating buffers to float32, and leaves frozen weights as they are.
        ours, theirs = (
            {key: tensor.float() for key, tensor in tensors.items()}
            for tensors in (
                reshard.merged(path, "--part", "master"),
                load_file(folder / f"{name}.safetensors"),
            )
        )
        assert_same_tensors(ours, theirs)


@pytest.mark.parametrize("stage", [2, 3])
def test_lora_without_its_frozen_weights_gives_an_adapter(reshard, ranks, tmp_path, stage):
    run = RUNS["trainer-llama-zero3-dp2"].changed(stage=stage, groups=())
    ranks("zero.transformers_jobs:train_lora", run.world, folder=tmp_path, run=run)
    reshard("convert", "run", "adapter", "--to", "hf", "--like", "config")
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(**run.hf))
    loaded = PeftModel.from_pretrained(base, "adapter").bfloat16().state_dict()
    adapter = {name: tensor for name, tensor in loaded.items() if "lora_" in name}
    assert_same_tensors(adapter, load_file("live.safetensors"))
