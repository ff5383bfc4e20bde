"""The float32 guard's host side: the scratch memory, launches and tile predicates of its fallback levels.

The packing pass leaves range statistics, from which each guard block of C gets a level on the GPU: FP16x3,
BF16x6 or native arithmetic. docs/internals/proofs.md proves the test.
"""

from __future__ import annotations

from dataclasses import replace

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common.arguments import (
    FP16X3_LEVEL,
    GUARD_BLOCK,
    NATIVE_LEVEL,
    WORD,
    ElementGuard,
    Packing,
    Ranges,
    RangeStatistics,
    RowRanges,
    Schedule,
    TilePredicate,
)
from anymul.backends.cuda.common.product import LoopInputs, TiledProduct, Tiling, recipes_for
from anymul.backends.cuda.common.views import numbers
from anymul.backends.cuda.runtime.cards import Card
from anymul.backends.cuda.steps import Arena, Number, Step
from anymul.core.problem import Problem
from anymul.core.symbolic import maximum, minimum
from anymul.numerics.recipes import Recipe


def native_recipe(problem: Problem, card: Card) -> Recipe:
    """Return the recipe of the last level: float64 where the card is fast at it, or else float32."""
    found = recipes_for(problem, card, False)
    return found.get("widened", found["native"])


class Float32Guard:
    """Guards one FP16x3 product, whose operands `a` and `b` pack.

    With `config.triples` a launch records each block's level, and each level computes only its own tiles.
    Without, FP16x3 computes every tile, and the native level redoes those that fail the test.
    """

    def __init__(self, product: TiledProduct[Tiling], a: Packing, b: Packing, arena: Arena) -> None:
        self._product, self.has_bf16x6 = product, product.config.triples
        left, right = (
            RangeStatistics(job.statistics, numbers(x.places), job.blocks, job.k_blocks, job.wanted, job.rows)
            for job, x in ((a, product.a), (b, product.b))
        )
        down, across = ceil_div(product.m, GUARD_BLOCK), ceil_div(product.n, GUARD_BLOCK)
        self._blocks = product.problem.count * down * across
        levels = arena.reserve(WORD, self._blocks) if self.has_bf16x6 else None
        self.busy = arena.reserve(WORD, 4) if self.has_bf16x6 else None
        ranges = Ranges(left, right, Number(product.k), product.recipe.interval)
        self._predicate = TilePredicate(FP16X3_LEVEL, ranges, Number(down), Number(across), levels, self.busy)

    def predicate(self, level: int) -> TilePredicate:
        return self._predicate._replace(level=level, may_be_idle=level != FP16X3_LEVEL)

    def assign_step(self, schedule: Schedule) -> Step:
        """Return the launch that records each guard block's level."""
        arguments = self._predicate, schedule.batch
        return Step("common.device.guard.assign_levels", arguments, self._blocks, warps=1)

    def repack_step(self, jobs: tuple[Packing, ...]) -> Step:
        """Return the launch that splits into BF16x6's terms the rows which that level reads."""
        blocks = minimum(maximum(jobs[0].total.value, jobs[-1].total.value), 4 * self._product.card.sms)
        return Step("common.device.packing.pack_bf16x6", (jobs, self.busy), blocks)

    def native_level(self, schedule: Schedule) -> tuple[Tiling, LoopInputs]:
        """Return the tiling and inputs of the last level, which reads the operands in place.

        Small tiles spread one bad row over the card, but split-K's partial sums must lie as `schedule` says.
        """
        config, (native, inputs) = self._product.config, natively(self._product)
        inputs = inputs._replace(predicate=self.predicate(NATIVE_LEVEL))
        if not self._product.scheduler.split_tiles:
            return native.config, inputs
        warps = 8 if config.rows * config.columns > 8192 else 4
        return replace(config, depth=16, stages=3, warps=warps), inputs._replace(schedule=schedule)


def natively(product: TiledProduct[Tiling]) -> tuple[TiledProduct[Tiling], LoopInputs]:
    """Return the product in `native_recipe`, read in place in small tiles that each sum all of K."""
    recipe = native_recipe(product.problem, product.card)
    recipe = replace(recipe, span=0) if recipe.span else recipe
    a, b = (replace(x, recipe=recipe) for x in (product.a, product.b))
    config = replace(product.config, rows=64, columns=64, depth=32, stages=3, warps=4, splits=1, band=1)
    native = TiledProduct(a, b, config, product.card)
    return native, LoopInputs(recipe, a.in_place(None), b.in_place(None), native.schedule(Arena()))


def element_guard(product: TiledProduct[Tiling], arena: Arena) -> ElementGuard:
    """Reserve the words in which inline FP16x3 leaves its rows' statistics."""
    spans = ceil_div(product.k, product.recipe.span)
    left, right = (
        RowRanges(arena.reserve(WORD, x.matrices * spans * x.rows), numbers(x.places), Number(x.rows))
        for x in (product.a, product.b)
    )
    return ElementGuard(left, right, Number(spans), arena.reserve(WORD, 4))
