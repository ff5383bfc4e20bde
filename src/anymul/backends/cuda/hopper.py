"""The Hopper kernel: which tiles it offers, and how each is laid out. The program is `programs.hopper`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from anymul import dtypes
from anymul.backends.base import require
from anymul.backends.cuda import costs, records
from anymul.backends.cuda.operands import Operand, is_mappable, mapped
from anymul.backends.cuda.records import GROUP_ROWS, Feed, Gate, Schedule
from anymul.backends.cuda.steps import C, Pointer, Step, TensorMap
from anymul.backends.cuda.tiled import Layout, Tiled, Tiling, operands_of, split_counts
from anymul.problem import ALIGNMENT, Problem, View
from anymul.recipes import Recipe

_COLUMNS = {192: (128, 64), 128: (256, 128, 64, 32), 64: (128, 64, 32, 16, 8)}  # for each tile height
_LINE_BYTES = 128  # the widest swizzle
_STAGES = range(3, 17)
_STAGING_BYTES = GROUP_ROWS * _LINE_BYTES  # one piece of C on its way out
_BARRIER_BYTES = 2048  # with the alignment of what follows them
_OTHER_REGISTERS = 32  # what a multiplying thread needs beside its sums


@dataclass(frozen=True)
class Shape:
    """The program's compile-time sizes."""

    groups: int  # of four warps that multiply
    depth: int
    stages: int
    gathers: bool  # A is a `Matrix`, and not a tensor map
    copied_rows: int  # of each warpgroup's part of A
    registers: int  # of each thread that multiplies
    producer_registers: int
    piece: int  # columns of C that are finished at a time
    buffers: int  # for pieces on their way to the copy engine
    vector: int  # without a tensor map, cells that a thread stores side by side; 0 to store them as they lie


