"""`python -m reshard` is the command. Under torchrun, its ranks share the job."""

import os
import signal
import sys

from reshard import _core
from reshard._team import team

_ERROR_STATUS = 2


def _is_one_of_several() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and {"RANK", "MASTER_ADDR"} <= os.environ.keys()


def main() -> int:
    # Python's handler would only run once the job is over.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    words = [b"reshard", *map(os.fsencode, sys.argv[1:])]
    if not _is_one_of_several():
        return _core.run_command(words, _core.Team())

    try:
        import torch.distributed as dist

        dist.init_process_group("gloo")
    except (ImportError, RuntimeError, ValueError) as error:
        print(f"error: WORLD_SIZE is set, but the ranks cannot meet: {error}", file=sys.stderr)
        return _ERROR_STATUS
    with team(distributed=True) as ranks:
        status = _core.run_command(words, ranks)
    dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
