"""Measures the command and reshard.dcp, and prints Markdown tables.

Exits with 0 if every target is met, 1 if one is missed, and 2 if a command fails or its output
is wrong.
"""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from bench import buckets, chart, inputs, report, scale
from bench.errors import BenchError
from bench.jobs import JOBS
from bench.measure import find_gnu_time
from bench.runner import run_job


def parse_arguments() -> argparse.Namespace:
    names = [job.name for job in JOBS] + [case.name for case in scale.CASES] + [buckets.NAME]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--reshard", type=Path, required=True, help="the command to measure")
    parser.add_argument("--work", type=Path, required=True, help="a folder for inputs and outputs")
    parser.add_argument("--runs", type=int, default=15, metavar="N", help="timed runs (default 15)")
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument(
        "--small", action="store_true", help="tiny inputs, to try the benchmark itself"
    )
    parser.add_argument("--chart", type=Path, help="an SVG to draw, if all jobs run at full size")
    args = parser.parse_args()
    if args.small or args.only != names:
        args.chart = None
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    if not args.reshard.is_file():
        parser.error(f"{args.reshard} does not exist; run `make build`")
    return args


def benchmark(args: argparse.Namespace) -> bool:
    """Prints the report, and returns whether every target is met."""
    jobs = [job for job in JOBS if job.name in args.only]
    cases = [case for case in scale.CASES if case.name in args.only]
    if args.small:
        jobs = [replace(job, input=job.input.small()) for job in jobs]
        cases = [case.small() for case in cases]
    # Whatever can fail or disturb the machine comes before the first timing.
    find_gnu_time()
    for job in jobs:
        inputs.cached(job.input, args.work)
    for case in cases:
        for size in case.sizes:
            case.folder(size, args.work)

    setting = (args.reshard.resolve(), args.work, args.runs)
    results, growths, openings = [], [], []
    for job in jobs:
        print(f"measuring {job.name}", file=sys.stderr)
        results.append(run_job(job, *setting))
    if results:
        print(report.tables(results), end="\n\n", flush=True)
    if args.chart:
        args.chart.write_text(chart.svg(report.ratios_to_cp(results)))

    for case in cases:
        print(f"measuring {case.name}", file=sys.stderr)
        growths += scale.measure_growth(case, *setting)
        if case.kind == "dcp":
            openings.append(scale.measure_opening(case, *setting))
    if growths:
        print(
            report.growth_table(growths),
            *map(report.opening_table, openings),
            "",
            sep="\n\n",
            end="",
        )
    are_buckets_met = True
    if buckets.NAME in args.only:
        print(f"measuring {buckets.NAME}", file=sys.stderr)
        rows, large = buckets.measure(*setting, args.small)
        print(report.bucket_table(rows, large), end="\n\n")
        is_bounded = not large or large.peak_bytes <= buckets.MAX_PEAK_BYTES
        are_buckets_met = is_bounded and all(row.is_met for row in rows)
    print(f"Times are medians, with the range in brackets. {report.machine(args.work)}.")
    is_linear = all(one.is_met for one in growths) and all(one.is_met for one in openings)
    return is_linear and are_buckets_met and not any(result.missed_targets for result in results)


def main() -> int:
    try:
        return 0 if benchmark(parse_arguments()) else 1
    except (BenchError, OSError, subprocess.CalledProcessError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
