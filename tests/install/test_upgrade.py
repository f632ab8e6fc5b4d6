"""What the manual of version 0.1.0 showed still works, but for the steps in the changelog.

test_cpp_package.py builds that version's C++ example, which has not changed.
"""

import shlex
from pathlib import Path

import pytest
import torch

import reshard as api
from checks import REPOSITORY, assert_same_tensors
from model_parallel.tensor_ranks import GLM_CUTS, cut, glm_weights, random_weights, save_ranks

FSDP = "fsdp/trainer-llama-tied-fsdp2"
ZERO = "deepspeed/trainer-llama-zero3-dp2"

# For each page: the cases that stand for the folders which it names, and its commands.
PAGES = {
    "README": (
        {"run": FSDP},
        """
        inspect run/checkpoint-500
        verify run/checkpoint-500
        merge run/checkpoint-500 out/merged --dtype bf16
        convert run/checkpoint-500 out/model --to hf
        convert run/checkpoint-500 out/resumed --dp 3
        convert run/checkpoint-500 out/zero --to deepspeed --zero-stage 3 --dp 4
        convert out/model out/megatron --to megatron --tp 2 --pp 2 --names local
        diff run/checkpoint-500 out/megatron
        merge-weights run/checkpoint-500/pytorch_model_fsdp_0 out/one
        """,  # The changelog names --names, which was optional.
    ),
    "deepspeed": (
        {"run": ZERO},
        """
        merge run/checkpoint-500 fp32 --part master
        convert run/checkpoint-500 resumed --dp 3
        convert run/checkpoint-500 resumed-8 --dp 8 --zero-stage 3
        """,
    ),
    "guides": (
        {"run": FSDP, "zero-run": ZERO},
        """
        convert run/checkpoint-500 model --to hf --dtype bf16 --like base-model
        convert run/checkpoint-500 resumed/checkpoint-500 --dp 6
        convert zero-run fsdp-run --to fsdp --dp 8
        convert fsdp-run new-zero-run --to deepspeed --zero-stage 3 --dtype bf16 --dp 8
        convert model new-megatron-run --to megatron --tp 2 --pp 2 --names te
        """,
    ),
    "megatron": (
        {"run": "megatron/torch_tp4_groups2", "gpt3": "megatron/ms_gpt3_tp2"},
        """
        convert run resumed --tp 4 --pp 2
        convert run model --to hf
        convert base-model start --to megatron --tp 2 --pp 2 --names te
        convert gpt3 gpt3-tp4 --tp 4
        """,
    ),
    "reliability": (
        {"run": FSDP},
        """
        convert run/checkpoint-500 resumed --dp 3 --verify
        diff run/checkpoint-500 resumed
        inspect resumed --digest
        """,
    ),
}

RULES = """{
  "version": 1,
  "rules": [
    {"match": "*.adapter.up.weight", "axis": 0},
    {"match": ["*.qkv.weight", "*.qkv.bias"], "axis": 0, "sections": 3},
    {"match": "*.in_proj.weight", "axis": 0, "sections": [8, 8, 1, 1]},
    {"match": "*.scale", "replicated": true}
  ]
}"""

