"""Keeps the ranks together when only some of them fail."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType


def rank() -> int:
    distributed = _live_distributed()
    return int(distributed.get_rank()) if distributed else 0


def world_size() -> int:
    distributed = _live_distributed()
    return int(distributed.get_world_size()) if distributed else 1


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for every rank to end the block, and raises on all of them if any failed.

    The block must not be collective itself.
    """
    try:
        yield
    except Exception as error:
        _exchange(error)
        raise
    for source, failure in enumerate(_exchange(None)):
        if failure is not None:
            raise failure from RuntimeError(f"rank {source} failed")


def _exchange(error: Exception | None) -> list[Exception | None]:
    distributed = _live_distributed()
    if distributed is None:
        return [error]
    errors: list[Exception | None] = [None] * world_size()
    distributed.all_gather_object(errors, error)
    return errors


def _live_distributed() -> ModuleType | None:
    # A process that has not imported torch has no process group.
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None
