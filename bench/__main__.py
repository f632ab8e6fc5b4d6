"""Measures the command and reshard.dcp, and prints Markdown tables.

Exits with 0 if every target is met, 1 if one is missed, and 2 if a command fails or its output
is wrong. The missed targets are listed on standard error.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bench import buckets, chart, durable, inputs, report, scale
from bench.errors import BenchError
from bench.jobs import JOBS, LargeArithmeticJob
from bench.measure import find_gnu_time
from bench.runner import run_job

_VERIFY = "many-verify"


def parse_arguments() -> argparse.Namespace:
    names = [job.name for job in JOBS] + [case.name for case in durable.CASES]
    names += [case.name for case in scale.CASES] + [_VERIFY, buckets.NAME]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--reshard", type=Path, required=True, help="the command to measure")
    parser.add_argument(
        "--released", type=Path, help="the command of version 0.1.0, to compare with"
    )
    parser.add_argument("--work", type=Path, required=True, help="a folder for inputs and outputs")
    parser.add_argument("--runs", type=int, default=9, metavar="N", help="timed runs (default 9)")
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument(
        "--small", action="store_true", help="tiny inputs, to try the benchmark itself"
    )
    parser.add_argument(
        "--chart", type=Path, help="an SVG to draw, if all durable jobs run at full size"
    )
    args = parser.parse_args()
    if args.small or any(case.name not in args.only for case in durable.CASES):
        args.chart = None
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    if not args.reshard.is_file():
        parser.error(f"{args.reshard} does not exist; run `make build`")
    args.reshard = args.reshard.resolve()
    return args


def _announce(name: str) -> None:
    print(f"measuring {name}", file=sys.stderr)


def _show(table: str) -> None:
    print(table, end="\n\n", flush=True)


# Each of these prints its tables, and yields the targets that were missed.


def _durable_jobs(args: argparse.Namespace) -> Iterator[str]:
    rows = []
    for case in (case for case in durable.CASES if case.name in args.only):
        _announce(case.name)
        rows += durable.measure(
            case.small() if args.small else case, args.reshard, args.work, args.runs
        )
    if rows:
        _show(report.durable_table(rows))
    if args.chart:
        args.chart.write_text(
            chart.svg([(one.title, one.ratio(one.cp)) for one in rows if not one.is_cold])
        )
    for one in rows:
        yield from (
            f"{one.title}, {'cold' if one.is_cold else 'warm'}: {target}"
            for target in one.missed_targets
        )


def _other_jobs(args: argparse.Namespace) -> Iterator[str]:
    jobs = [job for job in JOBS if job.name in args.only]
    if args.small:
        jobs = [replace(job, input=job.input.small()) for job in jobs]
    # Making an input disturbs the machine, so that comes before the first timing.
    for job in jobs:
        if not isinstance(job, LargeArithmeticJob):
            inputs.cached(job.input, args.work)
    results = []
    for job in jobs:
        _announce(job.name)
        results.append(run_job(job, args.reshard, args.work, args.runs))
    if results:
        _show(report.tables(results))
    for result in results:
        yield from (f"{result.job.name}: {target}" for target in result.missed_targets)


def _many_ranks(args: argparse.Namespace) -> Iterator[str]:
    cases = [case.small() if args.small else case for case in scale.CASES if case.name in args.only]
    setting = (args.reshard, args.work, args.runs)
    growths, openings = [], []
    for case in cases:
        _announce(case.name)
        growths += scale.measure_growth(case, *setting, args.released)
        if case.kind == "dcp":
            openings.append(scale.measure_opening(case, *setting))
    if growths:
        _show(report.growth_table(growths))
    yield from (one.title for one in growths if not one.is_met)
    for opening in openings:
        _show(report.opening_table(opening))
        if not opening.is_met:
            yield "opening a DCP"


def _verify_many_ranks(args: argparse.Namespace) -> Iterator[str]:
    if _VERIFY not in args.only:
        return
    _announce(_VERIFY)
    runs = {
        title: scale.measure_verify(kind, args.reshard, args.work, args.small)
        for kind, title in (("dcp", "DCP"), ("zero3", "ZeRO-3"))
    }
    _show(report.verify_table(runs))
    for title, run in runs.items():
        if run.peak_bytes > scale.MAX_VERIFY_PEAK_BYTES:
            yield f"verify of {title}: memory"


def _buckets(args: argparse.Namespace) -> Iterator[str]:
    if buckets.NAME not in args.only:
        return
    _announce(buckets.NAME)
    rows, large = buckets.measure(args.reshard, args.work, args.runs, args.small)
    _show(report.bucket_table(rows, large))
    yield from (f"buckets: {row.title}" for row in rows if not row.is_met)
    if large and large.peak_bytes > buckets.MAX_PEAK_BYTES:
        yield "buckets: memory at ten times the size"


def main() -> int:
    args = parse_arguments()
    parts = (_durable_jobs, _other_jobs, _many_ranks, _verify_many_ranks, _buckets)
    try:
        find_gnu_time()
        missed = [target for part in parts for target in part(args)]
        print(f"Times are medians, with the range in brackets. {report.machine(args.work)}.")
    except (BenchError, OSError, subprocess.CalledProcessError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    for target in missed:
        print(f"missed: {target}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
