"""The unaligned kernel's cost model: the constants of `common.costs` for each recipe."""

from __future__ import annotations

from anymul.backends.cuda.common.costs import LoopCosts, StorePath, Usage, estimate
from anymul.backends.cuda.common.product import TiledProduct, Tiling

LOOP_COSTS = {
    "narrow": LoopCosts(
        start_us=2.47,
        multiply_factor=0.941,
        fetch_ps_per_byte=11.9,
        past_edge_extra=0.961,
        contention_extra=1.58,
        serial_factor=3.04,
        scalar_store_ps=167,
        strided_store_extra=0.534,
        sector_store_ps_per_byte=41.8,
        shared_sector_extra=0.594,
        tile_us=0.484,
    ),
    "inline": LoopCosts(
        start_us=3.12,
        multiply_factor=1.4,
        fetch_ps_per_byte=19.3,
        past_edge_extra=0.384,
        contention_extra=0.485,
        stage_us=0.273,
        serial_factor=0.579,
        tile_us=0.38,
        scalar_store_ps=167,
        strided_store_extra=0.534,
        partial_sum_ps_per_byte=16.3,
        sector_store_ps_per_byte=36.9,
    ),
}


def seconds(product: TiledProduct[Tiling], stores: StorePath) -> float:
    return estimate(product, LOOP_COSTS[product.config.recipe], Usage([], 1, product.config.rows, stores))
