"""The guides' commands, and the same jobs shared among ranks."""

import subprocess
import sys

import pytest

from arithmetic.models import WIDE, adapted, build
from checks import REPOSITORY, TIMEOUT_S, assert_same_tensors, read_tensors
from convert.folders import load_model
from guides import follow_guide

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_the_guides_run(reshard, executable):
    for seed, name in enumerate(
        ["base-model", "model", "run/checkpoint-400", "run/checkpoint-500"]
    ):
        build(seed=seed, **WIDE).save_pretrained(name)
    adapted(build(**WIDE), target_modules="all-linear").save_pretrained("adapter")
    for title in [
        "LoRA, merged into its base",
        "The mean of the last checkpoints",
        "To FP8 and back",
    ]:
        follow_guide(title, executable)
    for folder in ["merged", "mean", "model-fp8"]:
        load_model(folder)
    reshard("diff", "model-fp8", "start", "--dtype", "bf16")


@pytest.mark.parametrize(
    ("paths", "options"),
    [
        (["convert", "adapter"], ["--merge-adapter", "--like", "a", "--quantize", "fp8"]),
        (["average", "a", "b"], ["--weights", "1,2"]),
    ],
)
def test_ranks_write_the_bits_of_one_process(reshard, monkeypatch, paths, options):
    for seed, name in enumerate("ab"):
        build(seed=seed, **WIDE).save_pretrained(name)
    adapted(build(**WIDE), target_modules="all-linear").save_pretrained("adapter")
    options = [*options, "--max-shard-size", "100KB", "--verify"]
    reshard(*paths, "alone", *options)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "python"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "-m", "reshard", *paths, "together", *options]
    subprocess.run(command, check=True, timeout=TIMEOUT_S)
    assert_same_tensors(read_tensors("together"), read_tensors("alone"))
