"""The results as Markdown, and the machine that gave them."""

import math
import os
import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path

from bench import buckets, scale
from bench.jobs import MAX_PEAK_BYTES, MAX_READ_RATIO, RespellJob
from bench.measure import Run, Series
from bench.runner import Comparison, Result

_COLUMNS = (
    "Job",
    "Input",
    "reshard",
    "Baseline",
    "Time ratio",
    "Target",
    f"Peak memory (≤ {MAX_PEAK_BYTES // 2**20} MiB)",
    "Result",
)
_SCRIPT_COLUMNS = (
    "Job",
    "reshard",
    "`torch.load`, `cat`, `save`",
    "Time ratio",
    "The script's peak memory",
    f"reshard's bytes read / input (≤ {MAX_READ_RATIO})",
)


def _time(series: Series) -> str:
    median = f"{series.median_seconds:.2f} s"
    if len(series.seconds) == 1:
        return median
    return f"{median} ({min(series.seconds):.2f} to {max(series.seconds):.2f})"


def _comparison_cells(result: Result, against: Comparison) -> list[str]:
    goal = f" (goal {against.goal_ratio})" if against.goal_ratio else ""
    return [
        f"`{against.label}` {_time(against.baseline)}",
        f"{result.ratio(against):.3f}",
        f"≤ {round(against.max_ratio, 3)}{goal}" if math.isfinite(against.max_ratio) else "",
    ]


def _cells(result: Result) -> list[str]:
    job = result.job
    # With two baselines, each of these cells has two lines.
    lines = [_comparison_cells(result, against) for against in result.comparisons] or [["", "", ""]]
    comparison = ["<br>".join(column) for column in zip(*lines, strict=True)]
    peak_bytes = result.reshard.peak_bytes
    if isinstance(job, RespellJob) and job.max_planning_seconds:
        comparison[-1] = f"≤ {job.max_planning_seconds} s, with any memory"
    missed = " and ".join(result.missed_targets)
    return [
        job.title,
        f"{job.input.size_bytes / 1e9:.3g} GB",
        _time(result.reshard),
        *comparison,
        f"{peak_bytes / 2**20:.1f} MiB" if peak_bytes else "",
        f"**missed {missed}**" if missed else "met",
    ]


def _script_cells(result: Result, script: Series) -> list[str]:
    return [
        result.job.title,
        _time(result.reshard),
        _time(script),
        f"{result.reshard.median_seconds / script.median_seconds:.3f}",
        f"{(script.peak_bytes or 0) / 2**20:.0f} MiB",
        f"{result.read_ratio:.3f}",
    ]


def _table(columns: Sequence[str], cells: Sequence[Sequence[str]]) -> str:
    rows = [columns, ["---"] * len(columns), *cells]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def tables(results: Sequence[Result]) -> str:
    text = _table(_COLUMNS, [_cells(result) for result in results])
    if scripted := [_script_cells(result, result.script) for result in results if result.script]:
        text += "\n\n" + _table(_SCRIPT_COLUMNS, scripted)
    return text


def _cost(series: Series) -> str:
    return f"{series.median_seconds:.2f} s, {(series.peak_bytes or 0) / 2**20:.0f} MiB"


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def growth_table(growths: Sequence[scale.Growth]) -> str:
    limit = f"(≤ {scale.MAX_GROWTH})"
    columns = ("Job", "At a tenth", "In full", f"Time {limit}", f"Memory {limit}", "Result")
    cells = [
        [
            one.title,
            _cost(one.tenth),
            _cost(one.whole),
            f"{one.time_factor:.1f}",
            f"{one.memory_factor:.1f}",
            _verdict(one.is_met),
        ]
        for one in growths
    ]
    return _table(columns, cells)


def opening_table(opening: scale.Opening) -> str:
    columns = (
        "Metadata of that DCP",
        "`reshard inspect`",
        "`pickle.load`",
        f"Time ratio (≤ {scale.MAX_OPEN_TIME_RATIO})",
        f"Memory ratio (≤ {scale.MAX_OPEN_MEMORY_RATIO})",
        "Result",
    )
    cells = [
        f"{opening.metadata_bytes / 1e6:.0f} MB",
        _cost(opening.reshard),
        _cost(Series.of([opening.python])),
        f"{opening.time_ratio:.3f}",
        f"{opening.memory_ratio:.3f}",
        _verdict(opening.is_met),
    ]
    return _table(columns, [cells])


def bucket_table(rows: Sequence[buckets.Row], large: Run | None) -> str:
    columns = (
        "Job",
        "reshard",
        "s5cmd",
        "Time ratio (< 1)",
        f"Slowdown by the delay (≤ {buckets.MAX_SLOWDOWN})",
        "Reads",
        f"Peak memory (≤ {buckets.MAX_PEAK_BYTES // 2**20} MiB)",
        "Result",
    )
    cells = [
        [
            one.title,
            _time(one.direct),
            _time(one.by_s5cmd),
            f"{one.ratio:.2f}",
            f"{one.slowdown:.2f}",
            f"{one.reads} (≤ {one.most_reads})",
            f"{one.peak_bytes / 2**20:.0f} MiB",
            _verdict(one.is_met),
        ]
        for one in rows
    ]
    if large:
        memory = f"{large.peak_bytes / 2**20:.0f} MiB"
        verdict = _verdict(large.peak_bytes <= buckets.MAX_PEAK_BYTES)
        cells.append(["ten times the size", f"{large.seconds:.1f} s", *[""] * 4, memory, verdict])
    return _table(columns, cells)


def ratios_to_cp(results: Sequence[Result]) -> list[tuple[str, float]]:
    return [
        (result.job.title, result.ratio(against))
        for result in results
        for against in result.comparisons
        if against.label.startswith("cp -r")
    ]


def _cpu_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    # Arm kernels give no model name.
    return platform.machine()


def machine(work: Path) -> str:
    df = subprocess.run(["df", "--output=fstype", work], capture_output=True, text=True, check=True)
    return (
        f"{_cpu_name()}, {len(os.sched_getaffinity(0))} cores, "
        f"{platform.system()} {platform.release()}, {df.stdout.split()[-1]}"
    )
