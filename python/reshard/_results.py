"""What the jobs return: the dicts that the command prints with --json."""

from typing import TypedDict


class WrittenFile(TypedDict):
    path: str
    bytes: int


class Report(TypedDict):
    source: str
    source_format: str
    dry_run: bool
    files: list[WrittenFile]
    tensors: int
    bytes: int
    checked_bytes: int
    unchecked_bytes: int
    verified: bool
    kept_files: int
    removed: list[str]
    overflows: dict[str, int]
    notes: list[str]
    warnings: list[str]
    seconds: float


class Amount(TypedDict):
    tensors: int
    elements: int
    bytes: int


class PartSummary(Amount):
    dtypes: dict[str, Amount]


class ListedTensor(TypedDict):
    part: str
    name: str
    dtype: str
    shape: list[int]
    bytes: int
    tied_to: str | None
    problem: str | None


class MapRow(TypedDict):
    first: str
    last: str
    tensors: int
    bytes: int
    bytes_in_files: list[int]


class RankMap(TypedDict):
    files: list[str]
    rows: list[MapRow]


class _Summary(TypedDict):
    path: str
    format: str
    architecture: str | None
    ranks: int
    degrees: dict[str, int | None]
    step: int | None
    parameters: int
    parts: dict[str, PartSummary]
    extras: list[str]
    files: list[str]
    side_files: list[str]
    notes: list[str]
    unknown_globals: dict[str, str]


class PartDigest(TypedDict):
    digest: str
    tensors: dict[str, str]


class Inspection(_Summary, total=False):
    tensors: list[ListedTensor]
    map: dict[str, RankMap]
    digests: dict[str, PartDigest]
    rules: str


class Problem(TypedDict):
    kind: str
    message: str
    details: list[str]
    hint: str | None
    cause: str | None
    file: str | None
    tensor: str | None
    options: list[str]


class Verdict(TypedDict):
    ok: bool
    path: str
    format: str | None
    quick: bool
    files: int
    tensors: int
    checked_bytes: int
    unchecked_bytes: int
    problems: list[Problem]
    unchecked: list[str]
    notes: list[str]


class TensorType(TypedDict):
    dtype: str
    shape: list[int]


class Difference(TypedDict):
    kind: str
    part: str
    name: str
    message: str
    a: TensorType | None
    b: TensorType | None
    count: int | None
    largest_error: float | None
    index: list[int] | None


class Comparison(TypedDict):
    equal: bool
    a: str
    b: str
    parts: list[str]
    tensors: int
    largest_error: float | None
    differences: list[Difference]
    notes: list[str]
    warnings: list[str]
