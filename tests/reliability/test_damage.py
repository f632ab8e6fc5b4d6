"""Damage that leaves every file sound on its own. No job may turn it into a wrong model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

from checks import assert_same_tensors, without_steps
from command.inputs import TRAINER, save_dcp, zero_items
from recipes.models import tiny_llama

# For each case: a glob that matches the files of its ranks.
RANK_FILES = {
    "deepspeed/zero3-dp2-fp32": "*_optim_states.pt",
    "deepspeed/zero3-dp4-bf16": "*_model_states.pt",
    "deepspeed/autotp-llama-tp2-dp2-zero2": "mp_rank_*_model_states.pt",
    "deepspeed/3d-pp2-tp2-dp2": "layer_01-*",
    "fsdp/tiny-fsdp2-sharded": "pytorch_model_fsdp_0/*.distcp",
    "fsdp/dcp-hsdp-2x2": "*.distcp",
    "fsdp/ranks-dtensor-tp-2x2": "model_world_size_*",
    "megatron/torch_tp2_llama": "model_optim_rng.pt",
    "megatron/dist_tp2_pp2_llama": "*_0.distcp",
    "megatron/meta_llama2_mp2": "consolidated.*",
    "megatron/ms_gpt3_tp2": "mp_rank_*_model_states.pt",
}


def assert_every_job_refuses(reshard, path, saying=()):
    assert reshard.run("verify", path, "--quick").returncode == 1
    reshard.refuses("merge", path, "out", saying=saying)
    reshard.refuses("convert", path, "out", "--to", "dcp", saying=saying)
    reshard.refuses("merge-weights", path, "out", saying=saying)
    reshard.refuses("inspect", path, "--digest", saying=saying)


@pytest.mark.parametrize("case", RANK_FILES)
def test_a_rank_file_that_was_copied_over_another_is_refused(reshard, cases, case):
    first, second, *_ = sorted(cases.copy(case, "in").rglob(RANK_FILES[case]))
    shutil.copyfile(first, second)
    assert_every_job_refuses(reshard, "in")


@pytest.mark.parametrize(
    "case",
    [
        "deepspeed/zero3-dp2-fp32",
        "deepspeed/autotp-llama-tp2-dp2-zero2",
        "megatron/torch_tp2_llama",
        "megatron/meta_llama2_mp2",
    ],
)
def test_rank_files_that_were_swapped_are_refused(reshard, cases, case):
    first, second, *_ = sorted(cases.copy(case, "in").rglob(RANK_FILES[case]))
    data = first.read_bytes()
    shutil.copyfile(second, first)
    second.write_bytes(data)
    assert_every_job_refuses(reshard, "in")


def test_a_copy_that_was_saved_anew_is_still_a_copy(reshard, cases):
    first, second = sorted(cases.copy("megatron/meta_llama2_mp2", "in").glob("consolidated.*"))
    torch.save(torch.load(first), second)
    assert_every_job_refuses(reshard, "in", saying=["same tensors"])
    reshard("merge", "in", "out", "--source-ranks", 2)


@pytest.mark.parametrize("target", ["dcp", "fsdp"])
def test_ranks_that_hold_the_same_constants_are_sound(reshard, target):
    fresh = {"a.weight": torch.zeros(8, 6), "norm.weight": torch.ones(8), "b.bias": torch.zeros(4)}
    save_file(fresh, "fresh.safetensors")
    reshard("convert", "fresh.safetensors", "in", "--to", target, "--dp", 2)
    first, second = sorted(Path("in").rglob("*.distcp"))
    assert first.read_bytes() == second.read_bytes()
    reshard("verify", "in")
    assert_same_tensors(reshard.merged("in"), fresh)


def test_weights_are_rescued_from_beside_a_copied_optimizer_file(reshard, cases):
    case = "deepspeed/zero2-dp4-bf16"
    first, second, *_ = sorted(cases.copy(case, "in").rglob("*_optim_states.pt"))
    shutil.copyfile(first, second)
    reshard.refuses("merge", "in", "out", "--part", "master", saying=[second.name])
    assert_same_tensors(reshard.merged("in"), cases.expected(case))


def save_steps(count):
    """Saves each step of a run into a DCP of two files, and returns the last weights."""
    torch.manual_seed(3)
    model = torch.nn.Sequential(*(torch.nn.Linear(5, 5) for _ in range(8)))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, count + 1):
        model(torch.randn(2, 5)).square().mean().backward()
        optimizer.step()
        weights, state = get_state_dict(model, optimizer)
        save_dcp({"model": weights, "optimizer": state}, f"step-{step}", thread_count=2)
    return weights


def test_a_dcp_with_a_file_of_another_step_is_refused(reshard):
    save_steps(2)
    shutil.copyfile("step-1/__0_0.distcp", "step-2/__0_0.distcp")
    assert_every_job_refuses(reshard, "step-2", saying=["different steps"])


def test_weights_are_rescued_from_a_dcp_whose_counters_are_damaged(reshard):
    weights = save_steps(1)
    zero_items("step-1", lambda key: key.endswith(".step"))
    assert_same_tensors(reshard.merged("step-1"), weights)


def test_model_files_of_another_step_than_the_optimizer_are_refused(reshard, cases):
    old, new = sorted(
        path for path in cases.copy("deepspeed/zero2-dp2-two-tags", "in").iterdir() if path.is_dir()
    )
    shutil.copy(old / "mp_rank_00_model_states.pt", new)
    reshard.refuses("convert", new, "out", "--dp", 3, saying=["another step"])
    reshard.refuses("merge", new, "out", saying=["another step"])
    shutil.move(old, "in/global_step1234")
    reshard("merge", "in/global_step1234", "out")


@pytest.mark.parametrize(
    ("case", "lost"),
    [
        ("deepspeed/pipe-pp2-dp2-zero1", "layer_00-*"),
        ("deepspeed/pipe-pp2-dp2-zero1", "layer_02-*"),
        ("megatron/dist_tp2_pp2_llama", "metadata.json"),
        ("megatron/dist012_tp2_pp2_gpt2", "metadata.json"),
    ],
)
def test_a_lost_file_is_refused(reshard, cases, case, lost):
    next(cases.copy(case, "in").rglob(lost)).unlink()
    assert_every_job_refuses(reshard, "in")


@pytest.mark.parametrize("slot", ["step", "exp_avg"])
def test_a_universal_checkpoint_that_lost_one_slot_is_refused(reshard, cases, slot):
    max(cases.copy("deepspeed/universal-from-zero2", "in").rglob(f"{slot}.pt")).unlink()
    assert reshard.run("verify", "in").returncode == 1
    reshard.refuses("convert", "in", "out", "--to", "dcp", saying=[f"{slot}.pt"])


@pytest.mark.parametrize("unwritten", ["optimizer_0", "scheduler.pt", "trainer_state.json"])
def test_a_half_written_newest_step_is_refused(reshard, cases, unwritten):
    whole = cases.copy(TRAINER, "run") / "checkpoint-3"
    shutil.copytree(whole, "run/checkpoint-4", ignore=shutil.ignore_patterns(unwritten))
    for job in ("merge", "convert"):
        reshard.refuses(job, "run", "out", "--tag", "latest", saying=[unwritten, str(whole)])
    reshard("merge", "run", "out", "--tag", "checkpoint-4")


def test_a_newest_step_that_has_only_its_folder_is_refused(reshard, cases):
    (cases.copy(TRAINER, "run") / "checkpoint-10").mkdir()
    reshard.refuses("merge", "run", "out", "--tag", "latest", saying=["checkpoint-10", "half"])


@pytest.mark.parametrize("name", ["trainer_state.json", "scheduler.pt"])
def test_a_side_file_that_is_cut_short_is_not_carried(reshard, cases, name):
    file = cases.copy(TRAINER, "run") / "checkpoint-3" / name
    file.write_bytes(file.read_bytes()[:-40])
    reshard.refuses("convert", "run", "out", "--dp", 3, saying=[name])
    reshard("convert", "run", "out", "--dp", 3, "--no-optimizer")


def test_shards_that_nothing_proves_complete_need_their_count(reshard, cases):
    case = "fsdp/dcp-hf-safetensors-w3"
    shards = cases.copy(case, "in")
    assert_same_tensors(reshard.merged("in", "--source-ranks", 3), cases.expected(case))
    for file in shards.glob("shard-00003-*"):
        file.unlink()
    reshard.refuses("merge", "in", "out", saying=["--source-ranks"])
    reshard.refuses("merge", "in", "out", "--source-ranks", 3, saying=["2 ranks", "3"])


def test_what_zero3_leaves_in_a_model_is_no_model(reshard):
    weights = tiny_llama(tied=False).state_dict()
    torch.save({n: w if w.ndim == 1 else w.new_empty(0) for n, w in weights.items()}, "in.bin")
    assert_every_job_refuses(reshard, "in.bin", saying=["gather"])


def test_stacked_experts_that_were_not_gathered_are_no_model(reshard):
    torch.save({"norm.weight": torch.ones(4), "mlp.experts.down_proj": torch.empty(0)}, "in.bin")
    assert_every_job_refuses(reshard, "in.bin", saying=["gather"])


def test_what_fsdp1_leaves_in_a_model_is_no_model(reshard):
    model = tiny_llama(tied=False)
    model.save_pretrained("in")
    pieces = {name: weight.flatten().chunk(2)[0] for name, weight in model.state_dict().items()}
    save_file(pieces, "in/model.safetensors")
    assert_every_job_refuses(reshard, "in", saying=["gather"])


def test_verify_is_not_ok_if_it_could_check_no_tensor(reshard, cases):
    result = reshard.run("verify", cases.input("fsdp/tiny-fsdp1-local"), "--json")
    assert result.returncode == 2
    assert "--shapes" in json.loads(result.stdout)["error"]["hint"]
    torch.save({"epoch": 3}, "counters.pt")
    assert reshard.run("verify", "counters.pt").returncode == 1


def save_with_adam(order):
    """Two layers of one shape, with an optimizer that has them in the given order."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    optimizer = torch.optim.Adam([p for layer in order for p in model[layer].parameters()])
    model(torch.randn(3, 4)).square().sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "in.pt")
    return without_steps(
        {
            f"state.{name}.{slot}": tensor
            for name, parameter in model.named_parameters()
            for slot, tensor in optimizer.state[parameter].items()
        }
    )


def test_state_gets_no_names_while_its_order_is_in_doubt(reshard):
    save_with_adam(order=(1, 0))
    reshard.refuses("convert", "in.pt", "out", "--to", "dcp", saying=["--optimizer-order model"])
    assert "state.0.exp_avg" in reshard.merged("in.pt", "--part", "optimizer")


def test_the_user_can_vouch_for_the_order(reshard):
    want = save_with_adam(order=(0, 1))
    reshard("convert", "in.pt", "out", "--to", "dcp", "--optimizer-order", "model", "--verify")
    assert_same_tensors(without_steps(reshard.merged("out", "--part", "optimizer")), want)
    assert "optimizer" not in reshard.json("diff", "in.pt", "out")["parts"]
    assert (
        "optimizer" in reshard.json("diff", "in.pt", "out", "--optimizer-order", "model")["parts"]
    )
