"""The unaligned kernel's cost model: the constants of `common.costs` for each recipe."""

from __future__ import annotations

from anymul.backends.cuda.common.costs import LoopCosts, StorePath, Usage, estimate
from anymul.backends.cuda.common.product import TiledProduct, Tiling

LOOP_COSTS = {
    "narrow": LoopCosts(
        start_us=2.73,
        multiply_factor=0.85,
        fetch_ps_per_byte=9.7,
        past_edge_extra=0.778,
        misaligned_extra=0.015,
        contention_extra=2.17,
        throttling_extra=0.022,
        stage_us=0.039,
        latency_us=0.162,
        serial_factor=2.86,
        scalar_store_ps=167,
        strided_store_extra=0.534,
        partial_sum_ps_per_byte=0.374,
        sector_store_ps_per_byte=62.1,
        shared_sector_extra=1.01,
    ),
    "inline": LoopCosts(
        start_us=2.32,
        multiply_factor=1.23,
        fetch_ps_per_byte=18.4,
        past_edge_extra=0.251,
        contention_extra=0.783,
        stage_us=0.223,
        latency_us=0.03,
        scalar_load_us=0.001,
        serial_factor=1.02,
        tile_us=0.056,
        scalar_store_ps=167,
        strided_store_extra=0.534,
        partial_sum_ps_per_byte=33.9,
        sector_store_ps_per_byte=50.2,
    ),
}


def seconds(product: TiledProduct[Tiling], stores: StorePath) -> float:
    return estimate(product, LOOP_COSTS[product.config.recipe], Usage([], 1, product.config.rows, stores))
