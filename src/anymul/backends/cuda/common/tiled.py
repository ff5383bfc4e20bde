"""A tiled product as a row of launches: pack, judge, multiply in each tier, and add the splits of K."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import (
    DIGIT_CELL,
    GROUP_ROWS,
    GUARD_CELL,
    NATIVE,
    PAIRS,
    TRIPLES,
    WORD,
    Feed,
    Gate,
    Notes,
    Packing,
    Result,
    Schedule,
)
from anymul.backends.cuda.common.kernel import CudaKernel
from anymul.backends.cuda.common.operands import Operand
from anymul.backends.cuda.common.views import numbers
from anymul.backends.cuda.runtime.cards import Card
from anymul.backends.cuda.steps import A, Arena, B, Number, Step
from anymul.core import dtypes
from anymul.core.problem import Feature, Problem
from anymul.numerics import recipes
from anymul.numerics.recipes import Recipe

PACKING_REGISTERS = 96  # five blocks to a processor, so that some load while others compute
_FEW_CELLS = 16  # to a thread
_DOUBLE_CHUNK = 64


@dataclass(frozen=True)
class Tiling:
    recipe: str  # a key of `recipes_for`
    rows: int
    columns: int
    depth: int
    stages: int
    warps: int  # that multiply
    splits: int = 1  # of K
    tail: bool = False  # split only the tiles of the last wave
    swap: bool = False  # compute the transpose, which puts a short M on the tile's columns
    triangle: bool = False  # of a symmetric result, compute only the tiles on and above the diagonal
    pack: bool = False  # repack operands that could be read in place, though not in vectors
    triples: bool = False  # tiles that the guard rejects try three planes before native arithmetic
    band: int = 8  # rows of tiles that are walked together
    overlap: int = 0  # columns that neighbouring tiles both compute, so that each stores whole sectors of C
    cluster_rows: int = 1  # tiles, one above another, whose blocks share each fetch of B
    cluster_columns: int = 1  # tiles side by side, which share A
    turns: bool = False  # each warpgroup has tiles of its own, and finishes one while the other multiplies

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns

    @property
    def rim(self) -> int:
        """A tensor's sizes are powers of two, so a tile's columns past one have a tensor of their own."""
        return self.columns - (1 << self.columns.bit_length() - 1)

    @property
    def group_rows(self) -> int:
        """Of each warpgroup's part of a Hopper tile."""
        return self.rows if self.turns else GROUP_ROWS


@lru_cache(64)
def recipes_for(problem: Problem, card: Card, fp8: bool) -> dict[str, Recipe]:
    """Every recipe that meets the problem's precision. `fp8` says whether the main loop can multiply it."""
    found = {"native": recipes.native(problem)}
    if problem.dtype.is_exact:
        found["digits"] = recipes.int8_digits(problem)
    elif narrow := recipes.narrow_floats(problem, fp8):
        found["narrow"] = narrow
    elif problem.dtype.accumulator.real is dtypes.float32 and problem.precision != "native":
        if card.half_rate > 4 * card.single_rate:  # or three products and a pass would not pay
            found |= {"pairs": recipes.HALF_PAIRS, "inline": recipes.INLINE_TRIPLES}
        if 2 * card.double_rate >= card.single_rate:
            found["widened"] = recipes.WIDENED
        if problem.precision == "tf32":
            found["tf32"] = recipes.TF32
    return found


@lru_cache(64)
def operands_of(problem: Problem, recipe: Recipe, swap: bool) -> tuple[Operand, Operand]:
    if swap:
        problem = problem.transposed()
    return Operand(problem, recipe, 0, B if swap else A), Operand(problem, recipe, 1, A if swap else B)


