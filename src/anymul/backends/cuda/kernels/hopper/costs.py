"""The Hopper kernel's cost model: the constants of `common.costs` for each recipe."""

from __future__ import annotations

from anymul.backends.cuda.common.costs import LoopCosts, Usage, estimate
from anymul.backends.cuda.common.product import TiledProduct, Tiling

# The constants come from short bursts. At the card's power limit, ping-pong slows down less than other tiles.
_SUSTAINED_SECONDS, _SUSTAINED_PING_PONG = 250e-6, 0.94
_SUSTAINED_DEPTH = 8192  # with a longer K, its narrower tile loses that gain again

LOOP_COSTS = {
    "direct": LoopCosts(
        start_us=1.85,
        multiply_factor=0.964,
        fetch_ps_per_byte=3.13,
        past_edge_extra=1.29,
        misaligned_extra=0.516,
        split_sector_extra=0.61,
        contention_extra=2.39,
        latency_us=0.871,
        vector_store_ps_per_byte=22.2,
        scalar_store_ps=113,
        strided_store_extra=0.62,
        cluster_us=0.37,
        n_remainder_extra=0.111,
        ragged_store_extra=0.296,
        ping_pong_store_factor=1.34,
        sector_store_ps_per_byte=69.3,
        overlap_saving_share=0.37,
        shared_sector_extra=0.393,
        tile_us=0.245,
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
    gains = usage.ping_pong and product.config.recipe == "narrow" and product.k <= _SUSTAINED_DEPTH
    return burst * _SUSTAINED_PING_PONG if gains and burst > _SUSTAINED_SECONDS else burst
