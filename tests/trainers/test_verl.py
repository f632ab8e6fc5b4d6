"""--to fsdp-ranks: real FSDP2 ranks load it as verl does, and train on."""

import json
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from architectures.tiny_models import save_run, tiny_model
from checks import Command, assert_same_tensors, names_in
from convert.accelerate_jobs import results_of
from convert.folders import TO_HF, load_model, read_json
from guides import follow_guide
from recipes.models import tiny_llama
from trainers.verl_jobs import first_run, resumed_run

RUN = "checkpoints/global_step_500/actor"
LORA = peft.LoraConfig(
    r=3, lora_alpha=12, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    tiny_llama(tied=True, attention_bias=True).save_pretrained(folder / "llama")
    # Its routers have a buffer, and its files have other names than the live model.
    tiny_model("deepseek_v3").save_pretrained(folder / "moe")
    jobs = {
        "llama": partial(first_run, RUN, base="llama"),
        "hybrid": partial(first_run, "hybrid", base="llama", fsdp_size=2),
        "lora": partial(first_run, "lora", base="llama", lora=LORA),
    }
    return folder, results_of(jobs, 4, folder)


@pytest.fixture(scope="module")
def resumed(executable, first):
    folder, _ = first
    follow_guide("verl", executable, folder)
    convert = partial(Command(executable), "convert", "--verify", cwd=folder)
    convert("hybrid", "hybrid-6", "--dp", 6)
    convert("lora", "lora-6", "--dp", 6)
    convert(RUN, "dcp", "--to", "dcp")
    convert("dcp", "from-dcp", "--to", "fsdp-ranks", "--dp", 6)
    convert("moe", "from-moe", "--to", "fsdp-ranks", "--dp", 6)
    jobs = {
        "llama": partial(resumed_run, "resumed/global_step_500/actor", base="llama"),
        "hybrid": partial(resumed_run, "hybrid-6", base="llama", fsdp_size=2),
        "lora": partial(resumed_run, "lora-6", base="llama", lora=LORA),
        "dcp": partial(resumed_run, "from-dcp", base="llama"),
        "moe": partial(resumed_run, "from-moe", with_optimizer=False, base="moe"),
    }
    return results_of(jobs, 6, folder)


@pytest.mark.parametrize(
    ("job", "origin"),
    [("llama", "llama"), ("hybrid", "hybrid"), ("lora", "lora"), ("dcp", "llama")],
)
def test_a_run_moved_from_4_ranks_to_6_ends_with_the_same_weights(first, resumed, job, origin):
    saved, unbroken = first[1][origin]
    assert_same_tensors(resumed[job][0], saved)
    torch.testing.assert_close(resumed[job][1], unbroken, rtol=1e-3, atol=1e-5)


def test_a_published_model_starts_a_run(first, resumed):
    assert_same_tensors(resumed["moe"][0], load_model(first[0] / "moe").state_dict())


def test_the_side_files_lie_where_verl_keeps_them(reshard, first, resumed):
    out = first[0] / "resumed/global_step_500/actor"
    assert read_json(out / "fsdp_config.json") == {"FSDP_version": 2, "world_size": 6}
    assert names_in(out / "huggingface") == ["config.json"]
    assert reshard.json("inspect", out)["unknown_globals"] == {}
    assert_same_tensors(
        load_model(first[0] / "model").state_dict(),
        {n: t.bfloat16() for n, t in first[1]["llama"][0].items()},
    )


def test_groups_of_shards_must_divide_the_new_ranks(reshard, first):
    reshard.refuses(
        "convert", first[0] / "hybrid", "out", "--dp", 5, saying=["groups of 2", "--like"]
    )
    reshard("convert", first[0] / "hybrid", "out", "--dp", 5, "--like", first[0] / RUN, "--verify")


def test_an_adapters_config_is_made_only_from_a_recorded_alpha(reshard, first):
    reshard("convert", first[0] / "lora", "run", "--dp", 1)
    reshard.refuses("convert", "run", "out", *TO_HF, saying=["adapter_config.json"])

    meta = {"r": 3, "lora_alpha": 12, "task_type": "CAUSAL_LM"}
    Path("run/lora_train_meta.json").write_text(json.dumps(meta))
    reshard("convert", "run", "out", *TO_HF, "--verify")
    assert read_json("out/adapter_config.json")["target_modules"] == ["q_proj", "v_proj"]
    live = peft.get_peft_model(load_model(first[0] / "llama"), LORA)
    live.load_state_dict(first[1]["lora"][0])
    base = load_model(first[0] / "llama")
    frozen = {
        n.removeprefix("base_model.model.").replace(".base_layer", ""): t
        for n, t in live.state_dict().items()
        if "lora_" not in n
    }
    base.load_state_dict(frozen)
    tokens = torch.arange(12)[None]
    assert peft.PeftModel.from_pretrained(base, "out")(tokens).logits.equal(
        live.eval()(tokens).logits
    )


def test_an_optimizer_in_another_order_than_the_model_follows_the_jobs(reshard, first):
    model = load_model(first[0] / "llama")
    optimizer = torch.optim.AdamW([parameter for _, parameter in sorted(model.named_parameters())])
    tokens = torch.arange(12)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    save_run(model.state_dict(), "run", optimizer=get_optimizer_state_dict(model, optimizer))
    convert = ("convert", "run", "out", "--to", "fsdp-ranks", "--dp", 1)
    reshard.refuses(*convert, saying=["another order", "--like"])

    reshard(*convert, "--like", first[0] / RUN, "--verify")
    state = torch.load("out/optim_world_size_1_rank_0.pt", weights_only=False)["state"]
    for position, parameter in enumerate(model.parameters()):
        assert state[position]["exp_avg"].to_local().equal(optimizer.state[parameter]["exp_avg"])
