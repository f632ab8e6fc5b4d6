"""Where accelerate keeps a model or an optimizer, and the writing and reading of it."""

import enum
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.fsdp import StateDictType

from reshard import _core, _torch_file
from reshard._options import StrPath
from reshard.compat.accelerate import _ranks
from reshard.dcp import Reader, Writer

FULL = StateDictType.FULL_STATE_DICT
SHARDED = StateDictType.SHARDED_STATE_DICT


class Form(enum.Enum):
    """The files of one save."""

    DCP = enum.auto()
    FULL = enum.auto()
    #: A file of FSDP1's flat buffers for each rank.
    LOCAL = enum.auto()
    #: A file of sharded tensors for each rank, which `use_dcp=False` asks for.
    PER_RANK = enum.auto()


@dataclass(frozen=True)
class Part:
    #: The top of its DCP's tree.
    key: str
    stem: str
    #: In the order in which a load looks for them.
    forms: tuple[Form, ...]

    def form_for(self, plugin: Any, use_dcp: bool) -> Form:
        if plugin.state_dict_type == FULL:
            return Form.FULL
        if plugin.state_dict_type != SHARDED and Form.LOCAL in self.forms:
            return Form.LOCAL
        return Form.DCP if use_dcp else Form.PER_RANK

    def write(self, state: dict[str, Any], folder: StrPath, index: int, form: Form) -> None:
        """Collective. The files are complete when it returns on any rank."""
        _core.refuse_url(folder)
        path = self._path(folder, index, form, _ranks.rank())
        is_per_rank = form in (Form.LOCAL, Form.PER_RANK)
        with _ranks.together():
            Path(folder).mkdir(parents=True, exist_ok=True)
            if is_per_rank or (form == Form.FULL and _ranks.rank() == 0):
                _torch_file.save(state, path)
            if is_per_rank and _ranks.rank() == 0:
                self._remove_surplus_ranks(folder, index, form)
        if form == Form.DCP:
            dcp.save({self.key: state}, storage_writer=Writer(path))  # type: ignore[attr-defined]

    def find(self, folder: StrPath, index: int, preferred: Form) -> Path:
        """The save of the preferred form, else of another, else the folder if it is a DCP."""
        forms = [preferred, *self.forms]
        paths = dict.fromkeys(self._path(folder, index, form, rank=0) for form in forms)
        for path in paths:
            if path.exists():
                return path
        if Path(folder, ".metadata").exists():
            return Path(folder)
        names = ", ".join(path.name for path in paths)
        raise FileNotFoundError(
            f"{folder}: there is no {self.key} {index}; expected one of {names}"
        )

    def read(self, into: Any, reader: Reader, form: Form, alone: bool = False) -> None:
        """Fills `into`. Collective unless `alone`. `form` only chooses the exception."""
        try:
            dcp.load({self.key: into}, storage_reader=reader, no_dist=alone)  # type: ignore[attr-defined]
        except CheckpointException as error:
            if form == Form.DCP:
                raise
            # That is no Exception, and accelerate's callers expect it only of a DCP.
            cause, _ = next(iter(error.failures.values()))
            raise RuntimeError(str(cause)) from cause

    def _remove_surplus_ranks(self, folder: StrPath, index: int, form: Form) -> None:
        """What is left of a replaced save from more ranks would make the new one look damaged."""
        for rank in itertools.count(_ranks.world_size()):
            path = self._path(folder, index, form, rank)
            if not path.exists():
                return
            path.unlink()

    def _path(self, folder: StrPath, index: int, form: Form, rank: int) -> Path:
        is_numbered = index != 0 or form in (Form.DCP, Form.PER_RANK)
        stem = f"{self.stem}_{index}" if is_numbered else self.stem
        if form == Form.DCP:
            return Path(folder, stem)
        return Path(folder, f"{stem}.bin" if form == Form.FULL else f"{stem}_rank{rank}.bin")


MODEL = Part("model", "pytorch_model_fsdp", (Form.DCP, Form.FULL, Form.LOCAL, Form.PER_RANK))
OPTIMIZER = Part("optimizer", "optimizer", (Form.DCP, Form.FULL, Form.PER_RANK))
