"""The metadata that torch's planner looks keys up in.

The planner stops at the first key or shape that does not fit, and never shows a reader the state
dict. So the catalog agrees to whatever it is asked, and keeps a list of what was wrong.
"""

from collections.abc import KeysView
from typing import Any, cast

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)

from reshard import _core
from reshard.dcp._contents import Contents, flat

Entry = TensorStorageMetadata | BytesStorageMetadata


class _WatchedShape(tuple[int, ...]):
    key: str
    mismatches: list[str]

    def __ne__(self, wanted: Any) -> bool:
        if tuple(self) != tuple(wanted):
            self.mismatches.append(
                f"{self.key!r} has the shape {list(self)}, but {list(wanted)} is wanted"
            )
        return False


class Catalog(dict[str, Entry]):
    def __init__(self, contents: Contents, strict: bool) -> None:
        super().__init__()
        self.mismatches: list[str] = []
        self._contents = contents
        self._strict = strict
        for path, leaf in contents.leaves.items():
            self[flat(path)] = self._entry(flat(path), leaf)

    def __contains__(self, key: object) -> bool:
        return (
            self._strict or super().__contains__(key) or self._contents.find(str(key)) is not None
        )

    def __missing__(self, key: str) -> Entry:
        found = self._contents.find(key)
        if found is None:
            self.mismatches.append(f"{key!r} is not in the checkpoint")
        return self._entry(key, found)

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        """The planner asks for the groups as one item if it sees them here as one."""
        return dict.fromkeys([*self, *self._contents.group_keys]).keys()

    def _entry(self, key: str, found: object) -> Entry:
        if not isinstance(found, _core.Tensor):
            return BytesStorageMetadata()
        shape = _WatchedShape(found.shape)
        shape.key, shape.mismatches = key, self.mismatches
        # With one chunk, each rank asks for exactly its own box.
        whole = ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
        properties = TensorProperties(dtype=getattr(torch, found.dtype))
        return TensorStorageMetadata(properties, cast(torch.Size, shape), [whole])
