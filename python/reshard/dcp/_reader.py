import io
import os
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from reshard import _core, _live
from reshard._checkpoint import open_native
from reshard._errors import NotFoundError
from reshard._jobs import StrPath
from reshard.dcp._catalog import Catalog
from reshard.dcp._contents import Contents, Value, flat


class Reader(StorageReader):
    """Serves a checkpoint of any format to `dcp.load`. Each rank reads only its own shards.

    The job's state dict may have the weights at its top or under "model" or "app.model", the
    optimizer under "optimizer" or "optim", also within "app", or either where a DCP had it.
    `model_key` and `optimizer_key` name any other place. `tied` lists groups of names that are one
    weight, for a checkpoint that has only one name of each. With `strict=False`, a planner with
    `allow_partial_load` may skip what is missing.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        model_key: str | None = None,
        optimizer_key: str | None = None,
        tied: Iterable[Iterable[str]] = (),
        strict: bool = True,
        tag: str | None = None,
        model_index: int | None = None,
        key: str | None = None,
        shapes: StrPath | None = None,
        threads: int | None = None,
    ) -> None:
        self._source = _core.SourceOptions(tag, model_index, key, shapes)
        self._tree_keys = model_key, optimizer_key
        self._tied = [list(names) for names in tied]
        self._strict = strict
        self._threads = threads or 0
        self._open(path)

    @property
    def checkpoint_id(self) -> StrPath:
        return self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        return os.path.exists(checkpoint_id)

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        if checkpoint_id:
            self._open(checkpoint_id)

    def read_metadata(self, *args: Any, **options: Any) -> Metadata:
        paths = {flat(path): path for path in self._contents.leaves}
        return Metadata(Catalog(self._contents, self._strict), planner_data=paths)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **options: Any
    ) -> None:
        assert isinstance(metadata.state_dict_metadata, Catalog)
        self._mismatches = metadata.state_dict_metadata.mismatches

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        if self._mismatches:
            lines = list(dict.fromkeys(self._mismatches))
            if self._contents.optimizer_error:
                lines.append(f"(its optimizer cannot be read: {self._contents.optimizer_error})")
            error = NotFoundError(
                "\n  ".join([f"{self._path} does not fit the state dict:", *lines])
            )
            error.details = lines
            raise error
        self._warn_of_unloaded_state({item.storage_index.fqn for item in plan.items})
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        tensors: list[tuple[ReadItem, _core.Tensor, torch.Tensor]] = []
        for item in plan.items:
            found = self._contents.find(item.storage_index.fqn)
            if item.type == LoadItemType.BYTE_IO:
                _load_value(item, found, planner)
            else:
                assert isinstance(found, _core.Tensor)
                box = found.slice(item.storage_offsets, item.lengths)
                tensors.append((item, box, planner.resolve_tensor(item).detach()))
        _live.fill([(box, target) for _, box, target in tensors], self._threads)
        for item, _, target in tensors:
            planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _open(self, path: StrPath) -> None:
        self._path = path
        self._contents = Contents(open_native(path, self._source), *self._tree_keys)
        self._mismatches: list[str] = []
        for names in self._tied:
            self._contents.tie(names)

    def _warn_of_unloaded_state(self, keys: set[str]) -> None:
        """A job asks only for the keys that it has, and a new optimizer has no state yet."""
        wants_groups = any(key.startswith(tuple(self._contents.group_keys)) for key in keys)
        has_state = any("state" in path[:-2] for path in self._contents.leaves)
        if wants_groups and has_state and not any("state." in key for key in keys):
            warnings.warn(
                "the optimizer's state is not being loaded, since the state dict has no place "
                "for it; make that with get_optimizer_state_dict",
                stacklevel=2,
            )


def _load_value(item: ReadItem, found: object, planner: LoadPlanner) -> None:
    assert isinstance(found, Value)
    stream = io.BytesIO()
    torch.save(found.value, stream)
    stream.seek(0)
    planner.load_bytes(item, stream)
