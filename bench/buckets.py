"""Measures jobs from bucket to bucket, against s5cmd and with a delay on each request."""

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench import inputs, minio
from bench.jobs import NO_SYNC
from bench.measure import Command, Run, Series, run_once, size_below, touch_free_memory
from bench.relay import Relay

NAME = "buckets"
DELAY_SECONDS = 0.02
MAX_SLOWDOWN = 1.5
MAX_PEAK_BYTES = 512 * 2**20
_MOST_RUNS = 3
_S5CMD = minio.PROGRAMS / "s5cmd"
_VERBS = {"merge": ["merge"], "convert --dp 3": ["convert", "--dp", "3"]}


@dataclass(frozen=True)
class Row:
    title: str
    direct: Series
    by_s5cmd: Series
    #: Both of these go through the relay.
    undelayed: Series
    delayed: Series
    reads: int
    most_reads: int

    @property
    def ratio(self) -> float:
        return self.direct.median_seconds / self.by_s5cmd.median_seconds

    @property
    def slowdown(self) -> float:
        return self.delayed.median_seconds / self.undelayed.median_seconds

    @property
    def peak_bytes(self) -> int:
        return max(one.peak_bytes or 0 for one in (self.direct, self.undelayed, self.delayed))

    @property
    def is_met(self) -> bool:
        is_fast = self.ratio < 1 and self.slowdown <= MAX_SLOWDOWN
        return is_fast and self.reads <= self.most_reads and self.peak_bytes <= MAX_PEAK_BYTES


class _Bench:
    def __init__(self, reshard: Path, work: Path, endpoint: str) -> None:
        self._reshard, self._work, self._endpoint = reshard, work, endpoint
        self._relay = Relay(endpoint)
        self.s5cmd("mb", "s3://bench")

    def s5cmd(self, *words: str) -> Run:
        return self._run([_S5CMD, "--endpoint-url", self._endpoint, *words], self._endpoint)

    def rows_for(self, folder: Path, ranks: int, runs: int) -> list[Row]:
        self.s5cmd("cp", f"{folder}/", "s3://bench/in/")
        size_bytes = size_below(folder)
        most_reads = 3 * math.ceil(size_bytes / 2**23) + 4 * len(os.listdir(folder))
        copies = Series.of([self._copy(size_bytes) for _ in range(runs)])
        rows = []
        for title, verb in _VERBS.items():
            rounds = [self._round(verb, size_bytes) for _ in range(runs)]
            direct, undelayed, delayed = (Series.of(column) for column in zip(*rounds, strict=True))
            reads = sum(
                line.startswith(("GET /bench/in/", "HEAD")) for line in self._relay.requests
            )
            title = f"`{title}`, from {ranks} ranks"
            rows.append(Row(title, direct, copies, undelayed, delayed, reads, most_reads))
        self.s5cmd("rm", "s3://bench/in/*")
        return rows

    def large_job(self, folder: Path) -> Run:
        self._run([self._reshard, "convert", folder, "s3://bench/in"], self._endpoint)
        return self._run(
            [self._reshard, "merge", "s3://bench/in", "s3://bench/out"], self._endpoint
        )

    def _run(self, command: Command, endpoint: str) -> Run:
        settings = [f"{name}={value}" for name, value in minio.environment(endpoint).items()]
        return run_once(["env", *settings, *command])

    def _copy(self, size_bytes: int) -> Run:
        folder = self._work / "out"
        touch_free_memory(2 * size_bytes)
        down = self.s5cmd("cp", "s3://bench/in/*", f"{folder}/")
        up = self.s5cmd("cp", f"{folder}/", "s3://bench/out/")
        shutil.rmtree(folder)
        self.s5cmd("rm", "s3://bench/out/*")
        return Run(down.seconds + up.seconds, max(down.peak_bytes, up.peak_bytes))

    def _round(self, verb: Sequence[str], size_bytes: int) -> list[Run]:
        paths = ["s3://bench/in", "s3://bench/out"]
        relayed = self._relay.endpoint
        runs = []
        for endpoint, delay in ((self._endpoint, 0), (relayed, 0), (relayed, DELAY_SECONDS)):
            self._relay.delay_seconds = delay
            self._relay.requests.clear()
            touch_free_memory(size_bytes)
            runs.append(self._run([self._reshard, *verb, *paths], endpoint))
            if delay:
                self._run([self._reshard, "diff", *paths], self._endpoint)
            self.s5cmd("rm", "s3://bench/out/*")
        return runs


def measure(reshard: Path, work: Path, runs: int, is_small: bool) -> tuple[list[Row], Run | None]:
    """The rows, and the run at ten times the size."""
    four = inputs.cached(inputs.ROWS.small() if is_small else inputs.ROWS, work)
    many, objects = work / "other-layout", work / "objects"
    runs = min(runs, _MOST_RUNS)
    try:
        run_once([reshard, "convert", four, many, "--dp", "64", NO_SYNC])
        with minio.server(objects) as endpoint:
            bench = _Bench(reshard, work, endpoint)
            rows = bench.rows_for(four, 4, runs) + bench.rows_for(many, 64, runs)
        if is_small:
            return rows, None
        shutil.rmtree(objects)
        # The large input is nearly all zeros, so a server that compresses needs little disk for it.
        with minio.server(objects, compresses=True) as endpoint:
            bench = _Bench(reshard, work, endpoint)
            return rows, bench.large_job(inputs.cached(inputs.TENFOLD, work))
    finally:
        for folder in (many, objects):
            shutil.rmtree(folder, ignore_errors=True)
