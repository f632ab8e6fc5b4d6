"""A checkpoint whose files lie on the disks of several nodes."""

import os
import re
import shutil
from pathlib import Path

import pytest

import reshard as api
from checks import REPOSITORY, assert_same_tensors
from recipes.ranks import launch
from stores import node_jobs
from stores.real_bucket import files_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LLAMA = REPOSITORY / "examples/llama-fsdp/checkpoint-3"


def spread(folder, nodes, name="run"):
    """Gives each rank's files to one node, and all others to the first."""
    for file, data in files_in(folder).items():
        rank = re.search(r"(?:^__|rank_|rng_state_)(\d+)", Path(file).name)
        path = Path(f"node{int(rank[1]) % nodes if rank else 0}", name, file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return [Path(f"node{node}", name) for node in range(nodes)]


def test_several_folders_are_one_checkpoint(reshard):
    first, second = spread(LLAMA, 2)
    shutil.copy(first / "optimizer_0/.metadata", second / "optimizer_0")
    (second / "config.json").write_text("{}")
    reshard.refuses("merge", first, "out", saying=["__1_0.distcp", "--with"])
    reshard("convert", LLAMA, "whole", "--dp", 3)
    reshard("convert", first, "out", "--dp", 3, "--with", second, "--verify")
    assert files_in("out") == files_in("whole")
    reshard("verify", first, "--with", second)
    reshard("diff", LLAMA, first, "--with-b", second)
    assert len(api.open(first, with_folders=[second]).optimizer) == 60
    reshard.refuses("convert", first, second, "--with", second, "--force", saying=["never changed"])
    reshard.refuses("inspect", first, "--with", "absent", saying=["absent", "--with"])


def test_zero_ranks_in_folders_and_in_a_bucket(reshard, cases, mock):
    case = "deepspeed/zero2-dp4-bf16"
    first, second, third = spread(cases.input(case), 3)
    mock.put_folder(third, "/bucket/third")
    merged = reshard.merged(
        first, "--with", second, "--with", "s3://bucket/third", "--part", "master"
    )
    assert_same_tensors(merged, cases.expected(case, "master"))


def test_files_of_different_saves_are_refused(reshard):
    first, second = spread(LLAMA, 2)
    copy = Path(shutil.copy(first / "optimizer_0/__0_0.distcp", second / "optimizer_0"))
    data = bytearray(copy.read_bytes())
    data[len(data) // 2] ^= 1
    for spoiled in (data, data + b"x"):
        copy.write_bytes(spoiled)
        reshard.refuses("convert", first, "out", "--with", second, saying=[str(copy), "differs"])
    copy.unlink()
    later = second.rename(second.with_name("checkpoint-4"))
    reshard.refuses("merge", first, "out", "--with", later, saying=["step 3", "step 4"])
    inner, saying = "pytorch_model_fsdp_0", ["step 3", "step 4"]
    reshard.refuses("merge", first / inner, "out", "--with", later / inner, saying=saying)
    later.rename(second)
    (second / "trainer_state.json").write_text('{"global_step": 4}')
    reshard.refuses("merge", first.parent, "out", "--with", second.parent, saying=saying)


def test_ranks_that_share_no_disk_share_a_job(bucket, tmp_path):
    api.convert(LLAMA, "three", dp=3)
    api.convert("three", "whole", dp=5)
    spread("three", 3)
    launch(
        node_jobs.convert_on_own_node,
        3,
        folder=tmp_path,
        environment={name: value for name, value in os.environ.items() if name.startswith("AWS_")},
        outputs=[tmp_path / "out", bucket.url("out")],
    )
    assert files_in("out") == bucket.below("out") == files_in("whole")
