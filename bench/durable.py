"""Measures jobs that return once their output is on the disk, against two copies that do so too."""

import os
import random
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from bench import inputs
from bench.jobs import MAX_PEAK_BYTES, NO_SYNC
from bench.measure import Command, Run, Series, run_once, size_below, touch_free_memory

MAX_CP_RATIO = 0.8
MAX_BARE_RATIO = 1.1
#: How much the page cache may grow, as a share of the bytes that a job writes.
MAX_CACHE_RATIO = 0.1
_CP_AND_SYNC = ("sh", "-c", 'cp -r "$0" "$1" && sync -f "$1"')
_BARE_COPY = (sys.executable, "-I", "-S", Path(__file__).with_name("bare_copy.py"))


@dataclass(frozen=True)
class Case:
    kind: str
    title: str
    input: inputs.Input
    verb: str

    @property
    def name(self) -> str:
        return f"durable-{self.kind}"

    def small(self) -> "Case":
        return replace(self, input=self.input.small())


CASES = (
    Case("rows", "row shards to safetensors", inputs.ROWS, "merge"),
    Case("columns", "column shards to safetensors", inputs.COLUMNS, "merge"),
    Case("torch", "row shards to `torch.save`", inputs.ROWS, "merge --format torch"),
    Case("convert", "DCP with AdamW, 4 to 3 ranks", inputs.TRAINING, "convert --dp 3"),
    Case("tp-split", "Megatron, TP 1 to 4", inputs.MEGATRON_TP1, "convert --tp 4"),
    Case("tp-merge", "Megatron, TP 4 to 2", inputs.MEGATRON_TP4, "convert --tp 2"),
    Case("tp-to-hf", "Megatron to Hugging Face", inputs.MEGATRON_TP4_PP2, "convert --to hf"),
    Case("zero2", "ZeRO-2, 4 to 3 ranks", inputs.ZERO2, "convert --dp 3"),
    Case("zero3", "ZeRO-3, 4 to 3 ranks", inputs.ZERO3, "convert --dp 3"),
)


@dataclass(frozen=True)
class Row:
    title: str
    is_cold: bool
    reshard: Series
    cp: Series
    bare: Series
    #: How much the page cache has grown in reshard's last run, and in that of cp.
    cache_bytes: tuple[int, int]
    size_bytes: int

    def ratio(self, baseline: Series) -> float:
        return self.reshard.median_seconds / baseline.median_seconds

    @property
    def missed_targets(self) -> list[str]:
        is_met = {
            f"{MAX_CP_RATIO} of cp": self.ratio(self.cp) <= MAX_CP_RATIO,
            f"{MAX_BARE_RATIO} of the bare copy": self.ratio(self.bare) <= MAX_BARE_RATIO,
            "page cache": self.cache_bytes[0] <= MAX_CACHE_RATIO * self.size_bytes,
            "memory": (self.reshard.peak_bytes or 0) <= MAX_PEAK_BYTES,
        }
        return [target for target, holds in is_met.items() if not holds]


def _page_cache_bytes() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["Cached"].split()[0]) * 1024


def _drop_from_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _run(command: Command, checkpoint: Path, out: Path, is_cold: bool) -> tuple[Run, int]:
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    if is_cold:
        _drop_from_cache(checkpoint)
    touch_free_memory(size_below(checkpoint) * (5 if is_cold else 3) // 2)
    before = _page_cache_bytes()
    run = run_once([*command, checkpoint, out])
    return run, max(0, _page_cache_bytes() - before)


def measure(case: Case, reshard: Path, work: Path, runs: int) -> list[Row]:
    """Gives a row for an input in the page cache, and one for an input that is not."""
    checkpoint, out, unsynced = inputs.cached(case.input, work), work / "out", work / "other-layout"
    job: Command = [reshard, *case.verb.split(), "--quiet"]
    orders, rows = random.Random(0), []
    try:
        # The rows without a sync check these bytes against the frameworks.
        run_once([*job, NO_SYNC, checkpoint, unsynced])
        _run(job, checkpoint, out, is_cold=False)
        run_once(["diff", "-r", out, unsynced])
        shutil.rmtree(unsynced)
        for is_cold in (False, True):
            contenders: list[Command] = [
                job,
                _CP_AND_SYNC,
                [*_BARE_COPY, *(["--cold"] if is_cold else [])],
            ]
            columns: list[list[Run]] = [[] for _ in contenders]
            cache_bytes = [0 for _ in contenders]
            for _ in range(runs):
                for i in orders.sample(range(len(contenders)), len(contenders)):
                    run, cache_bytes[i] = _run(contenders[i], checkpoint, out, is_cold)
                    columns[i].append(run)
            ours, cp, bare = map(Series.of, columns)
            grown = cache_bytes[0], cache_bytes[1]
            rows.append(Row(case.title, is_cold, ours, cp, bare, grown, size_below(checkpoint)))
    finally:
        for folder in (out, unsynced):
            shutil.rmtree(folder, ignore_errors=True)
    return rows
