"""A StorageReader and a StorageWriter for torch.distributed.checkpoint."""

from reshard.dcp._reader import Reader
from reshard.dcp._writer import Writer

__all__ = ["Reader", "Writer"]
