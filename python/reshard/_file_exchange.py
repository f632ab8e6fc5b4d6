"""Lets each rank read the files of the others, through torch.distributed."""

import itertools
import json
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from reshard._errors import FileSystemError

_REQUEST_TAG = 0
#: This holds a request in JSON with the longest path that Linux allows.
_MESSAGE_BYTES = 32768
_LONGEST_GOODBYE_S = 10


class FileExchange:
    """A thread on each rank answers reads. It runs only if the ranks see different files."""

    def __init__(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._group: Any = None
        self._tags = itertools.count()
        self._server = threading.Thread(target=self._serve, daemon=True)

    def start(self) -> None:
        """All ranks call this together, once or more."""
        if self._group is None:
            self._group = dist.new_group(backend="gloo", timeout=self._timeout)
            self._server.start()

    def stop(self) -> None:
        """Call this once no rank reads any longer. Each rank ends the thread of the next."""
        if self._group is None:
            return
        try:
            self._send(None, (dist.get_rank() + 1) % dist.get_world_size(), _REQUEST_TAG)
        except RuntimeError:
            return  # That rank was lost, and the job has said so.
        self._server.join(_LONGEST_GOODBYE_S)
        if not self._server.is_alive():
            dist.destroy_process_group(self._group)

    def read(self, rank: int, path: str, offset: int, into: memoryview) -> None:
        if not into.nbytes:
            return
        tag = 1 + next(self._tags) % 2**30
        try:
            self._send((path, offset, into.nbytes, tag), rank, _REQUEST_TAG)
            _, problem = self._receive(rank, tag)
            if problem is None:
                dist.recv(torch.frombuffer(into, dtype=torch.uint8), rank, self._group, tag)
                return
        except RuntimeError:
            problem = "that rank was lost"
        raise FileSystemError(f"{path}: cannot read it from rank {rank}: {problem}")

    def _send(self, value: object, rank: int, tag: int) -> None:
        message = bytearray(json.dumps(value).encode().ljust(_MESSAGE_BYTES))
        dist.send(torch.frombuffer(message, dtype=torch.uint8), rank, self._group, tag)

    def _receive(self, rank: int | None, tag: int) -> tuple[int, Any]:
        message = bytearray(_MESSAGE_BYTES)
        sender = dist.recv(torch.frombuffer(message, dtype=torch.uint8), rank, self._group, tag)
        return sender, json.loads(message)

    def _serve(self) -> None:
        try:
            while (received := self._receive(None, _REQUEST_TAG))[1] is not None:
                self._answer(received[0], *received[1])
        except RuntimeError:
            return  # A rank was lost, which the job finds out at its next exchange.

    def _answer(self, rank: int, path: str, offset: int, size_bytes: int, tag: int) -> None:
        data = bytearray(size_bytes)
        try:
            with open(path, "rb") as file:
                file.seek(offset)
                problem = None if file.readinto(data) == size_bytes else "it has shrunk"
        except OSError as error:
            problem = error.strerror
        self._send(problem, rank, tag)
        if problem is None:
            dist.send(torch.frombuffer(data, dtype=torch.uint8), rank, self._group, tag)
