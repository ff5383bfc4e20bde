"""The configs and launch of the kernels for every card from sm_80 on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.costs import StorePath, Usage
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.product import LoopInputs, TiledProduct, Tiling, operands_of
from anymul.backends.cuda.common.split_k import split_counts
from anymul.backends.cuda.common.tiled import Tiled
from anymul.backends.cuda.kernels.portable import costs
from anymul.backends.cuda.steps import Step
from anymul.core.problem import Problem
from anymul.numerics.recipes import Fp16x3, InlineBf16x6, Recipe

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


class Portable(Tiled[Tiling]):
    """Multiplies tiles on the tensor cores, by any recipe."""

    name = "portable"
    config_type = Tiling

    def packs(self, operand: GemmOperand, config: Tiling) -> bool:
        return operand.planes > 1 or (config.pack and _gains_by_packing(operand))

    def main_loop(self, product: TiledProduct[Tiling], inputs: LoopInputs) -> Step:
        return loop_step(
            product, product.config, inputs._replace(recipe=product.with_promotion(inputs.recipe))
        )

    def native_loop(self, product: TiledProduct[Tiling], config: Tiling, inputs: LoopInputs) -> Step:
        return loop_step(product, config, inputs)

    def candidates(self, problem: Problem) -> Iterator[Tiling]:
        for config in self._tilings(problem):
            for triangle in (
                (False, True) if problem.symmetric and config.rows == config.columns else (False,)
            ):
                product = self.product(problem, replace(config, triangle=triangle))
                if product.scheduler.tiles < 2**31:
                    yield product.config
                for splits in split_counts(
                    product.scheduler.tiles, product.k // (4 * config.depth), self.card.sms
                ):
                    yield replace(product.config, splits=splits)

    def _tilings(self, problem: Problem) -> Iterator[Tiling]:
        found = self.recipes(problem)
        for key, recipe in found.items():
            if isinstance(recipe, InlineBf16x6) or (
                key == "native" and ("narrow" in found or "digits" in found)
            ):
                continue
            if recipe.is_split and views.needs_wide_indices(problem):
                continue
            yield from self._tiles(key, *operands_of(problem, recipe, False))

    def _tiles(self, key: str, a: GemmOperand, b: GemmOperand) -> Iterator[Tiling]:
        recipe, itemsize = a.recipe, max(map(_staged_size, (a, b)))
        for rows, columns, warps in _TILES:
            too_large = rows >= 2 * max(a.rows, 16) or columns >= 2 * max(b.rows, 16)
            if (
                too_large
                or _accumulator_registers(recipe) * rows * columns > _ACCUMULATOR_REGISTERS * 32 * warps
            ):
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
            if recipe.terms == 1 and any(map(_gains_by_packing, (a, b))):
                yield replace(config, pack=True)

    def estimate(self, problem: Problem, config: Tiling) -> float:
        product = self.product(problem, config)
        packed = [x for x in (product.a, product.b) if self.packs(x, config)]
        registers = (
            _accumulator_registers(product.recipe) * config.rows * config.columns + 100 * 32 * config.warps
        )
        stage_bytes = (config.rows + config.columns) * config.depth * _staged_size(product.a)
        occupancy = min(65536 // registers, self.card.shared // (config.stages * stage_bytes))
        stores: StorePath = "vectors" if views.vector_length(product.problem.c) > 1 else "elements"
        return costs.seconds(product, Usage(packed, max(1, occupancy), config.rows, stores))


class General(Portable):
    """Takes any product without a modulus, in the dtype's own arithmetic, and reads it in place."""

    name = "general"

    def _tilings(self, problem: Problem) -> Iterator[Tiling]:
        yield Tiling("native", 32, 32, 8 if problem.dtype.is_exact else 16, 2, 4)


def loop_step(product: TiledProduct[Tiling], config: Tiling, inputs: LoopInputs) -> Step:
    """Return a launch of the portable main loop, with the warps, stages and depth of `config`."""
    recipe, a, b, schedule, predicate = inputs
    card, result = product.card, None if product.scheduler.split_tiles else product.result()
    blocks = min(schedule.items.value, 4 * card.sms + 1) if predicate else schedule.items.value
    arguments = a, b, schedule, result, predicate, recipe, config.depth
    # Under PDL, blocks that start early would otherwise pile up on whichever SMs fall idle first.
    each = ceil_div(blocks, card.sms)
    reserved = card.shared // (each + 1) + 1024 if each <= 4 and not predicate else 0
    return Step(
        "kernels.portable.device.multiply", arguments, blocks, config.warps, config.stages, reserved=reserved
    )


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
