# The keywords of each verb, for type checkers. `make stubs` writes this from the table of options.

from collections.abc import Iterable, Mapping
from typing import Literal, TypedDict

from reshard._options import StrPath

class Merge(TypedDict, total=False):
    part: Literal["model", "master", "optimizer"] | None
    format: Literal["safetensors", "torch"] | None
    max_shard_size: int | str | None
    dtype: object | None
    dtype_of: Mapping[str, object] | None
    include: StrPath | Iterable[StrPath] | None
    exclude: StrPath | Iterable[StrPath] | None
    strip_prefix: StrPath | Iterable[StrPath] | None
    rename: Mapping[str, str] | None
    keep_wrappers: bool | None
    tag: str | None
    model_index: int | None
    key: str | None
    shapes: StrPath | None
    source_ranks: int | None
    optimizer_order: Literal["model"] | None
    with_folders: StrPath | Iterable[StrPath] | None
    rules: StrPath | None
    ignore_setting: StrPath | Iterable[StrPath] | None
    force: bool | None
    verify: bool | None
    resume: bool | None
    checksums: bool | None
    replicas: Literal["equal", "first"] | None
    sync: bool | None
    dry_run: bool | None
    memory: int | str | None
    threads: int | None

class Convert(TypedDict, total=False):
    to: (
        Literal[
            "hf",
            "dcp",
            "fsdp",
            "fsdp-full",
            "megatron",
            "megatron-dist",
            "modelscope",
            "deepspeed",
            "fsdp-ranks",
            "lightning",
            "megatron-bridge",
            "torchtitan",
        ]
        | None
    )
    dp: int | None
    tp: int | None
    pp: int | None
    vpp: int | None
    ep: int | None
    etp: int | None
    stage_layers: Iterable[int] | None
    names: Literal["local", "te", "te-grouped"] | None
    zero_stage: int | None
    sub_group_size: int | None
    round_robin: bool | None
    vocab_size: int | None
    vocab_multiple: int | None
    optimizer: bool | None
    like: StrPath | None
    max_shard_size: int | str | None
    merge_adapter: bool | None
    quantize: Literal["fp8"] | None
    dtype: object | None
    dtype_of: Mapping[str, object] | None
    include: StrPath | Iterable[StrPath] | None
    exclude: StrPath | Iterable[StrPath] | None
    strip_prefix: StrPath | Iterable[StrPath] | None
    rename: Mapping[str, str] | None
    keep_wrappers: bool | None
    tag: str | None
    model_index: int | None
    key: str | None
    shapes: StrPath | None
    source_ranks: int | None
    optimizer_order: Literal["model"] | None
    with_folders: StrPath | Iterable[StrPath] | None
    rules: StrPath | None
    ignore_setting: StrPath | Iterable[StrPath] | None
    force: bool | None
    verify: bool | None
    resume: bool | None
    checksums: bool | None
    replicas: Literal["equal", "first"] | None
    sync: bool | None
    dry_run: bool | None
    memory: int | str | None
    threads: int | None

class Average(TypedDict, total=False):
    to: (
        Literal[
            "hf",
            "dcp",
            "fsdp",
            "fsdp-full",
            "megatron",
            "megatron-dist",
            "modelscope",
            "deepspeed",
            "fsdp-ranks",
            "lightning",
            "megatron-bridge",
            "torchtitan",
        ]
        | None
    )
    dp: int | None
    tp: int | None
    pp: int | None
    vpp: int | None
    ep: int | None
    etp: int | None
    stage_layers: Iterable[int] | None
    names: Literal["local", "te", "te-grouped"] | None
    zero_stage: int | None
    sub_group_size: int | None
    round_robin: bool | None
    vocab_size: int | None
    vocab_multiple: int | None
    like: StrPath | None
    max_shard_size: int | str | None
    weights: Iterable[float] | None
    quantize: Literal["fp8"] | None
    dtype: object | None
    dtype_of: Mapping[str, object] | None
    include: StrPath | Iterable[StrPath] | None
    exclude: StrPath | Iterable[StrPath] | None
    strip_prefix: StrPath | Iterable[StrPath] | None
    rename: Mapping[str, str] | None
    keep_wrappers: bool | None
    tag: str | None
    model_index: int | None
    key: str | None
    shapes: StrPath | None
    source_ranks: int | None
    optimizer_order: Literal["model"] | None
    rules: StrPath | None
    ignore_setting: StrPath | Iterable[StrPath] | None
    force: bool | None
    verify: bool | None
    resume: bool | None
    checksums: bool | None
    replicas: Literal["equal", "first"] | None
    sync: bool | None
    dry_run: bool | None
    memory: int | str | None
    threads: int | None

class Inspect(TypedDict, total=False):
    tensors: bool | None
    map: bool | None
    digest: bool | None
    with_rules: bool | None
    tag: str | None
    model_index: int | None
    key: str | None
    shapes: StrPath | None
    source_ranks: int | None
    optimizer_order: Literal["model"] | None
    with_folders: StrPath | Iterable[StrPath] | None
    rules: StrPath | None
    ignore_setting: StrPath | Iterable[StrPath] | None
    memory: int | str | None
    threads: int | None

class Verify(TypedDict, total=False):
    quick: bool | None
    tag: str | None
    model_index: int | None
    key: str | None
    shapes: StrPath | None
    source_ranks: int | None
    optimizer_order: Literal["model"] | None
    with_folders: StrPath | Iterable[StrPath] | None
    rules: StrPath | None
    ignore_setting: StrPath | Iterable[StrPath] | None
    memory: int | str | None
    threads: int | None

class Diff(TypedDict, total=False):
    part: Literal["model", "master", "optimizer"] | None
    atol: float | None
    rtol: float | None
    vocab_size: int | None
    dtype: object | None
    dtype_of: Mapping[str, object] | None
    include: StrPath | Iterable[StrPath] | None
    exclude: StrPath | Iterable[StrPath] | None
    strip_prefix: StrPath | Iterable[StrPath] | None
    rename: Mapping[str, str] | None
    keep_wrappers: bool | None
    tag: str | None
    tag_b: str | None
    model_index: int | None
    model_index_b: int | None
    key: str | None
    key_b: str | None
    shapes: StrPath | None
    shapes_b: StrPath | None
    source_ranks: int | None
    source_ranks_b: int | None
    optimizer_order: Literal["model"] | None
    optimizer_order_b: Literal["model"] | None
    with_folders: StrPath | Iterable[StrPath] | None
    with_folders_b: StrPath | Iterable[StrPath] | None
    rules: StrPath | None
    ignore_setting: StrPath | Iterable[StrPath] | None
    memory: int | str | None
    threads: int | None

class Open(TypedDict, total=False):
    tag: str | None
    model_index: int | None
    key: str | None
    shapes: StrPath | None
    source_ranks: int | None
    optimizer_order: Literal["model"] | None
    with_folders: StrPath | Iterable[StrPath] | None
    rules: StrPath | None
    ignore_setting: StrPath | Iterable[StrPath] | None
