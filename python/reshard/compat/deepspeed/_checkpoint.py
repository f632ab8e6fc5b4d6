"""deepspeed.checkpoint.ZeROCheckpoint."""

import os
from collections.abc import Iterable
from typing import Any

from reshard import _core
from reshard._errors import DamagedError
from reshard._options import StrPath
from reshard.compat.deepspeed import _grid, _padding, _saved
from reshard.compat.deepspeed._grid import Degrees, GridError, model_3d_desc
from reshard.compat.deepspeed._padding import STATE


class ZeROCheckpoint:
    """The optimizer files of one save, dealt out to the ranks of a job of the same size or less."""

    def __init__(self, dir: StrPath, source_3d: Degrees | None = None) -> None:
        pp, tp, dp, paths = _core.zero_files(dir)
        self.dir = dir
        self.file_list = [os.path.join(dir, os.path.relpath(path, dir)) for path in paths]
        self.num_files = len(paths)
        self.src_3d = model_3d_desc(pp, tp, dp) if source_3d is None else _grid.copy_of(source_3d)
        if self.src_3d.world_size() != self.num_files:
            raise GridError(
                f"{dir}: it has {self.num_files} ranks, but source_3d is {self.src_3d.get_desc()}"
            )
        self._model_ranks = pp * tp
        self.reshape(_grid.copy_of(self.src_3d))

    def get_src_world_size(self) -> int:
        return self.src_3d.world_size()

    def get_src_tp_degree(self) -> int:
        return self.src_3d.tp_degree

    def get_src_pp_degree(self) -> int:
        return self.src_3d.pp_degree

    def get_src_dp_degree(self) -> int:
        return self.src_3d.dp_degree

    def reshape(self, target_3d_desc: Degrees) -> None:
        self._3d_file_map = self.src_3d.reshape(target_3d_desc)
        self.target_3d = target_3d_desc

    def get_file_indices_for_rank(self, pp_index: int, tp_index: int, dp_index: int) -> list[int]:
        _grid.require_index("DP", dp_index, len(self._3d_file_map))
        return self._3d_file_map[dp_index].get_data(pp_index, tp_index)

    def get_files_for_rank(self, pp_index: int, tp_index: int, dp_index: int) -> list[str]:
        indices = self.get_file_indices_for_rank(pp_index, tp_index, dp_index)
        return [self.file_list[index] for index in indices]

    def get_state_for_rank(
        self,
        pp_index: int,
        tp_index: int,
        dp_index: int,
        keys_to_ignore: Iterable[str] = (),
        strip_tensor_paddings: bool = True,
    ) -> dict[Any, Any]:
        """The rank's files, with their flat tensors laid end to end.

        The engine cuts its slices elsewhere, so to resume use `reshard.convert`.
        """
        ignored = [key for key in keys_to_ignore if isinstance(key, str)]
        indices = self.get_file_indices_for_rank(pp_index, tp_index, dp_index)
        files = {index: _saved.load(self.file_list[index], ignored) for index in indices}
        if strip_tensor_paddings:
            self._strip_paddings(files)
        merged: dict[Any, Any] = _saved.joined(list(files.values()))

        state = merged.get(STATE) or {}
        dp_degree = len(self._3d_file_map)
        if counts := state.get("partition_count"):
            is_by_group = isinstance(counts, list)
            state["partition_count"] = [dp_degree] * len(counts) if is_by_group else dp_degree
        if strip_tensor_paddings and (paddings := state.get("group_paddings")):
            state["group_paddings"] = [0] * len(paddings)
        return merged

    def print_3d_index_map(self, tag: object = None) -> None:
        if tag:
            print(f"3D index map: {tag}")
        _grid.print_maps(self._3d_file_map)

    def print_3d_file_map(self, tag: object = None) -> None:
        if tag:
            print(f"3D file map: {tag}")
        for dp_index, file_map in enumerate(self._3d_file_map):
            for pp_index, tp_index in file_map.cells:
                files = self.get_files_for_rank(pp_index, tp_index, dp_index)
                print(f"{pp_index}, {tp_index}, {dp_index} => {files}")

    def _strip_paddings(self, files: dict[int, dict[Any, Any]]) -> None:
        dp_degree = self.num_files // self._model_ranks
        known = dict(files)
        for index, saved in files.items():
            dp_index, model_rank = divmod(index, self._model_ranks)
            last = self.num_files - self._model_ranks + model_rank
            try:
                if not _padding.paddings_in(saved):
                    continue
                if last not in known:
                    known[last] = _saved.load(self.file_list[last], [])
                _padding.strip(saved, _padding.paddings_in(known[last]), dp_index, dp_degree)
            except (AttributeError, LookupError, TypeError) as error:
                raise DamagedError(
                    f"{self.file_list[index]}: its group_paddings do not fit its state: {error}"
                ) from error