class Layout:
    """The sizes that follow from a problem and a tiling. A complex product counts as the real one."""

    def __init__(self, a: Operand, b: Operand, config: Tiling, card: Card) -> None:
        self.a, self.b, self.config, self.card = a, b, config, card
        self.problem, self.recipe = a.problem, a.recipe
        self.m, self.n, self.k = a.lines, b.lines, a.depth
        self.down = ceil_div(self.m, config.rows)
        self.across = ceil_div(max(self.n - config.overlap, 1), config.columns - config.overlap)
        self.down += -self.down % config.cluster_rows
        self.across += -self.across % config.cluster_columns
        self.shares_planes = self.problem.symmetric and not self.problem.dtype.is_complex
        self.triangular = self.shares_planes and config.triangle and self.down > 1
        if self.triangular:
            self.down, self.across = ceil_div(self.down, 2), self.across + 1
        self.tiles = self.problem.count * self.down * self.across
        grain = max(config.depth, self.recipe.chunk if self.recipe.chunk < recipes.DIGIT_CHUNK else 0)
        self.stretch = ceil_div(self.k, config.splits * grain) * grain
        self.splits = ceil_div(self.k, self.stretch)
        self.cut = 0 if self.splits == 1 else self.tiles % card.processors if config.tail else self.tiles
        self.whole = self.tiles - self.cut
        self.items = self.whole + self.cut * self.splits

    @property
    def mirrors(self) -> bool:
        """Otherwise a symmetric result is computed whole, and its halves agree because their sums do."""
        has_order = self.recipe.planes > 1 or self.problem.dtype.is_complex
        return self.problem.symmetric and (has_order or self.triangular or self.config.tail)

    def with_short_sums(self, recipe: Recipe) -> Recipe:
        """Few cells make the native score a lottery, so small float64 tiles spend registers on chunks."""
        has_room = self.config.rows * self.config.columns <= _FEW_CELLS * 32 * self.config.warps
        is_double = self.problem.dtype.real is dtypes.float64
        return replace(recipe, chunk=_DOUBLE_CHUNK) if has_room and is_double else recipe

    def result(self) -> Result:
        return views.result(self.problem, self.mirrors)

    def schedule(self, arena: Arena) -> Schedule:
        config, wide = self.config, views.needs_wide_indices(self.problem)
        parts = self.cut * self.splits
        partials = arena.reserve(self.recipe.sums, parts * config.rows * config.columns) if self.cut else None
        sizes = {name: Number(getattr(self, name), wide) for name in ("m", "n", "k", "whole", "cut", "items")}
        return Schedule(
            **sizes,
            batch=numbers(self.problem.batch, wide),
            down=Number(self.down // config.cluster_rows, wide),
            across=Number(self.across // config.cluster_columns, wide),
            band=Number(ceil_div(min(config.band, self.down), config.cluster_rows), wide),
            stretch=Number(self.stretch, wide, config.depth),
            partials=partials,
            rows=config.rows,
            columns=config.columns,
            triangular=self.triangular,
            overlap=config.overlap,
            cluster_rows=config.cluster_rows,
            cluster_columns=config.cluster_columns,
        )


class Tiled(CudaKernel[Tiling]):
    """Subclasses give the main loop, its tiles and its cost."""

    features = Feature.EPILOGUE | Feature.SYMMETRY
    commutes = False
    multiplies_fp8 = False

    @abstractmethod
    def packs(self, operand: Operand, config: Tiling) -> bool:
        """Whether the operand goes through the packing pass."""

    @abstractmethod
    def block(self, side: int, config: Tiling) -> tuple[int, int] | None:
        """The lines and depth of a tensor map's block, or None if the main loop reads through pointers."""

    @abstractmethod
    def main_loop(
        self, layout: Layout, recipe: Recipe, feeds: list[Feed], schedule: Schedule, gate: Gate | None
    ) -> Step: ...

    def triples_tiling(self, config: Tiling) -> Tiling:
        """The same tile, with stages that fit three planes."""
        return replace(config, stages=max(2, config.stages * 2 // 3))

    def serves_panels(self, config: Tiling, copied: bool) -> bool:
        """A panel's last wave is other tiles than the whole product's."""
        return not config.tail

    def recipes(self, problem: Problem) -> dict[str, Recipe]:
        return recipes_for(problem, self.card, self.multiplies_fp8)

    def layout(self, problem: Problem, config: Tiling) -> Layout:
        return Layout(
            *operands_of(problem, self.recipes(problem)[config.recipe], config.swap), config, self.card
        )

    def recipe(self, problem: Problem, config: Tiling) -> str:
        recipe = self.recipes(problem)[config.recipe]
        if not recipe.scaled:
            return recipe.name
        fallbacks = [recipes.BFLOAT_TRIPLES] * config.triples + [self._last_resort(problem)]
        return f"{recipe.name}; where the guard objects, " + ", else ".join(r.name for r in fallbacks)

    def steps(self, problem: Problem, config: Tiling, arena: Arena) -> list[Step]:
        layout = self.layout(problem, config)
        distinct = (layout.a,) if layout.shares_planes else (layout.a, layout.b)
        packings = [x.packing(arena, config.triples) if self.packs(x, config) else None for x in distinct]
        jobs, a_job, b_job = tuple(filter(None, packings)), packings[0], packings[-1]
        schedule, feeds = layout.schedule(arena), self._feeds(layout, layout.recipe, a_job, b_job)
        gate = _gate(layout, a_job, b_job, feeds, arena) if layout.recipe.scaled and a_job and b_job else None

        steps = list(_preparation(jobs, gate, schedule))
        steps.append(self.main_loop(layout, layout.recipe, feeds, schedule, gate if config.triples else None))
        if gate and config.triples:
            blocks = min(max(job.total.value for job in jobs), 4 * self.card.processors)
            steps.append(Step("common.device.packing.pack_triples", (jobs, gate.busy), blocks))
            retiled, triples = self.layout(problem, self.triples_tiling(config)), recipes.BFLOAT_TRIPLES
            feeds, its_gate = (
                self._feeds(retiled, triples, a_job, b_job),
                gate._replace(tier=TRIPLES),
            )
            loop = self.main_loop(retiled, triples, feeds, schedule, its_gate)
            # Rejected tiles lie in rows and columns, which a round count of blocks would leave to a few.
            steps.append(replace(loop, blocks=loop.blocks - (layout.items > 4 * loop.blocks)))
        if gate:
            steps.append(self._native_tier(layout, schedule, gate._replace(tier=NATIVE)))
        if layout.cut:
            steps.append(_reduction(layout, schedule))
        return steps

    def _feeds(self, layout: Layout, recipe: Recipe, *jobs: Packing | None) -> list[Feed]:
        """The operands as `recipe` reads them. Three planes lie where the layout's two did."""
        feeds = []
        for operand, job in zip((layout.a, layout.b), jobs, strict=True):
            block = self.block(operand.side, layout.config)
            plane_type = operand.plane_type if recipe is layout.recipe else recipe.primitive
            feeds.append(operand.packed(job, block, plane_type) if job else operand.in_place(block))
        return feeds

    def _last_resort(self, problem: Problem) -> Recipe:
        found = self.recipes(problem)
        return found.get("widened", found["native"])

    def _native_tier(self, layout: Layout, schedule: Schedule, gate: Gate) -> Step:
        """Small tiles spread one bad line over the card, but partial sums must lie as the other tiers' do."""
        recipe, config = self._last_resort(layout.problem), replace(layout.config, depth=16, stages=3)
        a, b = (replace(x, recipe=recipe) for x in (layout.a, layout.b))
        if not layout.cut:
            config = replace(config, rows=64, columns=64, depth=32, splits=1, band=1)
            schedule = Layout(a, b, config, self.card).schedule(Arena())
        config = replace(config, warps=8 if config.rows * config.columns > 8192 else 4)
        feeds = [a.in_place(None), b.in_place(None)]
        return portable_loop(layout, config, recipe, feeds, schedule, gate)


def portable_loop(
    layout: Layout, config: Tiling, recipe: Recipe, feeds: list[Feed], schedule: Schedule, gate: Gate | None
) -> Step:
    result = None if layout.cut else layout.result()
    blocks = min(schedule.items.value, 4 * layout.card.processors + 1) if gate else schedule.items.value
    arguments = (*feeds, schedule, result, gate, recipe, config.depth)
    # Blocks that start early would otherwise pile up on whichever processors fall idle first.
    each = ceil_div(blocks, layout.card.processors)
    reserved = layout.card.shared // (each + 1) + 1024 if each <= 4 and not gate else 0
    return Step(
        "kernels.portable.device.multiply", arguments, blocks, config.warps, config.stages, reserved=reserved
    )


def split_counts(tiles: int, longest: int, processors: int) -> list[int]:
    """Splits of K worth trying: those that fill whole waves, up to `longest`."""
    # Around one wave of tiles, it takes several waves of parts to even the load out.
    most_waves = 6 if processors // 2 < tiles < 2 * processors else 3
    counts = {processors // (2 * tiles), *(waves * processors // tiles for waves in range(1, most_waves + 1))}
    return sorted({min(count, longest) for count in counts if min(count, longest) > 1})


def _gate(layout: Layout, a: Packing, b: Packing, feeds: list[Feed], arena: Arena) -> Gate:
    a_notes, b_notes = (
        Notes(job.notes, feed.places, job.blocks, job.chunks, job.wanted, job.rows)
        for job, feed in zip((a, b), feeds, strict=True)
    )
    down, across = ceil_div(layout.m, GUARD_CELL), ceil_div(layout.n, GUARD_CELL)
    on_record = layout.config.triples
    verdicts = arena.reserve(WORD, layout.problem.count * down * across) if on_record else None
    busy = arena.reserve(WORD, 4) if on_record else None
    k = Number(layout.k)
    return Gate(
        PAIRS,
        a_notes,
        b_notes,
        k,
        Number(down),
        Number(across),
        verdicts,
        busy,
        layout.recipe.chunk,
    )


def _preparation(jobs: tuple[Packing, ...], gate: Gate | None, schedule: Schedule) -> Iterator[Step]:
    if jobs:
        yield Step(
            "common.device.packing.pack",
            (jobs, gate and gate.busy),
            sum(job.total.value for job in jobs),
            registers=PACKING_REGISTERS,
        )
    if counted := tuple(job for job in jobs if job.counts):
        cells = (_count(job.batch) * ceil_div(job.target.rows.value, DIGIT_CELL) for job in counted)
        yield Step("common.device.int8_slices.count_digits", (counted,), sum(cells))
    if gate and gate.verdicts:
        yield Step(
            "common.device.guard.judge",
            (gate, schedule.batch),
            _count((*schedule.batch, gate.down, gate.across)),
            warps=1,
        )


def _count(sizes: tuple[Number, ...]) -> int:
    return math.prod(size.value for size in sizes)


def _reduction(layout: Layout, schedule: Schedule) -> Step:
    """Many splits mean few tiles, so each block then takes fewer cells and more splits at a time."""
    config = layout.config
    at_once, cells = (4, 1024) if layout.splits <= 4 else (8, 512) if layout.splits <= 8 else (32, 128)
    columns = math.gcd(config.columns, cells // 16)
    rows = min(config.rows, cells // columns)
    blocks = layout.cut * (config.rows // rows) * (config.columns // columns)
    arguments = (schedule, layout.result(), Number(layout.splits), rows, columns, at_once)
    return Step("common.device.split_k.add_parts", arguments, blocks, registers=128)
