"""The Hopper kernel: which problems it takes, its configs and their estimates."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anymul.backends.base import require
from anymul.backends.cuda.common import invariance, stores, views
from anymul.backends.cuda.common.costs import Usage
from anymul.backends.cuda.common.defaults import Shortlist
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.product import LoopInputs, TiledProduct, Tiling, operands_of
from anymul.backends.cuda.common.tiled import Prepared, Tiled
from anymul.backends.cuda.kernels.hopper import costs, epilogue, launch, resources, tilings
from anymul.backends.cuda.kernels.hopper.arguments import HopperTiling
from anymul.backends.cuda.kernels.portable.host import loop_step
from anymul.backends.cuda.steps import Arena, Step
from anymul.core import dtypes
from anymul.core.problem import Feature, Problem


class Hopper(Tiled[HopperTiling]):
    name = "hopper"
    features = Tiled.features | Feature.BATCH_INVARIANCE | Feature.GROUPS | Feature.INDEXED_ROWS
    multiplies_fp8 = True
    has_maps = True
    config_type = HopperTiling
    default_tiles = tilings.DEFAULT_TILES

    def packs(self, operand: GemmOperand, config: HopperTiling) -> bool:
        return not operand.is_mappable and (config.pack or not resources.can_gather(operand))

    def block(self, side: int, config: HopperTiling) -> tuple[int, int]:
        return (config.columns - config.n_remainder if side else config.warpgroup_rows), config.depth

    def configs(self, problem: Problem, wanted: Shortlist | None) -> Iterator[HopperTiling]:
        require(self.card.capability == 90, "it needs a Hopper GPU")
        require(not views.needs_wide_indices(problem), "a size is past TMA's reach")
        skipped = ("widened",) if problem.dtype.real is dtypes.float64 else ("native", "widened")
        usable = {key: recipe for key, recipe in self.recipes(problem).items() if key not in skipped}
        require(usable, f"tensor cores cannot multiply {problem.dtype} at precision {problem.precision!r}")
        if invariance.is_asked(problem):
            fixed, is_hoppers = invariance.fixed_recipe(self.recipes(problem), problem, self.card)
            require(is_hoppers, "the portable kernel sums these dtypes")
            usable, wanted = {fixed: usable[fixed]}, wanted and {**wanted, **tilings.ROW_BY_ROW_TILES}
        for key, recipe in usable.items():
            # Tiles are not square, so the transpose may fit them better; but it must not slow the stores.
            # Of complex128 operands only B is read in place in every layout.
            is_as_fast = not (recipe.is_split or problem.dtype.is_complex) and stores.is_mappable_result(
                problem
            )
            may_swap = problem.m < problem.n or is_as_fast or problem.dtype is dtypes.complex128
            if problem.ragged:  # a short group then fills a narrow tile
                may_swap = problem.ragged == "m" and problem.m <= 64 * problem.count and not problem.indexed
            may_swap &= not (invariance.is_asked(problem) and problem.dtype.is_complex)
            swaps = (False, True) if may_swap and not problem.symmetric else (False,)
            for swap in (True,) if key == "inline_pairs" else swaps:
                if wanted is not None and not any(tile[0] == key and tile[3] == swap for tile in wanted):
                    continue
                a, b = operands_of(problem, recipe, swap)
                require(resources.reads_runs(a, b), "TMA cannot read these operands' runs of K")
                for pack in (False, True) if resources.can_gather(a) and not a.is_indexed else (False,):
                    base = HopperTiling(key, 0, 0, 0, 0, 0, swap=swap, pack=pack)
                    for config in tilings.of(base, a, b, wanted, self.card):
                        uses = wanted and wanted[key, config.rows, config.columns, swap, config.turns]
                        yield from tilings.variants(self.product(problem, config), uses or None)

    def essentials(self, problem: Problem) -> Iterator[HopperTiling]:
        """Give each FP16x3 config the BF16x6 level, so that a program's products share their binaries."""
        return (replace(x, triples=x.recipe == "pairs") for x in super().essentials(problem))

    def accepts(self, problem: Problem, config: HopperTiling) -> bool:
        product = self.product(problem.batched(), config)
        if not resources.holds(config.rows, config.columns, product.a, product.b, config.pack):
            return False
        if invariance.is_asked(problem) and (
            views.needs_wide_indices(problem)
            or not resources.reads_runs(product.a, product.b)
            or config.recipe not in invariance.usable(self.recipes(problem), problem)
        ):
            return False
        if config.turns and not resources.suits_ping_pong(product):
            return False
        if config.overlap and config.overlap not in stores.overlaps(product):
            return False
        if config.tail and not (resources.is_in_place(product) and product.scheduler.tiles > self.card.sms):
            return False
        return resources.fits(product) and (config.cluster == 1 or product.k >= 4 * config.depth)

    def prepare(self, problem: Problem, config: HopperTiling, arena: Arena) -> Prepared:
        product, *_, schedule = prepared = super().prepare(problem, config, arena)
        if not schedule.span:
            return prepared
        elements = self.card.sms * resources.occupancy(product) * config.rows * config.columns
        return prepared._replace(
            schedule=schedule._replace(carries=arena.reserve(product.recipe.accumulator, elements))
        )

    def bf16x6_tiling(self, config: HopperTiling) -> HopperTiling:
        return replace(config, depth=config.depth // 2, stages=config.stages * 4 // 3)

    def native_loop(self, product: TiledProduct[Tiling], config: Tiling, inputs: LoopInputs) -> Step:
        return loop_step(product, config, inputs)

    def main_loop(self, product: TiledProduct[HopperTiling], inputs: LoopInputs) -> Step:
        return launch.main_loop(product, inputs)

    def estimate(self, problem: Problem, config: HopperTiling) -> float:
        product = self.product(problem, config)
        usage = Usage(
            packed=[operand for operand in (product.a, product.b) if self.packs(operand, config)],
            occupancy=resources.occupancy(product),
            copied_rows=config.rows // config.warpgroup_rows * resources.copied_rows(product),
            stores=epilogue.store_path(product),
            ping_pong=config.turns,
            has_n_remainder=config.n_remainder > 0,
            shifts=resources.may_shift(problem, product.recipe),
        )
        return costs.seconds(product, usage)
