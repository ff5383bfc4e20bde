"""Lists the streaming kernel's tiles, and the ways to partition each among threads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from anymul.backends.base import ceil_div
from anymul.backends.cuda.kernels.streaming.arguments import LINE, VECTOR, StreamingConfig
from anymul.backends.cuda.kernels.streaming.layout import batch_extents, promotion_interval
from anymul.core.problem import Feature, Problem
from anymul.numerics.recipes import Recipe

SHORT = 64  # a tile can hold all of a side this long
MOST_GATHERED = 16  # of a K that spans several axes, all of which a thread reads at once
SHARED_BYTES = 48 << 10  # the most that a block can declare

_WARPS = 4
_WHOLE_BUDGETS = (6 << 10, 12 << 10, 24 << 10, 40 << 10)  # bytes in a tile that holds all of K
_STAGE_BUDGETS = ((13 << 10, 3), (20 << 10, 2))  # bytes in a stage, and stages
_LINE_BYTES = (1024, 512, 256, 128)  # of K in a stage, beside a long M or N
_SHALLOW = 8  # the least depth of a stage
_ACCUMULATOR_REGISTERS = 128
_OPERAND_REGISTERS = 64
_KEPT = 2  # ways to share one tile


def tiles(problem: Problem, waste: int) -> Iterator[StreamingConfig]:
    """Yield configs with only the tile and its stages settled, and with room for `waste` times the bytes."""
    m, n, k = problem.m, problem.n, problem.k
    is_small = max(m, n) <= SHORT
    # A tile of fewer rows reads the short operand too often, but a small product needs it to fill the card.
    start = 16 if k > SHORT and max(m, n) >= 2048 else 8
    # Rounding the short side up lets a new M share a program, where K is too long to be part of one.
    rows, columns = (
        start if x > SHORT else x if is_small or k <= SHORT else 1 << (x - 1).bit_length() for x in (m, n)
    )
    least = StreamingConfig("native", False, _sharing(problem), rows, columns, k, 1, 1, 1, 1, _WARPS, 1)
    least = _along_the_batch(problem, least)
    fits = _tile_bytes(problem, least) * waste <= SHARED_BYTES * 7 // 8 and (k <= SHORT or is_small)
    if fits:
        yield from (_grown(problem, least, budget // waste) for budget in _WHOLE_BUDGETS)
    if fits and k <= SHORT:
        return
    widest = max(problem.a.dtype.itemsize, problem.b.dtype.itemsize)
    depths = [4096 >> i for i in range(10)] if is_small else [nbytes // widest for nbytes in _LINE_BYTES]
    for budget, stages in _STAGE_BUDGETS:
        staged = (replace(least, depth=depth, stages=stages) for depth in depths if depth < 2 * k)
        fitting = (tile for tile in staged if _tile_bytes(problem, tile) * waste <= budget)
        for tile in itertools.islice(fitting, 1 if is_small else None):
            yield _grown(problem, tile, budget // waste)


def _sharing(problem: Problem) -> int:
    """Return how many of a gate's matrices read the same part of its state, and so belong in one tile."""
    if Feature.GATHER not in problem.features:
        return 1
    gate, batch = min(problem.a, problem.b, key=lambda view: view.nbytes), problem.batch
    state = problem.b if gate is problem.a else problem.a
    shared = itertools.takewhile(lambda axis: not state.strides[axis], reversed(range(len(batch))))
    return min(math.prod(batch[axis] for axis in shared), MOST_GATHERED)


