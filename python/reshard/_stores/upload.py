"""Streams an object to a bucket in parts, within a fixed amount of memory."""

import mmap
import queue
import threading
import weakref
from collections.abc import Callable, Iterator

PART_BYTES = 8 << 20
MOST_PARTS = 10_000

#: Sends a whole object, or its parts of the given size, and raises unless it has then appeared.
Send = Callable[[memoryview | Iterator[memoryview], int], None]


class PartBuffers:
    """The memory for the parts of all uploads of one job."""

    def __init__(self, budget_bytes: int) -> None:
        self._room_bytes = budget_bytes
        self._lent = 0
        self._spare: list[mmap.mmap] = []
        self._changed = threading.Condition()

    def take(self, size_bytes: int) -> mmap.mmap:
        """Waits for room, unless no part is on its way that would make some."""
        with self._changed:
            self._changed.wait_for(lambda: self._room_bytes >= size_bytes or not self._lent)
            self._room_bytes -= size_bytes
            if self._spare and len(self._spare[-1]) == size_bytes:
                return self._spare.pop()
            self._spare.clear()
        return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def lend(self, buffer: mmap.mmap, size_bytes: int) -> memoryview:
        """The client reads a part until it drops the view, and only then is the buffer reused."""
        view = memoryview(buffer)[:size_bytes]
        with self._changed:
            self._lent += 1
        weakref.finalize(view, self._give_back, buffer)
        return view

    def _give_back(self, buffer: mmap.mmap) -> None:
        with self._changed:
            self._lent -= 1
            self._room_bytes += len(buffer)
            if len(buffer) >= PART_BYTES:
                self._spare.append(buffer)
            self._changed.notify_all()


class _AbortedError(Exception):
    pass


class Upload:
    """One thread at a time writes to it. The object appears in `close`, and never after `abort`."""

    def __init__(self, send: Send, size_bytes: int, buffers: PartBuffers) -> None:
        self._send = send
        self._buffers = buffers
        self._part_bytes = min(max(PART_BYTES, -(-size_bytes // MOST_PARTS)), max(size_bytes, 1))
        self._is_multipart = size_bytes > self._part_bytes
        self._part: mmap.mmap | None = None
        self._filled = 0
        #: The parts, and then True to complete the upload or False to abort it.
        self._queue: queue.SimpleQueue[memoryview | bool] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._send_parts)
        if self._is_multipart:
            self._thread.start()

    def write(self, data: memoryview) -> None:
        with data:
            done = 0
            while done < len(data):
                if self._part is None:
                    self._part = self._buffers.take(self._part_bytes)
                count = min(len(data) - done, self._part_bytes - self._filled)
                self._part[self._filled : self._filled + count] = data[done : done + count]
                self._filled += count
                done += count
                if self._is_multipart and self._filled == self._part_bytes:
                    self._enqueue(self._take_part())

    def close(self) -> None:
        if not self._is_multipart:
            self._send(self._take_part(), self._part_bytes)
            return
        if self._filled:
            self._enqueue(self._take_part())
        self._enqueue(True)
        self._thread.join()
        if self._failure:
            raise self._failure

    def abort(self) -> None:
        self._take_part()
        if self._thread.is_alive():
            self._queue.put(False)
            self._thread.join()

    def _take_part(self) -> memoryview:
        part, filled = self._part, self._filled
        self._part, self._filled = None, 0
        return memoryview(b"") if part is None else self._buffers.lend(part, filled)

    def _enqueue(self, item: memoryview | bool) -> None:
        with self._lock:
            if not self._failure:
                self._queue.put(item)
                return
        del item  # A traceback would keep the part from going back.
        raise self._failure

    def _next_part(self) -> memoryview | None:
        item = self._queue.get()
        if item is False:
            raise _AbortedError
        return None if item is True else item

    def _send_parts(self) -> None:
        try:
            self._send(iter(self._next_part, None), self._part_bytes)
        except Exception as error:
            with self._lock:
                self._failure = error
                while not self._queue.empty():
                    self._queue.get()
