"""Which of a checkpoint's files go to which rank of a smaller job."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import Protocol

from reshard._errors import UsageError


class GridError(UsageError, AssertionError):
    """DeepSpeed asserts these conditions, so its callers catch AssertionError."""


class Degrees(Protocol):
    """Our `model_3d_desc`, or DeepSpeed's."""

    pp_degree: int
    tp_degree: int
    dp_degree: int


def require_index(axis: str, index: int, degree: int) -> None:
    if not 0 <= index < degree:
        raise GridError(f"the {axis} index must be from 0 to {degree - 1}, not {index}")


@dataclass
class FileMap:
    """The indices of the files of one data-parallel rank, by pipeline stage and tensor rank."""

    pp_degree: int
    tp_degree: int
    cells: dict[tuple[int, int], list[int]]

    def get_data(self, pp_index: int | None = None, tp_index: int | None = None) -> list[int]:
        """None stands for the whole axis."""
        require_index("PP", pp_index or 0, self.pp_degree)
        require_index("TP", tp_index or 0, self.tp_degree)
        stages = range(self.pp_degree) if pp_index is None else [pp_index]
        ranks = range(self.tp_degree) if tp_index is None else [tp_index]
        return [index for cell in product(stages, ranks) for index in self.cells[cell]]

    def print_data(self, tag: object) -> None:
        print(tag)
        for (stage, rank), indices in self.cells.items():
            print(f"{stage},{rank} = {indices}")


@dataclass
class model_3d_desc:
    pp_degree: int = 1
    tp_degree: int = 1
    dp_degree: int = 1

    def world_size(self) -> int:
        return self.pp_degree * self.tp_degree * self.dp_degree

    def get_desc(self) -> str:
        return f"PP,TP,DP = {(self.pp_degree, self.tp_degree, self.dp_degree)}"

    def is_valid(self, pp_index: int, tp_index: int, dp_index: int) -> tuple[bool, list[str]]:
        indices = (pp_index, tp_index, dp_index)
        problems = [
            f"the {axis} index must be from 0 to {degree - 1}, not {index}"
            for (axis, degree), index in zip(_by_axis(self).items(), indices, strict=True)
            if not 0 <= index < degree
        ]
        return not problems, problems

    def can_reshape(self, target_3d_desc: Degrees) -> tuple[bool, list[str]]:
        """As in DeepSpeed, this does not ask whether the degrees divide; `reshape` does."""
        target = _by_axis(target_3d_desc)
        problems = [
            f"{axis} can only be from 1 to the source's {degree}, not {target[axis]}"
            for axis, degree in _by_axis(self).items()
            if not 1 <= target[axis] <= degree
        ]
        return not problems, problems

    def reshape(self, target_3d_desc: Degrees, verbose: bool = False) -> list[FileMap]:
        """One map for each of the target's data-parallel ranks."""
        target = target_3d_desc
        if problems := self.can_reshape(target)[1] or self._uneven(target):
            raise GridError(
                "; ".join(problems) + "\nhint: `reshard convert` rewrites for any number of ranks"
            )
        stages, ranks = self.pp_degree // target.pp_degree, self.tp_degree // target.tp_degree
        share = stages * ranks * self.dp_degree // target.dp_degree
        maps = [FileMap(target.pp_degree, target.tp_degree, {}) for _ in range(target.dp_degree)]
        for stage, rank in product(range(target.pp_degree), range(target.tp_degree)):
            indices = [
                (d * self.pp_degree + stage * stages + p) * self.tp_degree + rank * ranks + t
                for p, t, d in product(range(stages), range(ranks), range(self.dp_degree))
            ]
            for d, file_map in enumerate(maps):
                file_map.cells[stage, rank] = indices[d * share : (d + 1) * share]
        if verbose:
            print_maps(maps)
        return maps

    def _uneven(self, target: Degrees) -> list[str]:
        if self.pp_degree % target.pp_degree:
            return [f"PP must divide the source's {self.pp_degree}, not be {target.pp_degree}"]
        if self.tp_degree % target.tp_degree:
            return [f"TP must divide the source's {self.tp_degree}, not be {target.tp_degree}"]
        files = self.world_size() // (target.pp_degree * target.tp_degree)
        if files % target.dp_degree:
            return [f"{files} files cannot be shared equally at a DP of {target.dp_degree}"]
        return []


def print_maps(maps: list[FileMap]) -> None:
    for dp_index, file_map in enumerate(maps):
        file_map.print_data(f"dp = {dp_index}")


def copy_of(degrees: Degrees) -> model_3d_desc:
    return model_3d_desc(degrees.pp_degree, degrees.tp_degree, degrees.dp_degree)


def _by_axis(degrees: Degrees) -> dict[str, int]:
    return {"PP": degrees.pp_degree, "TP": degrees.tp_degree, "DP": degrees.dp_degree}