def _along_the_batch(problem: Problem, tile: StreamingConfig) -> StreamingConfig:
    """Return the tile with matrices enough to use whole cache lines, if an operand runs across them."""
    sizes = [x.dtype.itemsize for x in (problem.a, problem.b) if x.batch_strides[-1:] == (1,)]
    if not sizes or Feature.GATHER in problem.features:
        return tile
    for nbytes in (LINE, LINE // 2, LINE // 4):
        wider = replace(tile, matrices=nbytes // min(sizes))
        if _tile_bytes(problem, replace(wider, depth=min(problem.k, _SHALLOW))) <= _STAGE_BUDGETS[-1][0]:
            return wider
    return tile


def _tile_bytes(problem: Problem, tile: StreamingConfig) -> int:
    """Return roughly what a stage takes, with the results if the tile holds all of K."""
    batch = batch_extents(problem, tile.matrices)
    total = math.prod(batch) * tile.rows * tile.columns * problem.c.dtype.itemsize * (tile.stages == 1)
    operands = (problem.a, tile.rows), (problem.b.T, tile.columns)
    for view, rows in operands[: 1 if problem.symmetric and problem.m <= SHORT else 2]:
        held = (n for n, stride in zip((*batch, rows), view.strides, strict=False) if stride)
        apart = min(filter(None, map(abs, view.strides)), default=VECTOR)
        total += math.prod(held) * tile.depth * min(VECTOR, apart * view.dtype.itemsize)
    return total


def _grown(problem: Problem, tile: StreamingConfig, budget: int) -> StreamingConfig:
    """Doubles the tile while it fits the budget: first its sides, C's rows ahead, and then its matrices."""
    while True:
        if tile.columns < problem.n and (tile.columns < 8 * tile.rows or tile.rows >= problem.m):
            larger = replace(tile, columns=2 * tile.columns)
        elif tile.rows < problem.m:
            larger = replace(tile, rows=2 * tile.rows)
        else:
            larger = replace(tile, matrices=2 * tile.matrices)
        if larger.matrices >= 2 * problem.count or _tile_bytes(problem, larger) > budget:
            return tile
        tile = larger


def thread_partitions(problem: Problem, tile: StreamingConfig, recipe: Recipe) -> list[StreamingConfig]:
    """Return the few partitions of a tile that take the fewest instructions, by a rough count."""
    rows = (ceil_div(extent, tile.group) for extent in (tile.rows, tile.columns))
    options = (_partition(problem, tile, recipe, *own) for own in itertools.product(*map(_divisions, rows)))
    return [config for _, config in sorted(filter(None, options), key=lambda option: option[0])[:_KEPT]]


def _divisions(rows: int) -> list[int]:
    """Return the numbers of rows that a thread might take."""
    if rows > 8 and rows.bit_count() == 1:
        return [1, 2, 4, 8]
    return [own for own in range(1, 9) if ceil_div(rows, ceil_div(rows, own)) == own]


def _partition(
    problem: Problem, tile: StreamingConfig, recipe: Recipe, rows: int, columns: int
) -> tuple[float, StreamingConfig] | None:
    """Return the instructions for one k and the config, if a thread can take this many rows and columns."""
    parts, interval = 1 + problem.dtype.is_complex, promotion_interval(problem, recipe) or problem.k
    own_rows, acc = (rows + columns) * parts, rows * columns * parts**2 * (1 + tile.tensor_cores)
    units = 32 * tile.warps // (tile.group * tile.quad)
    items = ceil_div(tile.rows, rows * tile.group) * ceil_div(tile.columns, columns * tile.group)
    items *= math.prod(batch_extents(problem, tile.matrices))
    in_vector = VECTOR // min(problem.a.dtype.itemsize, problem.b.dtype.itemsize)
    run = 8 // recipe.primitive.itemsize if tile.tensor_cores else in_vector
    while (
        run > 1
        and not tile.tensor_cores
        and run * own_rows * recipe.primitive.itemsize > 4 * _OPERAND_REGISTERS
    ):
        run //= 2

    if Feature.GATHER in problem.features:
        run = tile.depth
    depth, lanes = tile.depth, max(1, min(units // items, tile.depth // (tile.quad * run)))
    registers = acc * recipe.accumulator.itemsize // 4
    if tile.stages == 1:
        lanes = max(lanes if depth > SHORT // 2 else 1, ceil_div(depth, interval))
        if lanes == 1 and not tile.tensor_cores:
            run = depth if depth < 2 * run else max(x for x in range(1, run + 1) if depth % x == 0)
        is_possible = 2 * registers <= _ACCUMULATOR_REGISTERS  # short-lived blocks need many neighbours
    else:
        grain = math.lcm(lanes * tile.quad * run, in_vector)
        depth = min(depth, max(grain, interval * lanes)) // grain * grain
        dims = 1 + (problem.k > interval * lanes)
        is_possible = depth > 0 and items <= units and dims * registers <= _ACCUMULATOR_REGISTERS
    if not is_possible:
        return None

    per_k = (acc / (run if tile.tensor_cores else 1) + 1.5 * own_rows) / (lanes * tile.quad)
    ends = (30 + 2 * acc * min(lanes, 2)) / min(problem.k, 64 * depth) + 60 / depth * (tile.stages > 1)
    config = replace(tile, own_rows=rows, own_columns=columns, run=run, lanes=lanes, depth=depth)
    return ceil_div(items * lanes, units) * (per_k + ends), config
