"""The cost of decoding.

`hopper_decoding`'s constants are fitted. The others' are read off timings of two layers on an H100.
"""

from __future__ import annotations

from typing import NamedTuple, cast

from anymul.backends.base import ceil_div, power_of_two
from anymul.backends.cuda.common.arguments import WARPGROUP_ROWS
from anymul.backends.cuda.common.costs import longest
from anymul.backends.cuda.common.product import TiledProduct, Tiling
from anymul.backends.cuda.kernels.quantized.arguments import decodes_in_halves
from anymul.backends.cuda.kernels.quantized.launch import QuantizedTiling
from anymul.backends.cuda.runtime.cards import Card
from anymul.core.encoding import Encoding
from anymul.core.problem import Problem

_LAUNCH_SECONDS, _REDUCTION_SECONDS = 2.5e-6, 2.5e-6
_STAGE_SECONDS = 0.15e-6  # that no other block hides
# One SM's seconds for a weight: on its way through shared memory, and beyond that to decode it.
_STAGED = 55e-12
_DECODED = {"nf4": 135e-12, "e2m1": 20e-12, "e4m3": 15e-12, "int8": 0.0}
_DECODED_INTEGER = 15e-12
_WITHOUT_WGMMA, _CROWDED = 1.25, 1.25  # factors: for mma.sync, and for more than two blocks on an SM
_BANDWIDTH_SHARE = 0.8  # of the card's peak


class HopperCosts(NamedTuple):
    """The constants of `hopper_decoding` on one SM."""

    start_us: float
    memory_factor: float  # on what the data sheet's bandwidth allows
    multiply_factor: float  # on what the multiply unit's peak allows
    decode_ps: float  # for each weight
    warpgroup_ps: float  # the same, for a warpgroup that nothing overlaps
    serial_factor: float  # on the arithmetic's time, for such a warpgroup
    stage_us: float
    tile_us: float
    store_ps: float  # for each element that a persistent block stores
    sum_ps: float  # for each sum that goes through shared memory
    split_us: float  # for each block of a cluster


COSTS = HopperCosts(
    start_us=0.581,
    memory_factor=1.35,
    multiply_factor=0.898,
    decode_ps=23.6,
    warpgroup_ps=22.4,
    serial_factor=1.11,
    stage_us=0.0496,
    tile_us=0.933,
    store_ps=59.5,
    sum_ps=270,
    split_us=0.135,
)
_STRANDED = 20  # SMs that clusters of three or more may leave out
_IN_FLOAT32 = 1.35  # times the decoding, for weights that are scaled in float32
_ON_FP8_UNITS = 0.6  # the same, for promoting their sums
_FP8_FETCH_PS_PER_BYTE = 16  # from L2, which bounds the smaller tiles of two fp8 operands


def _stored_bytes(problem: Problem) -> float:
    return problem.b.nbytes * cast(Encoding, problem.b.dtype).row_bytes(problem.k) / problem.k


def _decoding(problem: Problem) -> float:
    encoding = cast(Encoding, problem.b.dtype)
    return 0 if decodes_in_halves(encoding) else _DECODED.get(encoding.scheme.levels, _DECODED_INTEGER)


def decoding_seconds(problem: Problem, product: TiledProduct[Tiling]) -> float:
    """Estimate the main loop that decodes."""
    card, config, tiles = product.card, product.config, product.scheduler
    is_narrow, blocks = config.recipe == "narrow", ceil_div(tiles.items, card.sms)  # of the busiest SM
    multiplying = config.rows / card.rate(product.recipe.primitive, is_narrow)
    if is_narrow and card.capability == 90 and config.rows >= WARPGROUP_ROWS:
        weight = (_STAGED + multiplying / 2) * (_CROWDED if blocks > 2 else 1)
    else:
        weight = (_STAGED + multiplying) * _WITHOUT_WGMMA
    stage = _STAGE_SECONDS + blocks * config.columns * config.depth * (weight + _decoding(problem))
    moved = _stored_bytes(problem) + problem.a.nbytes + problem.c.nbytes
    looping = max(stage * tiles.k_per_split / config.depth, moved / (_BANDWIDTH_SHARE * card.bandwidth))
    partials = 8 * (tiles.splits > 1) * tiles.splits * problem.count * problem.m * problem.n
    return _LAUNCH_SECONDS + looping + (_REDUCTION_SECONDS + partials / card.bandwidth if partials else 0)


def pass_seconds(problem: Problem, plain: Problem, card: Card) -> float:
    """Estimate the pass that writes the plain product's B."""
    moving = (_stored_bytes(problem) + plain.b.nbytes) / (_BANDWIDTH_SHARE * card.bandwidth)
    return _LAUNCH_SECONDS + max(moving, problem.b.nbytes * _decoding(problem) / card.sms)


def hopper_seconds(
    problem: Problem, config: QuantizedTiling, product: TiledProduct[Tiling], units: str
) -> float:
    """Estimate `hopper_decoding`, whose loop waits for the SM's units, for one warpgroup or for memory."""
    card, costs, splits = product.card, COSTS, max(1, config.splits)
    blocks = ceil_div(product.scheduler.tiles * splits, card.sms - _STRANDED * (splits > 2))  # of an SM
    rounds, stages = ceil_div(blocks, config.occupancy), ceil_div(problem.k, config.depth * splits)
    columns, weights = min(config.columns, product.n), config.rows * config.depth * stages / 1e6

    decoding = 1 if decodes_in_halves(cast(Encoding, problem.b.dtype)) else _IN_FLOAT32
    multiply = config.columns / card.rate(product.recipe.primitive, True)
    if units == "fp8":
        decoding, multiply = _ON_FP8_UNITS, multiply * _ON_FP8_UNITS
    elif units == "native":
        decoding, multiply = decoding + 0.5, power_of_two(columns) / card.rate(problem.dtype, False)
    multiply *= 1e12 * costs.multiply_factor
    busy = blocks * weights * longest(decoding * costs.decode_ps, multiply)
    alone = weights * 4 / config.warps * (decoding * costs.warpgroup_ps + costs.serial_factor * multiply)
    moved = _stored_bytes(problem) + problem.a.nbytes + problem.c.nbytes
    traffic = moved * 1e6 / card.bandwidth * costs.memory_factor
    looping = longest(busy, rounds * (alone + stages * costs.stage_us), traffic)
    if units == "fp8":
        fetched = blocks * stages * (config.rows + columns) * config.depth
        looping = max(looping, fetched * _FP8_FETCH_PS_PER_BYTE / 1e6)

    element = costs.sum_ps * config.parts if config.splits else costs.store_ps
    finishing = rounds * (costs.tile_us + costs.split_us * (splits - 1))
    return (costs.start_us + looping + finishing + blocks * config.rows * columns * element / 1e6) / 1e6
