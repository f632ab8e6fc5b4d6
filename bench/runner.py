"""Runs one job and judges it against its targets."""

import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from bench import inputs
from bench.errors import BenchError
from bench.jobs import (
    CP,
    LAYOUTS,
    MAX_CP_RATIO,
    MAX_PEAK_BYTES,
    MAX_READ_RATIO,
    NO_SYNC,
    AnyJob,
    ArithmeticJob,
    Job,
    LargeArithmeticJob,
    LatencyJob,
    LiveJob,
    MegatronJob,
    ReadJob,
    RespellJob,
    ZeroJob,
)
from bench.measure import Command, Series, alternate, bytes_read_by, run_once, size_below


@dataclass(frozen=True)
class Comparison:
    label: str
    baseline: Series
    max_ratio: float


@dataclass(frozen=True)
class Result:
    job: AnyJob
    reshard: Series
    comparisons: tuple[Comparison, ...] = ()
    # A plain PyTorch script that does the same job. It sets no target.
    script: Series | None = None
    # Bytes read over the size of the input's files.
    read_ratio: float | None = None

    def ratio(self, against: Comparison) -> float:
        return self.reshard.median_seconds / against.baseline.median_seconds

    @property
    def missed_targets(self) -> list[str]:
        if isinstance(self.job, RespellJob) and self.job.max_planning_seconds:
            return ["speed"] if self.reshard.median_seconds > self.job.max_planning_seconds else []
        missed = []
        if any(self.ratio(against) > against.max_ratio for against in self.comparisons):
            missed.append("speed")
        if (self.reshard.peak_bytes or 0) > MAX_PEAK_BYTES:
            missed.append("memory")
        if (self.read_ratio or 0) > MAX_READ_RATIO:
            missed.append("reads")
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
    options = [*_option("--threads", job.threads), NO_SYNC]
    command = [str(reshard), *verb, *folders, "--quiet", *options, *checked]
    if not job.speed:
        return Result(job, Series.of([run_once(command)]))

    baseline = job.speed.baseline
    contenders = [command, [*baseline.command, *folders]]
    runs = min(runs, baseline.max_runs or runs)
    ours, theirs = alternate(contenders, out, runs)

    run_once(command)
    subprocess.run([sys.executable, "-m", f"bench.{checker}", *folders, *checked], check=True)
    return Result(job, ours, (Comparison(baseline.label, theirs, job.speed.max_ratio),))


def _measure_megatron(
    job: MegatronJob, reshard: Path, checkpoint: Path, out: Path, runs: int
) -> Result:
    degree = ["--tp", str(job.tp)] if job.tp else []
    target = degree or ["--to", "hf"]
    command = [str(reshard), "convert", str(checkpoint), str(out), "--quiet", NO_SYNC, *target]
    ours, copies = alternate([command, [*CP.command, str(checkpoint), str(out)]], out, runs)

    # Apart from the others, whose timings its memory would disturb.
    by_script = out / "script"
    script = [sys.executable, "-m", "bench.plain_megatron", *degree, str(checkpoint)]
    script_runs = []
    for _ in range(min(runs, job.max_script_runs)):
        shutil.rmtree(by_script, ignore_errors=True)
        script_runs.append(run_once([*script, by_script]))

    by_reshard = out / "reshard"
    read_bytes = bytes_read_by([reshard, "convert", checkpoint, by_reshard, "--quiet", *target])
    input_bytes = size_below(checkpoint)
    subprocess.run(
        [sys.executable, "-m", "bench.check_megatron", by_script, by_reshard], check=True
    )
    comparison = Comparison(CP.label, copies, MAX_CP_RATIO)
    return Result(job, ours, (comparison,), Series.of(script_runs), read_bytes / input_bytes)


def _deepspeed_tool(job: ZeroJob, checkpoint: Path, out: Path) -> tuple[str, Command]:
    """Its name, and the command that runs it with its default settings."""
    python = ["env", "DS_ACCELERATOR=cpu", sys.executable]
    if not job.dp:
        return "zero_to_fp32.py", [*python, checkpoint / "zero_to_fp32.py", checkpoint, out]
    return "ds_to_universal", [
        *python,
        "-m",
        "deepspeed.checkpoint.ds_to_universal",
        f"--input_folder={checkpoint / inputs.ZERO_TAG}",
        f"--output_folder={out / 'universal'}",
        "--inject_missing_state",
    ]


