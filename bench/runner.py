"""Runs one job and judges it against its targets."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from bench import inputs
from bench.jobs import MAX_PEAK_BYTES, Job, LiveJob
from bench.measure import Series, alternate, run_once


@dataclass(frozen=True)
class Comparison:
    label: str
    baseline: Series
    max_ratio: float
    goal_ratio: float | None = None


@dataclass(frozen=True)
class Result:
    job: Job | LiveJob
    reshard: Series
    comparison: Comparison | None = None

    @property
    def ratio(self) -> float:
        assert self.comparison, "only a job with a speed target has a ratio"
        return self.reshard.median_seconds / self.comparison.baseline.median_seconds

    @property
    def missed_targets(self) -> list[str]:
        missed = []
        if self.comparison and self.ratio > self.comparison.max_ratio:
            missed.append("speed")
        if (self.reshard.peak_bytes or 0) > MAX_PEAK_BYTES:
            missed.append("memory")
        return missed


def _option(flag: str, value: str | None) -> list[str]:
    return [flag, value] if value else []


def _measure(job: Job, reshard: Path, checkpoint: Path, out: Path, runs: int) -> Result:
    folders = [str(checkpoint), str(out)]
    if job.dp:
        verb, checker, checked = (
            ["convert", "--to", "dcp"],
            "check_converted",
            ["--dp", str(job.dp)],
        )
    else:
        verb, checker = ["merge", *_option("--format", job.format)], "check_output"
        checked = _option("--dtype", job.dtype)
    command = [str(reshard), *verb, *folders, "--quiet", *checked]
    if not job.speed:
        return Result(job, Series.of([run_once(command)]))

    baseline = job.speed.baseline
    contenders = [command, [*baseline.command, *folders]]
    runs = min(runs, baseline.max_runs or runs)
    ours, theirs = alternate(contenders, out, runs)

    run_once(command)
    subprocess.run([sys.executable, "-m", f"bench.{checker}", *folders, *checked], check=True)
    return Result(job, ours, Comparison(baseline.label, theirs, job.speed.max_ratio))


def _measure_live(job: LiveJob, checkpoint: Path, out: Path, runs: int) -> Result:
    arguments = [job.call, job.input.name, str(checkpoint), str(out)]
    options = [f"--runs={min(runs, job.max_runs)}", *(["--sync"] if job.sync_files else [])]
    printed = subprocess.check_output(
        [sys.executable, "-m", "bench.time_ranks", *arguments, *options], text=True
    )
    ours, theirs = map(Series, zip(*json.loads(printed.splitlines()[-1]), strict=True))
    return Result(job, ours, Comparison(job.baseline_label, theirs, job.max_ratio, job.goal_ratio))


def run_job(job: Job | LiveJob, reshard: Path, work: Path, runs: int) -> Result:
    checkpoint = inputs.cached(job.input, work)
    out = work / "out"
    shutil.rmtree(out, ignore_errors=True)
    inputs.require_free_space(work, job.input.size_bytes)
    try:
        if isinstance(job, LiveJob):
            return _measure_live(job, checkpoint, out, runs)
        return _measure(job, reshard, checkpoint, out, runs)
    finally:
        shutil.rmtree(out, ignore_errors=True)
