import builtins
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, overload

__version__: str

_Path: TypeAlias = str | PathLike[str]
_Keys: TypeAlias = tuple[str | int, ...]

class SourceOptions:
    def __init__(
        self,
        tag: str | None = None,
        model_index: int | None = None,
        key: str | None = None,
        shapes: _Path | None = None,
        rules: _Path | None = None,
        source_ranks: int | None = None,
        optimizer_order: str | None = None,
    ) -> None: ...

class ModelParallel:
    def __init__(
        self,
        tp: int | None,
        pp: int | None,
        vpp: int | None,
        ep: int | None,
        etp: int | None,
        stage_layers: Sequence[int],
    ) -> None: ...

class ZeroOptions:
    def __init__(
        self, stage: int | None, sub_group_size: int | None, round_robin: bool | None
    ) -> None: ...

class Selection:
    def __init__(
        self,
        include: Sequence[str],
        exclude: Sequence[str],
        strip_prefix: Sequence[str],
        keep_wrappers: bool,
        dtype: str | None,
        dtype_of: Sequence[tuple[str, str]],
    ) -> None: ...

class JobSettings:
    def __init__(
        self,
        threads: int,
        checksums: bool,
        replicas: str,
        force: bool,
        sync: bool,
        dry_run: bool,
        progress: Callable[[int, int], object] | None,
        verify: bool = False,
        resume: bool = False,
    ) -> None: ...

class DiffOptions:
    def __init__(
        self,
        a: SourceOptions,
        b: SourceOptions,
        selection: Selection,
        part: str | None,
        atol: float | None,
        rtol: float | None,
        vocab_size: int | None,
    ) -> None: ...

class MergeOptions:
    def __init__(
        self,
        source: SourceOptions,
        selection: Selection,
        part: str,
        format: str | None,
        max_shard_size: str | None,
    ) -> None: ...

class ConvertOptions:
    def __init__(
        self,
        source: SourceOptions,
        selection: Selection,
        to: str | None,
        dp: int | None,
        optimizer: bool,
        like: _Path | None,
        max_shard_size: str | None,
        parallel: ModelParallel,
        names: str | None,
        vocab_size: int | None,
        vocab_multiple: int | None,
        zero: ZeroOptions,
    ) -> None: ...

class ProcessGroup:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self, rank: int, size: int, all_gather: Callable[[bytes], list[bytes]]
    ) -> None: ...
    def give_up(self, reason: str, /) -> None: ...

def run_command(words: Sequence[bytes], process_group: ProcessGroup, /) -> int: ...
def merge(
    checkpoint: _Path,
    out: _Path,
    options: MergeOptions,
    settings: JobSettings,
    process_group: ProcessGroup,
    /,
) -> str: ...
def convert(
    checkpoint: _Path,
    out: _Path,
    options: ConvertOptions,
    settings: JobSettings,
    process_group: ProcessGroup,
    /,
) -> str: ...
def merge_weights(checkpoint: _Path, out: _Path, safe: bool, remove: bool, /) -> str: ...
def write_modelscope_rank(
    checkpoint: _Path,
    out: _Path,
    rank: int,
    world_size: int,
    parameters: dict[str, list[int]],
    buffers: dict[str, list[int]],
    cuts: dict[str, tuple[int, int]],
    /,
) -> str: ...
def inspect(
    checkpoint: _Path,
    options: SourceOptions,
    with_tensors: bool,
    with_map: bool,
    with_digests: bool,
    settings: JobSettings,
    /,
) -> str: ...
def verify(
    checkpoint: _Path,
    options: SourceOptions,
    is_quick: bool,
    settings: JobSettings,
    process_group: ProcessGroup,
    /,
) -> str: ...
def diff(a: _Path, b: _Path, options: DiffOptions, settings: JobSettings, /) -> str: ...

class Tensor:
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def nbytes(self) -> int: ...
    def stepped(self, axis: int, begin: int, count: int, step: int, /) -> Tensor: ...
    def reshape(self, shape: Sequence[int], /) -> Tensor: ...
    def slice(self, origin: Sequence[int], shape: Sequence[int], /) -> Tensor: ...
    def cast(self, dtype: str, /) -> Tensor | None: ...
    def checked_cast(self, dtype: str, name: str, /) -> Tensor: ...
    def require_equal_replicas(self, name: str, /) -> None: ...
    def negated(self) -> Tensor: ...
    def conjugated(self) -> Tensor: ...

def view_memory(
    address_or_fetch: int | Callable[[int, int, int], object],
    size_bytes: int,
    dtype: str,
    shape: Sequence[int],
    strides: Sequence[int],
    offset_bytes: int,
    /,
) -> Tensor: ...
def read(
    requests: Sequence[tuple[Tensor, int, Sequence[int]]], finish_records: bool, threads: int, /
) -> None: ...
def refuse_url(path: _Path, /) -> None: ...
def write_distcp(
    path: _Path, items: Sequence[tuple[Tensor, bool]], sync: bool, threads: int, /
) -> list[int]: ...
def write_torch_file(
    path: _Path, pickled: Tensor, storages: Sequence[Tensor], sync: bool, /
) -> None: ...

class SavedValue:
    def bytes(self) -> builtins.bytes: ...

class _Trees(TypedDict):
    model_key: _Keys
    optimizer_key: _Keys
    model: list[tuple[_Keys, Tensor | SavedValue]]
    stacked_model: list[tuple[_Keys, Tensor | SavedValue]]
    masters: dict[str, Tensor]
    optimizer: list[tuple[_Keys, Tensor | SavedValue]]
    others: list[tuple[_Keys, Tensor | SavedValue]]

class Checkpoint:
    def __init__(self, path: _Path, options: SourceOptions, /) -> None: ...
    @property
    def path(self) -> Path: ...
    @property
    def format(self) -> str: ...
    @property
    def warnings(self) -> list[str]: ...
    def tensors(self, part: str, /) -> dict[str, Tensor]: ...
    def trees(self, with_optimizer: bool, /) -> _Trees: ...

def without_wrappers(name: str, /) -> str: ...
def read_torch_dict(
    path: _Path, ignored_keys: Sequence[str], make: Callable[..., object], /
) -> dict[Any, Any]: ...
def zero_files(checkpoint: _Path, /) -> tuple[int, int, int, list[Path]]: ...
def zero_fp32_weights(
    checkpoint: _Path, options: SourceOptions, exclude_frozen: bool, /
) -> dict[str, Tensor]: ...
def zero_to_fp32(
    checkpoint: _Path, out: _Path, options: MergeOptions, exclude_frozen: bool, /
) -> str: ...
