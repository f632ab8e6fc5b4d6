"""Measures how time and memory grow with the number of ranks and tensors."""

import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from bench import inputs
from bench.jobs import NO_SYNC
from bench.measure import Command, Run, Series, alternate, run_once, touch_free_memory

OPEN_FILES = 256
# From a tenth of the size. A little over ten, since large tables leave the processor's caches.
MAX_GROWTH = 15
MAX_OPEN_TIME_RATIO = 0.1
MAX_OPEN_MEMORY_RATIO = 0.25
#: For the jobs that have one, the limit on their time over that of version 0.1.0.
MAX_RELEASE_RATIOS = {
    ("dcp", "merge"): 1 / 3,
    ("dcp", "convert"): 1 / 3,
    ("zero3", "convert"): 1 / 5,
}
MAX_PEAK_BYTES = 300 * 2**20
VERIFIED_RANKS = 10_000
MAX_VERIFY_PEAK_BYTES = 256 * 2**20

_MOST_RUNS = 3
_LARGEST_INPUT_BYTES = 3 * 10**9
# Prints the seconds and the bytes that the load alone takes, without Python and the imports.
_PICKLE_LOAD = """
import os, pickle, re, sys, time
import torch.distributed.checkpoint
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before, start = peak(), time.perf_counter()
metadata = pickle.load(open(sys.argv[1], "rb"))
print(time.perf_counter() - start, peak() - before, flush=True)
os._exit(0)
"""
_SAME_WEIGHTS = """
import sys
from pathlib import Path
from bench.check_output import read_merged, same_bits
found, saved = (read_merged(Path(folder)) for folder in sys.argv[1:])
assert saved and found.keys() == saved.keys()
assert all(same_bits(found[name], tensor) for name, tensor in saved.items())
"""


@dataclass(frozen=True)
class Case:
    """A checkpoint of `save_many`, at a tenth of its size and at the whole."""

    kind: str
    title: str
    sizes: tuple[int, int]
    # The options of `convert`, for each size.
    layouts: tuple[str, str]

    @property
    def name(self) -> str:
        return f"many-{self.kind}"

    def small(self) -> "Case":
        return replace(self, sizes=(self.sizes[0],) * 2, layouts=(self.layouts[0],) * 2)

    def folder(self, size: int, work: Path) -> Path:
        saver = ["bench.save_many", self.kind, str(size)]
        folder = work / "inputs" / f"{self.name}-{size}"
        return inputs.saved_once(folder, saver, _LARGEST_INPUT_BYTES)


_TO_MEGATRON = "--to megatron --names local --pp 7 --ep 8"
CASES = (
    Case("dcp", "DCP, 1,024 ranks and 1,000 tensors", (102, 1024), ("--dp 51", "--dp 512")),
    Case("zero3", "ZeRO-3, 1,024 ranks and 1,000 tensors", (102, 1024), ("--dp 100", "--dp 1000")),
    Case("megatron", "Megatron, TP 8, PP 16 and 960 layers", (96, 960), ("--tp 4 --pp 8",) * 2),
    Case("moe", "MoE, 101,433 tensors", (7, 70), (_TO_MEGATRON,) * 2),
)


@dataclass(frozen=True)
class Growth:
    title: str
    tenth: Series
    whole: Series
    #: The whole job in version 0.1.0, and the limit on the ratio of the times.
    released: Series | None = None
    max_release_ratio: float = 1

    @property
    def release_ratio(self) -> float:
        return self.whole.median_seconds / self.released.median_seconds if self.released else 0

    @property
    def time_factor(self) -> float:
        return self.whole.median_seconds / self.tenth.median_seconds

    @property
    def memory_factor(self) -> float:
        return (self.whole.peak_bytes or 0) / (self.tenth.peak_bytes or 1)

    @property
    def is_met(self) -> bool:
        is_linear = max(self.time_factor, self.memory_factor) <= MAX_GROWTH
        is_small = (self.whole.peak_bytes or 0) <= MAX_PEAK_BYTES
        return is_linear and is_small and self.release_ratio <= self.max_release_ratio


@dataclass(frozen=True)
class Opening:
    """`inspect` of the largest DCP, and pickle.load of its metadata."""

    metadata_bytes: int
    reshard: Series
    python: Run

    @property
    def time_ratio(self) -> float:
        return self.reshard.median_seconds / self.python.seconds

    @property
    def memory_ratio(self) -> float:
        return (self.reshard.peak_bytes or 0) / self.python.peak_bytes

    @property
    def is_met(self) -> bool:
        return self.time_ratio <= MAX_OPEN_TIME_RATIO and self.memory_ratio <= MAX_OPEN_MEMORY_RATIO


def _timed(command: Command, out: Path, runs: int) -> Series:
    """Leaves the last run's output."""
    limited: Command = ["sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh", *command]
    timed = []
    for _ in range(min(runs, _MOST_RUNS)):
        shutil.rmtree(out, ignore_errors=True)
        touch_free_memory(_LARGEST_INPUT_BYTES)
        timed.append(run_once(limited))
    return Series.of(timed)


def measure_growth(
    case: Case, reshard: Path, work: Path, runs: int, released: Path | None
) -> list[Growth]:
    def against_release(growth: Growth, verb: str, *options: str) -> Growth:
        limit = MAX_RELEASE_RATIOS.get((case.kind, verb))
        if not (released and limit):
            return growth
        series = _timed([released, verb, *paths, *options], out, runs)
        return replace(growth, released=series, max_release_ratio=limit)

    out, merges, reshards = work / "out", [], []
    try:
        for size, layout in zip(case.sizes, case.layouts, strict=True):
            folder = case.folder(size, work)
            paths = [folder / "checkpoint", out]
            merges.append(_timed([reshard, "merge", *paths, NO_SYNC], out, runs))
            run_once([sys.executable, "-c", _SAME_WEIGHTS, out, folder])
            reshards.append(
                _timed([reshard, "convert", *paths, NO_SYNC, *layout.split()], out, runs)
            )
            run_once([reshard, "diff", *paths])
        merge = Growth(f"{case.title}: `merge`", merges[0], merges[1])
        convert = Growth(f"the same: `convert {case.layouts[1]}`", reshards[0], reshards[1])
        return [
            against_release(merge, "merge"),
            against_release(convert, "convert", *case.layouts[1].split()),
        ]
    finally:
        shutil.rmtree(out, ignore_errors=True)


def measure_verify(kind: str, reshard: Path, work: Path, is_small: bool) -> Run:
    """Verifies a checkpoint of very many ranks and a hundred tensors."""
    ranks = VERIFIED_RANKS // (100 if is_small else 1)
    saver = ["bench.save_many", kind, str(ranks), "--tensors=100"]
    folder = work / "inputs" / f"verify-{kind}-{ranks}"
    inputs.saved_once(folder, saver, _LARGEST_INPUT_BYTES)
    return run_once([reshard, "verify", folder / "checkpoint"])


def measure_opening(case: Case, reshard: Path, work: Path, runs: int) -> Opening:
    checkpoint = case.folder(case.sizes[1], work) / "checkpoint"
    metadata = checkpoint / ".metadata"
    (ours,) = alternate([[reshard, "inspect", checkpoint]], work / "out", runs)
    printed = subprocess.check_output([sys.executable, "-c", _PICKLE_LOAD, metadata], text=True)
    seconds, peak_bytes = printed.split()
    return Opening(metadata.stat().st_size, ours, Run(float(seconds), int(peak_bytes)))
