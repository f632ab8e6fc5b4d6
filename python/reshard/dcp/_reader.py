from __future__ import annotations

import copy
import io
import os
from collections.abc import Iterable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from reshard import _core, _live
from reshard._arrays import read_torch
from reshard._checkpoint import open_native
from reshard._errors import NotFoundError, UsageError
from reshard._options import StrPath, request, takes_options
from reshard.dcp._catalog import Catalog
from reshard.dcp._contents import Contents
from reshard.dcp._tree import Found, Value, flat

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from reshard import _keywords


class Reader(StorageReader):
    """Serves a checkpoint of any format to `dcp.load`. Each rank reads only its own shards.

    The job's state dict may have the weights at its top or under "model" or "app.model", the
    optimizer under "optimizer" or "optim", also within "app", or either where a DCP had it.
    `model_key` and `optimizer_key` name any other place, and settle keys that fit two. `tied` lists
    groups of names that are one weight, for a checkpoint that has only one name of each. With
    `strict=False`, a planner with `allow_partial_load` may skip what is missing, and a job may load
    the optimizer's settings without its state.

    A weight that the job keeps in float32 gets the optimizer's master copy, where there is one.
    """

    @takes_options(_core.Verb.OPEN)
    def __init__(
        self,
        path: StrPath,
        *,
        model_key: str | None = None,
        optimizer_key: str | None = None,
        tied: Iterable[Iterable[str]] = (),
        strict: bool = True,
        threads: int | None = None,
        **options: Unpack[_keywords.Open],
    ) -> None:
        self._source = request(_core.Verb.OPEN, [], options)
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
        return bool(_core.scheme_of(checkpoint_id)) or os.path.exists(checkpoint_id)

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        if checkpoint_id:
            self._open(checkpoint_id)

    def read_metadata(self, *args: Any, **options: Any) -> Metadata:
        paths = {flat(path): path for path, _ in self._contents.leaves()}
        return Metadata(Catalog(self._contents, self._strict), planner_data=paths)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **options: Any
    ) -> None:
        assert isinstance(metadata.state_dict_metadata, Catalog)
        self._asked = metadata.state_dict_metadata.asked
        self._is_coordinator = is_coordinator

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        # For the sake of the groups, the planner asks for each dict without tensors as one item.
        live = getattr(planner, "state_dict", {})
        dicts = {key: live[key] for key in self._asked if isinstance(live.get(key), MutableMapping)}
        members = [member for key, value in dicts.items() for member in _members(key, value)]
        wanted = {key: shape for key, shape in self._asked.items() if not dicts.get(key)}
        in_dicts = dict.fromkeys(key for key, _, _ in members)
        optional = set(dicts) if self._strict else {*dicts, *in_dicts}
        found = self._matched(wanted | in_dicts, optional)

        # One rank compares the saved copies for all. If it fails, `dcp.load` fails on every rank.
        for key, saved in found.items():
            if self._is_coordinator and isinstance(saved, _core.Tensor):
                saved.require_equal_replicas(key)

        for key, owner, name in members:
            if key in found:
                owner[name] = _value_of(found[key])
        tensors: list[tuple[ReadItem, _core.Tensor, torch.Tensor]] = []
        for item in plan.items:
            source = found.get(item.storage_index.fqn)
            if item.type != LoadItemType.BYTE_IO:
                assert isinstance(source, _core.Tensor)
                target = planner.resolve_tensor(item).detach()
                if target.dtype in (torch.float32, torch.float64):
                    source = self._contents.masters.get(source, source)
                source = source.checked_cast(_live.dtype_name(target.dtype), item.storage_index.fqn)
                tensors.append((item, source.slice(item.storage_offsets, item.lengths), target))
            elif source is not None:
                planner.load_bytes(item, _saved(_value_of(source)))
        _live.fill([(box, target) for _, box, target in tensors], self._threads)
        for item, _, target in tensors:
            planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _lenient(self) -> Reader:
        """The same checkpoint with `strict=False`, without reading its metadata again."""
        reader = copy.copy(self)
        reader._strict = False
        return reader

    def _open(self, path: StrPath) -> None:
        self._path = path
        self._contents = Contents(open_native(path, self._source), *self._tree_keys)
        for names in self._tied:
            for model in self._contents.models:
                model.tree.tie(names)

    def _matched(self, wanted: dict[str, list[int] | None], optional: set[str]) -> dict[str, Found]:
        """What the checkpoint has for each key, or else one error with all that does not fit."""
        placement = self._contents.placed_for(wanted)
        found = {key: source for key in wanted if (source := placement.find(key))}
        lines = [
            f"{key!r} {misfit}"
            for key, shape in wanted.items()
            if key not in optional and (misfit := _misfit(found.get(key), shape))
        ]
        if lines:
            if self._contents.optimizer_error:
                lines.append(f"(its optimizer cannot be read: {self._contents.optimizer_error})")
            error = NotFoundError(
                "\n  ".join([f"{self._path} does not fit the state dict:", *lines])
            )
            error.details = lines
            raise error
        if self._strict:
            self._require_state_with_groups(found)
        return found

    def _require_state_with_groups(self, found: dict[str, Found]) -> None:
        """A job asks only for the keys that it has, and a new optimizer has no state yet."""
        state = self._contents.optimizer_tensors()
        group_keys = tuple(self._contents.group_keys())
        wants_groups = any(key.startswith(group_keys) for key in found)
        tensors = (one for one in found.values() if isinstance(one, _core.Tensor))
        if wants_groups and state and state.isdisjoint(tensors):
            raise UsageError(
                f"{self._path}: the optimizer's state would not be loaded, since the state dict "
                "has no place for it; make that with get_optimizer_state_dict, or pass "
                "strict=False to load only the optimizer's settings"
            )


def _members(
    key: str, owner: MutableMapping[Any, Any]
) -> Iterator[tuple[str, MutableMapping[Any, Any], Any]]:
    """Each leaf of nested dicts: its flat key, its dict and its name there."""
    for name, value in owner.items():
        if isinstance(value, MutableMapping):
            yield from _members(f"{key}.{name}", value)
        else:
            yield f"{key}.{name}", owner, name


def _misfit(source: Found | None, shape: list[int] | None) -> str | None:
    if source is None:
        return "is not in the checkpoint"
    if shape is None:
        return None
    if isinstance(source, Value):
        return "is not a tensor in the checkpoint"
    if source.shape != shape:
        return f"has the shape {source.shape}, but {shape} is wanted"
    return None


def _value_of(source: Found) -> object:
    return copy.deepcopy(source.value) if isinstance(source, Value) else read_torch(source)


def _saved(value: object) -> io.BytesIO:
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return stream
