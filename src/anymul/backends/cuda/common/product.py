"""A problem as a tiled kernel sees it: its recipe, its two operands and its tiles."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common import invariance, views
from anymul.backends.cuda.common.arguments import OperandDescriptor, Result, Schedule, TilePredicate
from anymul.backends.cuda.common.groups import GroupedScheduler
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.scheduler import TileOrder, TileScheduler
from anymul.backends.cuda.runtime.cards import Card
from anymul.backends.cuda.steps import Arena
from anymul.core import dtypes
from anymul.core.operands import Slot
from anymul.core.problem import Problem, per_problem
from anymul.numerics import recipes
from anymul.numerics.recipes import Recipe

_FEW_ELEMENTS = 16  # of the accumulator, to a thread
_NATIVE_INTERVAL = 64


@dataclass(frozen=True)
class Tiling:
    """The config fields of every tiled kernel. Tuning records store their names."""

    recipe: str  # a key of `recipes_for`
    rows: int  # BLOCK_M
    columns: int  # BLOCK_N
    depth: int  # BLOCK_K
    stages: int
    warps: int  # that multiply
    splits: int = 1  # split-K
    swap: bool = False  # compute the transpose, which puts a short M on the tile's columns
    triangle: bool = False  # SYRK: compute only the tiles on and above the diagonal
    pack: bool = False  # repack operands that could be read in place, though not in vectors
    triples: bool = False  # tiles that the guard denies FP16x3 try BF16x6 before native arithmetic
    band: int = 8  # rows of tiles in a raster group (GROUP_M)

    @property
    def order(self) -> TileOrder:
        return TileOrder(self.band, self.splits)

    @property
    def has_room(self) -> bool:
        """Whether a second float64 accumulator costs the tile nothing."""
        return self.rows * self.columns <= _FEW_ELEMENTS * 32 * self.warps


TilingT = TypeVar("TilingT", bound=Tiling, covariant=True)


@per_problem
def recipes_for(problem: Problem, card: Card, fp8: bool, has_room: bool = False) -> dict[str, Recipe]:
    """Return every recipe that meets the problem's precision, by the key that configs store.

    "pairs" is FP16x3, "inline" is BF16x6 in the main loop, and "digits" is int8 slices. `fp8` says whether
    the main loop can multiply that, and `has_room` is the tiling's.
    """
    found = {"native": recipes.native(problem)}
    if problem.semiring:
        return found
    # On a small result the vendor's worst error can be low by chance, and one long sum may pass twice that.
    is_row_by_row, real = invariance.is_asked(problem), problem.dtype.real
    if (
        problem.pooling == 1
        if real is dtypes.float32
        else real is dtypes.float64 and (has_room or is_row_by_row)
    ):
        found["native"] = replace(found["native"], interval=_NATIVE_INTERVAL)
    if problem.dtype.is_exact:
        found["digits"] = recipes.int8_slices(problem)
    elif narrow := recipes.narrow_floats(problem, fp8):
        found["narrow"] = narrow
    elif problem.dtype.accumulator.real is dtypes.float32 and problem.precision != "native":
        if card.half_rate > 4 * card.single_rate:  # or three products and a pass would not pay
            found |= {"pairs": recipes.FP16X3, "inline": recipes.INLINE_BF16X6}
        if 2 * card.double_rate >= card.single_rate:
            found["widened"] = recipes.WIDENED
        if problem.precision == "tf32":
            found["tf32"] = recipes.TF32
    return invariance.row_by_row(found, problem, card) if is_row_by_row else found


@per_problem
def operands_of(problem: Problem, recipe: Recipe, swap: bool) -> tuple[GemmOperand, GemmOperand]:
    """Return A and B.T, or with `swap` those of the transposed product."""
    problem, left, right = (problem.transposed(), Slot.B, Slot.A) if swap else (problem, Slot.A, Slot.B)
    return GemmOperand.of(problem, recipe, 0, left), GemmOperand.of(problem, recipe, 1, right)


class TiledProduct(Generic[TilingT]):
    """The sizes that follow from a problem and a tiling. A complex product counts as the real one."""

    def __init__(self, a: GemmOperand, b: GemmOperand, config: TilingT, card: Card) -> None:
        self.a, self.b, self.config, self.card = a, b, config, card
        self.problem, self.recipe = a.problem, a.recipe
        self.m, self.n, self.k = a.rows, b.rows, a.depth
        self.shares_planes = self.problem.symmetric and not self.problem.dtype.is_complex
        interval = self.recipe.interval
        order, grain = config.order, max(config.depth, interval if interval < recipes.INT8_INTERVAL else 0)
        if self.problem.batch_invariant:
            order = order._replace(
                splits=invariance.splits(self.problem, self.recipe, self.k, config.splits > 1)
            )
            grain = self.recipe.span or grain
        elif self.problem.ragged == "k":
            self.k = ceil_div(self.k, self.problem.count)  # the mean, for the cost model
        scheduler = partial(GroupedScheduler, self.problem) if self.problem.ragged else TileScheduler
        self.scheduler: TileScheduler = scheduler(
            self.problem.batch,
            (self.m, self.n, self.k),
            (config.rows, config.columns, config.depth),
            order,
            sms=card.sms,
            grain=grain,
            triangle=self.shares_planes and config.triangle,
        )

    @property
    def mirrors(self) -> bool:
        """Whether the upper triangle of a symmetric result is stored twice.

        Otherwise both halves are computed, and agree because their sums have the same order.
        """
        has_order = self.recipe.terms > 1 or self.problem.dtype.is_complex
        tiles = self.scheduler
        return self.problem.symmetric and (has_order or tiles.triangular or tiles.order.last_wave)

    def invariant_configs(self) -> list[TilingT]:
        """Return the config, and for a long K its variant with a split-K slice for each span."""
        has_spans = not self.problem.ragged and self.k > self.recipe.span > 0
        return [self.config, replace(self.config, splits=2)][: 1 + has_spans]

    def result(self) -> Result:
        return views.result(self.problem, self.mirrors)

    def schedule(self, arena: Arena) -> Schedule:
        is_wide, span = views.needs_wide_indices(self.problem), self.recipe.span
        schedule = self.scheduler.schedule(arena, self.recipe.accumulator, is_wide)
        has_spans = span and self.a.depth > span and (schedule.ragged_k or not schedule.partials)
        return schedule._replace(span=span if has_spans else 0)


class LoopInputs(NamedTuple):
    """What a main loop's launch is made from, beside its `TiledProduct`."""

    recipe: Recipe
    a: OperandDescriptor
    b: OperandDescriptor
    schedule: Schedule
    predicate: TilePredicate | None = None
