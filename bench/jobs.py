"""What is measured, against what, and the targets."""

import math
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bench import inputs

MAX_PEAK_BYTES = 64 * 2**20
# Bytes read over the input's size. Headers and the command's libraries are read too.
MAX_READ_RATIO = 1.05
LIVE_RANKS = 2
# For every merge and reshard without a sync, against `cp -r`.
MAX_CP_RATIO = 0.7


@dataclass(frozen=True)
class Baseline:
    """A command that takes the input and the output folder as its last two arguments."""

    label: str
    command: tuple[str, ...]
    max_runs: int | None = None


CP = Baseline("cp -r", ("cp", "-r"))
# For every comparison with a baseline that leaves its output in the page cache.
NO_SYNC = "--no-sync"
ACCELERATE = Baseline(
    "accelerate merge-weights",
    (str(Path(sysconfig.get_path("scripts"), "accelerate")), "merge-weights"),
    max_runs=3,
)


@dataclass(frozen=True)
class SpeedTarget:
    baseline: Baseline
    # reshard's median time over the baseline's.
    max_ratio: float


@dataclass(frozen=True)
class Job:
    """One run of the command. Without a speed target it runs once, for its peak memory."""

    name: str
    title: str
    input: inputs.Input
    speed: SpeedTarget | None = None
    format: str | None = None
    dtype: str | None = None
    # Converts to a DCP for this many ranks, in place of merging.
    dp: int | None = None
    threads: str | None = None


@dataclass(frozen=True)
class MegatronJob:
    """One `convert`, against `cp -r` and beside the script that users would write for it."""

    name: str
    title: str
    input: inputs.Input
    # The new degree, or None for a Hugging Face folder.
    tp: int | None
    max_script_runs: int = 3


@dataclass(frozen=True)
class ZeroJob:
    """One run of the command on a ZeRO checkpoint, against DeepSpeed's own tool for the purpose."""

    name: str
    title: str
    input: inputs.Input
    # How many times faster than that tool it must be.
    min_speedup: float
    # Rewrites for this many ranks, in place of merging the master weights.
    dp: int | None = None
    max_tool_runs: int = 2


@dataclass(frozen=True)
class LiveJob:
    """One call in a running job, through reshard's reader or writer and through PyTorch's."""

    name: str
    title: str
    input: inputs.Input
    call: Literal["load", "save"]
    sync_files: bool = False
    max_ratio: float = 1.0
    max_runs: int = 5

    @property
    def baseline_label(self) -> str:
        return "FileSystemReader" if self.call == "load" else "FileSystemWriter"


@dataclass(frozen=True)
class ReadJob:
    """One run of a command that only reads, against `cp -r` of what it reads."""

    name: str
    title: str
    input: inputs.Input
    verb: tuple[str, ...]
    # The options of `convert` that make a second checkpoint, to compare with.
    other_layout: tuple[str, ...] = ()
    max_ratio: float = 1.0


@dataclass(frozen=True)
class LatencyJob:
    """One `merge` in which every open and read is delayed, against the same on two threads."""

    name: str
    title: str
    input: inputs.Input
    max_ratio: float = 0.25
    max_runs: int = 1


@dataclass(frozen=True)
class RespellJob:
    """One `convert` that changes names and shapes, against a `merge` of the same source."""

    name: str
    title: str
    input: inputs.Input
    to: str
    # The formats that the input goes through to become the source.
    through: tuple[str, ...] = ()
    max_ratio: float = 1.1
    # If this is set, the job is a dry run that must take no longer.
    max_planning_seconds: float | None = None


@dataclass(frozen=True)
class ArithmeticJob:
    """One job that computes, against `cp -r` of one model in bfloat16."""

    name: str
    title: str
    input: inputs.Input
    kind: Literal["lora", "average", "from-fp8", "from-mxfp4", "to-fp8"]
    max_ratio: float
    rank: int = 16
    # How many times faster than peft's load, merge and save it must be.
    min_speedup: float | None = None


@dataclass(frozen=True)
class LargeArithmeticJob:
    """One run of a job that computes, for its peak memory."""

    name: str
    title: str
    input: inputs.Input
    kind: Literal["lora", "average"]


# The options for each format of a RespellJob.
LAYOUTS = {
    "megatron": ("--names", "te-grouped", "--tp", "4", "--etp", "1", "--ep", "4"),
    "megatron-dist": ("--names", "te-grouped"),
}

AnyJob = (
    Job
    | RespellJob
    | ArithmeticJob
    | LargeArithmeticJob
    | LatencyJob
    | ReadJob
    | MegatronJob
    | ZeroJob
    | LiveJob
)

_LIKE_CP = SpeedTarget(CP, MAX_CP_RATIO)

