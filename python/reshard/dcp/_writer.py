import io
from pathlib import Path

import torch
from torch.distributed.checkpoint.filesystem import FileSystemWriter, _StorageInfo
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from reshard import _core, _live
from reshard._jobs import StrPath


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

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        contents = [_plain(planner.resolve_data(item)) for item in plan.items]
        items = [(_live.view_of(tensor), is_saved) for tensor, is_saved in contents]
        folder, name = Path(self.path), f"{plan.storage_data.prefix}0.distcp"
        # Over an earlier save, its metadata would make a mix of old and new files look whole.
        for metadata in (".metadata", name.removesuffix("_0.distcp") + ".metadata"):
            (folder / metadata).unlink(missing_ok=True)
        ends = (
            _core.write_distcp(folder / name, items, self.sync_files, self._threads)
            if items
            else []
        )

        results = [
            WriteResult(item.index, end - begin, _StorageInfo(name, begin, end - begin))
            for item, begin, end in zip(plan.items, [0, *ends], ends, strict=False)
        ]
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done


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