# The command of version 0.1.0 printed these. If a case is remade, take them from that command
# again: `make build/released/build/reshard` builds it.
DIGESTS = {
    ("deepspeed/3d-pp2-tp2-dp2", "model"): "bdc3e01eaffb913c3fbb7d1e49635dc4",
    ("deepspeed/3d-pp2-tp2-dp2", "optimizer"): "546dc1cf8d9e768180ebab42f334905e",
    ("deepspeed/trainer-llama-zero3-dp2", "model"): "ab93abfa97b0dcbc3de5512ed92e9105",
    ("deepspeed/trainer-llama-zero3-dp2", "optimizer"): "980fc49c59d0baaf459dbe59189dbe77",
    ("deepspeed/zero2-dp3-fp16", "model"): "54e12b3948b62d07da4db97bc847263a",
    ("deepspeed/zero2-dp3-fp16", "master"): "fac7d67f3e3381c6fd6353dfb51f83c1",
    ("deepspeed/zero2-dp3-fp16", "optimizer"): "07d148b16e85b57279bcdb7fb9d7c0f3",
    ("fsdp/fsdp2-uneven-bf16-w3", "model"): "7849828be73fccb988f677d3df3c2632",
    ("fsdp/fsdp2-uneven-bf16-w3", "optimizer"): "4cfcd7766492fc08bf56347172cc1601",
    ("fsdp/trainer-lora-fsdp2", "model"): "254112cb5e1362ca21960722bd0e7d15",
    ("fsdp/trainer-lora-fsdp2", "optimizer"): "903f41609a218bf70149119d9cf97b7b",
    ("megatron/dist_tp2_adam", "model"): "82102faa9d0f1c56379bc44222b78338",
    ("megatron/dist_tp2_adam", "optimizer"): "401dc1763dfa2654cd47d2d9ad3baee3",
    ("megatron/ms_gpt3_tp2", "model"): "85693604377c41969ec43b2df4b6478f",
    ("megatron/torch_tp2_pp2_distopt_tied", "model"): "9edd37bdc94008422229cf702ba78eba",
    ("megatron/torch_tp2_pp2_distopt_tied", "optimizer"): "a1aa9c71eedb360fac50cd1ba4a656b0",
    ("torch/dtypes", "model"): "ca599eb6a900857480d064faf94efd93",
    ("torch/training", "model"): "d7fb4c7298663cca5922712f1bc8d86b",
    ("torch/training", "optimizer"): "1fcd07374b4fcc0e96b4f1d39ccf0d54",
}


def copy_run(cases, case, folder):
    """A Trainer's run gets the step that the manual named."""
    for step in cases.copy(case, folder).glob("checkpoint-*"):
        step.rename(step.with_name("checkpoint-500"))


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_still_run(reshard, cases, page):
    folders, commands = PAGES[page]
    Path("base-model").symlink_to(REPOSITORY / "examples/llama-base")
    for folder, case in folders.items():
        copy_run(cases, case, folder)
    for command in commands.strip().splitlines():
        reshard(*shlex.split(command))


def test_the_python_programs_still_run(reshard, cases):
    copy_run(cases, FSDP, "run")
    run = "run/checkpoint-500"
    assert api.inspect(run)["parameters"]
    with pytest.warns(UserWarning, match="inv_freq"):
        api.merge(run, "merged", dtype="bf16", exclude=["*.inv_freq"])
    api.convert(run, "resumed", dp=3, progress=lambda done, total: ...)
    assert api.verify("resumed")["ok"]
    assert api.diff(run, "resumed")["equal"]

    checkpoint = api.open(run)
    weight = checkpoint.model["lm_head.weight"]
    assert torch.equal(torch.from_numpy(weight[10:20, :]), weight.torch()[10:20])
    assert checkpoint.optimizer["state.model.norm.weight.exp_avg"][...].any()


def test_a_rules_file_of_version_1_still_opens(reshard):
    layer = "transformer.layers.0"
    shapes = {"adapter.up.weight": (8, 12), "qkv.weight": (36, 12), "in_proj.weight": (36, 12)}
    cuts = {"up.weight": (0, [1]), "qkv.weight": (0, [1] * 3), "in_proj.weight": (0, [8, 8, 1, 1])}
    own = {f"{layer}.{name}": shape for name, shape in (shapes | {"scale": (12,)}).items()}
    weights = glm_weights() | random_weights(own)
    save_ranks("run", cut(weights, GLM_CUTS | cuts, 2))
    Path("rules.json").write_text(RULES)
    assert_same_tensors(reshard.merged("run", "--rules", "rules.json"), weights)


@pytest.mark.parametrize(("case", "part"), DIGESTS)
def test_digests_are_unchanged(reshard, cases, case, part):
    path = cases.folder / case / cases.description(case)["path"]
    digests = reshard.json("inspect", path, "--digest")["digests"]
    assert digests[part]["digest"] == DIGESTS[case, part]
