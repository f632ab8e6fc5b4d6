"""The results as Markdown, and the machine that gave them."""

import os
import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path

from bench import buckets, durable, scale
from bench.measure import Run, Series
from bench.runner import Comparison, Result

_COLUMNS = ("Job", "Input", "reshard", "Baseline", "Time ratio", "Peak memory")
_SCRIPT_COLUMNS = (
    "Job",
    "reshard",
    "`torch.load`, `cat`, `save`",
    "Time ratio",
    "The script's peak memory",
    "reshard's bytes read / input",
)


def _time(series: Series) -> str:
    median = f"{series.median_seconds:.2f} s"
    if len(series.seconds) == 1:
        return median
    return f"{median} ({min(series.seconds):.2f} to {max(series.seconds):.2f})"


def _comparison_cells(result: Result, against: Comparison) -> list[str]:
    return [f"`{against.label}` {_time(against.baseline)}", f"{result.ratio(against):.2f}"]


def _memory(size_bytes: int | None) -> str:
    return "" if size_bytes is None else f"{size_bytes / 2**20:,.0f} MiB"


def _cells(result: Result) -> list[str]:
    # With two baselines, each of these cells has two lines.
    lines = [_comparison_cells(result, against) for against in result.comparisons] or [["", ""]]
    return [
        result.job.title,
        f"{result.job.input.size_bytes / 1e9:.3g} GB",
        _time(result.reshard),
        *("<br>".join(column) for column in zip(*lines, strict=True)),
        _memory(result.reshard.peak_bytes),
    ]


def _script_cells(result: Result, script: Series) -> list[str]:
    return [
        result.job.title,
        _time(result.reshard),
        _time(script),
        f"{result.reshard.median_seconds / script.median_seconds:.3f}",
        _memory(script.peak_bytes),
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


def durable_table(rows: Sequence[durable.Row]) -> str:
    columns = (
        "Job",
        "Input",
        "reshard",
        "Ratio to `cp -r && sync`",
        "Ratio to the bare copy",
        "Page cache taken (`cp`)",
        "Peak memory",
    )
    cells = [
        [
            one.title,
            f"{one.size_bytes / 1e9:.1f} GB, {'cold' if one.is_cold else 'warm'}",
            _time(one.reshard),
            f"{one.ratio(one.cp):.2f}",
            f"{one.ratio(one.bare):.2f}",
            f"{_memory(one.cache_bytes[0])} ({_memory(one.cache_bytes[1])})",
            _memory(one.reshard.peak_bytes),
        ]
        for one in rows
    ]
    return _table(columns, cells)


def _cost(series: Series) -> str:
    return f"{series.median_seconds:.2f} s, {_memory(series.peak_bytes)}"


def growth_table(growths: Sequence[scale.Growth]) -> str:
    columns = ("Job", "At a tenth", "In full", "Version 0.1.0", "Time ratio")
    cells = [
        [
            one.title,
            _cost(one.tenth),
            _cost(one.whole),
            *([_cost(one.released), f"{one.release_ratio:.2f}"] if one.released else ["", ""]),
        ]
        for one in growths
    ]
    return _table(columns, cells)


def opening_table(opening: scale.Opening) -> str:
    columns = (
        "Metadata of that DCP",
        "`reshard inspect`",
        "`pickle.load`",
        "Time ratio",
        "Memory ratio",
    )
    cells = [
        f"{opening.metadata_bytes / 1e6:.0f} MB",
        _cost(opening.reshard),
        _cost(Series.of([opening.python])),
        f"{opening.time_ratio:.2f}",
        f"{opening.memory_ratio:.2f}",
    ]
    return _table(columns, [cells])


def verify_table(runs: dict[str, Run]) -> str:
    columns = (f"{scale.VERIFIED_RANKS:,} ranks and 100 tensors", "`verify`")
    return _table(columns, [[title, _cost(Series.of([run]))] for title, run in runs.items()])


def bucket_table(rows: Sequence[buckets.Row], large: Run | None) -> str:
    columns = (
        "Job",
        "reshard",
        "s5cmd",
        "Time ratio",
        "Slowdown by the delay",
        "Read requests",
        "Peak memory",
    )
    cells = [
        [
            one.title,
            _time(one.direct),
            _time(one.by_s5cmd),
            f"{one.ratio:.2f}",
            f"{one.slowdown:.2f}",
            str(one.reads),
            _memory(one.peak_bytes),
        ]
        for one in rows
    ]
    if large:
        cells.append(
            ["ten times the size", f"{large.seconds:.0f} s", *[""] * 4, _memory(large.peak_bytes)]
        )
    return _table(columns, cells)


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
