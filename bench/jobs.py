"""What is measured, against what, and the targets."""

import sysconfig
from dataclasses import dataclass
from pathlib import Path

from bench import inputs

MAX_PEAK_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Baseline:
    """A command that takes the input and the output folder as its last two arguments."""

    label: str
    command: tuple[str, ...]
    max_runs: int | None = None


CP = Baseline("cp -r", ("cp", "-r"))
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
    """One `reshard merge`. Without a speed target it runs once, for its peak memory."""

    name: str
    title: str
    input: inputs.Input
    speed: SpeedTarget | None = None
    format: str | None = None
    dtype: str | None = None


JOBS = (
    Job("rows", "row shards to safetensors", inputs.ROWS, SpeedTarget(CP, 1.0)),
    Job("columns", "column shards to safetensors", inputs.COLUMNS, SpeedTarget(CP, 1.2)),
    Job("torch", "row shards to `torch.save`", inputs.ROWS, SpeedTarget(CP, 1.2), format="torch"),
    Job("cast", "fp32 to bf16", inputs.ROWS_FP32, SpeedTarget(CP, 1.2), dtype="bfloat16"),
    Job("accelerate", "row shards to safetensors", inputs.ROWS, SpeedTarget(ACCELERATE, 0.1)),
    # Last, because they push the other inputs out of the page cache.
    Job("one-tensor", "one tensor, sparse input", inputs.ONE_TENSOR),
    Job("tenfold", "ten times the size, sparse input", inputs.TENFOLD),
)
