"""The merge functions, on two 16x16 Linear layers that FSDP saved as SHARDED."""

import argparse
import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import accelerate.commands.merge
import pytest
import torch
import torch.distributed as dist
from accelerate.commands.utils import CustomArgumentParser

from checks import TIMEOUT_S, assert_same_tensors, names_in, read_file
from compat.jobs import OURS, THEIRS, Job, Outcomes
from recipes.answers import live_weights
from recipes.models import Tiny
from reshard import ReshardError

FORMS = [("model.safetensors", []), ("pytorch_model.bin", ["--unsafe_serialization"])]
INNER = "pytorch_model_fsdp_0"


def merge_on_every_rank():
    for version in (1, 2):
        job = Job(version, "SHARDED", Tiny).trained()
        job.save_model(OURS, f"../fsdp{version}")
        want = live_weights(job.model)
        if dist.get_rank() == 0:
            torch.save(want, f"../fsdp{version}.pt")
        for name, flags in FORMS:
            out = f"out{version}-{name}"
            assert OURS.merge_fsdp_weights(f"../fsdp{version}/{INNER}", out, not flags) is None
            assert names_in(out) == [name]
            assert_same_tensors(read_file(f"{out}/{name}"), want)


def remove_on_every_rank():
    job = Job(1, "SHARDED", Tiny)
    job.save_model(THEIRS, "save")
    OURS.merge_fsdp_weights(f"save/{INNER}", "out", remove_checkpoint_dir=True)
    assert names_in("save") == []
    assert_same_tensors(read_file("out/model.safetensors"), live_weights(job.model))


def fail_on_every_rank():
    for side in (THEIRS, OURS):
        with pytest.raises(ValueError, match="absent"):
            side.merge_fsdp_weights("absent", "out")
    Job(2, "SHARDED", Tiny).save_model(OURS, "save")
    if dist.get_rank() == 0:
        os.remove(f"save/{INNER}/__1_0.distcp")
    with pytest.raises(ReshardError, match=r"__1_0\.distcp"):
        OURS.merge_fsdp_weights(f"save/{INNER}", "out", remove_checkpoint_dir=True)
    assert Path("save", INNER).exists() and not Path("out").exists()


SCENARIOS = {
    one.__name__: one for one in (merge_on_every_rank, remove_on_every_rank, fail_on_every_rank)
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def outcomes(root):
    return Outcomes(SCENARIOS, 2, root)


@pytest.fixture(params=["fsdp1", "fsdp2"])
def saved(request, root, outcomes):
    """The sharded folder, and the live weights."""
    return root / request.param / INNER, torch.load(root / f"{request.param}.pt")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_function(outcomes, scenario):
    outcomes.check(scenario)


@pytest.mark.parametrize(("name", "flags"), FORMS)
def test_merge_command_gives_the_live_weights(saved, tmp_path, name, flags):
    folder, want = saved
    args = OURS.merge_command_parser().parse_args([str(folder), str(tmp_path), *flags])
    assert OURS.merge_command(args) is None
    assert names_in(tmp_path) == [name]
    assert_same_tensors(read_file(tmp_path / name), want)


@pytest.mark.parametrize(("name", "flags"), FORMS)
def test_the_native_command_gives_the_live_weights(reshard, saved, name, flags):
    folder, want = saved
    reshard("merge-weights", folder, "out", *flags)
    assert_same_tensors(read_file(f"out/{name}"), want)


@pytest.mark.parametrize("parser_class", [argparse.ArgumentParser, CustomArgumentParser])
@pytest.mark.parametrize("flag", ["--remove_checkpoint_dir", "--remove-checkpoint-dir"])
def test_it_serves_as_a_subcommand(saved, tmp_path, parser_class, flag):
    folder, want = saved
    copy = shutil.copytree(folder, tmp_path / "copy")
    parser = parser_class()
    OURS.merge_command_parser(parser.add_subparsers())
    args = parser.parse_args(["merge-weights", str(copy), str(tmp_path), flag])
    args.func(args)
    assert names_in(tmp_path) == ["model.safetensors"]
    assert_same_tensors(read_file(tmp_path / "model.safetensors"), want)


@pytest.mark.parametrize(
    "flags", [[], ["--unsafe-serialization"], ["--unsafe_serialization", "--remove_checkpoint_dir"]]
)
def test_the_parser_gives_what_accelerates_gives(flags):
    theirs = vars(accelerate.commands.merge.merge_command_parser().parse_args(["a", "b", *flags]))
    del theirs["nondefault"]
    assert vars(OURS.merge_command_parser().parse_args(["a", "b", *flags])) == theirs


def test_merging_imports_neither_torch_nor_accelerate(saved, tmp_path):
    folder, want = saved
    script = (
        "import sys; from reshard.compat.accelerate import merge_fsdp_weights;"
        "merge_fsdp_weights(*sys.argv[1:]); assert not {'torch', 'accelerate'} & set(sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, folder, tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=TIMEOUT_S)
    assert_same_tensors(read_file(tmp_path / "model.safetensors"), want)


@pytest.mark.parametrize("name", OURS.__all__)
def test_the_signature_is_accelerates(name):
    def parameters(module):
        signature = inspect.signature(getattr(module, name))
        return [(one.name, one.kind, one.default) for one in signature.parameters.values()]

    theirs = accelerate.commands.merge if "command" in name else THEIRS
    assert parameters(OURS) == parameters(theirs)