def _measure_zero(job: ZeroJob, reshard: Path, checkpoint: Path, out: Path, runs: int) -> Result:
    degree = ["--dp", str(job.dp)] if job.dp else []
    verb = ["convert", *degree] if job.dp else ["merge", "--part", "master"]
    command: Command = [reshard, *verb, "--quiet", NO_SYNC, checkpoint]
    copy: Command = [*CP.command, checkpoint]
    contenders = [command, copy] if job.dp else [command]
    ours, *copies = alternate([[*one, out] for one in contenders], out, runs)
    comparisons = [Comparison(CP.label, series, MAX_CP_RATIO) for series in copies]

    # Apart from the others, whose timings its memory would disturb.
    by_tool, by_reshard = out / "deepspeed", out / "reshard"
    label, tool = _deepspeed_tool(job, checkpoint, by_tool)
    tool_runs = []
    for _ in range(min(runs, job.max_tool_runs)):
        shutil.rmtree(by_tool, ignore_errors=True)
        tool_runs.append(run_once(tool))
    comparisons.append(Comparison(label, Series.of(tool_runs), 1 / job.min_speedup))

    run_once([*command, by_reshard])
    expected = checkpoint if job.dp else by_tool
    check = ["env", "DS_ACCELERATOR=cpu", sys.executable, "-m", "bench.check_deepspeed"]
    run_once([*check, expected, by_reshard, *degree])
    return Result(job, ours, tuple(comparisons))


def _measure_reading(job: ReadJob, reshard: Path, work: Path, out: Path, runs: int) -> Result:
    checkpoints = [inputs.cached(job.input, work)]
    try:
        if job.other_layout:
            checkpoints.append(work / "other-layout")
            run_once([reshard, "convert", *checkpoints, "--force", *job.other_layout])
        command: Command = [reshard, *job.verb, *checkpoints, "--quiet"]
        copy: Command = ["sh", "-c", 'mkdir "$0" && cp -r "$@" "$0"', out, *checkpoints]
        ours, copies = alternate([command, copy], out, runs)
    finally:
        shutil.rmtree(work / "other-layout", ignore_errors=True)
    return Result(job, ours, (Comparison(CP.label, copies, job.max_ratio),))


def _measure_respelling(job: RespellJob, reshard: Path, work: Path, out: Path, runs: int) -> Result:
    def conversion(source: Path, target: Path, to: str) -> Command:
        options = ["--to", to, *LAYOUTS.get(to, ()), "--quiet", NO_SYNC]
        return [reshard, "convert", source, target, *options]

    source = live = inputs.cached(job.input, work)
    others = work / "other-layout"
    try:
        for to in job.through:
            run_once(conversion(source, others / to, to))
            source = others / to
        os.sync()
        command = conversion(source, out, job.to)
        if job.max_planning_seconds:
            return Result(job, alternate([[*command, "--dry-run"]], out, runs)[0])
        merge: Command = [reshard, "merge", source, out, "--quiet", NO_SYNC]
        ours, merges = alternate([command, merge], out, runs)
        run_once(command)
        # The tests have Megatron itself judge what is written for it.
        result = others / "back" if job.to in LAYOUTS else out
        if result != out:
            run_once(conversion(out, result, "hf"))
        check = ["bench.check_converted", "--dp=1"] if job.to == "dcp" else ["bench.check_experts"]
        subprocess.run([sys.executable, "-m", *check, live, result], check=True)
    finally:
        shutil.rmtree(others, ignore_errors=True)
    return Result(job, ours, (Comparison("reshard merge", merges, job.max_ratio),))


def _measure_arithmetic(
    job: ArithmeticJob, reshard: Path, work: Path, out: Path, runs: int
) -> Result:
    folder = work / "other-layout"
    base, source = folder / "base", folder / "source"
    helper: Command = [sys.executable, "-m", "bench.arithmetic", job.kind, folder]
    verbs: dict[str, Command] = {
        "lora": ["convert", source, out, "--merge-adapter", "--like", base],
        "average": ["average", base, *(source / name for name in "bcd"), out],
        "to-fp8": ["convert", base, out, "--quantize", "fp8"],
    }
    verb = verbs.get(job.kind, ["convert", source, out, "--dtype", "bf16"])
    command: Command = [reshard, *verb, "--quiet", NO_SYNC]
    try:
        run_once([reshard, "merge", inputs.cached(job.input, work), base, NO_SYNC])
        run_once([*helper, "prepare", f"--rank={job.rank}"])
        os.sync()
        ours, copies = alternate([command, [*CP.command, base, out]], out, runs)
        comparisons = [Comparison(CP.label, copies, job.max_ratio)]
        if job.min_speedup:
            by_peft = Series.of([run_once([*helper, "peft", f"--out={out}"])])
            comparisons.append(Comparison("merge_and_unload", by_peft, 1 / job.min_speedup))
            shutil.rmtree(out)
        run_once(command)
        run_once([*helper, "check", f"--out={out}"])
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return Result(job, ours, tuple(comparisons))


