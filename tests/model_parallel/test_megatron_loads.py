"""The real Megatron loads what convert wrote. A wrong stride would survive a round trip."""

from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from checks import assert_same_tensors
from model_parallel.megatron_runs import without_padding
from recipes.megatron.layout import Layout
from recipes.megatron.spelling import as_local
from recipes.megatron.worker import Worker

ADAM, DISTRIBUTED = "--bf16", "--bf16 --use-distributed-optimizer"
# A save of the installed release, which looks its buffers up under keys of its own.
IS_OLD_RELEASE = version("megatron-core").startswith("0.19.")
SAVE_OF_JOB = "megatron/torch_tp1_llama" if IS_OLD_RELEASE else "megatron/torch021_tp2_distopt"


@pytest.fixture(scope="module")
def megatron():
    with Worker() as worker:
        yield worker


def convert(reshard, source, to, layout, *options):
    reshard("convert", source, "out", "--to", to, *layout.reshard_options(), *options)
    return Path("out").resolve()


def assert_close(got, want):
    torch.testing.assert_close(torch.from_numpy(got), want[..., : got.shape[-1]], rtol=0, atol=1e-4)


def load_with_equal_logits(megatron, cases, name, run, layout, optimizer_flags=None):
    flags = cases.description(name)["megatron_flags"].replace("--use-legacy-models", "")
    probe = cases.expected(name, "logits")
    loaded = megatron.load(
        run,
        f"{flags} {optimizer_flags or ''}",
        layout,
        probe["tokens"].tolist(),
        resume=optimizer_flags is not None,
    )
    assert_close(loaded["logits"], probe["logits"])
    return loaded


@pytest.mark.parametrize(
    ("case", "to", "layout"),
    [
        ("torch_tp1_llama", "megatron", Layout(tp=4)),
        ("dist_tp2_pp2_llama", "megatron", Layout(pp=2, vpp=2)),
        ("legacy_v0_tp2_gpt2", "megatron", Layout(pp=3, stages=(1, 2, 1))),
        ("te_ep2_grouped", "megatron", Layout(tp=2, ep=2, etp=1)),
        ("torch_tp2_ep2_mixtral", "megatron-dist", Layout(ep=2, etp=2)),
    ],
)
def test_a_reshaped_run_gives_the_same_logits(reshard, cases, megatron, case, to, layout):
    name = f"megatron/{case}"
    run = convert(reshard, cases.input(name), to, layout, "--names", "local")
    load_with_equal_logits(megatron, cases, name, run, layout)


@pytest.mark.parametrize(
    ("case", "to", "layout"),
    [
        ("torch_tp2_gpt2_adam", "megatron", Layout(tp=2)),
        ("torch_tp2_pp2_qwen2_tied", "megatron", Layout(tp=2, pp=2)),
        ("dist_ep2_dense_first", "megatron", Layout(ep=2)),
        ("torch_pp2_vpp2_qwen3", "megatron-dist", Layout(tp=2)),
    ],
)
def test_a_hugging_face_model_gives_the_same_logits(reshard, cases, megatron, case, to, layout):
    name = f"megatron/{case}"
    run = convert(reshard, cases.hf(name), to, layout, "--vocab-multiple", 8, "--names", "local")
    load_with_equal_logits(megatron, cases, name, run, layout)


@pytest.mark.parametrize(
    ("case", "flags", "to", "layout"),
    [
        ("torch_tp2_gpt2_adam", ADAM, "megatron", Layout(pp=2)),
        ("torch_vpp2_distopt", DISTRIBUTED, "megatron", Layout(tp=2, pp=2)),
        ("dist_ep2_optim_buckets", DISTRIBUTED, "megatron", Layout(pp=2, ep=2)),
        ("torch_tp2_pp2_distopt_tied", DISTRIBUTED, "megatron-dist", Layout(dp=2)),
        ("torch_pp2_adam_groups", ADAM, "megatron", Layout(tp=2)),
        ("torch_vpp2_adam", ADAM, "megatron-dist", Layout(tp=2)),
        ("torch021_tp2_distopt", DISTRIBUTED, "megatron", Layout(pp=2)),
        ("dist021_shared_gate_buckets", DISTRIBUTED, "megatron", Layout(dp=2)),
        ("dist021_buckets_remainders", DISTRIBUTED, "megatron-dist", Layout()),
        ("dist021_tp2_without_args", DISTRIBUTED, "megatron-dist", Layout(pp=2)),
    ],
)
def test_the_optimizer_resumes_with_its_state(reshard, cases, megatron, case, flags, to, layout):
    name = f"megatron/{case}"
    run = convert(reshard, cases.input(name), to, layout, "--like", cases.input(SAVE_OF_JOB))
    loaded = load_with_equal_logits(megatron, cases, name, run, layout, flags)
    for part in ("master", "optimizer"):
        got = {key: torch.from_numpy(array) for key, array in loaded[part].items()}
        want = {as_local(key): tensor for key, tensor in cases.expected(name, part).items()}
        assert_same_tensors(without_padding(got), without_padding(want))
    assert (loaded["iteration"], loaded["steps"], loaded["steps_after_one_more"]) == (2, {2}, {3})
    # The scheduler counts the same samples, and saves its count apart.
    assert loaded["consumed_samples"] == loaded["scheduled_samples"] >= 8


def test_names_that_megatron_would_pass_over_fail_the_check(reshard, cases, megatron):
    name = "megatron/torch_tp1_llama"
    run = convert(reshard, cases.input(name), "megatron", Layout(), "--names", "te")
    with pytest.raises(Exception, match=r"did not load.*input_layernorm"):
        load_with_equal_logits(megatron, cases, name, run, Layout())
