"""Where accelerate keeps a model or an optimizer, and the writing and reading of it."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.fsdp import StateDictType

from reshard import _core, _torch_file
from reshard._jobs import StrPath
from reshard.compat.accelerate import _ranks
from reshard.dcp import Reader, Writer

FULL = StateDictType.FULL_STATE_DICT
LOCAL = StateDictType.LOCAL_STATE_DICT
SHARDED = StateDictType.SHARDED_STATE_DICT


@dataclass(frozen=True)
class Part:
    #: The top of its DCP's tree.
    key: str
    stem: str
    #: Any other type is saved as SHARDED.
    kinds: tuple[StateDictType, ...]

    def write(
        self, state: dict[str, Any], folder: StrPath, index: int, kind: StateDictType
    ) -> None:
        """Collective. The files are complete when it returns on any rank."""
        _core.refuse_url(folder)
        kind = self._saved_as(kind)
        path = self._path(folder, index, kind, _ranks.rank())
        with _ranks.together():
            Path(folder).mkdir(parents=True, exist_ok=True)
            if kind == LOCAL or (kind == FULL and _ranks.rank() == 0):
                _torch_file.save(state, path)
            if kind == LOCAL and _ranks.rank() == 0:
                self._remove_surplus_ranks(folder, index)
        if kind == SHARDED:
            dcp.save({self.key: state}, storage_writer=Writer(path))  # type: ignore[attr-defined]

    def find(self, folder: StrPath, index: int, preferred: StateDictType) -> Path:
        """The save of the preferred type, else of another, else the folder if it is a DCP."""
        kinds = dict.fromkeys([self._saved_as(preferred), *self.kinds])
        paths = [self._path(folder, index, kind, rank=0) for kind in kinds]
        for path in paths:
            if path.exists():
                return path
        if Path(folder, ".metadata").exists():
            return Path(folder)
        names = ", ".join(path.name for path in paths)
        raise FileNotFoundError(
            f"{folder}: there is no {self.key} {index}; expected one of {names}"
        )

    def read(self, into: Any, reader: Reader, kind: StateDictType, alone: bool = False) -> None:
        """Fills `into`. Collective unless `alone`. `kind` only chooses the exception."""
        try:
            dcp.load({self.key: into}, storage_reader=reader, no_dist=alone)  # type: ignore[attr-defined]
        except CheckpointException as error:
            if self._saved_as(kind) == SHARDED:
                raise
            # That is no Exception, and accelerate's callers expect it only of a DCP.
            cause, _ = next(iter(error.failures.values()))
            raise RuntimeError(str(cause)) from cause

    def _remove_surplus_ranks(self, folder: StrPath, index: int) -> None:
        """What is left of a replaced save from more ranks would make the new one look damaged."""
        for rank in itertools.count(_ranks.world_size()):
            path = self._path(folder, index, LOCAL, rank)
            if not path.exists():
                return
            path.unlink()

    def _saved_as(self, kind: StateDictType) -> StateDictType:
        return kind if kind in self.kinds else SHARDED

    def _path(self, folder: StrPath, index: int, kind: StateDictType, rank: int) -> Path:
        if kind == SHARDED:
            return Path(folder, f"{self.stem}_{index}")
        stem = f"{self.stem}_{index}" if index else self.stem
        return Path(folder, f"{stem}.bin" if kind == FULL else f"{stem}_rank{rank}.bin")


MODEL = Part("model", "pytorch_model_fsdp", (SHARDED, FULL, LOCAL))
OPTIMIZER = Part("optimizer", "optimizer", (SHARDED, FULL))
