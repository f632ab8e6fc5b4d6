"""Saves requests for configs and headers, which a job reads often and in small pieces."""

import collections
import threading
from collections.abc import Callable

LARGEST_READ = 16 << 10
_LARGEST_BLOCK = 128 << 10
_LARGEST_STEP = 4096
_MOST_BLOCKS = 128


class SmallReads:
    """Remembers the latest small reads. One that continues another fetches twice as much."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: collections.deque[tuple[object, int, bytearray]]
        self._blocks = collections.deque(maxlen=_MOST_BLOCKS)

    def read(
        self,
        version: object,
        file_bytes: int,
        offset: int,
        into: memoryview,
        fetch: Callable[[int, memoryview], None],
    ) -> None:
        """`version` tells the file from all others. `fetch` fills a buffer from an offset on."""
        size_bytes = len(into)
        with self._lock:
            for owner, begin, block in self._blocks:
                if owner != version or not begin <= offset <= begin + len(block) + _LARGEST_STEP:
                    continue
                if offset + len(into) <= begin + len(block):
                    into[:] = memoryview(block)[offset - begin : offset - begin + len(into)]
                    return
                size_bytes = max(
                    size_bytes, min(2 * len(block), _LARGEST_BLOCK, file_bytes - offset)
                )
        block = bytearray(size_bytes)
        fetch(offset, memoryview(block))
        into[:] = memoryview(block)[: len(into)]
        with self._lock:
            self._blocks.appendleft((version, offset, block))
