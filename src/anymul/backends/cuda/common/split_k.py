"""Split-K: how many slices to try, and the launch that adds their partial sums for every kernel."""

from __future__ import annotations

import math

from anymul.backends.base import ceil_div, power_of_two
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import DensePartials, ReductionSizes, Result, Schedule
from anymul.backends.cuda.common.scheduler import TileScheduler
from anymul.backends.cuda.steps import Number, Pointer, Step
from anymul.core.problem import Problem
from anymul.core.symbolic import minimum, pin


def split_counts(tiles: int, longest: int, sms: int) -> list[int]:
    """Return the numbers of split-K slices that fill whole waves, up to `longest`."""
    # Around one wave of tiles, it takes several waves of parts to even the load out.
    most_waves = 6 if sms // 2 < tiles < 2 * sms else 3
    counts = {sms // (2 * tiles), *(waves * sms // tiles for waves in range(1, most_waves + 1))}
    return sorted({min(count, longest) for count in counts if min(count, longest) > 1})


_PROGRAM = "common.device.split_k.reduce"


def reduce_tiles(tiles: TileScheduler, schedule: Schedule, result: Result, in_order: bool = False) -> Step:
    """Return the launch that adds the partial sums of a schedule's split tiles.

    Many splits mean few tiles, so each block then takes fewer elements and more splits at a time.
    """
    at_once, elements = (8, 512) if tiles.splits <= 8 else (32, 128)
    columns = math.gcd(tiles.columns, elements // 16)
    rows = min(tiles.rows, elements // columns)
    blocks = tiles.split_tiles * (tiles.rows // rows) * (tiles.columns // columns)
    sizes = ReductionSizes(rows, columns, lanes=1, at_once=at_once, in_order=in_order)
    return Step(_PROGRAM, (schedule, None, result, Number(tiles.splits), None, sizes), blocks, registers=128)


def reduce_dense(problem: Problem, partials: Pointer, splits: int) -> Step:
    """Return the launch that adds partial sums stored as [split, matrix, row, column].

    There may be hundreds of splits of a tiny result, so threads spread over the splits too.
    """
    lanes = pin(minimum(power_of_two(splits), 512))
    sizes = ReductionSizes(1, max(4, 512 // lanes), lanes, at_once=1)
    elements = problem.count * problem.m * problem.n * (1 + problem.dtype.is_complex)
    modulus = Number(problem.modulus, wide=True) if problem.modulus else None
    dense = DensePartials(partials, Number(elements))
    arguments = None, dense, views.result(problem), Number(splits), modulus, sizes
    return Step(_PROGRAM, arguments, ceil_div(elements, sizes.columns))