JOBS: tuple[AnyJob, ...] = (
    Job("rows", "row shards to safetensors", inputs.ROWS, _LIKE_CP),
    Job("columns", "column shards to safetensors", inputs.COLUMNS, _LIKE_CP),
    Job("torch", "row shards to `torch.save`", inputs.ROWS, _LIKE_CP, format="torch"),
    Job("cast", "fp32 to bf16", inputs.ROWS_FP32, _LIKE_CP, dtype="bfloat16"),
    Job("accelerate", "row shards to safetensors", inputs.ROWS, SpeedTarget(ACCELERATE, 0.1)),
    LiveJob("dcp-load", f"`dcp.load` on {LIVE_RANKS} ranks", inputs.ROWS, "load"),
    LiveJob("dcp-save", f"`dcp.save` on {LIVE_RANKS} ranks, no sync", inputs.ROWS, "save"),
    LiveJob(
        "dcp-save-sync",
        f"`dcp.save` on {LIVE_RANKS} ranks, `sync_files`",
        inputs.ROWS,
        "save",
        sync_files=True,
        max_ratio=0.7,
    ),
    Job("convert", "DCP with AdamW, 4 to 3 ranks", inputs.TRAINING, _LIKE_CP, dp=3),
    MegatronJob("tp-split", "Megatron, TP 1 to 4", inputs.MEGATRON_TP1, tp=4),
    MegatronJob("tp-merge", "Megatron, TP 4 to 2", inputs.MEGATRON_TP4, tp=2),
    MegatronJob(
        "tp-to-hf", "Megatron, TP 4, PP 2 to Hugging Face", inputs.MEGATRON_TP4_PP2, tp=None
    ),
    RespellJob("unstack", f"MoE of {inputs.EXPERTS} experts to Hugging Face", inputs.MOE, "hf"),
    RespellJob("restack", "the same, back to a live DCP", inputs.MOE, "dcp", ("hf",)),
    *(
        job
        for to, title in (("megatron", "TP 4, EP 4"), ("megatron-dist", "`torch_dist`"))
        for job in (
            RespellJob(f"to-{to}", f"DeepSeek to Megatron, {title}", inputs.DEEPSEEK, to, ("hf",)),
            RespellJob(f"from-{to}", "the same, back", inputs.DEEPSEEK, "hf", ("hf", to)),
        )
    ),
    *(
        RespellJob(
            name,
            f"61 layers of 256 experts {way}, dry run",
            inputs.DEEPSEEK_COUNTS,
            *path,
            max_planning_seconds=5,
        )
        for name, way, path in (
            ("plan-import", "to Megatron", ("megatron", ("hf",))),
            ("plan-export", "to Hugging Face", ("hf", ("megatron-dist",))),
        )
    ),
    ArithmeticJob("lora", "merge an adapter of rank 16", inputs.ROWS, "lora", 2, min_speedup=10),
    ArithmeticJob("lora-128", "the same, of rank 128", inputs.ROWS, "lora", math.inf, rank=128),
    ArithmeticJob("average", "average of four", inputs.ROWS, "average", 2),
    ArithmeticJob("from-fp8", "FP8 to bf16", inputs.ROWS, "from-fp8", 1.5),
    ArithmeticJob("from-mxfp4", "MXFP4 to bf16", inputs.ROWS, "from-mxfp4", 1.5),
    ArithmeticJob("to-fp8", "bf16 to FP8", inputs.ROWS, "to-fp8", 1.5),
    ZeroJob("zero2-master", "ZeRO-2, master weights", inputs.ZERO2, min_speedup=15),
    ZeroJob("zero2-dp", "ZeRO-2, 4 to 3 ranks", inputs.ZERO2, min_speedup=10, dp=3),
    ZeroJob("zero3-master", "ZeRO-3, master weights", inputs.ZERO3, min_speedup=15),
    ZeroJob("zero3-dp", "ZeRO-3, 4 to 3 ranks", inputs.ZERO3, min_speedup=10, dp=3),
    ReadJob("verify", "`verify`, DCP with AdamW", inputs.TRAINING, ("verify",)),
    ReadJob("verify-zero", "`verify`, ZeRO-2", inputs.ZERO2, ("verify",)),
    ReadJob("digest", "`inspect --digest`, column shards", inputs.COLUMNS, ("inspect", "--digest")),
    ReadJob("diff", "`diff`, DCP on 4 and 3 ranks", inputs.TRAINING, ("diff",), ("--dp", "3")),
    ReadJob(
        "diff-hf",
        "`diff`, Megatron and Hugging Face",
        inputs.MEGATRON_TP4_PP2,
        ("diff",),
        ("--to", "hf"),
    ),
    Job("threads", "column shards on 256 threads", inputs.COLUMNS, threads="256"),
    Job(
        "threads-convert", "DCP, 4 to 3 ranks on 256 threads", inputs.TRAINING, dp=3, threads="256"
    ),
    LatencyJob("latency", "row shards, 2 ms for each read", inputs.ROWS),
    # Last, because they push the other inputs out of the page cache.
    Job("one-tensor", "one tensor, sparse input", inputs.ONE_TENSOR),
    Job("tenfold", "ten times the size, sparse input", inputs.TENFOLD),
    LargeArithmeticJob("tenfold-lora", "the same: merge an adapter", inputs.TENFOLD, "lora"),
    LargeArithmeticJob("tenfold-average", "the same: average", inputs.TENFOLD, "average"),
)
