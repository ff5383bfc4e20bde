"""The tile scheduler of grouped products, whose device side follows the offsets.

    rows of A and C  |--- group 0 ---|- 1 -||------- group 3 -------|  past the last offset
    rows of tiles    [ 0    ][ 1    ][ 2    ][ 3    ][ 4    ][ 5    ]  set to zero after the last tile

A tile starts on any row. It may read rows of the next group, but stores only those of its own.
"""

from __future__ import annotations

from typing import Any

from anymul.backends.cuda.common.arguments import Groups, Schedule
from anymul.backends.cuda.common.scheduler import TileScheduler
from anymul.backends.cuda.steps import Arena, Number, Pointer
from anymul.core.dtypes import DType
from anymul.core.operands import operands
from anymul.core.problem import Problem
from anymul.core.symbolic import maximum, minimum


class GroupedScheduler(TileScheduler):
    """Numbers a grouped product's tiles. Along M the host can only estimate their count."""

    def __init__(self, problem: Problem, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.problem = problem
        self.length, self.height = (self.n, self.columns) if problem.ragged == "n" else (self.m, self.rows)
        if problem.ragged == "n":  # the tiles are walked as they lie in the caller's C
            self.down, self.across = self.across, self.down
        if problem.ragged != "k":
            filled = minimum(problem.count, self.length)
            self.most_down = self.length // self.height + filled
            self.down = maximum(filled, self.down + filled // 2)
            self.tiles = self.whole_tiles = self.items = self.down * self.across

    def schedule(self, arena: Arena, accumulator: DType, wide: bool) -> Schedule:
        problem, schedule = self.problem, super().schedule(arena, accumulator, wide)
        offsets, along_m = operands(problem)[-1], problem.ragged != "k"
        groups = Groups(
            Pointer(offsets.slot, offsets.view.dtype, aligned=False),
            Number(offsets.view.strides[0], wide=True),
            Number(problem.count),
            Number(self.length if along_m else problem.k),
            parts=1 if along_m else 1 + problem.dtype.is_complex,
            swapped=problem.ragged == "n",
        )
        if along_m:
            schedule = schedule._replace(
                items=Number(self.most_down * self.across), group_m=Number(self.order.group_m)
            )
        return schedule._replace(groups=groups, ragged_m=along_m, ragged_k=not along_m)
