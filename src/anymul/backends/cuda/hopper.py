"""The Hopper kernel: its tiles, and what each costs. The program is `programs.hopper`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from anymul import dtypes
from anymul.backends.base import require
from anymul.backends.cuda import costs, records
from anymul.backends.cuda.operands import Operand, is_mappable, mapped
from anymul.backends.cuda.records import Feed, Gate, Schedule
from anymul.backends.cuda.steps import C, Pointer, Step
from anymul.backends.cuda.tiled import Layout, Tiled, Tiling, operands_of, split_counts
from anymul.problem import Problem, View
from anymul.recipes import Recipe

# Rows and columns. Each 64 rows have a warpgroup.
_TILES = ((128, 256), (128, 128), (128, 64), (128, 32), (64, 128), (64, 64), (64, 32), (64, 16), (64, 8))
_LINE_BYTES = 128  # of K in a stage: the widest swizzle
_MOST_STAGES = 16
_SUM_REGISTERS = 192  # of a thread's 232
_STAGING_BYTES = 64 * _LINE_BYTES  # one piece of C on its way out
_BARRIER_BYTES = 2048  # with the alignment of what follows them


@dataclass(frozen=True)
class Shape:
    """The program's compile-time sizes."""

    groups: int
    depth: int
    stages: int
    piece: int  # columns of C that are finished at a time
    buffers: int  # for pieces on their way to the copy engine
    vector: int  # without a tensor map, cells that a thread stores side by side; 0 to store them as they lie


