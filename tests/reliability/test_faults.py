"""Each system call of a small job fails in turn. faults.cc makes them."""

import errno
import itertools
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from checks import REPOSITORY, TIMEOUT_S, names_in, snapshot
from command.inputs import save_dcp

LIBRARY = REPOSITORY / "build" / "libfaults.so"
EVERY_CALL = "open close pread pwrite fallocate fsync flock mkdir rename remove unlinkat"
CHANGING_CALLS = "open pwrite mkdir rename remove unlinkat"
JOBS = {
    "one-file": ["merge", "in", "out"],
    "shards": ["merge", "in", "out", "--format", "torch", "--max-shard-size", 300],
    "folders": ["convert", "in", "out", "--to", "fsdp", "--dp", 2],
}


def save_input(folder, seed):
    generator = torch.Generator().manual_seed(seed)
    save_dcp({name: torch.randn(8, 8, generator=generator) for name in "ab"}, folder)


def visible(files):
    return {name: data for name, data in files.items() if not name.startswith(".reshard-")}


class Trial:
    """A job that replaces an earlier output, or that has none."""

    def __init__(self, reshard, job, replaces):
        self.reshard = reshard
        self.args = [*JOBS[job], "--sync", "--threads", 1, *(["--force"] if replaces else [])]
        Path("earlier").mkdir()
        if replaces:
            save_input("in", seed=1)
            reshard(*self.args)
            Path("out").rename("earlier")
            shutil.rmtree("in")
        save_input("in", seed=2)
        reshard(*self.args)
        self.input, self.old, self.new = map(snapshot, ("in", "earlier", "out"))

    def run(self, calls, at, fault, *more, **settings):
        """The result, or None if the job made too few calls."""
        shutil.rmtree("out", ignore_errors=True)
        if self.old:
            shutil.copytree("earlier", "out")
        Path("struck").unlink(missing_ok=True)
        settings |= {"FAULT_CALLS": calls, "FAULT_AT": str(at), "FAULT": str(fault)}
        settings |= {"FAULT_MARK": "struck", "LD_PRELOAD": str(LIBRARY)}
        result = self.reshard.run(*self.args, *more, env=os.environ | settings)
        return result if Path("struck").exists() else None

    def trace(self, *more):
        """Runs the job on `out` as it is. Returns each sync and rename as a call and a path."""
        settings = {"FAULT_TRACE": "trace", "LD_PRELOAD": str(LIBRARY)}
        self.reshard(*self.args, *more, env=os.environ | settings)
        lines = [line.split(" ", 1) for line in Path("trace").read_text().splitlines()]
        return [(call, Path(path)) for call, path in lines]

    def each(self, calls, fault, suffix="", **settings):
        for at in itertools.count(1):
            result = self.run(calls, f"{at}{suffix}", fault, **settings)
            if result is None:
                assert at > 1, "no fault struck"
                return
            yield result


@pytest.fixture(params=itertools.product(JOBS, [False, True]), ids=lambda p: f"{p[0]}-{p[1]}")
def trial(request, reshard):
    trial = Trial(reshard, *request.param)
    yield trial
    if "changes" not in request.node.name:
        assert snapshot("in") == trial.input


def is_one_replaced_file(trial):
    """It takes one rename, which cannot be undone."""
    return len(trial.old) == 1


@pytest.mark.parametrize(
    ("calls", "fault", "suffix"),
    [(EVERY_CALL, errno.EIO, ""), ("pwrite fallocate mkdir", errno.ENOSPC, "+")],
    ids=["one-error", "full-disk"],
)
def test_a_failure_leaves_the_earlier_output_and_success_the_new_one(trial, calls, fault, suffix):
    failures = 0
    for result in trial.each(calls, fault, suffix):
        if result.returncode == 0:
            assert visible(snapshot("out")) == trial.new
            continue
        failures += 1
        assert (result.returncode, os.strerror(fault) in result.stderr) == (2, True), result.stderr
        allowed = [trial.old, trial.new] if is_one_replaced_file(trial) else [trial.old]
        assert snapshot("out") in allowed, result.stderr
    assert failures > 3


