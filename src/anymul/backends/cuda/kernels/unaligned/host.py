"""The unaligned kernel's configs and launch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anymul.backends.base import require
from anymul.backends.cuda.common import stores, views
from anymul.backends.cuda.common.arguments import WARPGROUP_ROWS
from anymul.backends.cuda.common.defaults import Shortlist, Tile, Tiles, Use
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.product import LoopInputs, TiledProduct, operands_of
from anymul.backends.cuda.common.split_k import split_counts
from anymul.backends.cuda.common.tiled import Tiled
from anymul.backends.cuda.kernels.unaligned import costs, row_classes
from anymul.backends.cuda.kernels.unaligned.arguments import UnalignedSizes, UnalignedTiling
from anymul.backends.cuda.steps import Number, Step
from anymul.core.problem import ALIGNMENT, Feature, Problem
from anymul.core.symbolic import gcd, minimum
from anymul.numerics.recipes import InlineBf16x6

_COLUMNS = {64: (32, 64, 128), 128: (32, 64, 128), 256: (64,)}  # for each tile height
_CONVERTING_REGISTERS = {64: 136, 128: 96, 256: 64}  # what the threads that multiply can spare
_STAGE_ROW_BYTES = 128  # of K in a stage
_SHORT = 1024  # a product with no side this short repays a packing pass
_STAGES = range(3, 9)
_TRITON_BYTES = 256  # for handing warps their roles

_SPLIT = Use.WHOLE | Use.SPLIT_K
DEFAULT_TILES: Tiles = {
    "narrow": (Tile(64, 64, _SPLIT, essential=_SPLIT), Tile(64, 128, _SPLIT), Tile(128, 128, _SPLIT)),
    "inline": (
        Tile(64, 64, _SPLIT, essential=_SPLIT),
        Tile(64, 128),
        Tile(128, 64, _SPLIT),
        Tile(128, 128, _SPLIT, Use.WHOLE),
    ),
}


class Unaligned(Tiled[UnalignedTiling]):
    name = "unaligned"
    features = Feature.EPILOGUE
    has_maps = True
    config_type = UnalignedTiling
    default_tiles = DEFAULT_TILES

    def packs(self, operand: GemmOperand, config: UnalignedTiling) -> bool:
        return False

    def serves_panels(self, config: UnalignedTiling, copied: bool) -> bool:
        """Whether the panels lie in place. A copied single row may be transposed, which reorders K."""
        return not copied

    def configs(self, problem: Problem, wanted: Shortlist | None) -> Iterator[UnalignedTiling]:
        require(self.card.capability == 90, "it needs a Hopper GPU")
        require(not views.needs_wide_indices(problem), "a size is past TMA's reach")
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
            row_classes.has_even_rows(a) and row_classes.has_even_rows(b),
            "it needs aligned arrays of evenly spaced rows",
        )
        for config in self._tilings(UnalignedTiling(key, 0, 0, 0, 0, 0, swap=swap), a, b, wanted):
            product = TiledProduct(a, b, config, self.card)
            yield config
            if wanted is None:
                yield from (replace(config, overlap=overlap) for overlap in stores.overlaps(product))
            is_wanted = (
                wanted is None or Use.SPLIT_K in wanted[key, config.rows, config.columns, False, False]
            )
            longest = product.k // (2 * config.depth) if is_wanted and _may_split(a, b) else 1
            for splits in split_counts(product.scheduler.tiles, longest, self.card.sms):
                yield replace(config, splits=splits)

    def accepts(self, problem: Problem, config: UnalignedTiling) -> bool:
        product = self.product(problem, config)
        return (
            row_classes.has_even_rows(product.a)
            and row_classes.has_even_rows(product.b)
            and (config.splits == 1 or _may_split(product.a, product.b))
            and (not config.overlap or config.overlap in stores.overlaps(product))
        )

    def _tilings(
        self, base: UnalignedTiling, a: GemmOperand, b: GemmOperand, wanted: Shortlist | None
    ) -> Iterator[UnalignedTiling]:
        recipe, least = a.recipe, _STAGE_ROW_BYTES // a.plane_type.itemsize
        # Along rows C is stored fastest, and a narrow B stays in L2 anyway.
        band = 1 if b.nbytes < self.card.l2 // 4 else 16
        for rows, widths in _COLUMNS.items():
            if rows >= 2 * max(a.rows, WARPGROUP_ROWS) or (isinstance(recipe, InlineBf16x6) and rows > 128):
                continue
            for columns in (
                width for width in widths if width < 2 * max(b.rows, 32 if wanted is None else 64)
            ):
                if wanted is not None and (base.recipe, rows, columns, False, False) not in wanted:
                    continue
                # A stage has a fixed cost, which small tiles spread over twice the depth.
                depths = (least, 2 * least) if rows + columns <= 192 and a.depth > least else (least,)
                if wanted is not None:  # one depth, the one that wins most often
                    depths = (2 * least if columns <= 64 and isinstance(recipe, InlineBf16x6) else least,)
                for depth in depths:
                    tile = replace(base, rows=rows, columns=columns, depth=depth, warps=rows // 16, band=band)
                    sizes = _sizes(TiledProduct(a, b, tile, self.card))
                    planes = 2 * recipe.terms * depth * columns * recipe.primitive.itemsize
                    room = self.card.shared - _TRITON_BYTES - planes - sizes.nbytes
                    if (stages := min(_STAGES[-1], room // sizes.stage_bytes)) in _STAGES:
                        yield replace(tile, stages=stages)

    def main_loop(self, product: TiledProduct[UnalignedTiling], inputs: LoopInputs) -> Step:
        sizes, config = _sizes(product), product.config
        maps = (*row_classes.maps_of(product.a, sizes.a), *row_classes.maps_of(product.b, sizes.b))
        a, b = row_classes.row_maps(product.a, sizes.a), row_classes.row_maps(product.b, sizes.b)
        result = stores.result(product, sizes.staging_bytes > 0)
        return Step(
            "kernels.unaligned.device.main_loop.multiply",
            (
                maps,
                a,
                b,
                inputs.schedule._replace(overlap=Number(config.overlap)),
                result,
                inputs.recipe,
                sizes,
            ),
            minimum(product.scheduler.items, self.card.sms),
            config.warps,
            registers=128 if config.warps == 4 else None,
            room=sizes.nbytes,
        )

    def estimate(self, problem: Problem, config: UnalignedTiling) -> float:
        product = self.product(problem, config)
        return costs.seconds(product, stores.path(product, may_map=False))


def _may_split(a: GemmOperand, b: GemmOperand) -> bool:
    """Whether each matrix is aligned. Split-K needs that, since its scratch may cut a batch into panels."""
    return gcd(*a.view.batch_strides, *b.view.batch_strides) * a.view.dtype.itemsize % ALIGNMENT == 0


def _sizes(product: TiledProduct[UnalignedTiling]) -> UnalignedSizes:
    config, is_transposed = product.config, row_classes.is_transposed(product.a)
    a = row_classes.layout_of(product.a, config.rows, config.depth)
    in_sectors = not product.scheduler.split_tiles and stores.path(product, may_map=False) == "sectors"
    return UnalignedSizes(
        depth=config.depth,
        stages=config.stages,
        a=a,
        b=row_classes.layout_of(product.b, config.columns, config.depth),
        row_period=1 if is_transposed else a.period,
        k_period=a.period if is_transposed else 1,
        staging_bytes=stores.staging_bytes(config.warps, config.columns, product.problem.c) * in_sectors,
        ping_pong=isinstance(product.recipe, InlineBf16x6) and config.warps > 4,
        converting_registers=_CONVERTING_REGISTERS[config.rows],
    )
