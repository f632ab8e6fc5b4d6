"""Copies a folder as fast as the disk takes it. That is the limit for any durable job.

Threads write with O_DIRECT into files whose room is reserved. With --cold they read that way too.
"""

import mmap
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

THREADS = 8
BLOCK_BYTES = 2 << 20

#: The input's descriptor, the output's, and an offset.
Block = tuple[int, int, int]


def _copy(blocks: Iterator[Block]) -> None:
    memory = mmap.mmap(-1, BLOCK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    for source, target, offset in blocks:
        count = os.preadv(source, [memory], offset)
        os.pwrite(target, memoryview(memory)[: count + -count % mmap.PAGESIZE], offset)


def main(source_folder: Path, target_folder: Path, is_cold: bool) -> None:
    blocks: list[Block] = []
    sizes = {}
    for path in filter(Path.is_file, sorted(source_folder.rglob("*"))):
        copy = target_folder / path.relative_to(source_folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        source = os.open(path, os.O_RDONLY | (os.O_DIRECT if is_cold else 0))
        target = os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o666)
        sizes[target] = size_bytes = os.fstat(source).st_size
        os.posix_fallocate(target, 0, size_bytes + mmap.PAGESIZE)
        blocks += [(source, target, offset) for offset in range(0, size_bytes, BLOCK_BYTES)]
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(_copy, [iter(blocks)] * THREADS))
    for target, size_bytes in sizes.items():
        os.ftruncate(target, size_bytes)
        os.fsync(target)


if __name__ == "__main__":
    main(Path(sys.argv[-2]), Path(sys.argv[-1]), "--cold" in sys.argv)
