"""Shares a job among the ranks of a torch.distributed process group."""

import contextlib
import datetime
import sys
from collections.abc import Iterator

from reshard import _core
from reshard._errors import UsageError

# A rank with little to do waits for as long as the largest file takes. One that dies closes its
# connections, which the others notice without this.
LONGEST_WAIT = datetime.timedelta(days=1)


@contextlib.contextmanager
def process_group(distributed: bool) -> Iterator[_core.ProcessGroup]:
    if not distributed:
        yield _core.ProcessGroup()
        return
    # A process that has not imported torch has no process group.
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        raise UsageError("distributed=True needs a process group: call init_process_group first")
    # The job's own group may be NCCL's, and would time out.
    group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)

    def all_gather(message: bytes) -> list[bytes]:
        messages = [b""] * dist.get_world_size()
        dist.all_gather_object(messages, message, group=group)
        return messages

    from reshard._file_exchange import FileExchange

    files = FileExchange(LONGEST_WAIT)
    ranks = _core.ProcessGroup(dist.get_rank(), dist.get_world_size(), all_gather, files)
    try:
        yield ranks
    except BaseException as error:
        ranks.give_up(ascii(error))
        raise
    finally:
        files.stop()
        dist.destroy_process_group(group)
