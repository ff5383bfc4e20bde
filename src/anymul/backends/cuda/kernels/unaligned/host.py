"""The Hopper kernel that packs nothing, wherever lines start. Its program is `programs.unaligned`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from anymul.backends.base import require
from anymul.backends.cuda.common import costs, stores, views
from anymul.backends.cuda.common.arguments import GROUP_ROWS, Feed, Gate, Schedule
from anymul.backends.cuda.common.operands import Operand
from anymul.backends.cuda.common.tiled import Layout, Tiled, Tiling, operands_of, split_counts
from anymul.backends.cuda.kernels.unaligned import row_classes
from anymul.backends.cuda.kernels.unaligned.row_classes import GRANULE, Image
from anymul.backends.cuda.steps import Number, Step
from anymul.core.problem import ALIGNMENT, Feature, Problem
from anymul.numerics.recipes import Recipe

_COLUMNS = {64: (32, 64, 128), 128: (32, 64, 128), 256: (64,)}  # for each tile height
_CONVERTING_REGISTERS = {64: 136, 128: 96, 256: 64}  # what the threads that multiply can spare
_LINE_BYTES = 128  # of K in a stage
_SHORT = 1024  # a product with no side this short repays a packing pass
_STAGES = range(3, 9)
_TRITON_BYTES = 256  # for handing warps their roles


@dataclass(frozen=True)
class Shape:
    """The program's compile-time sizes."""

    depth: int
    stages: int
    a: Image
    b: Image
    # A's lines go by class, be they rows or K, so that those that a warp reads together share no bank.
    row_period: int
    k_period: int
    staging_bytes: int  # for `programs.sectors`, or 0 if C is not stored by it
    takes_turns: bool  # each warpgroup splits its planes while the other multiplies
    converting_registers: int
    fetching_registers: int = 24

    @property
    def stage_bytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    # The offsets of what follows the stages.

    @property
    def staging(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def barriers(self) -> int:
        return self.staging + self.staging_bytes

    @property
    def flags(self) -> int:
        return self.barriers + 2 * GRANULE

    @property
    def nbytes(self) -> int:
        return self.flags + GRANULE


class Unaligned(Tiled):
    name = "unaligned"
    features = Feature.EPILOGUE

    def packs(self, operand: Operand, config: Tiling) -> bool:
        return False

    def block(self, side: int, config: Tiling) -> None:
        return None

    def serves_panels(self, config: Tiling, copied: bool) -> bool:
        """The copy of a single line may run the other way, which changes its image and the order of K."""
        return not copied

    def candidates(self, problem: Problem) -> Iterator[Tiling]:
        require(self.card.capability == 90, "it needs a Hopper GPU")
        require(not views.needs_wide_indices(problem), "a size is past the copy engine's reach")
        require(not problem.symmetric, "it does not mirror a triangle")
        require(
            min(problem.m, problem.n, problem.k) <= _SHORT,
            f"it needs one of M, N and K to be {_SHORT} at most",
        )
        found = self.recipes(problem)
        key = "narrow" if "narrow" in found else "inline"
        require(key in found and not problem.dtype.is_complex, "it takes 16-bit floats, or float32 in planes")
        a, b = operands_of(problem, found[key], swap := not problem.c.row_major)
        require(a.is_own_plane and b.is_own_plane, "it converts no operand")
        require(
            row_classes.has_lines(a) and row_classes.has_lines(b),
            "it needs aligned arrays of evenly spaced lines",
        )
        # Only splits take scratch memory, and so may be cut into panels, each of which must be aligned too.
        strides = (stride * x.view.dtype.itemsize for x in (a, b) for stride in x.view.batch_strides)
        may_split = math.gcd(*strides) % ALIGNMENT == 0
        for config in self._tilings(Tiling(key, 0, 0, 0, 0, 0, swap=swap), a, b):
            layout = Layout(a, b, config, self.card)
            yield config
            yield from stores.overlapping(layout)
            longest = layout.k // (2 * config.depth) if may_split else 1
            for splits in split_counts(layout.tiles, longest, self.card.processors):
                yield replace(config, splits=splits)

    def _tilings(self, base: Tiling, a: Operand, b: Operand) -> Iterator[Tiling]:
        recipe, least = a.recipe, _LINE_BYTES // a.plane_type.itemsize
        # Along rows C is stored fastest, and a narrow B stays in L2 anyway.
        band = 1 if b.nbytes < self.card.l2 // 4 else 16
        for rows, widths in _COLUMNS.items():
            if rows >= 2 * max(a.lines, GROUP_ROWS) or (recipe.inline and rows > 128):
                continue
            for columns in (width for width in widths if width < 2 * max(b.lines, 32)):
                # A stage has a fixed cost, which small tiles spread over twice the depth.
                for depth in (least, 2 * least) if rows + columns <= 192 and a.depth > least else (least,):
                    tile = replace(base, rows=rows, columns=columns, depth=depth, warps=rows // 16, band=band)
                    shape = _shape(Layout(a, b, tile, self.card))
                    planes = 2 * recipe.planes * depth * columns * recipe.primitive.itemsize
                    room = self.card.shared - _TRITON_BYTES - planes - shape.nbytes
                    if (stages := min(_STAGES[-1], room // shape.stage_bytes)) in _STAGES:
                        yield replace(tile, stages=stages)

    def main_loop(
        self, layout: Layout, recipe: Recipe, feeds: list[Feed], schedule: Schedule, gate: Gate | None
    ) -> Step:
        shape, config = _shape(layout), layout.config
        maps = (*row_classes.maps_of(layout.a, shape.a), *row_classes.maps_of(layout.b, shape.b))
        a, b = row_classes.lines_of(layout.a, shape.a), row_classes.lines_of(layout.b, shape.b)
        result = stores.result(layout, shape.staging_bytes > 0)
        return Step(
            "kernels.unaligned.device.main_loop.multiply",
            (maps, a, b, schedule._replace(overlap=Number(config.overlap)), result, recipe, shape),
            min(layout.items, self.card.processors),
            config.warps,
            registers=128 if config.warps == 4 else None,
            room=shape.nbytes,
        )

    def estimate(self, problem: Problem, config: Tiling) -> float:
        layout = self.layout(problem, config)
        loop = costs.LOOPS["unaligned inline" if layout.recipe.inline else "unaligned"]
        return costs.estimate(layout, loop, costs.Usage([], 1, config.rows, stores.stores(layout, False)))


def _shape(layout: Layout) -> Shape:
    config, is_transposed = layout.config, row_classes.is_transposed(layout.a)
    a = row_classes.image_of(layout.a, config.rows, config.depth)
    in_sectors = not layout.cut and stores.stores(layout, may_map=False) == "sectors"
    return Shape(
        depth=config.depth,
        stages=config.stages,
        a=a,
        b=row_classes.image_of(layout.b, config.columns, config.depth),
        row_period=1 if is_transposed else a.period,
        k_period=a.period if is_transposed else 1,
        staging_bytes=stores.staging_bytes(config.warps, config.columns, layout.problem.c) * in_sectors,
        takes_turns=layout.recipe.inline and config.warps > 4,
        converting_registers=_CONVERTING_REGISTERS[config.rows],
    )
