"""Runs one job and judges it against its targets."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from bench import inputs
from bench.jobs import MAX_PEAK_BYTES, Job
from bench.measure import Series, alternate, run_once


@dataclass(frozen=True)
class Result:
    job: Job
    reshard: Series
    baseline: Series | None = None

    @property
    def ratio(self) -> float:
        assert self.baseline, "only a job with a speed target has a ratio"
        return self.reshard.median_seconds / self.baseline.median_seconds

    @property
    def missed_targets(self) -> list[str]:
        missed = []
        if self.job.speed and self.ratio > self.job.speed.max_ratio:
            missed.append("speed")
        if self.reshard.peak_bytes > MAX_PEAK_BYTES:
            missed.append("memory")
        return missed


def _option(flag: str, value: str | None) -> list[str]:
    return [flag, value] if value else []


def _measure(job: Job, reshard: Path, checkpoint: Path, out: Path, runs: int) -> Result:
    folders = [str(checkpoint), str(out)]
    cast = _option("--dtype", job.dtype)
    merge = [str(reshard), "merge", *folders, "--quiet", *cast, *_option("--format", job.format)]
    if not job.speed:
        return Result(job, Series([run_once(merge)]))

    baseline = job.speed.baseline
    contenders = [merge, [*baseline.command, *folders]]
    runs = min(runs, baseline.max_runs or runs)
    ours, theirs = alternate(contenders, out, runs)

    run_once(merge)
    subprocess.run([sys.executable, "-m", "bench.check_output", *folders, *cast], check=True)
    return Result(job, ours, theirs)


def run_job(job: Job, reshard: Path, work: Path, runs: int) -> Result:
    checkpoint = inputs.cached(job.input, work)
    out = work / "out"
    shutil.rmtree(out, ignore_errors=True)
    inputs.require_free_space(work, job.input.size_bytes)
    try:
        return _measure(job, reshard, checkpoint, out, runs)
    finally:
        shutil.rmtree(out, ignore_errors=True)
