"""A bucket, in the form in which torch's FileSystemWriter uses a file system."""

import io
import os
from collections.abc import Generator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystemBase

from reshard import _core
from reshard._options import StrPath
from reshard._stores import split_url, store_for
from reshard._stores.base import ObjectStore

_UPLOAD_BYTES = 64 << 20


class BucketFiles(FileSystemBase):
    """torch writes its metadata under another name, removes the old ones, and renames the new.

    Here the last step uploads them, which replaces the old ones at once.
    """

    def __init__(self, url: StrPath) -> None:
        self._url = self.init_path(url)
        self._unsent = io.BytesIO()
        _ = self._store  # A bad URL is refused now.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_store"}

    @cached_property
    def _store(self) -> ObjectStore:
        store = store_for(self._url, None, _UPLOAD_BYTES)
        if store is None:
            _core.refuse_url(self._url)
        assert store
        return store

    def names(self) -> list[str]:
        self._store.refresh()
        return self._store.names_in(_path_of(self._url))

    def remove(self, path: StrPath) -> None:
        self._store.remove(_path_of(path))

    @contextmanager
    def create_stream(self, path: StrPath, mode: str) -> Generator[io.IOBase, None, None]:
        self._unsent = io.BytesIO()
        yield self._unsent

    def rename(self, path: StrPath, new_path: StrPath) -> None:
        content = self._unsent.getbuffer()
        upload: Any = self._store.create(_path_of(new_path), len(content))
        try:
            upload.write(content)
            upload.close()
        finally:
            upload.abort()

    def concat_path(self, path: StrPath, suffix: str) -> str:
        return f"{os.fspath(path)}/{suffix}"

    def init_path(self, path: StrPath) -> str:
        return ":/".join(split_url(os.fspath(path)))

    def exists(self, path: StrPath) -> bool:
        return os.path.basename(path) in self.names()

    def mkdir(self, path: StrPath) -> None:
        """A bucket has no folders to make."""

    def rm_file(self, path: StrPath) -> None:
        """The old metadata stay until `rename` replaces them."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        return bool(_core.scheme_of(checkpoint_id))


def _path_of(url: StrPath) -> str:
    return split_url(os.fspath(url))[1]
