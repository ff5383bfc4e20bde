"""The kernels for every card from sm_80 on. Their program is `programs.portable`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anymul import dtypes
from anymul.backends.base import require
from anymul.backends.cuda import costs, records
from anymul.backends.cuda.operands import Operand, cdiv
from anymul.backends.cuda.records import Feed, Gate, Schedule
from anymul.backends.cuda.steps import Step
from anymul.backends.cuda.tiled import Layout, Tiled, Tiling, operands_of, portable_loop, split_counts
from anymul.problem import Problem
from anymul.recipes import Recipe

# Rows, columns and warps.
_TILES = (
    (128, 128, 8),
    (128, 64, 4),
    (64, 128, 4),
    (64, 64, 4),
    (64, 32, 4),
    (32, 64, 4),
    (32, 32, 2),
    (16, 64, 4),
    (64, 16, 4),
    (16, 16, 1),
)
_SUM_REGISTERS = 128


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
        return portable_loop(layout, layout.config, recipe, feeds, schedule, gate)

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
            if key == "native" and ("narrow" in found or "digits" in found):
                continue
            if recipe.is_split and records.needs_wide_indices(problem):
                continue
            a, b = operands_of(problem, recipe, False)
            itemsize = recipe.primitive.itemsize
            registers = (
                recipe.sums.itemsize // 4 + (recipe.chunk > 0 or recipe.orders > 1) + (recipe.planes > 1)
            )
            for rows, columns, warps in _TILES:
                too_large = rows >= 2 * max(a.lines, 16) or columns >= 2 * max(b.lines, 16)
                if too_large or registers * rows * columns > _SUM_REGISTERS * 32 * warps:
                    continue
                depth = (
                    16
                    if recipe.name.startswith("native") and rows * columns > 2048
                    else max(32, 128 // itemsize // recipe.planes)
                )
                stage_bytes = recipe.planes * (rows + columns) * depth * itemsize
                stages = max(2, min(4, min(self.card.shared, 100 << 10) // stage_bytes))
                triples = recipe.scaled and problem.operations >= 2**33
                config = Tiling(key, rows, columns, depth, stages, warps, triples=triples)
                yield config
                if recipe.planes == 1 and any(map(_gains_by_packing, (a, b))):
                    yield replace(config, pack=True)

    def estimate(self, problem: Problem, config: Tiling) -> float:
        layout, card = self.layout(problem, config), self.card
        recipe, packed = layout.recipe, [x for x in (layout.a, layout.b) if self.packs(x, config)]
        rate = card.rate(recipe.primitive, tensor_cores=config.recipe != "native")
        share = 0.7 if recipe.primitive is dtypes.float64 else 0.5
        multiply = config.rows * config.columns * recipe.products / (rate * share)
        fetch = 0.0
        for x, lines in ((layout.a, config.rows), (layout.b, config.columns)):
            slow = x not in packed and _gains_by_packing(x)
            fetch += (
                lines
                * (12 if slow else recipe.primitive.itemsize * max(recipe.planes, recipe.products // 2))
                / 50e9
            )
        per_k = max(multiply, fetch, 0.15e-6 / config.depth)
        main = cdiv(layout.items, card.processors) * (min(layout.stretch, layout.k) * per_k + 0.3e-6)
        return (
            2e-6
            + max(main, costs.memory_floor(layout, packed)) * 1.1
            + costs.around_main_loop(layout, packed)
        )


class General(Portable):
    """Any problem, in the dtype's own arithmetic, read where it lies."""

    name = "general"

    def _tilings(self, problem: Problem) -> Iterator[Tiling]:
        yield Tiling("native", 32, 32, 8 if problem.dtype.is_exact else 16, 2, 4)


def _gains_by_packing(operand: Operand) -> bool:
    """Whether the main loop could not otherwise copy the operand to shared memory in whole vectors."""
    view = operand.view
    is_across_k = operand.plane_type.itemsize == 1 and not view.row_major
    return (
        operand.read_as.is_complex
        or is_across_k
        or records.vector_length(view) * view.dtype.itemsize < min(16, 8 * view.dtype.itemsize)
    )
