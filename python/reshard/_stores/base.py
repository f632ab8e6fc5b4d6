"""What all remote stores share. The library calls these methods from many threads."""

import abc
import contextlib
import functools
import posixpath
import threading
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from reshard._errors import FileSystemError, NotFoundError, ReshardError, UnsupportedError
from reshard._stores.small_reads import LARGEST_READ, SmallReads

MOST_NAMES = 1_000_000


class Entry(NamedTuple):
    is_folder: bool
    size_bytes: int = 0
    #: Names one version of a file, as an ETag does.
    tag: str = ""


FOLDER = Entry(is_folder=True)
Listing = dict[str, Entry]


class DeniedError(FileSystemError):
    """The service has refused a request to these credentials."""


class ObjectStore(abc.ABC):
    """Lists each folder once, and answers all questions about its files from that.

    A path has the form "/bucket/key".
    """

    #: How many parts of a path name the bucket or the repository.
    ROOT_DEPTH = 1

    def __init__(self, scheme: str, upload_bytes: int) -> None:
        self.scheme = scheme
        self._lock = threading.RLock()
        #: A folder above a named path has None if it cannot be listed.
        self._listings: dict[str, Listing | None] = {}
        self._small_reads = SmallReads()
        self._named: list[str] = []
        self._failure: ReshardError | None = None

    @abc.abstractmethod
    def _list(self, folder: str) -> Listing: ...

    @abc.abstractmethod
    def _head(self, path: str) -> Entry | None: ...

    @abc.abstractmethod
    def _read(self, path: str, tag: str, offset: int, into: memoryview) -> None: ...

    @abc.abstractmethod
    def _explain(self, error: Exception, path: str, action: str) -> ReshardError:
        """Puts a client's error into words of our own, since its text may hold a secret."""

    def add_named(self, path: str) -> None:
        """Records a path that the user gave. The folders above it may be closed to them."""
        self._named.append(normal_path(path))

    def find(self, path: str) -> Entry | None:
        path = normal_path(path)
        if _depth(path) <= self.ROOT_DEPTH:
            return FOLDER
        folder, name = posixpath.split(path)
        if (listing := self._listing(folder)) is not None:
            return listing.get(name)
        if self._listing(path) != {}:
            return FOLDER
        with self._request(path, "examine it"):
            return self._head(path)

    def names_in(self, folder: str) -> list[str]:
        with self._lock:
            return list(self._listing(normal_path(folder)) or ())

    def read(self, path: str, tag: str, offset: int, into: memoryview) -> None:
        """Fills `into` from the version `tag` of a file, or raises."""
        path = normal_path(path)
        fetch = functools.partial(self._read, path, tag)
        with into, self._request(path, "read it"):
            # A job reads its own mark to learn whether that is still there.
            if len(into) > LARGEST_READ or _is_mark(path):
                fetch(offset, into)
            elif into:
                size_bytes = entry.size_bytes if (entry := self.find(path)) else 0
                self._small_reads.read((path, tag), size_bytes, offset, into, fetch)

    def create(self, path: str, size_bytes: int) -> object:
        raise self.error(UnsupportedError, path, "this store can only be read")

    def remove(self, path: str) -> None:
        raise self.error(UnsupportedError, path, "this store can only be read")

    def refresh(self) -> None:
        """Forgets the listings, and raises the first failure since the last call.

        A job passes over some files that it cannot read. It calls this before it commits, so that
        an outage never leads to an output without them.
        """
        with self._lock:
            self._listings.clear()
            failure, self._failure = self._failure, None
        if failure:
            raise failure

    def error(
        self, kind: type[ReshardError], path: str, text: str, hint: str | None = None
    ) -> ReshardError:
        error = kind(f"{self.scheme}:/{path}: {text}")
        error.file, error.hint = f"{self.scheme}:/{path}", hint
        return error

    def _listing(self, folder: str) -> Listing | None:
        if _depth(folder) < self.ROOT_DEPTH:
            return {}
        with self._lock:
            if folder not in self._listings:
                self._listings[folder] = self._list_unless_closed(folder)
            return self._listings[folder]

    def _list_unless_closed(self, folder: str) -> Listing | None:
        earlier = self._failure
        try:
            with self._request(folder, "list it"):
                listing = self._list(folder)
                if len(listing) > MOST_NAMES:
                    reason = f"it has more than {MOST_NAMES:,} names"
                    raise self.error(UnsupportedError, folder, reason)
        except (DeniedError, UnsupportedError):
            if folder in self._named or not any(
                one.startswith(f"{folder}/") for one in self._named
            ):
                raise
            self._failure = earlier
            return None
        return listing

    def _record(self, path: str, entry: Entry | None) -> None:
        """Enters this job's own change into the listings. None stands for a removal."""
        with self._lock:
            folder, name = posixpath.split(path)
            listing = self._listings.get(folder)
            if listing is not None and entry is None:
                listing.pop(name, None)
            elif listing is not None and entry is not None:
                listing[name] = entry
            if entry is not None and _depth(folder) > self.ROOT_DEPTH:
                self._record(folder, FOLDER)

    @contextlib.contextmanager
    def _request(self, path: str, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            own = error if isinstance(error, ReshardError) else self._explain(error, path, action)
        else:
            return
        # Another job's mark may vanish at any time, and need not be open to this user.
        if not (_is_mark(path) and isinstance(own, NotFoundError | DeniedError)):
            self._failure = self._failure or own
        raise own from None


def normal_path(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def _is_mark(path: str) -> bool:
    return posixpath.basename(path).startswith(".reshard-")


def _depth(path: str) -> int:
    return len(PurePosixPath(path).parts) - 1
