"""`python -m reshard` is the command. Under torchrun, its ranks share the job."""

import os
import signal
import sys
import threading

from reshard import _core
from reshard._process_group import process_group

_ERROR_STATUS = 2
_PATIENCE_S = 30


def _is_one_of_several() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and {"RANK", "MASTER_ADDR"} <= os.environ.keys()


def main_alone() -> int:
    """The script `reshard-python`. Like the native command, it never joins other ranks."""
    return main(may_share=False)


def main(may_share: bool = True) -> int:
    # Python's handler would only run once the job is over.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    words = [b"reshard", *map(os.fsencode, sys.argv[1:])]
    if not (may_share and _is_one_of_several()):
        return _core.run_command(words, _core.ProcessGroup())

    # A process that a training job starts inherits these variables, and would wait in vain.
    note = f"note: waiting for {os.environ['WORLD_SIZE']} ranks; to run alone, set WORLD_SIZE=1"
    reminder = threading.Timer(_PATIENCE_S, lambda: print(note, file=sys.stderr))
    reminder.start()
    try:
        import torch.distributed as dist

        dist.init_process_group("gloo")
    except (ImportError, RuntimeError, ValueError) as error:
        print(f"error: WORLD_SIZE is set, but the ranks cannot meet: {error}", file=sys.stderr)
        return _ERROR_STATUS
    finally:
        reminder.cancel()
    with process_group(distributed=True) as ranks:
        status = _core.run_command(words, ranks)
    dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
