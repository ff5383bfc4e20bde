"""The Hopper kernel's cost model: the constants of `common.costs` for each recipe."""

from __future__ import annotations

from anymul.backends.cuda.common.costs import LoopCosts, Usage, estimate
from anymul.backends.cuda.common.product import TiledProduct, Tiling

# The constants come from short bursts. At the card's power limit, ping-pong slows down less than other tiles.
_SUSTAINED_SECONDS, _SUSTAINED_PING_PONG = 250e-6, 0.94

LOOP_COSTS = {
    "direct": LoopCosts(
        start_us=1.81,
        multiply_factor=0.925,
        fetch_ps_per_byte=3.36,
        past_edge_extra=1.8,
        misaligned_extra=0.701,
        contention_extra=2.41,
        stage_us=0.0578,
        latency_us=0.557,
        vector_store_ps_per_byte=20.4,
        scalar_store_ps=106,
        strided_store_extra=0.62,
        cluster_us=0.815,
        n_remainder_extra=0.196,
        ragged_store_extra=0.382,
        ping_pong_store_factor=1.59,
        sector_store_ps_per_byte=64.9,
        overlap_saving_share=0.28,
        shared_sector_extra=0.41,
        tile_us=0.211,
    ),
    "pairs": LoopCosts(
        start_us=1.12,
        multiply_factor=1.15,
        fetch_ps_per_byte=2.61,
        past_edge_extra=1.35,
        misaligned_extra=0.3,
        contention_extra=4.51,
        latency_us=1.41,
        serial_factor=0.256,
        tile_us=0.33,
        vector_store_ps_per_byte=35.4,
        scalar_store_ps=284,
        strided_store_extra=0.102,
        ragged_store_extra=0.27,
        sector_store_ps_per_byte=66.2,
    ),
    "inline_pairs": LoopCosts(
        start_us=1.03,
        multiply_factor=1.44,
        thin_tile_extra=0.51,
        fetch_ps_per_byte=20.6,
        stage_us=0.544,
        serial_factor=0.535,
        vector_store_ps_per_byte=35.4,
        scalar_store_ps=284,
        sector_store_ps_per_byte=66.2,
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
        start_us=1.89,
        multiply_factor=0.848,
        thin_tile_extra=0.0678,
        fetch_ps_per_byte=9.99,
        scalar_load_extra=1.16,
        past_edge_extra=0.529,
        misaligned_extra=0.319,
        contention_extra=0.624,
        scalar_load_us=0.006,
        serial_factor=1.31,
        vector_store_ps_per_byte=22.3,
        scalar_store_ps=481,
        ragged_store_extra=0.368,
        shared_sector_extra=1.07,
    ),
}


def seconds(product: TiledProduct[Tiling], usage: Usage) -> float:
    """Estimate the whole product. Recipes of one wgmma for each slice share the constants "direct"."""
    burst = estimate(product, LOOP_COSTS.get(product.config.recipe, LOOP_COSTS["direct"]), usage)
    is_sustained = usage.ping_pong and product.config.recipe == "narrow" and burst > _SUSTAINED_SECONDS
    return burst * _SUSTAINED_PING_PONG if is_sustained else burst