class Hopper(Tiled):
    name = "hopper"
    multiplies_fp8 = True

    def packs(self, operand: Operand, config: Tiling) -> bool:
        return not operand.is_mappable

    def block(self, side: int, config: Tiling) -> tuple[int, int]:
        return (config.columns if side else 64), config.depth

    def candidates(self, problem: Problem) -> Iterator[Tiling]:
        require(self.card.capability == 90, "it needs a Hopper GPU")
        require(problem.modulus is None, "it does not reduce by a modulus")
        require(not records.needs_wide_indices(problem), "a size is past the copy engine's reach")
        skipped = ("widened",) if problem.dtype.real is dtypes.float64 else ("native", "widened")
        usable = {key: recipe for key, recipe in self.recipes(problem).items() if key not in skipped}
        require(usable, f"tensor cores cannot multiply {problem.dtype} at precision {problem.precision!r}")
        swaps = (False, True) if problem.m < problem.n and not problem.symmetric else (False,)
        for key, recipe in usable.items():
            for swap in swaps:
                for config in self._tilings(key, *operands_of(problem, recipe, swap)):
                    yield from self._variants(problem, replace(config, swap=swap))

    def _tilings(self, key: str, a: Operand, b: Operand) -> Iterator[Tiling]:
        recipe = a.recipe
        registers = recipe.sums.itemsize // 4 + (recipe.chunk > 0) + (recipe.planes > 1) + 2 * recipe.inline
        narrowest = (
            8 if recipe.primitive.itemsize <= 2 and not (recipe.products > 1 or b.maps_transposed) else 16
        )
        for rows, columns in _TILES:
            too_large = rows >= 2 * max(a.lines, 64) or columns >= 2 * max(b.lines, narrowest)
            if too_large or columns < narrowest or registers * columns // 2 > _SUM_REGISTERS:
                continue
            depth = _LINE_BYTES // recipe.primitive.itemsize
            # A stage has a fixed cost, which small tiles and slow products spread over twice the depth.
            is_light = recipe.products == 1 and (rows + columns <= 192 or recipe.primitive is dtypes.float64)
            depth *= 2 if is_light and a.depth > depth and recipe.chunk % (2 * depth) == 0 else 1
            band = (1024 if a.problem.nbytes < self.card.l2 else 2048) // rows
            config = Tiling(key, rows, columns, depth, 0, rows // 16, band=band)
            # A lone warpgroup may leave half of the memory to a second block, or to the next launch.
            for share in (1, 2) if rows == 64 else (1,):
                room = self.card.shared // share - _fixed_bytes(config, recipe)
                yield replace(config, stages=min(_MOST_STAGES, room // _stage_bytes(config, recipe)))

    def _variants(self, problem: Problem, config: Tiling) -> Iterator[Tiling]:
        if config.stages < 3:
            return
        processors = self.card.processors
        for triangle in (False, True) if problem.symmetric and config.rows == config.columns else (False,):
            layout = self.layout(problem, replace(config, triangle=triangle))
            # Below this size three more launches cost every product more than they save the rare one.
            triples = layout.recipe.scaled and problem.operations >= 2**33 and config.columns == 128
            plain = replace(layout.config, triples=triples)
            yield plain
            longest = layout.k // (4 * config.depth)
            for splits in split_counts(layout.tiles, longest, processors):
                yield replace(plain, splits=splits)
            last_wave = layout.tiles % processors if layout.tiles > processors else 0
            in_place = layout.a.is_mappable and layout.b.is_mappable
            if (
                last_wave
                and in_place
                and config.warps == 8
                and (splits := min(processors // last_wave, longest, 8)) > 1
            ):
                yield replace(plain, splits=splits, tail=True)

    def _residents(self, config: Tiling, recipe: Recipe) -> int:
        """Blocks to a processor."""
        shared = _fixed_bytes(config, recipe) + config.stages * _stage_bytes(config, recipe)
        return 2 if config.warps == 4 and 2 * shared <= self.card.shared else 1

    def triples_tiling(self, config: Tiling) -> Tiling:
        return replace(config, depth=config.depth // 2, stages=config.stages * 4 // 3)

    def main_loop(
        self, layout: Layout, recipe: Recipe, feeds: list[Feed], schedule: Schedule, gate: Gate | None
    ) -> Step:
        config, groups, c = layout.config, layout.config.warps // 4, _stored(layout.problem)
        piece = min(config.columns, _LINE_BYTES // max(2, c.dtype.itemsize))
        outlet, vector = None, 0
        if recipe.primitive is dtypes.float64:
            piece = config.columns  # its sums lie in runs of 64 bytes, and take long enough to make
        elif layout.whole and _stores_by_map(layout):
            outlet = mapped(c, Pointer(C, c.dtype), (64, piece))
        elif c.column_stride == 1 and not (layout.mirrors or c.dtype.is_complex):
            vector = min(records.vector_length(c), piece // 8)
        buffers = min(groups, config.columns // piece)
        shape = Shape(groups, config.depth, config.stages, piece, buffers, vector)
        result = layout.result() if layout.whole else None
        return Step(
            "hopper.multiply",
            (*feeds, schedule, result, outlet, gate, recipe, shape),
            min(layout.items, self.card.processors * self._residents(config, recipe)),
            registers=128 if groups == 1 else None,
        )

    def estimate(self, problem: Problem, config: Tiling) -> float:
        layout = self.layout(problem, config)
        packed = [operand for operand in (layout.a, layout.b) if not operand.is_mappable]
        kind = {"pairs": " pairs", "inline": " inline", "native": " float64"}.get(config.recipe, "")
        residents = self._residents(config, layout.recipe)
        return costs.estimate(layout, costs.LOOPS[f"hopper{kind}"], packed, residents, _stores_by_map(layout))


def _stage_bytes(config: Tiling, recipe: Recipe) -> int:
    itemsize = 4 if recipe.inline else recipe.planes * recipe.primitive.itemsize
    return (config.rows + config.columns) * config.depth * itemsize


def _fixed_bytes(config: Tiling, recipe: Recipe) -> int:
    """The shared memory beside the stages."""
    groups = config.warps // 4
    staging = 0 if recipe.primitive is dtypes.float64 else groups * _STAGING_BYTES
    planes = recipe.planes * config.columns * config.depth * 2 if recipe.inline else 0
    return _BARRIER_BYTES + groups * (staging + planes)


def _stored(problem: Problem) -> View:
    """C as the program sees it."""
    return records.as_reals(problem.c) if problem.dtype.is_complex and problem.c.row_major else problem.c


def _stores_by_map(layout: Layout) -> bool:
    return not layout.mirrors and _is_mappable_result(_stored(layout.problem))


@lru_cache(16)
def _is_mappable_result(c: View) -> bool:
    # The copy engine clips a row at 16 bytes' grain.
    whole_vectors = c.columns * c.dtype.itemsize % 16 == 0
    return is_mappable(c) and whole_vectors and not c.dtype.is_complex
