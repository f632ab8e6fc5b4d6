import fnmatch
import io
import itertools
import os
from pathlib import Path

import torch
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from reshard import _core, _live
from reshard._options import StrPath
from reshard.dcp._bucket_files import BucketFiles


class Writer(FileSystemWriter):
    """Saves a DCP that stock torch reads, streaming from the tensors' own memory."""

    def __init__(
        self,
        path: StrPath,
        *,
        sync_files: bool = True,
        overwrite: bool = True,
        threads: int | None = None,
    ) -> None:
        super().__init__(path, sync_files=sync_files, overwrite=overwrite)
        self._threads = threads or 0
        self._syncs_local_files = sync_files
        self.reset(path)

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        if checkpoint_id:
            is_url = bool(_core.scheme_of(checkpoint_id))
            self.fs = BucketFiles(checkpoint_id) if is_url else FileSystem()  # type: ignore[assignment]
            self.sync_files = self._syncs_local_files and not is_url
        super().reset(checkpoint_id)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        contents = [_plain(planner.resolve_data(item)) for item in plan.items]
        items = [(_live.view_of(tensor), is_saved) for tensor, is_saved in contents]
        name = self._unused_name(plan.storage_data.prefix)
        path = self.fs.concat_path(self.path, name)
        ends = _core.write_distcp(path, items, self.sync_files, self._threads) if items else []

        results = [
            WriteResult(item.index, end - begin, _StorageInfo(name, begin, end - begin))
            for item, begin, end in zip(plan.items, [0, *ends], ends, strict=False)
        ]
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        super().finish(metadata, results)
        if self.use_collectives:
            stale = ["__*.metadata", "__*.distcp"]
        else:
            stale = [".metadata", f"__{self.rank}_*.distcp"]
        in_use = {result.storage_data.relative_path for of_rank in results for result in of_rank}
        names = self._names() - in_use
        for name in (name for pattern in stale for name in fnmatch.filter(names, pattern)):
            if isinstance(self.fs, BucketFiles):
                self.fs.remove(self.fs.concat_path(self.path, name))
            else:
                Path(self.path, name).unlink(missing_ok=True)

    def _names(self) -> set[str]:
        return set(self.fs.names() if isinstance(self.fs, BucketFiles) else os.listdir(self.path))

    def _unused_name(self, prefix: str) -> str:
        """An earlier save stays whole until the new metadata replace its own."""
        taken = self._names()
        names = (f"{prefix}{number}.distcp" for number in itertools.count())
        return next(name for name in names if name not in taken)


def _plain(content: torch.Tensor | io.BytesIO) -> tuple[torch.Tensor, bool]:
    """A dense tensor, and whether it holds the bytes of a finished torch.save."""
    if isinstance(content, io.BytesIO):
        return _live.as_tensor(content.getbuffer()), True
    if _live.is_plain(content):
        return content.detach(), False
    # Only its pickle can describe a subclass, a sparse tensor or a dtype that the core lacks.
    stream = io.BytesIO()
    torch.save(content, stream)
    return _plain(stream)
