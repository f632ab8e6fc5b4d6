"""Models on the Hugging Face Hub, as hf://org/name[@revision]/path. They can only be read."""

import logging
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import HfApi, constants, errors, hf_hub_url, try_to_load_from_cache
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from reshard._errors import (
    FileSystemError,
    NotFoundError,
    ReshardError,
    UnsupportedError,
    UsageError,
)
from reshard._stores import base
from reshard._stores.base import FOLDER, DeniedError, Entry, Listing, ObjectStore

#: How often a body is asked for if it keeps breaking off. The client retries all else by itself.
_ATTEMPTS = 4
_TOKEN_HINT = "a private or gated model needs a token: run `hf auth login`, or set HF_TOKEN"


def _hide_secrets(record: logging.LogRecord) -> bool:
    """The client logs the URL of a request that it retries, with any password or signature."""
    record.msg = re.sub(r"(?<=://)[^/\s]*@|\?\S+=\S+", "", record.getMessage())
    record.args = ()
    return True


logging.getLogger("huggingface_hub.utils._http").addFilter(_hide_secrets)


@dataclass(frozen=True)
class _Snapshot:
    repository: str
    commit: str
    #: The listing of each folder, by its path within the repository.
    folders: dict[str, Listing]


class _TooManyNamesError(Exception):
    pass


class Hub(ObjectStore):
    ROOT_DEPTH = 2

    def __init__(self, scheme: str, upload_bytes: int) -> None:
        super().__init__(scheme, upload_bytes)
        #: A revision is resolved only once, so that all of a job's files are of one commit.
        self._snapshots: dict[str, _Snapshot] = {}

    def add_named(self, path: str) -> None:
        if path.count("/") < self.ROOT_DEPTH:
            raise self.error(UsageError, path, "a model's URL has the form hf://org/name")

    def _list(self, folder: str) -> Listing:
        snapshot, inner = self._resolve(folder)
        return snapshot.folders.get(inner, {})

    def _head(self, path: str) -> Entry | None:
        folder, name = posixpath.split(path)
        return self._list(folder).get(name)

    def _read(self, path: str, tag: str, offset: int, into: memoryview) -> None:
        snapshot, file = self._resolve(path)
        cached = try_to_load_from_cache(snapshot.repository, file, revision=snapshot.commit)
        entry = self._head(path)
        if isinstance(cached, str) and entry and Path(cached).stat().st_size == entry.size_bytes:
            with open(cached, "rb") as stream:
                stream.seek(offset)
                if stream.readinto(into) == len(into):
                    return
        url = hf_hub_url(snapshot.repository, file, revision=snapshot.commit)
        if not any(self._download(path, url, offset, into) for _ in range(_ATTEMPTS)):
            raise self.error(FileSystemError, path, "cannot read it: the connection keeps breaking")

    def _download(self, path: str, url: str, offset: int, into: memoryview) -> bool:
        """Returns False if the body breaks off."""
        wanted = f"{offset}-{offset + len(into) - 1}"
        headers = build_hf_headers() | {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff(
            "GET", url, headers=headers, timeout=timeout, follow_redirects=True
        ) as response:
            hf_raise_for_status(response)
            is_range = response.headers.get("Content-Range", "").startswith(f"bytes {wanted}/")
            is_whole = offset == 0 and response.headers.get("Content-Length") == str(len(into))
            if not (is_range if response.status_code == 206 else is_whole):
                raise self.error(FileSystemError, path, "the server does not send parts of files")
            filled = 0
            try:
                for chunk in response.iter_bytes():
                    into[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
            except Exception:
                return False
        return filled == len(into)

    def _resolve(self, path: str) -> tuple[_Snapshot, str]:
        """The snapshot that has a path, and the path within it."""
        _, owner, name, *inner = path.split("/")
        root = f"{owner}/{name}"
        with self._lock:
            if root not in self._snapshots:
                repository, _, revision = root.partition("@")
                look_up = _cached_snapshot if constants.HF_HUB_OFFLINE else _online_snapshot
                self._snapshots[root] = look_up(repository, unquote(revision) or "main")
            return self._snapshots[root], "/".join(inner)

    def _explain(self, error: Exception, path: str, action: str) -> ReshardError:
        response: Any = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        if isinstance(error, _TooManyNamesError):
            reason = f"the repository has more than {base.MOST_NAMES:,} names"
            return self.error(UnsupportedError, path, reason)
        if isinstance(error, errors.HFValidationError):
            return self.error(UsageError, path, "it is not the name of a model")
        if isinstance(error, errors.LocalEntryNotFoundError):
            return self.error(
                NotFoundError, path, "it is not in the cache, and HF_HUB_OFFLINE is set"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            hint = "write a slash in a revision as %2F"
            return self.error(NotFoundError, path, "the model has no such revision", hint)
        is_absent = isinstance(error, errors.RepositoryNotFoundError) or status == 404
        if is_absent and not isinstance(error, errors.GatedRepoError):
            return self.error(NotFoundError, path, "the Hub does not have it", _TOKEN_HINT)
        if status in (401, 403):
            reason = f"cannot {action}: access is denied ({status})"
            return self.error(DeniedError, path, reason, _TOKEN_HINT)
        reason = f"the Hub failed ({status})" if status else f"{type(error).__name__}"
        return self.error(FileSystemError, path, f"cannot {action}: {reason}")


def _online_snapshot(repository: str, revision: str) -> _Snapshot:
    api = HfApi()
    commit = str(api.model_info(repository, revision=revision, timeout=60).sha)
    tree = api.list_repo_tree(repository, recursive=True, revision=commit)
    files = ((one.path, one.size) for one in tree if isinstance(one, RepoFile))
    return _snapshot_of(repository, commit, files)


def _cached_snapshot(repository: str, revision: str) -> _Snapshot:
    folder = Path(HfApi().snapshot_download(repository, revision=revision, local_files_only=True))
    files = (file for file in folder.rglob("*") if file.is_file())
    sizes = ((file.relative_to(folder).as_posix(), file.stat().st_size) for file in files)
    return _snapshot_of(repository, folder.name, sizes)


def _snapshot_of(repository: str, commit: str, files: Iterable[tuple[str, int]]) -> _Snapshot:
    """Takes each file's path and size. It asks for no more of them once they exceed the limit."""
    folders: dict[str, Listing] = {}
    for count, (path, size_bytes) in enumerate(files, 1):
        entry, is_known = Entry(False, size_bytes, commit), False
        while not is_known:
            path, _, name = path.rpartition("/")
            is_known = path in folders or not path
            folders.setdefault(path, {})[name] = entry
            entry = FOLDER
        if count + len(folders) > base.MOST_NAMES:
            raise _TooManyNamesError
    return _Snapshot(repository, commit, folders)
