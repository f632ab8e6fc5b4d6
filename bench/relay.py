"""Passes connections on to a server, and delays and counts their requests."""

import contextlib
import fcntl
import os
import re
import socket
import threading
import time
from collections.abc import Iterator

_PIPE_BYTES = 256 << 10


class Relay:
    """The kernel moves the bodies, so that the relay takes little from the job's processors."""

    def __init__(self, endpoint: str) -> None:
        self.delay_seconds = 0.0
        #: The first line of each request.
        self.requests: list[str] = []
        self._server = "127.0.0.1", int(endpoint.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            server = socket.create_connection(self._server)
            for one in (client, server):
                one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for way in (self._pass_requests, self._pass_responses):
                threading.Thread(target=way, args=(client, server), daemon=True).start()

    def _pass_requests(self, client: socket.socket, server: socket.socket) -> None:
        with _connection(server) as pipe:
            while b"\r\n\r\n" in (seen := client.recv(16384, socket.MSG_PEEK)):
                head = client.recv(seen.index(b"\r\n\r\n") + 4)
                self.requests.append(head.partition(b"\r\n")[0].decode())
                time.sleep(self.delay_seconds)
                server.sendall(head)
                if length := re.search(rb"(?i)content-length: (\d+)", head):
                    _move(client, server, pipe, int(length[1]))

    def _pass_responses(self, client: socket.socket, server: socket.socket) -> None:
        with _connection(client) as pipe:
            _move(server, client, pipe, 2**62)


@contextlib.contextmanager
def _connection(target: socket.socket) -> Iterator[tuple[int, int]]:
    """Gives a pipe, and ends the stream to `target` afterwards."""
    pipe = os.pipe()
    fcntl.fcntl(pipe[0], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    with contextlib.suppress(OSError):
        yield pipe
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
    for end in pipe:
        os.close(end)


def _move(source: socket.socket, target: socket.socket, pipe: tuple[int, int], size: int) -> None:
    while size and (count := os.splice(source.fileno(), pipe[1], min(size, _PIPE_BYTES))):
        size -= count
        while count:
            count -= os.splice(pipe[0], target.fileno(), count)
