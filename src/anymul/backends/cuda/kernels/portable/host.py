"""The kernels for every card from sm_80 on. Their program is `programs.portable`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anymul.backends.base import require
from anymul.backends.cuda.common import costs, views
from anymul.backends.cuda.common.arguments import Feed, Gate, Schedule
from anymul.backends.cuda.common.operands import Operand
from anymul.backends.cuda.common.tiled import Layout, Tiled, Tiling, operands_of, portable_loop, split_counts
from anymul.backends.cuda.steps import Step
from anymul.backends.cuda.toolchain.cache import triton_version
from anymul.core import dtypes
from anymul.core.problem import Problem
from anymul.numerics.recipes import Recipe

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
_SUM_REGISTERS = 128
_STAGES_BYTES = 96 << 10  # what the smallest card has


class Portable(Tiled):
    """Tiles on the tensor cores, by any recipe."""

    name = "portable"

    def packs(self, operand: Operand, config: Tiling) -> bool:
        return operand.planes > 1 or (config.pack and _gains_by_packing(operand))

    def block(self, side: int, config: Tiling) -> None:
        return None

    def main_loop(
        self, layout: Layout, recipe: Recipe, feeds: list[Feed], schedule: Schedule, gate: Gate | None
    ) -> Step:
        return portable_loop(layout, layout.config, layout.with_short_sums(recipe), feeds, schedule, gate)

    def candidates(self, problem: Problem) -> Iterator[Tiling]:
        require(problem.modulus is None, "it does not reduce by a modulus")
        for config in self._tilings(problem):
            for triangle in (
                (False, True) if problem.symmetric and config.rows == config.columns else (False,)
            ):
                layout = self.layout(problem, replace(config, triangle=triangle))
                if layout.tiles < 2**31:
                    yield layout.config
                for splits in split_counts(
                    layout.tiles, layout.k // (4 * config.depth), self.card.processors
                ):
                    yield replace(layout.config, splits=splits)

    def _tilings(self, problem: Problem) -> Iterator[Tiling]:
        found = self.recipes(problem)
        for key, recipe in found.items():
            if recipe.inline or (key == "native" and ("narrow" in found or "digits" in found)):
                continue
            if recipe.is_split and views.needs_wide_indices(problem):
                continue
            yield from self._tiles(key, *operands_of(problem, recipe, False))

    def _tiles(self, key: str, a: Operand, b: Operand) -> Iterator[Tiling]:
        recipe, itemsize = a.recipe, max(map(_staged_size, (a, b)))
        for rows, columns, warps in _TILES:
            too_large = rows >= 2 * max(a.lines, 16) or columns >= 2 * max(b.lines, 16)
            if too_large or _sum_registers(recipe) * rows * columns > _SUM_REGISTERS * 32 * warps:
                continue
            is_heavy = recipe.primitive.itemsize >= 4 and key != "tf32" and rows * columns > 4096
            depth = 16 if is_heavy else max(32, 128 // itemsize)
            if itemsize < 4 and min(a.vector, b.vector) == 1 and (rows + columns) * depth > 2048 * warps:
                depth //= 2  # or single elements on their way to shared memory would spill
            stage_bytes = (rows + columns) * depth * itemsize
            stages = min(4, _STAGES_BYTES // stage_bytes)
            if stages < 2:
                continue
            triples = recipe.scaled and a.problem.operations >= 2**33
            config = Tiling(key, rows, columns, depth, stages, warps, triples=triples)
            yield config
            if recipe.planes == 1 and any(map(_gains_by_packing, (a, b))):
                yield replace(config, pack=True)

    def estimate(self, problem: Problem, config: Tiling) -> float:
        layout = self.layout(problem, config)
        recipe, packed = layout.recipe, [x for x in (layout.a, layout.b) if self.packs(x, config)]
        is_double = recipe.primitive is dtypes.float64
        native = " float64" if is_double else " float32"
        kind = {"native": native, "widened": " widened", "pairs": " pairs"}.get(config.recipe, "")
        registers = _sum_registers(recipe) * config.rows * config.columns + 100 * 32 * config.warps
        stage_bytes = (config.rows + config.columns) * config.depth * _staged_size(layout.a)
        residents = min(65536 // registers, self.card.shared // (config.stages * stage_bytes))
        stores: costs.Stores = "vectors" if views.vector_length(layout.problem.c) > 1 else "cells"
        loop = costs.LOOPS[f"portable{kind}"]
        if is_double and self.card.capability == 90 and not triton_version().startswith("3.6."):
            loop = loop._replace(multiply=2 * loop.multiply)  # later releases use Ampere's instruction
        return costs.estimate(layout, loop, costs.Usage(packed, max(1, residents), config.rows, stores))


class General(Portable):
    """Any problem, in the dtype's own arithmetic, read where it lies."""

    name = "general"

    def _tilings(self, problem: Problem) -> Iterator[Tiling]:
        yield Tiling("native", 32, 32, 8 if problem.dtype.is_exact else 16, 2, 4)


def _sum_registers(recipe: Recipe) -> int:
    """For each cell of a tile."""
    return recipe.sums.itemsize // 4 + (recipe.chunk > 0 or recipe.orders > 1) + (recipe.planes > 1)


def _staged_size(operand: Operand) -> int:
    """The bytes of a stage for each element. One that is converted as it is read waits there as it was."""
    size = operand.recipe.planes * operand.plane_type.itemsize
    return size if operand.planes > 1 else max(size, operand.view.dtype.real.itemsize)


def _gains_by_packing(operand: Operand) -> bool:
    """Whether the main loop could not otherwise copy the operand to shared memory in whole vectors."""
    view = operand.view
    is_across_k = operand.plane_type.itemsize == 1 and not view.row_major
    return (
        operand.read_as.is_complex
        or is_across_k
        or operand.vector * view.dtype.itemsize < min(16, 8 * view.dtype.itemsize)
    )
