"""The metadata that torch's planner looks keys up in.

The planner stops at the first key or shape that does not fit. So the catalog agrees to whatever it
is asked, and keeps a list of it, which the reader checks as a whole.
"""

from collections.abc import Callable, KeysView
from typing import Any, cast

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)

from reshard import _core
from reshard.dcp._contents import Contents
from reshard.dcp._tree import flat

Entry = TensorStorageMetadata | BytesStorageMetadata


class _AgreeableShape(tuple[int, ...]):
    on_compared: Callable[[torch.Size], None]

    def __ne__(self, wanted: Any) -> bool:
        self.on_compared(wanted)
        return False


class Catalog(dict[str, Entry]):
    def __init__(self, contents: Contents, strict: bool) -> None:
        super().__init__()
        #: The keys that were looked up, each with the shape wanted if it was taken for a tensor.
        self.asked: dict[str, list[int] | None] = {}
        self._anywhere = contents.anywhere()
        self._group_keys = contents.group_keys()
        self._strict = strict
        for path, leaf in contents.leaves():
            self[flat(path)] = self._entry(flat(path), leaf)

    def __contains__(self, key: object) -> bool:
        if self._strict or self._anywhere.find(str(key)) is not None:
            return True
        # The planner asks for a whole dict as one item, if that has no tensors.
        return any(own.startswith(f"{key}.") for own in self)

    def __getitem__(self, key: str) -> Entry:
        self.asked.setdefault(key, None)
        return self.get(key) or self._entry(key, self._anywhere.find(key))

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        """The planner asks for the groups as one item if it sees them here as one."""
        return dict.fromkeys([*self, *self._group_keys]).keys()

    def _entry(self, key: str, found: object) -> Entry:
        if not isinstance(found, _core.Tensor):
            return BytesStorageMetadata()
        # With one chunk, each rank asks for exactly its own box.
        chunks = [_whole(torch.Size(found.shape))]
        asked = self.asked

        def agree(wanted: torch.Size) -> None:
            asked[key] = list(wanted)
            chunks[0] = _whole(wanted)

        shape = _AgreeableShape(found.shape)
        shape.on_compared = agree
        properties = TensorProperties(dtype=getattr(torch, found.dtype))
        return TensorStorageMetadata(properties, cast(torch.Size, shape), chunks)


def _whole(shape: torch.Size) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
