"""The Hopper kernel's cost model: the constants of `common.costs` for each recipe."""

from __future__ import annotations

from anymul.backends.cuda.common.costs import LoopCosts, Usage, estimate
from anymul.backends.cuda.common.product import TiledProduct, Tiling

LOOP_COSTS = {
    "direct": LoopCosts(
        start_us=1.79,
        multiply_factor=0.926,
        fetch_ps_per_byte=2.88,
        past_edge_extra=1.87,
        misaligned_extra=0.561,
        contention_extra=2.94,
        throttling_extra=0.097,
        stage_us=0.08,
        latency_us=0.623,
        serial_factor=0.138,
        vector_store_ps_per_byte=24.9,
        scalar_store_ps=158,
        strided_store_extra=0.62,
        cluster_us=0.815,
        n_remainder_extra=0.107,
        ragged_store_extra=0.545,
        ping_pong_store_factor=1.97,
        sector_store_ps_per_byte=60.7,
        shared_sector_extra=0.575,
    ),
    "pairs": LoopCosts(
        start_us=1.22,
        multiply_factor=1.12,
        fetch_ps_per_byte=2.83,
        past_edge_extra=1.21,
        misaligned_extra=0.3,
        contention_extra=3.84,
        throttling_extra=0.018,
        latency_us=1.14,
        serial_factor=0.398,
        tile_us=0.305,
        vector_store_ps_per_byte=54.3,
        scalar_store_ps=284,
        strided_store_extra=0.102,
        partial_sum_ps_per_byte=0.489,
        ragged_store_extra=0.27,
        sector_store_ps_per_byte=91.1,
        shared_sector_extra=0.429,
    ),
    "inline": LoopCosts(
        start_us=2.22,
        multiply_factor=1.03,
        thin_tile_extra=0.846,
        fetch_ps_per_byte=2.12,
        scalar_load_extra=8.15,
        past_edge_extra=8.13,
        contention_extra=1.11,
        stage_us=0.241,
        latency_us=0.142,
        scalar_load_us=0.003,
        serial_factor=0.897,
        vector_store_ps_per_byte=27.8,
        scalar_store_ps=197,
        partial_sum_ps_per_byte=36.3,
        ragged_store_extra=0.408,
        sector_store_ps_per_byte=46.7,
    ),
    "native": LoopCosts(
        start_us=1.74,
        multiply_factor=0.872,
        thin_tile_extra=0.056,
        fetch_ps_per_byte=9.71,
        scalar_load_extra=1.16,
        past_edge_extra=0.487,
        misaligned_extra=0.319,
        contention_extra=0.668,
        stage_us=0.034,
        scalar_load_us=0.006,
        serial_factor=1.25,
        vector_store_ps_per_byte=23.5,
        scalar_store_ps=481,
        ragged_store_extra=0.368,
        shared_sector_extra=1.07,
    ),
}


def seconds(product: TiledProduct[Tiling], usage: Usage) -> float:
    """Estimate the whole product. Recipes of one wgmma for each slice share the constants "direct"."""
    return estimate(product, LOOP_COSTS.get(product.config.recipe, LOOP_COSTS["direct"]), usage)
