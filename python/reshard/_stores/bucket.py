"""A store of buckets, with obstore as its client. A subclass finds the credentials."""

import abc
import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import obstore
from obstore import exceptions

from reshard._errors import (
    DamagedError,
    FileSystemError,
    NotFoundError,
    ReshardError,
    UnsupportedError,
)
from reshard._stores.base import FOLDER, DeniedError, Entry, Listing, ObjectStore, normal_path
from reshard._stores.upload import PartBuffers, Upload

#: A response that stands still for this long is asked for again.
STALL_SECONDS = 30.0
#: The same for a part of an upload, whose progress the client cannot see.
PART_SECONDS = 600.0
MOST_RETRIES = 10
_CHUNK_BYTES = 256 << 10

#: The process that has started obstore's threads. A fork of it has none, and would wait forever.
_process_with_threads: int | None = None


class Buckets(ObjectStore):
    #: Where the credentials come from, for the hint after a denied request.
    credentials_hint = ""

    def __init__(self, scheme: str, upload_bytes: int) -> None:
        super().__init__(scheme, upload_bytes)
        self._buffers = PartBuffers(upload_bytes)
        self._clients: dict[tuple[str, bool], Any] = {}
        self.most_retries = MOST_RETRIES

    @abc.abstractmethod
    def _connect(self, bucket: str, client_options: dict[str, Any], **config: Any) -> Any:
        """Makes obstore's store for a bucket, with `config` among its arguments."""

    def create(self, path: str, size_bytes: int) -> Upload:
        path = normal_path(path)

        def send(content: memoryview | Iterator[memoryview], part_bytes: int) -> None:
            with self._request(path, "write it"):
                result = obstore.put(
                    *self._client_and_key(path, uploads=True),
                    content,
                    use_multipart=not isinstance(content, memoryview),
                    chunk_size=part_bytes,
                )
            self._record(path, Entry(False, size_bytes, result["e_tag"] or ""))

        return Upload(send, size_bytes, self._buffers)

    def remove(self, path: str) -> None:
        path = normal_path(path)
        with self._lock:
            listing = self._listings.get(posixpath.dirname(path)) or {}
        if listing.get(posixpath.basename(path)) == FOLDER:
            for name in self.names_in(path):
                self.remove(f"{path}/{name}")
        else:
            with self._request(path, "remove it"), contextlib.suppress(FileNotFoundError):
                obstore.delete(*self._client_and_key(path))
        self._record(path, None)

    def _client_and_key(self, path: str, uploads: bool = False) -> tuple[Any, str]:
        global _process_with_threads
        if _process_with_threads not in (None, os.getpid()):
            hint = "start the process with multiprocessing's method 'spawn'"
            text = "a process cannot use buckets after a fork, if its parent has used any"
            raise self.error(UnsupportedError, path, text, hint)
        _process_with_threads = os.getpid()
        bucket, _, key = path[1:].partition("/")
        with self._lock:
            if (bucket, uploads) not in self._clients:
                self._clients[bucket, uploads] = self._new_client(bucket, uploads)
            return self._clients[bucket, uploads], key

    def _new_client(self, bucket: str, uploads: bool) -> Any:
        patience = timedelta(seconds=PART_SECONDS if uploads else STALL_SECONDS)
        options = {"timeout": timedelta(seconds=PART_SECONDS), "read_timeout": patience}
        retries = {"max_retries": self.most_retries, "retry_timeout": 6 * patience}
        return self._connect(bucket, options, retry_config=retries)

    def _list(self, folder: str) -> Listing:
        client, prefix = self._client_and_key(folder)
        # obstore gives a folder's names only all at once, so their limit is checked afterwards. Its
        # streamed listing would go through all folders below this one too.
        found: Any = obstore.list_with_delimiter(client, prefix or None)
        # Some tools stand for a folder with an empty object of its name.
        files = {
            posixpath.basename(one["path"]): Entry(False, one["size"], one["e_tag"] or "")
            for one in found["objects"]
            if one["path"] != prefix
        }
        return files | dict.fromkeys(map(posixpath.basename, found["common_prefixes"]), FOLDER)

    def _head(self, path: str) -> Entry | None:
        try:
            found = obstore.head(*self._client_and_key(path))
        except FileNotFoundError:
            return None
        return Entry(False, found["size"], found["e_tag"] or "")

    def _read(self, path: str, tag: str, offset: int, into: memoryview) -> None:
        options: Any = {"range": (offset, offset + len(into))}
        if tag:
            # Azure's listings give an ETag without the quotes that its header has.
            options["if_match"] = tag if tag.endswith('"') else f'"{tag}"'
        filled = 0
        for chunk in obstore.get(*self._client_and_key(path), options=options).stream(_CHUNK_BYTES):
            into[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        if filled < len(into):
            raise self.error(DamagedError, path, f"it now ends before byte {offset + len(into)}")

    def _explain(self, error: Exception, path: str, action: str) -> ReshardError:
        text = str(error)
        status = int(match[1]) if (match := re.search(r"status code: (\d{3})", text)) else 0
        code = match[1] if (match := re.search(r"<Code>(\w{1,64})</Code>", text)) else ""
        answer = " ".join(str(part) for part in (status, code) if part)
        answer = f" ({answer})" if answer else ""
        if code in ("NoSuchBucket", "ContainerNotFound") or (status == 404 and action == "list it"):
            return self.error(NotFoundError, "/" + path.split("/")[1], "there is no such bucket")
        if isinstance(error, exceptions.PreconditionError) or status in (412, 416):
            hint = "wait until the save or the copy has finished"
            return self.error(DamagedError, path, "it changed while being read", hint)
        if isinstance(error, FileNotFoundError) and action == "read it":
            return self.error(NotFoundError, path, "it was removed while being read")
        if isinstance(error, exceptions.InvalidPathError):
            reason = (
                f"cannot {action}: a key has an empty part, a dot as a part, or a control character"
            )
            return self.error(UnsupportedError, path, reason)
        denials = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
        if isinstance(error, denials) or status in (401, 403):
            reason = f"cannot {action}: access is denied{answer}"
            return self.error(DeniedError, path, reason, self.credentials_hint)
        if answer:
            return self.error(FileSystemError, path, f"cannot {action}: the store failed{answer}")
        if re.search(r"timed? ?out", text, re.I):
            return self.error(FileSystemError, path, f"cannot {action}: the store does not answer")
        if re.search(r"sending request|connect|body error", text, re.I):
            hint = "check the endpoint, the network and the certificates"
            return self.error(
                FileSystemError, path, f"cannot {action}: the connection failed", hint
            )
        reason = f"cannot {action}: its client failed with a {type(error).__name__}"
        return self.error(FileSystemError, path, reason, self.credentials_hint)


def is_plain_http(endpoint: str | None) -> bool:
    return (endpoint or "").startswith("http://")
