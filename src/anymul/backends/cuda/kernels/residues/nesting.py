"""Runs a tiled kernel as a part of another kernel's launch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from anymul.backends.base import Unsupported, require
from anymul.backends.cuda.common.arguments import DIGIT_CELL, Gate
from anymul.backends.cuda.common.tiled import Tiled, Tiling
from anymul.backends.cuda.steps import Arena, Pointer, Step, TensorMap
from anymul.core.problem import Problem


class Nested(NamedTuple):
    """A way to compute a problem in whole tiles, so that a gate can admit each."""

    seconds: float
    kernel: Tiled
    problem: Problem
    config: Tiling

    def steps(self, arena: Arena, gate: Gate | None) -> list[Step]:
        """Whatever packs the operands, and last the main loop."""
        *preparation, loop = self.kernel.steps(self.problem, self.config, arena)
        layout, (*feeds, schedule) = self.kernel.layout(self.problem, self.config), loop.arguments[:3]
        return [*preparation, self.kernel.main_loop(layout, layout.recipe, feeds, schedule, gate)]


def _ways(kernel: Tiled, problem: Problem) -> Iterable[Nested]:
    with contextlib.suppress(Unsupported):
        for config in kernel.candidates(problem):
            is_whole = config.splits == config.cluster == 1 and not (config.swap or config.turns)
            if is_whole and DIGIT_CELL % config.rows == DIGIT_CELL % config.columns == 0:
                yield Nested(kernel.estimate(problem, config), kernel, problem, config)


@lru_cache(256)
def fastest(kernels: tuple[Tiled, ...], problem: Problem) -> Nested:
    ways = [way for kernel in kernels for way in _ways(kernel, problem)]
    require(ways, "no tiled kernel takes it")
    return min(ways, key=lambda way: way.seconds)


def moved(argument: Any, homes: dict[int, Pointer]) -> Any:
    """An argument of another problem's step, whose arrays lie in this one's scratch memory."""
    match argument:
        case tuple():
            items = [moved(item, homes) for item in argument]
            return argument._make(items) if hasattr(argument, "_make") else tuple(items)
        case TensorMap():
            return replace(argument, pointer=moved(argument.pointer, homes))
        case Pointer(slot=slot) if slot in homes:
            return replace(argument, slot=homes[slot].slot, offset=homes[slot].offset + argument.offset)
    return argument
