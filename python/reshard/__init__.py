"""Merge, convert, verify and read model checkpoints, without PyTorch and without running pickles.

`reshard.dcp` and `reshard.compat` need PyTorch, and are imported on first use.
"""

import importlib
from types import ModuleType

from reshard._checkpoint import Checkpoint, LazyTensor, open
from reshard._core import __version__
from reshard._errors import (
    AmbiguousError,
    DamagedError,
    ExistsError,
    FileSystemError,
    NotFoundError,
    ReshardError,
    UnsupportedError,
    UsageError,
)
from reshard._jobs import average, convert, diff, inspect, merge, verify
from reshard._results import Comparison, Inspection, Report, Verdict

__all__ = [
    "AmbiguousError",
    "Checkpoint",
    "Comparison",
    "DamagedError",
    "ExistsError",
    "FileSystemError",
    "Inspection",
    "LazyTensor",
    "NotFoundError",
    "Report",
    "ReshardError",
    "UnsupportedError",
    "UsageError",
    "Verdict",
    "__version__",
    "average",
    "convert",
    "diff",
    "inspect",
    "merge",
    "open",
    "verify",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("dcp", "compat"):
        return importlib.import_module(f"reshard.{name}")
    raise AttributeError(f"module 'reshard' has no attribute {name!r}")
