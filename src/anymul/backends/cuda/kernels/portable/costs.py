"""The portable kernel's cost model: the constants of `common.costs` for each recipe."""

from __future__ import annotations

from anymul.backends.cuda.common.costs import LoopCosts, Usage, estimate
from anymul.backends.cuda.common.product import TiledProduct, Tiling
from anymul.backends.cuda.toolchain.installation import triton_version
from anymul.core import dtypes

LOOP_COSTS = {
    "direct": LoopCosts(
        start_us=1.44,
        multiply_factor=0.85,
        fetch_ps_per_byte=8.9,
        scalar_load_extra=1.83,
        past_edge_extra=0.723,
        misaligned_extra=0.245,
        contention_extra=0.426,
        stage_us=0.213,
        scalar_load_us=0.003,
        serial_factor=0.864,
        vector_store_ps_per_byte=55.1,
        scalar_store_ps=186,
        strided_store_extra=0.3,
        partial_sum_ps_per_byte=19.4,
        ragged_store_extra=0.055,
        shared_sector_extra=0.4,
        narrow_load_us=0.005,
    ),
    "float32": LoopCosts(
        start_us=1.19,
        multiply_factor=0.85,
        fetch_ps_per_byte=30.6,
        scalar_load_extra=3.22,
        past_edge_extra=0.079,
        misaligned_extra=1.09,
        stage_us=0.032,
        latency_us=0.122,
        scalar_load_us=0.021,
        serial_factor=3.9,
        tile_us=0.135,
        vector_store_ps_per_byte=104,
        scalar_store_ps=1090,
        strided_store_extra=0.3,
        partial_sum_ps_per_byte=212,
        complex_load_us=0.03,
    ),
    "float64": LoopCosts(
        start_us=1.88,
        multiply_factor=1.01,
        fetch_ps_per_byte=11.2,
        scalar_load_extra=1.77,
        misaligned_extra=0.419,
        contention_extra=0.185,
        latency_us=0.285,
        scalar_load_us=0.006,
        serial_factor=1.51,
        vector_store_ps_per_byte=33.1,
        scalar_store_ps=276,
        strided_store_extra=0.3,
        partial_sum_ps_per_byte=2.38,
        shared_sector_extra=0.277,
        complex_load_us=0.057,
    ),
    "widened": LoopCosts(
        start_us=1.33,
        multiply_factor=1.06,
        fetch_ps_per_byte=9.14,
        scalar_load_extra=0.927,
        past_edge_extra=0.054,
        contention_extra=0.154,
        latency_us=0.663,
        scalar_load_us=0.008,
        serial_factor=1.21,
        vector_store_ps_per_byte=36.4,
        scalar_store_ps=232,
        strided_store_extra=0.3,
        partial_sum_ps_per_byte=6.94,
        ragged_store_extra=1.37,
        shared_sector_extra=0.014,
    ),
    "pairs": LoopCosts(
        start_us=1.62,
        multiply_factor=0.85,
        fetch_ps_per_byte=3.48,
        scalar_load_extra=3.82,
        past_edge_extra=1.26,
        misaligned_extra=0.179,
        contention_extra=3.94,
        stage_us=0.354,
        latency_us=0.001,
        scalar_load_us=0.01,
        serial_factor=0.681,
        tile_us=0.057,
        vector_store_ps_per_byte=84.1,
        scalar_store_ps=419,
        strided_store_extra=0.3,
        partial_sum_ps_per_byte=20.9,
        ragged_store_extra=0.032,
        shared_sector_extra=0.402,
    ),
}


def seconds(product: TiledProduct[Tiling], usage: Usage) -> float:
    key, is_double = product.config.recipe, product.recipe.primitive is dtypes.float64
    if key == "native":
        key = "float64" if is_double else "float32"
    loop = LOOP_COSTS.get(key, LOOP_COSTS["direct"])
    if is_double and product.card.capability == 90 and not triton_version().startswith("3.6."):
        # Later releases use Ampere's instruction, at half the rate.
        loop = loop._replace(multiply_factor=2 * loop.multiply_factor)
    return estimate(product, loop, usage)
