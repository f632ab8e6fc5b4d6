"""A durable job reads and writes past the page cache, and gives the bytes of any other job."""

import errno
import os
import zipfile
from pathlib import Path

import pytest
import torch

from checks import REPOSITORY, assert_same_tensors, read_tensors, snapshot


@pytest.fixture
def weights():
    """They have odd sizes, so that windows cut elements, and the file is not in the page cache."""
    torch.manual_seed(0)
    saved = {f"w{i}": torch.randn(701 + i, 1021, dtype=torch.float64) for i in range(3)}
    saved |= {f"b{i}": torch.randint(100, (9 + i,), dtype=torch.uint8) for i in range(30)}
    with open("in.pt", "wb") as file:
        torch.save(saved, file)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return saved


@pytest.mark.parametrize("job", ["merge", "merge --format torch", "convert --to dcp --dp 2"])
def test_a_durable_job_gives_the_bytes_of_one_without_a_sync(reshard, weights, job):
    reshard(*job.split(), "in.pt", "durable", "--verify")
    reshard(*job.split(), "in.pt", "unsynced", "--no-sync")
    assert snapshot("durable") == snapshot("unsynced")
    assert_same_tensors(reshard.merged("durable"), weights)
    for path in Path("durable").glob("*.bin"):
        assert zipfile.ZipFile(path).testzip() is None


@pytest.mark.parametrize(
    ("calls", "at", "fault"),
    [("pwrite", "1", errno.EINVAL), ("pwrite", "1+", "short"), ("pread", "1+", "short")],
)
def test_what_direct_io_refuses_or_leaves_goes_the_usual_way(reshard, weights, calls, at, fault):
    settings = {"FAULT_CALLS": calls, "FAULT_AT": at, "FAULT": str(fault), "FAULT_MARK": "struck"}
    settings["LD_PRELOAD"] = str(REPOSITORY / "build" / "libfaults.so")
    reshard("merge", "in.pt", "out", "--threads", 1, env=os.environ | settings)
    assert Path("struck").exists()
    assert_same_tensors(read_tensors("out"), weights)


def test_a_full_disk_is_an_error_in_a_direct_write_too(reshard, weights):
    settings = {"FAULT_CALLS": "pwrite", "FAULT_AT": "2", "FAULT": str(errno.ENOSPC)}
    settings["LD_PRELOAD"] = str(REPOSITORY / "build" / "libfaults.so")
    done = reshard.run("merge", "in.pt", "out", env=os.environ | settings)
    assert done.returncode == 2 and "No space" in done.stderr
    assert not Path("out").exists()
