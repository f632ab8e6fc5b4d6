"""`accelerate merge-weights`, as a function and as a command."""

import argparse
import os
from typing import Any

from reshard import _core
from reshard._errors import UsageError
from reshard._jobs import result_from
from reshard._options import StrPath, request
from reshard.compat.accelerate import _ranks

_DESCRIPTION = "Merges a sharded FSDP checkpoint into one file of whole tensors."


def merge_fsdp_weights(
    checkpoint_dir: StrPath,
    output_path: StrPath,
    safe_serialization: bool = True,
    remove_checkpoint_dir: bool = False,
) -> None:
    """Writes model.safetensors, or else pytorch_model.bin, into the folder `output_path`.

    In a process group, call it on every rank: rank 0 writes, and all return or raise together.
    """
    with _ranks.together():
        # A slower rank could find the folder already removed, so only rank 0 looks.
        if _ranks.rank() == 0:
            if not (_core.scheme_of(checkpoint_dir) or os.path.exists(checkpoint_dir)):
                raise UsageError(f"{checkpoint_dir}: there is no such checkpoint to merge")
            options = {
                "safe_serialization": bool(safe_serialization),
                "remove_checkpoint_dir": bool(remove_checkpoint_dir),
            }
            job = request(_core.Verb.MERGE_WEIGHTS, [checkpoint_dir, output_path], options)
            result_from(_core.run(job, _core.ProcessGroup()))


def merge_command(args: argparse.Namespace) -> None:
    merge_fsdp_weights(
        args.checkpoint_directory,
        args.output_path,
        safe_serialization=not args.unsafe_serialization,
        remove_checkpoint_dir=args.remove_checkpoint_dir,
    )


def merge_command_parser(subparsers: Any = None) -> argparse.ArgumentParser:
    """A parser of its own, or one added to `subparsers` as "merge-weights"."""
    if subparsers is None:
        parser = argparse.ArgumentParser(description=_DESCRIPTION)
    else:
        parser = subparsers.add_parser("merge-weights", description=_DESCRIPTION)
        parser.set_defaults(func=merge_command)
    parser.add_argument("checkpoint_directory", help="the folder that FSDP saved")
    parser.add_argument("output_path", help="the folder to write the merged file into")
    for flag, text in [
        ("--unsafe_serialization", "write pytorch_model.bin instead of model.safetensors"),
        ("--remove_checkpoint_dir", "remove the checkpoint once the merged file is on the disk"),
    ]:
        # accelerate's own parser class adds the hyphenated spelling by itself.
        adds_hyphens = type(parser).__module__.startswith("accelerate.")
        spellings = [flag] if adds_hyphens else [flag, flag.replace("_", "-")]
        parser.add_argument(*spellings, action="store_true", help=text)
    return parser
