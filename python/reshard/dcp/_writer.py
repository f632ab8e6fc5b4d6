import io
import itertools
from pathlib import Path

import torch
from torch.distributed.checkpoint.filesystem import FileSystemWriter, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from reshard import _core, _live
from reshard._options import StrPath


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
        _core.refuse_url(path)
        super().__init__(path, sync_files=sync_files, overwrite=overwrite)
        self._threads = threads or 0

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        _core.refuse_url(checkpoint_id or "")
        super().reset(checkpoint_id)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        contents = [_plain(planner.resolve_data(item)) for item in plan.items]
        items = [(_live.view_of(tensor), is_saved) for tensor, is_saved in contents]
        name = self._unused_name(plan.storage_data.prefix)
        path = Path(self.path) / name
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
        folder = Path(self.path)
        if self.use_collectives:
            stale = [*folder.glob("__*.metadata"), *folder.glob("__*.distcp")]
        else:
            stale = [folder / ".metadata", *folder.glob(f"__{self.rank}_*.distcp")]
        in_use = {result.storage_data.relative_path for of_rank in results for result in of_rank}
        for file in stale:
            if file.name not in in_use:
                file.unlink(missing_ok=True)

    def _unused_name(self, prefix: str) -> str:
        """An earlier save stays whole until the new metadata replace its own."""
        names = (f"{prefix}{number}.distcp" for number in itertools.count())
        return next(name for name in names if not (Path(self.path) / name).exists())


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
