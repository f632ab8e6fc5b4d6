"""Seeded random models, through random chains of formats and degrees."""

import random
from pathlib import Path

import pytest
import torch

import reshard as package
from checks import assert_same_tensors, snapshot
from command.inputs import deflate, save_dcp

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, torch.float64, torch.float8_e4m3fn, torch.int64, torch.int16, torch.uint8]


def random_bits(choices, shape, dtype):
    generator = torch.Generator().manual_seed(choices.getrandbits(32))
    size = torch.Size(shape).numel() * dtype.itemsize
    noise = torch.randint(256, (size + 8,), generator=generator, dtype=torch.uint8)
    return noise[:size].view(dtype).reshape(shape).clone()


def random_model(choices, dtypes):
    def shape():
        return [choices.choice([1, 2, 3, 5, 8, 41]) for _ in range(choices.randrange(4))]

    count = choices.randrange(1, 9)
    return {
        f"m{i}.weight": random_bits(choices, shape(), choices.choice(dtypes)) for i in range(count)
    }


def random_target(choices, more_targets):
    dp = ["--dp", choices.randrange(1, 8)]
    targets = [["dcp", *dp], ["fsdp", *dp], ["fsdp-full"]]
    return ["--to", *choices.choice(targets + more_targets(dp))]


def assert_same_at_any_thread_count(reshard, choices, source, out, options):
    reshard("convert", source, out, *options, "--threads", 1, "--verify")
    reshard("convert", source, f"{out}-again", *options, "--threads", choices.choice([2, 5, 64]))
    assert snapshot(out) == snapshot(f"{out}-again")


@pytest.mark.parametrize("seed", range(25))
def test_weights_survive_any_chain(reshard, seed):
    choices = random.Random(seed)
    weights = random_model(choices, DTYPES)
    torch.save(weights, "0")
    for link in range(4):
        export = [["hf", "--max-shard-size", choices.choice([1, 900, 10**9])]]
        options = random_target(choices, lambda _, export=export: export)
        assert_same_at_any_thread_count(reshard, choices, link, str(link + 1), options)
    assert_same_tensors(reshard.merged("4"), weights)


@pytest.mark.parametrize("seed", range(25))
def test_training_state_survives_any_chain(reshard, seed):
    choices = random.Random(seed)
    weights = random_model(choices, [torch.float32])
    slots = {
        name: {
            slot: random_bits(choices, one.shape, one.dtype) for slot in ("exp_avg", "exp_avg_sq")
        }
        | {"step": torch.tensor(7.0)}
        for name, one in weights.items()
    }
    cut = choices.randrange(len(weights))
    members = [names for names in (list(weights)[:cut], list(weights)[cut:]) if names]
    groups = [{"lr": 0.5**number, "params": names} for number, names in enumerate(members)]
    torch.save({"model": weights, "optimizer": {"state": slots, "param_groups": groups}}, "0")
    for link in range(4):
        options = random_target(
            choices,
            lambda dp: [
                ["deepspeed", *dp, "--zero-stage", n, "--no-round-robin"] for n in (1, 2, 3)
            ],
        )
        assert_same_at_any_thread_count(reshard, choices, link, str(link + 1), options)
    assert_same_tensors(reshard.merged("4"), weights)
    want = {f"state.{name}.{slot}": one for name in slots for slot, one in slots[name].items()}
    assert_same_tensors(reshard.merged("4", "--part", "optimizer"), want)


@pytest.mark.parametrize("seed", range(8))
def test_a_decoder_survives_any_chain_of_degrees(reshard, cases, seed):
    choices = random.Random(seed)
    case = choices.choice(["megatron/torch_tp2_llama", "megatron/torch_tp2_pp2_qwen2_tied"])
    source = cases.hf(case)
    for link in range(3):
        options = ["--to", choices.choice(["megatron", "megatron-dist"])]
        options += ["--tp", choices.choice([1, 2]), "--pp", choices.choice([1, 2])]
        options += ["--names", choices.choice(["local", "te"])]
        assert_same_at_any_thread_count(reshard, choices, source, str(link), options)
        source = str(link)
    reshard("convert", source, "back", "--to", "hf")
    assert_same_tensors(reshard.merged("back"), reshard.merged(cases.hf(case)))


def save_stored(weights):
    torch.save(weights, "in.pt")
    return "in.pt", Path("in.pt")


def save_deflated(weights):
    deflate(save_stored(weights)[1], "deflated.pt")
    return "deflated.pt", Path("deflated.pt")


def save_items(weights):
    save_dcp(weights, "in")
    return "in", Path("in/__0_0.distcp")


@pytest.mark.parametrize("save", [save_stored, save_deflated, save_items])
def test_no_flipped_byte_gives_a_wrong_model(tmp_path, monkeypatch, save):
    monkeypatch.chdir(tmp_path)
    choices = random.Random(0)
    weights = {name: random_bits(choices, (3, 4), torch.float32) for name in ("a", "b")}
    checkpoint, file = save(weights)
    package.merge(checkpoint, "right.safetensors")
    right, data = Path("right.safetensors").read_bytes(), file.read_bytes()
    refusals = 0
    for at in range(len(data)):
        mask = choices.choice([0xFF, 1 << choices.randrange(8)])
        file.write_bytes(data[:at] + bytes([data[at] ^ mask]) + data[at + 1 :])
        try:
            package.merge(checkpoint, "out.safetensors", threads=1)
        except package.ReshardError:
            refusals += 1
            continue
        assert Path("out.safetensors").read_bytes() == right, at
        Path("out.safetensors").unlink()
    assert refusals > 96
