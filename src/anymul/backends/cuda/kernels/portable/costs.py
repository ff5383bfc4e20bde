"""The portable kernel's cost model: the constants of `common.costs` for each recipe."""

from __future__ import annotations

from anymul.backends.cuda.common.costs import LoopCosts, Usage, estimate
from anymul.backends.cuda.common.product import TiledProduct, Tiling
from anymul.backends.cuda.toolchain.installation import triton_version
from anymul.core import dtypes

_FINDING_US = 3  # for a block to read the offsets, and to find a tile among them

LOOP_COSTS = {
    "direct": LoopCosts(
        start_us=1.53,
        multiply_factor=0.819,
        fetch_ps_per_byte=6.14,
        scalar_load_extra=1.43,
        misaligned_extra=0.84,
        contention_extra=1.32,
        stage_us=0.244,
        scalar_load_us=0.0169,
        vector_store_ps_per_byte=15.3,
        scalar_store_ps=140,
        strided_store_extra=0.3,
        ragged_store_extra=0.055,
        narrow_load_us=0.00305,
        tile_us=0.354,
        transposed_byte_us=0.01,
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
        start_us=1.54,
        multiply_factor=1.03,
        fetch_ps_per_byte=14.9,
        scalar_load_extra=1.77,
        misaligned_extra=0.419,
        contention_extra=0.193,
        latency_us=1.24,
        scalar_load_us=0.006,
        serial_factor=1.34,
        vector_store_ps_per_byte=33.1,
        scalar_store_ps=289,
        strided_store_extra=0.3,
        complex_load_us=0.057,
    ),
    "widened": LoopCosts(
        start_us=1.18,
        multiply_factor=1.25,
        fetch_ps_per_byte=9.38,
        scalar_load_extra=0.51,
        contention_extra=0.177,
        latency_us=0.502,
        scalar_load_us=0.00619,
        serial_factor=1.17,
        vector_store_ps_per_byte=36.4,
        scalar_store_ps=314,
        strided_store_extra=0.3,
        ragged_store_extra=1.37,
        tile_us=0.73,
        complex_load_us=0.03,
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
    if product.problem.ragged == "m":
        loop = loop._replace(start_us=loop.start_us + _FINDING_US, tile_us=loop.tile_us + _FINDING_US)
    return estimate(product, loop, usage)