class Hopper(Tiled):
    name = "hopper"
    multiplies_fp8 = True

    def packs(self, operand: Operand, config: Tiling) -> bool:
        return not operand.is_mappable and (config.pack or not _can_gather(operand))

    def block(self, side: int, config: Tiling) -> tuple[int, int]:
        return (config.columns if side else GROUP_ROWS), config.depth

    def candidates(self, problem: Problem) -> Iterator[Tiling]:
        require(self.card.capability == 90, "it needs a Hopper GPU")
        require(problem.modulus is None, "it does not reduce by a modulus")
        require(not records.needs_wide_indices(problem), "a size is past the copy engine's reach")
        skipped = ("widened",) if problem.dtype.real is dtypes.float64 else ("native", "widened")
        usable = {key: recipe for key, recipe in self.recipes(problem).items() if key not in skipped}
        require(usable, f"tensor cores cannot multiply {problem.dtype} at precision {problem.precision!r}")
        for key, recipe in usable.items():
            # Tiles are not square, so the transpose may fit them better; but it must not slow the stores.
            may_swap = problem.m < problem.n or (not recipe.is_split and _is_mappable_result(problem.c))
            for swap in (False, True) if may_swap and not problem.symmetric else (False,):
                a, b = operands_of(problem, recipe, swap)
                for pack in (False, True) if _can_gather(a) else (False,):
                    for config in self._tilings(Tiling(key, 0, 0, 0, 0, 0, swap=swap, pack=pack), a, b):
                        yield from self._variants(problem, config)

    def _tilings(self, base: Tiling, a: Operand, b: Operand) -> Iterator[Tiling]:
        recipe, gathers = a.recipe, _can_gather(a) and not base.pack
        per_cell = recipe.sums.itemsize // 4 + (recipe.chunk > 0) + (recipe.planes > 1) + 2 * recipe.inline
        is_plain = recipe.products == 1 and recipe.primitive is not dtypes.float64
        narrowest = 8 if is_plain and not b.maps_transposed else 16
        for rows, widths in _COLUMNS.items():
            groups = rows // GROUP_ROWS
            if rows >= 2 * max(a.lines, GROUP_ROWS) or (groups == 3 and not is_plain):
                continue
            for columns in widths:
                fits = per_cell * columns // 2 + _OTHER_REGISTERS <= _registers(groups, gathers)[0]
                if not (fits and narrowest <= columns < 2 * max(b.lines, narrowest)):
                    continue
                depth = _LINE_BYTES // recipe.primitive.itemsize
                # A stage has a fixed cost, which small tiles and slow products spread over twice the depth.
                is_light = recipe.products == 1 and (rows + columns <= 192 or not is_plain)
                depth *= 2 if is_light and a.depth > depth and recipe.chunk % (2 * depth) == 0 else 1
                band = (1024 if a.nbytes + b.nbytes < self.card.l2 // 2 else 2048) // rows
                config = replace(base, rows=rows, columns=columns, depth=depth, warps=4 * groups, band=band)
                # A lone warpgroup may leave half of the memory to a second block, or to the next launch.
                for share in (1, 2) if groups == 1 else (1,):
                    room = self.card.shared // share - _fixed_bytes(config, recipe)
                    if (stages := min(_STAGES[-1], room // _stage_bytes(config, recipe))) in _STAGES:
                        yield replace(config, stages=stages)

    def _variants(self, problem: Problem, config: Tiling) -> Iterator[Tiling]:
        layout = self.layout(problem, config)
        if layout.across < min(layout.down, 13):
            config = replace(config, band=1)  # neighbours then read the larger operand's tile together
        # Below this size three more launches cost every product more than they save the rare one.
        if layout.recipe.scaled and problem.operations >= 2**33 and config.columns == 128:
            config = replace(config, triples=True)
        yield from self._splits(config, layout)
        if problem.symmetric and config.rows == config.columns:
            config = replace(config, triangle=True)
            yield from self._splits(config, self.layout(problem, config))

    def _splits(self, config: Tiling, layout: Layout) -> Iterator[Tiling]:
        processors, longest = self.card.processors, layout.k // (4 * config.depth)
        yield config
        for splits in split_counts(
            layout.tiles, longest, processors * self._residents(config, layout.recipe)
        ):
            yield replace(config, splits=splits)
        last_wave = layout.tiles % processors if layout.tiles > processors else 0
        if last_wave and layout.a.is_mappable and layout.b.is_mappable and config.warps > 4:
            splits = min(processors // last_wave, longest, 8)
            if splits > 1:
                yield replace(config, splits=splits, tail=True)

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
        gathers = _can_gather(layout.a) and not config.pack
        piece = min(config.columns, _LINE_BYTES // max(2, c.dtype.itemsize))
        outlet, vector = None, 0
        if recipe.primitive is dtypes.float64:
            piece = config.columns  # its sums lie in runs of 64 bytes, and take long enough to make
        elif layout.whole and _stores_by_map(layout) and c.row_major:
            outlet = mapped(c, Pointer(C, c.dtype), (GROUP_ROWS, piece))
        elif layout.whole and _stores_by_map(layout):
            outlet = mapped(c.T, Pointer(C, c.dtype), (piece, GROUP_ROWS))._replace(transposed=True)
        elif c.column_stride == 1 and not (layout.mirrors or c.dtype.is_complex):
            vector = min(records.vector_length(c), piece // 8)
        buffers = min(_buffers(config), config.columns // piece)
        a, b = feeds
        copied = _copied_rows(layout)
        if gathers:
            a = layout.a.gathered()
        elif copied < GROUP_ROWS and isinstance(a.source, TensorMap):
            a = a._replace(source=replace(a.source, rows=copied))
        registers = _registers(groups, gathers)
        shape = Shape(
            groups, config.depth, config.stages, gathers, copied, *registers, piece, buffers, vector
        )
        result = layout.result() if layout.whole else None
        return Step(
            "hopper.multiply",
            (a, b, schedule, result, outlet, gate, recipe, shape),
            min(layout.items, self.card.processors * self._residents(config, recipe)),
            registers=128 if groups == 1 else None,
        )

    def estimate(self, problem: Problem, config: Tiling) -> float:
        layout = self.layout(problem, config)
        packed = [operand for operand in (layout.a, layout.b) if self.packs(operand, config)]
        kind = {"pairs": " pairs", "inline": " inline", "native": " float64"}.get(config.recipe, "")
        residents, rows = self._residents(config, layout.recipe), config.warps // 4 * _copied_rows(layout)
        usage = costs.Usage(packed, residents, rows, _stores_by_map(layout))
        return costs.estimate(layout, costs.LOOPS[f"hopper{kind}"], usage)


def _copied_rows(layout: Layout) -> int:
    """The copy engine is slow at filling in zeros, and rows of A past its end reach only cells past C's."""
    a = layout.a
    if a.recipe.inline or a.maps_transposed or _can_gather(a):
        return GROUP_ROWS
    return next((rows for rows in (16, 32) if a.lines <= rows), GROUP_ROWS)


def _can_gather(operand: Operand) -> bool:
    """Asynchronous copies move four bytes or more, and wgmma would not see them without a fence."""
    is_loaded = operand.recipe.inline or operand.recipe.primitive is dtypes.float64
    is_alone = operand.side == 0 and not operand.problem.symmetric
    return is_loaded and is_alone and operand.is_own_plane and not operand.is_mappable


def _registers(groups: int, gathers: bool) -> tuple[int, int]:
    """For a thread that multiplies, and for one that fetches."""
    # A processor has 512 for each thread of a group, and a lone warpgroup's block takes half.
    producer = 88 if gathers else 32 if groups == 3 else 40
    return ((256 if groups == 1 else 512) - producer) // groups // 8 * 8, producer


def _buffers(config: Tiling) -> int:
    return 1 if config.warps == 4 else 2


def _stage_bytes(config: Tiling, recipe: Recipe) -> int:
    itemsize = 4 if recipe.inline else recipe.planes * recipe.primitive.itemsize
    return (config.rows + config.columns) * config.depth * itemsize


def _fixed_bytes(config: Tiling, recipe: Recipe) -> int:
    """The shared memory beside the stages."""
    staging = 0 if recipe.primitive is dtypes.float64 else _buffers(config) * _STAGING_BYTES
    planes = recipe.planes * config.columns * config.depth * 2 if recipe.inline else 0
    return _BARRIER_BYTES + config.warps // 4 * (staging + planes)


def _stored(problem: Problem) -> View:
    """C as the program sees it."""
    return records.as_reals(problem.c) if problem.dtype.is_complex and problem.c.row_major else problem.c


def _stores_by_map(layout: Layout) -> bool:
    c = _stored(layout.problem)
    is_wide_enough = layout.config.columns * c.dtype.itemsize >= ALIGNMENT
    return is_wide_enough and not layout.mirrors and _is_mappable_result(c)


@lru_cache(16)
def _is_mappable_result(c: View) -> bool:
    c = c if c.row_major else c.T
    # The copy engine clips a row at the grain of a vector.
    return is_mappable(c) and c.columns * c.dtype.itemsize % ALIGNMENT == 0 and not c.dtype.is_complex
