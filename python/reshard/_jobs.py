"""The command's verbs as functions. Each keyword is the option of that name."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

from reshard import _core
from reshard._core import Verb
from reshard._options import Progress, StrPath, request, takes_options
from reshard._process_group import process_group
from reshard._results import Comparison, Inspection, Report, Verdict

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from reshard import _keywords


@takes_options(Verb.MERGE)
def merge(
    checkpoint: StrPath,
    out: StrPath,
    *,
    progress: Progress | None = None,
    distributed: bool = False,
    **options: Unpack[_keywords.Merge],
) -> Report:
    """Writes one part of a checkpoint as whole tensors.

    `dtype` is a name or a torch.dtype, and `dtype_of` maps globs to such types.

    `progress(done_bytes, total_bytes)` is called on this thread. An exception from it, or Ctrl-C,
    stops the job and removes what it wrote.

    With `distributed`, every rank of the default process group makes the same call, and they share
    the work. All return the report, or all raise.
    """
    return cast(Report, _run(Verb.MERGE, [checkpoint, out], options, progress, distributed))


@takes_options(Verb.CONVERT)
def convert(
    checkpoint: StrPath,
    out: StrPath,
    *,
    progress: Progress | None = None,
    distributed: bool = False,
    **options: Unpack[_keywords.Convert],
) -> Report:
    """Writes a checkpoint in another format, or for another number of ranks. See `merge`."""
    return cast(Report, _run(Verb.CONVERT, [checkpoint, out], options, progress, distributed))


@takes_options(Verb.AVERAGE)
def average(
    checkpoints: Iterable[StrPath],
    out: StrPath,
    *,
    progress: Progress | None = None,
    distributed: bool = False,
    **options: Unpack[_keywords.Average],
) -> Report:
    """Writes the weighted mean of several checkpoints of one model. See `merge`."""
    if isinstance(checkpoints, str | os.PathLike):
        raise TypeError("average() takes a list of checkpoints, not one path")
    return cast(Report, _run(Verb.AVERAGE, [*checkpoints, out], options, progress, distributed))


@takes_options(Verb.INSPECT)
def inspect(
    checkpoint: StrPath,
    *,
    progress: Progress | None = None,
    **options: Unpack[_keywords.Inspect],
) -> Inspection:
    """Says what a checkpoint is and holds. Only `digest` reads more than its metadata."""
    return cast(Inspection, _run(Verb.INSPECT, [checkpoint], options, progress))


@takes_options(Verb.VERIFY)
def verify(
    checkpoint: StrPath,
    *,
    progress: Progress | None = None,
    distributed: bool = False,
    **options: Unpack[_keywords.Verify],
) -> Verdict:
    """Lists all that is wrong with a checkpoint. Damage raises nothing: look at `["ok"]`."""
    return cast(Verdict, _run(Verb.VERIFY, [checkpoint], options, progress, distributed))


@takes_options(Verb.DIFF)
def diff(
    a: StrPath,
    b: StrPath,
    *,
    progress: Progress | None = None,
    **options: Unpack[_keywords.Diff],
) -> Comparison:
    """Compares two checkpoints as models. A difference raises nothing: look at `["equal"]`."""
    return cast(Comparison, _run(Verb.DIFF, [a, b], options, progress))


def result_from(as_json: str, stacklevel: int = 3) -> Any:
    """Also issues the result's warnings. By default they point at the caller's caller."""
    result = json.loads(as_json)
    for warning in result.get("warnings", ()):
        warnings.warn(warning, stacklevel=stacklevel)
    return result


def _run(
    verb: Verb,
    paths: list[StrPath],
    options: Mapping[str, object],
    progress: Progress | None,
    distributed: bool = False,
) -> Any:
    with process_group(distributed) as ranks:
        return result_from(_core.run(request(verb, paths, options, progress), ranks), stacklevel=4)
