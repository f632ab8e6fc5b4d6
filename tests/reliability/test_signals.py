"""Signals at random moments, and places that a job cannot change."""

import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import torch

from checks import TIMEOUT_S, names_in
from command.inputs import SHARDED, save_dcp


def contents(folder):
    files = (path for path in Path(folder).glob("[!.]*"))
    return {path.name: hash(path.read_bytes()) for path in files}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_at_any_moment_leaves_no_half_output(reshard, number):
    save_dcp({f"w{i}": torch.randn(1 << 19) for i in range(12)}, "in")
    args = ["merge", "in", "out", "--max-shard-size", "7MB", "--force", "--quiet"]
    reshard(*args, "--dtype", "bf16")
    Path("out").rename("earlier")
    start = time.monotonic()
    reshard(*args, "--sync")
    seconds = time.monotonic() - start
    before, old, new = map(contents, ("in", "earlier", "out"))
    moments = random.Random(number)
    for _ in range(12):
        shutil.rmtree("out")
        shutil.copytree("earlier", "out")
        with subprocess.Popen(reshard.command_line(*args), stderr=subprocess.DEVNULL) as process:
            time.sleep(moments.uniform(0, seconds))
            process.send_signal(number)
            process.wait(TIMEOUT_S)
        left = contents("out")
        assert process.returncode != 0 or left == new
        if number == signal.SIGKILL:
            assert left in (old, new) or "model.safetensors.index.json" not in left
        else:
            assert left in (old, new)
            assert names_in("out") == sorted(left)
        reshard(*args, "--resume")
        assert (contents("out"), names_in("out")) == (new, sorted(new))
    assert contents("in") == before


@pytest.fixture
def open_folder(reshard, monkeypatch):
    """Moves to a folder that any user can reach, as pytest's own are not."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.chdir(folder)
        yield


def test_only_the_output_folder_has_to_be_writable(reshard, cases, open_folder):
    """As for a mount point, whose parent takes no staging folder and which cannot be renamed."""
    cases.copy(SHARDED, "in")
    shutil.copy(reshard.executable, "reshard")
    Path("out").mkdir()
    for path in [Path("."), *Path(".").rglob("*")]:
        path.chmod(0o777 if path.name == "out" else 0o555)
    # No permission binds root.
    user = {"user": 65534, "group": 65534} if os.geteuid() == 0 else {}
    try:
        for args in (["convert", "in", "out", "--dp", "3", "--force"],) * 2 + (["verify", "in"],):
            done = subprocess.run(["./reshard", *args], capture_output=True, text=True, **user)
            assert done.returncode == 0, done.stderr
    finally:
        for path in [Path("."), *Path(".").rglob("*")]:
            path.chmod(0o755)
    reshard("diff", "in", "out")
