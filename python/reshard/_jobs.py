"""The command's verbs as functions. Each keyword is the option of that name."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from reshard import _core
from reshard._results import Comparison, Inspection, Report, Verdict
from reshard._process_group import process_group

StrPath = str | os.PathLike[str]
Patterns = str | Iterable[str]
Progress = Callable[[int, int], object]
OptimizerOrder = Literal["model"]
Target = Literal[
    "hf", "dcp", "fsdp", "fsdp-full", "megatron", "megatron-dist", "modelscope", "deepspeed"
]


def merge(
    checkpoint: StrPath,
    out: StrPath,
    *,
    part: Literal["model", "master", "optimizer"] = "model",
    format: Literal["safetensors", "torch"] | None = None,
    max_shard_size: int | str | None = None,
    dtype: object = None,
    dtype_of: Mapping[str, object] | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    strip_prefix: Patterns = (),
    keep_wrappers: bool = False,
    tag: str | None = None,
    model_index: int | None = None,
    key: str | None = None,
    shapes: StrPath | None = None,
    rules: StrPath | None = None,
    source_ranks: int | None = None,
    optimizer_order: OptimizerOrder | None = None,
    force: bool = False,
    verify: bool = False,
    resume: bool = False,
    sync: bool = True,
    checksums: bool = True,
    replicas: Literal["equal", "first"] = "equal",
    dry_run: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    distributed: bool = False,
) -> Report:
    """Writes one part of a checkpoint as whole tensors.

    `dtype` is a name or a torch.dtype, and `dtype_of` maps globs to such types.

    `progress(done_bytes, total_bytes)` is called on this thread. An exception from it, or Ctrl-C,
    stops the job and removes what it wrote.

    With `distributed`, every rank of the default process group makes the same call, and they share
    the work. All return the report, or all raise.
    """
    with process_group(distributed) as ranks:
        options = _core.MergeOptions(
            _core.SourceOptions(
                tag, model_index, key, shapes, rules, source_ranks, optimizer_order
            ),
            _selection(include, exclude, strip_prefix, keep_wrappers, dtype, dtype_of),
            part,
            format,
            _text(max_shard_size),
        )
        settings = _core.JobSettings(
            threads or 0, checksums, replicas, force, sync, dry_run, progress, verify, resume
        )
        return report_from(_core.merge(checkpoint, out, options, settings, ranks))


def convert(
    checkpoint: StrPath,
    out: StrPath,
    *,
    to: Target | None = None,
    dp: int | None = None,
    tp: int | None = None,
    pp: int | None = None,
    vpp: int | None = None,
    ep: int | None = None,
    etp: int | None = None,
    stage_layers: Iterable[int] = (),
    names: Literal["local", "te", "te-grouped"] | None = None,
    vocab_size: int | None = None,
    vocab_multiple: int | None = None,
    zero_stage: Literal[1, 2, 3] | None = None,
    sub_group_size: int | None = None,
    round_robin: bool | None = None,
    optimizer: bool = True,
    like: StrPath | None = None,
    max_shard_size: int | str | None = None,
    dtype: object = None,
    dtype_of: Mapping[str, object] | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    strip_prefix: Patterns = (),
    keep_wrappers: bool = False,
    tag: str | None = None,
    model_index: int | None = None,
    key: str | None = None,
    shapes: StrPath | None = None,
    rules: StrPath | None = None,
    source_ranks: int | None = None,
    optimizer_order: OptimizerOrder | None = None,
    force: bool = False,
    verify: bool = False,
    resume: bool = False,
    sync: bool = True,
    checksums: bool = True,
    replicas: Literal["equal", "first"] = "equal",
    dry_run: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    distributed: bool = False,
) -> Report:
    """Writes a checkpoint in another format, or for another number of ranks. See `merge`."""
    with process_group(distributed) as ranks:
        options = _core.ConvertOptions(
            _core.SourceOptions(
                tag, model_index, key, shapes, rules, source_ranks, optimizer_order
            ),
            _selection(include, exclude, strip_prefix, keep_wrappers, dtype, dtype_of),
            to,
            dp,
            optimizer,
            like,
            _text(max_shard_size),
            _core.ModelParallel(tp, pp, vpp, ep, etp, list(stage_layers)),
            names,
            vocab_size,
            vocab_multiple,
            _core.ZeroOptions(zero_stage, sub_group_size, round_robin),
        )
        settings = _core.JobSettings(
            threads or 0, checksums, replicas, force, sync, dry_run, progress, verify, resume
        )
        return report_from(_core.convert(checkpoint, out, options, settings, ranks))


def inspect(
    checkpoint: StrPath,
    *,
    tensors: bool = False,
    map: bool = False,
    digest: bool = False,
    tag: str | None = None,
    model_index: int | None = None,
    key: str | None = None,
    shapes: StrPath | None = None,
    rules: StrPath | None = None,
    source_ranks: int | None = None,
    optimizer_order: OptimizerOrder | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Inspection:
    """Says what a checkpoint is and holds. Only `digest` reads more than its metadata."""
    source = _core.SourceOptions(
        tag, model_index, key, shapes, rules, source_ranks, optimizer_order
    )
    settings = _reading(threads, progress)
    inspection: Inspection = json.loads(
        _core.inspect(checkpoint, source, tensors, map, digest, settings)
    )
    return inspection


def verify(
    checkpoint: StrPath,
    *,
    quick: bool = False,
    tag: str | None = None,
    model_index: int | None = None,
    key: str | None = None,
    shapes: StrPath | None = None,
    rules: StrPath | None = None,
    source_ranks: int | None = None,
    optimizer_order: OptimizerOrder | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    distributed: bool = False,
) -> Verdict:
    """Lists all that is wrong with a checkpoint. Damage raises nothing: look at `["ok"]`."""
    with process_group(distributed) as ranks:
        source = _core.SourceOptions(
            tag, model_index, key, shapes, rules, source_ranks, optimizer_order
        )
        verdict: Verdict = json.loads(
            _core.verify(checkpoint, source, quick, _reading(threads, progress), ranks)
        )
    return verdict


def diff(
    a: StrPath,
    b: StrPath,
    *,
    part: Literal["model", "master", "optimizer"] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    vocab_size: int | None = None,
    dtype: object = None,
    dtype_of: Mapping[str, object] | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    strip_prefix: Patterns = (),
    keep_wrappers: bool = False,
    tag: str | None = None,
    model_index: int | None = None,
    key: str | None = None,
    shapes: StrPath | None = None,
    tag_b: str | None = None,
    model_index_b: int | None = None,
    key_b: str | None = None,
    shapes_b: StrPath | None = None,
    source_ranks_b: int | None = None,
    optimizer_order_b: OptimizerOrder | None = None,
    rules: StrPath | None = None,
    source_ranks: int | None = None,
    optimizer_order: OptimizerOrder | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Compares two checkpoints as models. A difference raises nothing: look at `["equal"]`."""
    options = _core.DiffOptions(
        _core.SourceOptions(tag, model_index, key, shapes, rules, source_ranks, optimizer_order),
        _core.SourceOptions(
            tag_b, model_index_b, key_b, shapes_b, rules, source_ranks_b, optimizer_order_b
        ),
        _selection(include, exclude, strip_prefix, keep_wrappers, dtype, dtype_of),
        part,
        atol,
        rtol,
        vocab_size,
    )
    comparison: Comparison = json.loads(_core.diff(a, b, options, _reading(threads, progress)))
    for warning in comparison["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return comparison


def report_from(as_json: str) -> Report:
    report: Report = json.loads(as_json)
    for warning in report["warnings"]:
        warnings.warn(warning, stacklevel=3)
    return report


def _reading(threads: int | None, progress: Progress | None) -> _core.JobSettings:
    return _core.JobSettings(threads or 0, True, "equal", False, False, False, progress)


def _selection(
    include: Patterns,
    exclude: Patterns,
    prefixes: Patterns,
    keep_wrappers: bool,
    dtype: object,
    dtype_of: Mapping[str, object] | None,
) -> _core.Selection:
    def listed(patterns: Patterns) -> list[str]:
        return [patterns] if isinstance(patterns, str) else list(patterns)

    return _core.Selection(
        listed(include),
        listed(exclude),
        listed(prefixes),
        keep_wrappers,
        None if dtype is None else _dtype_name(dtype),
        [(glob, _dtype_name(own)) for glob, own in (dtype_of or {}).items()],
    )


def _dtype_name(dtype: object) -> str:
    # NumPy's scalar types print as classes.
    return str(getattr(dtype, "__name__", dtype))


def _text(value: object) -> str | None:
    return None if value is None else str(value)
