"""Wall time, peak memory and bytes read of commands."""

import mmap
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BenchError

Command = Sequence[str | Path]

_MADV_POPULATE_WRITE = 23


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Series:
    """The timed runs of one command."""

    seconds: Sequence[float]
    # Absent for a call inside a process that holds much else.
    peak_bytes: int | None = None

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Series":
        return cls([run.seconds for run in runs], max(run.peak_bytes for run in runs))

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.seconds)


def find_gnu_time() -> str:
    if path := shutil.which("time"):
        return path
    raise BenchError("GNU time is not on PATH; apt and conda-forge both call the package `time`")


def run_once(command: Command) -> Run:
    # A child's ru_maxrss starts at its parent's, so the parent must be smaller than Python.
    with tempfile.NamedTemporaryFile("r") as peak_kib:
        launcher = [find_gnu_time(), "--format=%M", f"--output={peak_kib.name}"]
        start = time.perf_counter()
        done = subprocess.run([*launcher, *command], capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if done.returncode != 0:
            raise BenchError(f"{command[0]} exited with {done.returncode}:\n{done.stderr.strip()}")
        return Run(seconds, int(peak_kib.read()) * 1024)


def _bytes_read_so_far() -> int:
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["rchar"])


def bytes_read_by(command: Command) -> int:
    """Runs it once. Linux adds a child's count to that of the parent who waits for it."""
    before = _bytes_read_so_far()
    run_once(command)
    return _bytes_read_so_far() - before


def size_below(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def touch_free_memory(size_bytes: int) -> None:
    """Uses this much memory and frees it again.

    A virtual machine may hand idle free pages back to its host, which makes their next use several
    times slower. A timed command would otherwise pay for that by chance.
    """
    with mmap.mmap(-1, size_bytes + 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory.madvise(_MADV_POPULATE_WRITE)


def alternate(commands: Sequence[Command], out: Path, runs: int) -> list[Series]:
    """Times the commands in turn, in a new order for each round. Each may write `out`."""
    # These untimed runs bring the input and the programs into the page cache.
    output_bytes = 0
    for command in commands:
        run_once(command)
        output_bytes = max(output_bytes, size_below(out))
        shutil.rmtree(out, ignore_errors=True)
    orders = random.Random(0)
    columns: list[list[Run]] = [[] for _ in commands]
    for _ in range(runs):
        for index in orders.sample(range(len(commands)), len(commands)):
            touch_free_memory(output_bytes * 3 // 2)
            columns[index].append(run_once(commands[index]))
            shutil.rmtree(out, ignore_errors=True)
    return [Series.of(column) for column in columns]
