"""The exceptions, one for each kind of error that the command reports."""

import json
from collections.abc import Sequence


class ReshardError(Exception):
    """Every failure of reshard. `details` lists such things as each missing file.

    `file` and `tensor` say what is at fault, and `options` lists the keywords that the error names.
    `cause` tells some faults apart within one class, such as "checksum".
    """

    details: Sequence[str] = ()
    hint: str | None = None
    cause: str | None = None
    file: str | None = None
    tensor: str | None = None
    options: Sequence[str] = ()


class UsageError(ReshardError, ValueError):
    """The options make no sense, alone or for this checkpoint."""


class NotFoundError(ReshardError):
    """A file, a part or a tensor that is needed is not there."""


class DamagedError(ReshardError):
    """The files are cut short, mixed, inconsistent or fail a checksum."""


class UnsupportedError(ReshardError):
    """The files are sound, but hold something that cannot be read or written."""


class AmbiguousError(ReshardError):
    """The files do not determine the result; an option does."""


class ExistsError(ReshardError):
    """The output would replace or hide something."""


class FileSystemError(ReshardError):
    """A system call or a request to a store failed, or the disk has no room."""


#: These are in the order of the library's ErrorKind.
_BY_KIND: dict[str, type[ReshardError]] = {
    "usage": UsageError,
    "not_found": NotFoundError,
    "damaged": DamagedError,
    "unsupported": UnsupportedError,
    "ambiguous": AmbiguousError,
    "exists": ExistsError,
    "system": FileSystemError,
}


def from_native(text: str, as_json: str) -> ReshardError:
    fields = json.loads(as_json)["error"]
    error = _BY_KIND.get(fields["kind"], ReshardError)(text)
    for name in ("details", "hint", "cause", "file", "tensor", "options"):
        setattr(error, name, fields[name])
    return error


def to_native(error: Exception) -> tuple[int, str, str, str]:
    """The number of an error's kind, its file, its text and its hint."""
    if not isinstance(error, ReshardError):
        error = FileSystemError(f"a store failed with a {type(error).__name__}")
    kind = next(at for at, one in enumerate(_BY_KIND.values()) if isinstance(error, one))
    file, text, hint = (
        one.encode(errors="backslashreplace").decode()
        for one in (error.file or "", str(error), error.hint or "")
    )
    return kind, file, text, hint
