"""The kernel for products that memory bounds: stacks of small matrices, and those with a short M, N or K."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from anymul import dtypes
from anymul.backends.base import require
from anymul.backends.cuda import records, streaming_costs
from anymul.backends.cuda.cards import Card
from anymul.backends.cuda.kernel import CudaKernel
from anymul.backends.cuda.operands import cdiv
from anymul.backends.cuda.staging import VECTOR, Sharing, Staging, batch_extents, longest_chain
from anymul.backends.cuda.steps import Arena, Number, Pointer, Step
from anymul.backends.cuda.tiled import recipes_for
from anymul.problem import Problem
from anymul.recipes import Recipe

_SHORT = 64  # a tile can hold all of a side this long
_SHARED_BYTES = 48 << 10  # the most that a block can declare
_WHOLE_BUDGETS = (6 << 10, 12 << 10, 24 << 10)  # bytes in a tile that holds all of K
_STAGE_BUDGETS = ((13 << 10, 3), (20 << 10, 2))  # bytes in a stage, and stages
_SUM_REGISTERS = 128
_KEPT = 2  # ways to share one tile among threads
_WARPS = (4,)


class Streaming(CudaKernel[Sharing]):
    """Reads each operand once, where it lies, and splits no type into planes."""

    name = "streaming"

    def candidates(self, problem: Problem) -> list[Sharing]:
        require(problem.modulus is None, "it does not reduce by a modulus")
        require(problem.dtype is not dtypes.bool_ or problem.k < 2**31, "a count could overflow")
        shortest = min(problem.m, problem.n, problem.k)
        require(
            max(problem.m, problem.n) <= _SHORT or shortest <= _SHORT // 2,
            f"M and N are not both up to {_SHORT}, and none of M, N and K is up to {_SHORT // 2}",
        )
        # Gaps and skew can make a tile take several times the bytes of its elements.
        found = next(filter(None, (list(self._fitting(problem, waste)) for waste in (1, 2, 4))), None)
        require(found, "no tile of it fits in shared memory")
        return list(dict.fromkeys(found or ()))

    def _fitting(self, problem: Problem, waste: int) -> Iterator[Sharing]:
        for tile in dict.fromkeys(_tiles(problem, waste)):
            for config in self._sharings(problem, tile):
                staging = _staging(problem, config, self.card)
                if staging.work.shared <= _SHARED_BYTES and staging.blocks < 2**31:
                    yield from (replace(config, splits=splits) for splits in self._splits(staging))

    def _units(self, problem: Problem) -> Iterator[tuple[str, bool]]:
        """Each recipe of one plane, and whether it runs on the tensor cores."""
        found = recipes_for(problem, self.card, False)
        yield "native", False
        if "narrow" in found:
            yield "narrow", True
        if "digits" in found and found["digits"].orders == 1 and problem.dtype.itemsize < 8:
            yield "digits", True
        if self.card.capability == 90 and problem.dtype.real in (dtypes.float32, dtypes.float64):
            key = "widened" if "widened" in found else "native"
            if found[key].primitive is dtypes.float64:
                yield key, True

    def _sharings(self, problem: Problem, tile: Sharing) -> Iterator[Sharing]:
        for warps in _WARPS:
            for key, tensor_cores in self._units(problem):
                recipe = recipes_for(problem, self.card, False)[key]
                tile = replace(tile, recipe=key, tensor_cores=tensor_cores, warps=warps)
                options = sorted(_shares(problem, tile, recipe), key=lambda option: option[0])
                yield from (replace(tile, **fields) for _, fields in options[:_KEPT])

    def _splits(self, staging: Staging) -> list[int]:
        """Counts that give each processor a whole number of blocks."""
        config, processors = staging.config, self.card.processors
        longest = staging.problem.k // (2 * config.depth) if config.stages > 1 else 1
        most = streaming_costs.resident(staging, self.card)
        counts = (min(longest, share * processors // staging.blocks) for share in (1, 2, 3, 4, most))
        return sorted({1, *(count for count in counts if count > 1)})

    def estimate(self, problem: Problem, config: Sharing) -> float:
        return streaming_costs.seconds(_staging(problem, config, self.card), self.card)

    def recipe(self, problem: Problem, config: Sharing) -> str:
        return recipes_for(problem, self.card, False)[config.recipe].name

    def scratch(self, problem: Problem, config: Sharing) -> int:
        staging = _staging(problem, config, self.card)
        return staging.partials.nbytes if staging.splits > 1 else 0

    def steps(self, problem: Problem, config: Sharing, arena: Arena) -> list[Step]:
        staging = _staging(problem, config, self.card)
        if staging.splits == 1:
            return [staging.main_step(None)]
        real = staging.partials.dtype.real
        partials = arena.reserve(real, staging.partials.nbytes // real.itemsize)
        return [staging.main_step(partials), _reduction(staging, partials)]


@lru_cache(256)
def _staging(problem: Problem, config: Sharing, card: Card) -> Staging:
    return Staging(problem, config, recipes_for(problem, card, False)[config.recipe])


def _tiles(problem: Problem, waste: int) -> Iterator[Sharing]:
    m, n, k = problem.m, problem.n, problem.k
    if max(m, n) <= _SHORT:
        lines, depths = [m, n], [1 << power for power in range(12, 2, -1)]
    else:
        # Rounding the short side up lets a new M share a program, where K is too long to be part of one.
        lines = [8 if x > _SHORT else x if k <= _SHORT else 1 << (x - 1).bit_length() for x in (m, n)]
        depths = [
            line_bytes // max(problem.a.dtype.itemsize, problem.b.dtype.itemsize)
            for line_bytes in (1024, 512, 256, 128)
        ]
    least = Sharing("native", False, 1, lines[0], lines[1], k, 1, 1, 1, 1, 4, 1)
    fits = _tile_bytes(problem, least) * waste <= _SHARED_BYTES * 7 // 8 and (
        k <= _SHORT or max(m, n) <= _SHORT
    )
    if fits:
        yield from (_grown(problem, least, budget // waste) for budget in _WHOLE_BUDGETS)
    if k > _SHORT or not fits:
        for budget, stages in _STAGE_BUDGETS:
            budget //= waste
            tiles = [replace(least, depth=depth, stages=stages) for depth in depths if depth < 2 * k]
            tiles = [tile for tile in tiles if _tile_bytes(problem, tile) <= budget]
            yield from (_grown(problem, tile, budget) for tile in tiles[: 1 if max(m, n) <= _SHORT else None])


def _tile_bytes(problem: Problem, tile: Sharing) -> int:
    """Roughly what a stage takes, with the sums if the tile holds all of K."""
    batch = batch_extents(problem, tile.matrices)
    total = math.prod(batch) * tile.rows * tile.columns * problem.c.dtype.itemsize * (tile.stages == 1)
    operands = (problem.a, tile.rows), (problem.b.T, tile.columns)
    for view, lines in operands[: 1 if problem.symmetric and problem.m <= _SHORT else 2]:
        held = (n for n, stride in zip((*batch, lines), view.strides, strict=False) if stride)
        apart = min(filter(None, map(abs, view.strides)), default=VECTOR)
        total += math.prod(held) * tile.depth * min(VECTOR, apart * view.dtype.itemsize)
    return total


def _grown(problem: Problem, tile: Sharing, budget: int) -> Sharing:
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


def _shares(problem: Problem, tile: Sharing, recipe: Recipe) -> Iterator[tuple[float, dict[str, Any]]]:
    """Ways to share a tile among threads, each after a rough count of the instructions for one k."""
    group, quad = (8, 4) if tile.tensor_cores else (1, 1)
    units, parts = 32 * tile.warps // (group * quad), 1 + problem.dtype.is_complex
    chain, size = longest_chain(problem, recipe), recipe.primitive.itemsize
    matrices = math.prod(batch_extents(problem, tile.matrices))
    lines = cdiv(tile.rows, group), cdiv(tile.columns, group)
    for rows, columns in itertools.product(*map(_divisions, lines)):
        items = matrices * cdiv(lines[0], rows) * cdiv(lines[1], columns)
        cells = rows * columns * parts**2 * (1 + tile.tensor_cores)
        if tile.tensor_cores:
            run = 8 // size
        else:
            run = 16 // min(view.dtype.itemsize for view in problem.views[:2])
            while run > 1 and run * (rows + columns) * parts * size > 256:
                run //= 2
        lanes = max(1, min(units // items, tile.depth // (quad * run)))
        if tile.stages == 1:
            lanes = max(lanes if tile.depth > 32 else 1, cdiv(tile.depth, chain or tile.depth))
            depth = tile.depth
            if lanes == 1 and not tile.tensor_cores:
                run = max(x for x in range(1, 2 * run) if depth % x == 0 and (x <= run or x == depth))
        else:
            grain = math.lcm(lanes * quad * run, 16 // min(x.dtype.itemsize for x in problem.views[:2]))
            depth = min(tile.depth, (chain or tile.depth) * lanes) // grain * grain
        drains = bool(chain and problem.k > chain * lanes)
        registers = cells * recipe.sums.itemsize // 4 * (1 + drains)
        if (
            registers > _SUM_REGISTERS // (2 if tile.stages == 1 else 1)
            or (tile.stages > 1 and items > units)
            or not depth
        ):
            continue
        multiplies = cells / run if tile.tensor_cores else cells
        per_k = (multiplies + 1.5 * (rows + columns) * parts) / lanes / quad
        ends = (30 + 2 * cells * min(lanes, 2)) / min(problem.k, 64 * depth) + 60 / depth * (tile.stages > 1)
        fields = {"own_rows": rows, "own_columns": columns, "run": run, "lanes": lanes, "depth": depth}
        yield cdiv(items * lanes, units) * (per_k + ends), fields


def _divisions(lines: int) -> list[int]:
    """The numbers of lines that a thread might take."""
    if lines > 8 and lines.bit_count() == 1:
        return [1, 2, 4, 8]
    return [own for own in range(1, 9) if cdiv(lines, cdiv(lines, own)) == own]


def _reduction(staging: Staging, partials: Pointer) -> Step:
    """Many splits mean few cells, so each block then takes fewer cells and more splits at a time."""
    problem, splits = staging.problem, staging.splits
    at_once = min(1 << (splits - 1).bit_length(), 512)
    at_a_time = max(4, 512 // at_once)
    cells = problem.count * problem.m * problem.n * staging.parts
    arguments = (partials, Number(splits), Number(cells), records.result(problem), at_a_time, at_once)
    return Step("streaming.add_splits", arguments, cdiv(cells, at_a_time))