@pytest.mark.parametrize("call", ["pread", "pwrite", "fsync", "rename", "fallocate"])
def test_no_failure_of_these_calls_passes_for_success(trial, call):
    assert {result.returncode for result in trial.each(call, errno.EIO)} == {2}


@pytest.mark.parametrize(
    ("calls", "fault"),
    [
        ("open pread pwrite fallocate fsync flock mkdir rename", errno.EINTR),
        ("pread pwrite", "short"),
    ],
    ids=["interrupted", "short"],
)
def test_interrupted_and_short_calls_change_nothing(trial, calls, fault):
    for result in trial.each(calls, fault):
        assert result.returncode == 0, result.stderr
        assert snapshot("out") == trial.new


@pytest.mark.parametrize("fault", [errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_file_system_may_lack_fallocate_locks_and_fsync(trial, fault):
    result = trial.run("fallocate flock fsync", "1+", fault)
    assert result.returncode == 0, result.stderr
    assert snapshot("out") == trial.new


def test_after_a_kill_nothing_is_mixed_and_the_next_job_sets_it_right(trial, reshard):
    for number, _ in enumerate(trial.each(CHANGING_CALLS, "kill")):
        left = visible(snapshot("out"))
        if left not in (trial.old, trial.new):
            assert left.items() < trial.old.items() or left.items() < trial.new.items()
            assert not [name for name in left if name.endswith((".index.json", ".metadata"))]
            assert reshard.run("verify", "out").returncode != 0
            # Any job that is aimed there puts the earlier output back, even one that is refused.
            reshard.run("convert", "in", "out", "--to", "dcp", "--verify", "--dtype", "bf16")
            assert not trial.old or visible(snapshot("out")) == trial.old
            if not trial.old:
                shutil.rmtree("out")
        again = ["--force"] if left == trial.new and not trial.old else []
        reshard(*trial.args, *again, *(["--resume"] if number % 2 else []))
        assert snapshot("out") == trial.new


@pytest.mark.parametrize(
    "command",
    ["truncate -s 700 in/__0_0.distcp", "cat other/__0_0.distcp > in/__0_0.distcp"],
    ids=["shrinks", "rewritten"],
)
def test_an_input_that_changes_gives_an_error_or_one_whole_model(trial, reshard, command):
    save_input("other", seed=3)
    shutil.copytree("in", "original")
    reshard(trial.args[0], "other", "from_other", *trial.args[3:])
    for result in trial.each("pread", "run", FAULT_COMMAND=command):
        if result.returncode == 0:
            assert snapshot("out") in (trial.new, snapshot("from_other"))
        else:
            assert (result.returncode, "in/" in result.stderr) == (2, True), result.stderr
            assert snapshot("out") == trial.old
        shutil.copytree("original", "in", dirs_exist_ok=True)


@pytest.mark.parametrize("force", [[], ["--force"]], ids=str)
def test_a_second_job_at_any_moment_leaves_one_whole_output(reshard, force):
    trial = Trial(reshard, "shards", replaces=False)
    trial.args += force
    save_input("other", seed=3)
    rival = reshard.command_line("merge", "other", "out", *force)
    reshard("merge", "other", "from_other")
    # It gets a head start, but must not wait for a job that waits for it.
    command = f"({shlex.join(rival)}; echo $? > status) >/dev/null 2>&1 & sleep 0.03"
    outcomes = set()
    for result in trial.each("mkdir rename flock", "run", FAULT_COMMAND=command):
        subprocess.run("until [ -s status ]; do sleep 0.01; done", shell=True, timeout=TIMEOUT_S)
        statuses = result.returncode, int(Path("status").read_text())
        Path("status").unlink()
        assert sorted(statuses) == ([0, 0] if force else [0, 2]), result.stderr
        # transformers prefers safetensors, so --force lets the other kind stay behind them.
        theirs = snapshot("from_other")
        assert snapshot("out") in [trial.new, theirs, *([trial.new | theirs] if force else [])]
        outcomes.add(tuple(names_in("out")))
    assert len(outcomes) > 1


@pytest.mark.parametrize("job", ["shards", "folders"])
def test_resume_keeps_the_finished_files_and_mends_the_rest(reshard, job):
    trial = Trial(reshard, job, replaces=False)
    files = sum(data is not None for data in trial.new.values())
    kept = []
    for _ in trial.each("pwrite", "kill"):
        staged = {path.stat().st_ino for path in Path("out").rglob("*.partial")}
        kept.append(reshard.json(*trial.args, "--resume")["kept_files"])
        assert snapshot("out") == trial.new
        assert staged <= {path.stat().st_ino for path in Path("out").rglob("*")}
    assert set(kept) == set(range(files + 1))


def test_the_journal_is_on_the_disk_before_the_earlier_output_is_touched(reshard):
    calls = Trial(reshard, "shards", replaces=True).trace()
    before = itertools.takewhile(lambda call: "displaced" not in call[1].parts, calls)
    synced = [path for call, path in before if call == "fsync"]
    (journal,) = (path for path in synced if path.name == "commit")
    assert {journal.parent, journal.parent / "whole"} <= set(synced)


@pytest.mark.parametrize("was_killed", [False, True])
def test_resume_syncs_the_names_that_the_job_before_it_made(reshard, was_killed):
    trial = Trial(reshard, "folders", replaces=False)
    if was_killed:
        assert trial.run("rename", 2, "kill").returncode < 0
    synced = {path for call, path in trial.trace("--resume") if call == "fsync"}
    assert {Path("out", name).resolve().parent for name in trial.new} | {Path.cwd()} <= synced


def test_resume_trusts_nothing_that_it_finds(reshard):
    trial = Trial(reshard, "shards", replaces=False)
    # The first rename only tries out the file system.
    trial.run("rename", 2, "kill")
    first, second, index = sorted(Path("out").rglob("*.partial"))
    first.write_bytes(first.read_bytes()[::-1])
    Path("precious").write_bytes(bytes(index.stat().st_size))
    index.unlink()
    os.link("precious", index)
    assert second.exists()
    assert reshard.json(*trial.args, "--resume")["kept_files"] == 1
    assert snapshot("out") == trial.new
    assert not any(Path("precious").read_bytes())

    trial.run("rename", 2, "kill")
    shutil.rmtree("in")
    save_input("in", seed=4)
    reshard(*trial.args, "--resume")
    reshard("diff", "in", "out")


def test_with_resume_a_failed_job_leaves_its_files_for_the_next(reshard):
    trial = Trial(reshard, "shards", replaces=False)
    assert trial.run("fsync", 1, errno.EIO, "--resume").returncode == 2
    assert not visible(snapshot("out"))
    assert reshard.json(*trial.args, "--resume")["kept_files"] == len(trial.new)


@pytest.mark.parametrize("job", JOBS)
def test_verify_catches_a_disk_that_loses_writes(reshard, job):
    trial = Trial(reshard, job, replaces=True)
    damage = "for f in $(find out -name '*.partial'); do printf xxxx 1<>$f; done"
    result = trial.run("fsync", 1, "run", "--verify", FAULT_COMMAND=damage)
    assert (result.returncode, "read back" in result.stderr) == (2, True), result.stderr
    assert snapshot("out") == trial.old


def test_verify_reports_a_read_error_and_goes_on(reshard):
    trial = Trial(reshard, "one-file", replaces=False)
    trial.args = ["verify", "in", "--threads", 1]
    results = list(trial.each("pread", errno.EIO))
    assert {result.returncode for result in results} == {1}
    assert all("unreadable: in/" in result.stdout for result in results)
