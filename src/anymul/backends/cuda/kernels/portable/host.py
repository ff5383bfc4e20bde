"""The configs and launch of the kernels for every card from sm_80 on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from anymul.backends.base import ceil_div, require
from anymul.backends.cuda.common import invariance, views
from anymul.backends.cuda.common.costs import StorePath, Usage
from anymul.backends.cuda.common.defaults import Shortlist, Tile, Tiles, Use, may_win
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.product import LoopInputs, TiledProduct, Tiling, operands_of
from anymul.backends.cuda.common.split_k import split_counts
from anymul.backends.cuda.common.tiled import Tiled
from anymul.backends.cuda.kernels.portable import costs
from anymul.backends.cuda.steps import Step
from anymul.core.dtypes import HALVES
from anymul.core.problem import ALIGNMENT, Feature, Problem, per_problem
from anymul.core.symbolic import deferred, minimum
from anymul.numerics.recipes import SHALLOW_FOLD, Fp16x3, InlineBf16x6, InlineFp16x3, Recipe

# Rows, columns and warps.
_TILES = (
    (128, 128, 8),
    (128, 64, 4),
    (64, 128, 4),
    (64, 64, 4),
    (64, 32, 4),
    (32, 64, 4),
    (32, 32, 4),
    (16, 64, 4),
    (64, 16, 4),
    (16, 16, 2),
)
_ACCUMULATOR_REGISTERS = 128
_STAGES_BYTES = 96 << 10  # what the smallest card has

_SPLIT = Use.WHOLE | Use.SPLIT_K
_SMALL = Tile(32, 32, _SPLIT, essential=_SPLIT)
_BESIDE_HOPPER: Tiles = {
    "narrow": (_SMALL, Tile(16, 16), Tile(64, 64)),
    "promoted": (_SMALL, Tile(64, 64)),
    "widened": (_SMALL, Tile(16, 16, _SPLIT)),
    "native": (_SMALL, Tile(16, 16), Tile(128, 64, _SPLIT, essential=Use.WHOLE)),
    "tf32": (_SMALL, Tile(64, 64, _SPLIT), Tile(128, 128, _SPLIT)),
    "digits": (_SMALL, Tile(64, 64), Tile(128, 64, _SPLIT)),
}
_EVERY_SIZE = (
    _SMALL,
    Tile(16, 64, _SPLIT),
    Tile(64, 64, _SPLIT, essential=_SPLIT),
    Tile(128, 64, essential=Use.WHOLE),
    Tile(128, 128, essential=Use.WHOLE),
)
_ALONE: Tiles = dict.fromkeys(
    ("narrow", "promoted", "pairs", "widened", "native", "tf32", "digits"), _EVERY_SIZE
)


class Portable(Tiled[Tiling]):
    """Multiplies tiles on the tensor cores, by any recipe."""

    name = "portable"
    features = Tiled.features | Feature.BATCH_INVARIANCE | Feature.GROUPS | Feature.INDEXED_ROWS
    config_type = Tiling

    def packs(self, operand: GemmOperand, config: Tiling) -> bool:
        return operand.planes > 1 or (config.pack and _gains_by_packing(operand))

    def main_loop(self, product: TiledProduct[Tiling], inputs: LoopInputs) -> Step:
        return loop_step(product, product.config, inputs)

    def native_loop(self, product: TiledProduct[Tiling], config: Tiling, inputs: LoopInputs) -> Step:
        return loop_step(product, config, inputs)

    @cached_property
    def default_tiles(self) -> Tiles:  # type: ignore[override]
        return _BESIDE_HOPPER if self.card.capability == 90 else _ALONE

    def product(self, problem: Problem, config: Tiling) -> TiledProduct[Tiling]:
        recipe = self.recipes(problem, config.has_room)[config.recipe]
        if config.pack or recipe.is_split:
            return super().product(problem, config)
        return TiledProduct(*_simplified(problem, recipe, _is_small(config)), config, self.card)

    def accepts(self, problem: Problem, config: Tiling) -> bool:
        """It takes any strides, and no member of a class is larger than the representative."""
        return not invariance.is_asked(problem) or config.recipe in invariance.usable(
            self.recipes(problem), problem
        )

    def configs(self, problem: Problem, wanted: Shortlist | None) -> Iterator[Tiling]:
        require(not (problem.ragged and views.needs_wide_indices(problem)), "a size is 2**29 or more")
        if problem.batch_invariant:
            config = self._invariant_tiling(problem)
            yield from self.product(problem, config).invariant_configs()
            return
        if problem.ragged == "m":
            yield from self._tilings(problem, wanted)
            return
        for config in self._tilings(problem, wanted):
            if config.pack and problem.ragged:  # a run of K could not be cut out of a padded plane
                continue
            may_split = (
                wanted is None
                or Use.SPLIT_K in wanted[config.recipe, config.rows, config.columns, False, False]
            )
            for triangle in (
                (False, True) if problem.symmetric and config.rows == config.columns else (False,)
            ):
                product = self.product(problem, replace(config, triangle=True) if triangle else config)
                tiles, longest = product.scheduler.tiles, product.k // (4 * config.depth)
                if tiles < 2**31:
                    yield product.config
                for splits in split_counts(tiles, longest, self.card.sms) if may_split else ():
                    yield replace(product.config, splits=splits)

    def _invariant_tiling(self, problem: Problem) -> Tiling:
        """Return the one tile for every M, since Triton chooses its instruction by the tile."""
        key, is_hoppers = invariance.fixed_recipe(found := self.recipes(problem), problem, self.card)
        require(not is_hoppers, "the Hopper kernel sums these dtypes, in another order")
        size = found[key].primitive.itemsize
        if size == 1 and problem.dtype.is_exact:
            return Tiling(key, 64, 64, 32, 2, 4)
        depth = 16 if size >= 4 and not found[key].commutes else 32
        return Tiling(key, 64, 64, depth, 3, 8 if size == 8 else 4)

    def _tilings(self, problem: Problem, wanted: Shortlist | None) -> Iterator[Tiling]:
        found = self.recipes(problem)
        for key, recipe in (invariance.usable(found, problem) if problem.ragged else found).items():
            if isinstance(recipe, InlineBf16x6 | InlineFp16x3) or (
                key == "native" and ("narrow" in found or problem.dtype.is_exact)
            ):
                continue
            if recipe.is_split and views.needs_wide_indices(problem):
                continue
            if wanted is not None and key == "native" and "widened" in found and self.card.capability == 90:
                continue  # float64 tensor cores are as fast as float32 arithmetic
            yield from self._tiles(key, *operands_of(problem, recipe, False), wanted)

    def _tiles(self, key: str, a: GemmOperand, b: GemmOperand, wanted: Shortlist | None) -> Iterator[Tiling]:
        recipe, itemsize = a.recipe, max(map(_staged_size, (a, b)))
        for rows, columns, warps in _TILES:
            if wanted is not None and (key, rows, columns, False, False) not in wanted:
                continue
            room = _ACCUMULATOR_REGISTERS * 32 * warps // (_accumulator_registers(recipe) * rows * columns)
            if wanted is not None and room > 1 and not may_win(a, b, rows, columns, self.card):
                continue
            least = 16 if wanted is None else 32  # the default tiles must serve the smallest products too
            too_large = rows >= 2 * max(a.rows, least) or columns >= 2 * max(b.rows, least)
            if too_large or not room:
                continue
            is_heavy = recipe.primitive.itemsize >= 4 and key != "tf32" and rows * columns > 4096
            depth = 16 if is_heavy else max(32, 128 // itemsize)
            if itemsize < 4 and min(a.vector, b.vector) == 1 and (rows + columns) * depth > 2048 * warps:
                depth //= 2  # or single elements on their way to shared memory would spill
            stage_bytes = (rows + columns) * depth * itemsize
            stages = min(4, _STAGES_BYTES // stage_bytes)
            if stages < 2:
                continue
            triples = isinstance(recipe, Fp16x3) and a.problem.operations >= 2**33
            config = Tiling(key, rows, columns, depth, stages, warps, triples=triples)
            yield config
            # Beside the Hopper kernel, that one takes the 16-bit products that are worth packing.
            packs_by_default = not (_is_small(config) or (self.card.capability == 90 and key == "narrow"))
            may_pack = recipe.terms == 1 and (wanted is None or packs_by_default)
            if may_pack and any(map(_gains_by_packing, (a, b))):
                yield replace(config, pack=True)

    def estimate(self, problem: Problem, config: Tiling) -> float:
        product = self.product(problem, config)
        packed = [x for x in (product.a, product.b) if self.packs(x, config)]
        stores: StorePath = "vectors" if views.vector_length(product.problem.c) > 1 else "elements"
        return costs.seconds(product, Usage(packed, _occupancy(product), config.rows, stores))


class General(Portable):
    """Takes any product without a modulus, in the dtype's own arithmetic, and reads it in place.

    It is also the kernel for semirings and for pooled results, each with one tiling and no split-K.
    """

    name = "general"
    features = Tiled.features | Feature.GROUPS | Feature.SEMIRING | Feature.POOLING

    default_tiles: Tiles = {"native": (Tile(32, 32, _SPLIT),)}  # noqa: RUF012

    def configs(self, problem: Problem, wanted: Shortlist | None) -> Iterator[Tiling]:
        if not (problem.semiring or problem.pooling > 1):
            yield from super().configs(problem, wanted)
        elif "narrow" in self.recipes(problem):
            yield Tiling("narrow", 128, 128, 64, 3, 8, pack=True)
        elif problem.semiring:
            columns = 128 if problem.pooling > 8 else 64
            depth = 4 if problem.k <= SHALLOW_FOLD or problem.dtype.itemsize == 8 else 8
            yield Tiling("native", 4096 // columns, columns, depth, 1, 4, triangle=problem.symmetric)
        else:
            yield Tiling("native", 64, 128, 16, 3, 8)

    def packs(self, operand: GemmOperand, config: Tiling) -> bool:
        return config.pack and (_gains_by_packing(operand) or not operand.is_own_plane)

    def _tilings(self, problem: Problem, wanted: Shortlist | None) -> Iterator[Tiling]:
        if wanted is None or (wanted and problem.dtype.real.itemsize >= (2 if problem.dtype.is_exact else 8)):
            yield Tiling("native", 32, 32, 8 if problem.dtype.is_exact else 16, 2, 4)


def loop_step(product: TiledProduct[Tiling], config: Tiling, inputs: LoopInputs) -> Step:
    """Return a launch of the portable main loop, with the warps, stages and depth of `config`."""
    recipe, a, b, schedule, predicate = inputs
    card, result = product.card, None if product.scheduler.split_tiles else product.result()
    is_fallback = predicate or schedule.guard
    blocks = minimum(schedule.items.value, 4 * card.sms + 1) if is_fallback else schedule.items.value
    if schedule.ragged_m:  # each block reads the offsets up to its last tile
        blocks = minimum(minimum(blocks, product.scheduler.items), 2 * _occupancy(product) * card.sms)
    # A semiring's last stage may step back, which takes a K of at least one stage.
    depth = SHALLOW_FOLD if product.problem.semiring and product.k < config.depth else config.depth
    arguments = a, b, schedule, result, predicate, recipe, depth, product.problem.pooling
    # Under PDL, blocks that start early would otherwise pile up on whichever SMs fall idle first.
    reserved = 0 if is_fallback else _reserved(ceil_div(blocks, card.sms), card.shared)
    return Step(
        "kernels.portable.device.multiply", arguments, blocks, config.warps, config.stages, reserved=reserved
    )


def _occupancy(product: TiledProduct[Tiling]) -> int:
    """Return about how many blocks an SM holds."""
    config = product.config
    registers = (
        _accumulator_registers(product.recipe) * config.rows * config.columns + 100 * 32 * config.warps
    )
    stage_bytes = (config.rows + config.columns) * config.depth * _staged_size(product.a)
    return max(1, min(65536 // registers, product.card.shared // (config.stages * stage_bytes)))


@deferred
def _reserved(blocks_each: int, shared: int) -> int:
    """Return the shared memory that a block must ask for, so that an SM takes no more than its share."""
    return shared // (blocks_each + 1) + 1024 if blocks_each <= 4 else 0


def _is_small(config: Tiling) -> bool:
    return config.rows * config.columns <= 32 * 64


@per_problem
def _simplified(problem: Problem, recipe: Recipe, is_small: bool) -> tuple[GemmOperand, GemmOperand]:
    """Return the operands without the alignment that gains too little to have a binary of its own.

    Loads are in vectors, or in the pairs of 16-bit floats that `cp.async` needs at least, only if both
    operands allow it. Small tiles store element by element.
    """
    a, b = problem.a, problem.b
    in_vectors = all(views.vector_length(x) * x.dtype.itemsize == ALIGNMENT for x in (a, b))
    in_pairs = not in_vectors and all(x.dtype in HALVES and views.longest_vector(x) > 1 for x in (a, b))
    if not (in_vectors or in_pairs):
        a, b = replace(a, aligned=False), replace(b, aligned=False)
    problem = problem.with_views(a, b, lambda view: replace(view, aligned=False) if is_small else view)
    left, right = operands_of(problem, recipe, False)
    return (replace(left, access=2), replace(right, access=2)) if in_pairs else (left, right)


def _accumulator_registers(recipe: Recipe) -> int:
    """Return the registers for each element of a tile."""
    return recipe.accumulator.itemsize // 4 + (recipe.interval > 0 or recipe.orders > 1) + (recipe.terms > 1)


def _staged_size(operand: GemmOperand) -> int:
    """Return a stage's bytes for each element. One that is converted as it is read is staged unconverted."""
    size = operand.recipe.terms * operand.plane_type.itemsize
    return size if operand.planes > 1 else max(size, operand.view.dtype.real.itemsize)


def _gains_by_packing(operand: GemmOperand) -> bool:
    """Whether the main loop could not otherwise copy the operand to shared memory in whole vectors."""
    view = operand.view
    is_across_k = operand.plane_type.itemsize == 1 and not view.row_major
    return (
        operand.read_as.is_complex
        or is_across_k
        or operand.vector * view.dtype.itemsize < min(16, 8 * view.dtype.itemsize)
    )