def _save_zeros(shapes: inputs.Shapes, folder: Path) -> None:
    """Saves a model of bfloat16 zeros as one sparse safetensors file."""
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    folder.mkdir(parents=True)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def _measure_large_arithmetic(
    job: LargeArithmeticJob, reshard: Path, work: Path, out: Path
) -> Result:
    folder = work / "other-layout"
    base = folder / "base"
    verbs: dict[str, Command] = {
        "lora": ["convert", folder / "source", out, "--merge-adapter", "--like", base],
        "average": ["average", base, base, base, base, out],
    }
    try:
        _save_zeros(job.input.shapes, base)
        helper: Command = [sys.executable, "-m", "bench.arithmetic", "lora", folder]
        run_once([*helper, "prepare", "--shapes", job.input.name])
        run = run_once([reshard, *verbs[job.kind], "--to", "hf", NO_SYNC])
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return Result(job, Series.of([run]))


def _measure_live(job: LiveJob, checkpoint: Path, out: Path, runs: int) -> Result:
    arguments = [job.call, job.input.name, str(checkpoint), str(out)]
    options = [f"--runs={min(runs, job.max_runs)}", *(["--sync"] if job.sync_files else [])]
    printed = subprocess.check_output(
        [sys.executable, "-m", "bench.time_ranks", *arguments, *options], text=True
    )
    ours, theirs = map(Series, zip(*json.loads(printed.splitlines()[-1]), strict=True))
    comparison = Comparison(job.baseline_label, theirs, job.max_ratio)
    return Result(job, ours, (comparison,))


def _measure_latency(
    job: LatencyJob, reshard: Path, checkpoint: Path, out: Path, runs: int
) -> Result:
    library = reshard.with_name("libfaults.so")
    if not library.is_file():
        raise BenchError(f"{library} does not exist; run `make build-all`")
    delay = [f"LD_PRELOAD={library}", "FAULT_CALLS=open pread", "FAULT_AT=1+", "FAULT=delay"]
    command: Command = ["env", *delay, reshard, "merge", checkpoint, out, NO_SYNC]
    ours, on_two = alternate([command, [*command, "--threads", "2"]], out, min(runs, job.max_runs))
    run_once(command)
    subprocess.run([sys.executable, "-m", "bench.check_output", checkpoint, out], check=True)
    return Result(job, ours, (Comparison("--threads 2", on_two, job.max_ratio),))


def run_job(job: AnyJob, reshard: Path, work: Path, runs: int) -> Result:
    out = work / "out"
    shutil.rmtree(out, ignore_errors=True)
    outputs_by_kind = {ArithmeticJob: 5, ReadJob: 3, RespellJob: 3, MegatronJob: 2, ZeroJob: 2}
    outputs = outputs_by_kind.get(type(job), 1)
    inputs.require_free_space(work, outputs * job.input.size_bytes)
    try:
        if isinstance(job, LargeArithmeticJob):
            return _measure_large_arithmetic(job, reshard, work, out)
        checkpoint = inputs.cached(job.input, work)
        if isinstance(job, LiveJob):
            return _measure_live(job, checkpoint, out, runs)
        if isinstance(job, LatencyJob):
            return _measure_latency(job, reshard, checkpoint, out, runs)
        if isinstance(job, RespellJob):
            return _measure_respelling(job, reshard, work, out, runs)
        if isinstance(job, ArithmeticJob):
            return _measure_arithmetic(job, reshard, work, out, runs)
        if isinstance(job, ReadJob):
            return _measure_reading(job, reshard, work, out, runs)
        if isinstance(job, MegatronJob):
            return _measure_megatron(job, reshard, checkpoint, out, runs)
        if isinstance(job, ZeroJob):
            return _measure_zero(job, reshard, checkpoint, out, runs)
        return _measure(job, reshard, checkpoint, out, runs)
    finally:
        shutil.rmtree(out, ignore_errors=True)
