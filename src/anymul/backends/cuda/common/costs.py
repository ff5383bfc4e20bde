"""The cost model that the tiled kernels share. Each kernel's `costs` holds the constants of its main loop.

A fitted constant's name ends in its unit: `us`, `ps`, `factor` (times a time), `extra` (the share that is
added to a time) or `share`. `python -m tools.costs fit` rewrites them; see docs/internals/cost-models.md.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cuda.common.arguments import WARPGROUP_ROWS
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.product import TiledProduct, Tiling
from anymul.core.problem import ALIGNMENT, View
from anymul.core.symbolic import maximum
from anymul.numerics.recipes import Fp16x3

LAUNCH_SECONDS = 1.5e-6  # what one more launch adds, in a queue of them
MEMORY_SHARE = 0.88  # of the data sheet's bandwidth that a streaming kernel gets
_SHORT_K = 128  # past this, `short_k_guard_ps_per_byte` falls in proportion
_SECTOR_BYTES = 32

StorePath = Literal["vectors", "sectors", "elements"]  # the ways in which C is stored


class LoopCosts(NamedTuple):
    """The constants of a main loop's time on one SM. A term that a loop does not need is left at 0."""

    start_us: float
    multiply_factor: float  # on what the multiply unit's peak allows
    fetch_ps_per_byte: float  # from L2
    scalar_store_ps: float  # for each element that is stored on its own
    # More arithmetic:
    thin_tile_extra: float = 0  # for each of 64 / rows and 64 / columns
    n_remainder_extra: float = 0  # in a tile with an N remainder, scaled to a width of 128
    # Slower fetches:
    scalar_load_extra: float = 0  # for an operand that is not read in whole vectors
    past_edge_extra: float = 0  # for the part of a tile that lies past the operand's edge
    misaligned_extra: float = 0  # for an operand whose runs do not start on cache lines
    split_sector_extra: float = 0  # and more, if they start in the middle of sectors
    contention_extra: float = 0  # when every SM is busy
    # Waits, which other blocks on the SM overlap:
    stage_us: float = 0
    latency_us: float = 0  # which the stages in flight share
    serial_factor: float = 0  # on the arithmetic's time, for four warps alone
    scalar_load_us: float = 0  # for each element that a thread loads on its own
    tile_us: float = 0
    # Stalls, which nothing overlaps:
    narrow_load_us: float = 0  # for each load of under four bytes
    complex_load_us: float = 0  # for each number of a complex operand that a thread loads and interleaves
    transposed_byte_us: float = 0  # for each byte of an MN-major operand that a thread moves on its own
    cluster_us: float = 0  # for the blocks of a cluster to meet
    # Stores:
    vector_store_ps_per_byte: float = 0
    ragged_store_extra: float = 0  # on that, if rows of C start in the middle of sectors
    sector_store_ps_per_byte: float = 0  # through `device.sectors`
    overlap_saving_share: float = 0  # of that, if tiles overlap and so share no sector
    strided_store_extra: float = 0  # on `scalar_store_ps`, if a row's elements are not neighbours
    partial_sum_ps_per_byte: float = 0  # under split-K
    ping_pong_store_factor: float = 0  # for a warpgroup that finishes a tile alone
    shared_sector_extra: float = 0  # on the traffic of a large C, if tiles share sectors of it


class SharedCosts(NamedTuple):
    """The constants that every main loop has in common, and those of the launches around it."""

    memory_factor: float  # on what the data sheet's bandwidth allows, in the main loop
    pack_factor: float  # the same, in the packing pass
    epilogue_ps: float  # for each element and step
    guard_us: float
    bf16x6_us: float  # for the guard's middle level
    reduce_us: float  # for split-K's second launch
    short_k_guard_ps_per_byte: float = 0  # of C, where a guard with no middle level meets a short K
    reduce_ps_per_byte: float = 0
    reduce_us_per_split: float = 0
    pack_us: float = 0
    scalar_pack_us: float = 0  # more, if an operand is not read in whole vectors
    scalar_pack_factor: float = 0  # added to `pack_factor` for such an operand
    transposing_pack_factor: float = 0  # and for an MN-major one
    pack_cached_share: float = 0  # of the packed bytes, that the pass need not wait for if they fit in L2


COSTS = SharedCosts(
    memory_factor=1.2,
    pack_factor=1.08,
    epilogue_ps=6.84,
    guard_us=3.99,
    bf16x6_us=3.02,
    reduce_us=1.33,
    short_k_guard_ps_per_byte=0.208,
    reduce_ps_per_byte=0.528,
    reduce_us_per_split=0.0136,
    pack_us=0.99,
    scalar_pack_us=0.427,
    scalar_pack_factor=0.0984,
    transposing_pack_factor=0.186,
    pack_cached_share=0.446,
)


class Usage(NamedTuple):
    """What a kernel tells the shared cost model about its launch."""

    packed: list[GemmOperand]
    occupancy: int  # blocks that fit on an SM
    copied_rows: int  # of A, into each stage
    stores: StorePath
    ping_pong: bool = False
    has_n_remainder: bool = False
    shifts: bool = False  # a tile at an edge moves inside the operands, if they are large enough


def longest(first: float, second: float, third: float = 0, fourth: float = 0) -> float:
    """Return a smooth maximum of the times, because work that can overlap never does so perfectly."""
    return (first**4 + second**4 + third**4 + fourth**4) ** 0.25


def _in_vectors(operand: GemmOperand) -> bool:
    return operand.vector * operand.view.dtype.itemsize >= ALIGNMENT


def is_ragged(c: View) -> bool:
    """Whether its runs start in the middle of sectors, which two stores then have to share."""
    return not c.aligned or maximum(*map(abs, c.strides[-2:])) * c.dtype.itemsize % _SECTOR_BYTES > 0


def estimate(product: TiledProduct[Tiling], loop: LoopCosts, usage: Usage) -> float:
    """Return the seconds that the whole product takes."""
    ragged, packed = is_ragged(product.problem.c), [operand.side for operand in usage.packed]
    main = longest(_busy(product, loop, usage, packed, ragged), _traffic(product, loop, packed, ragged))
    start = loop.start_us + loop.cluster_us * (product.scheduler.order.cluster > 1)
    return (start + main + _other_launches(product, usage)) / 1e6


def _elements(product: TiledProduct[Tiling]) -> int:
    return min(product.config.rows, product.m) * min(product.config.columns, product.n)


def _busy(
    product: TiledProduct[Tiling], loop: LoopCosts, usage: Usage, packed: list[int], ragged: bool
) -> float:
    """Return the microseconds that the busiest SM takes, if memory keeps up.

    A stage takes the longest of its arithmetic, its fetch and its chain of waits, and then its stalls.
    """
    card, config, recipe, tiles = product.card, product.config, product.recipe, product.scheduler
    order, sweeps = tiles.order, recipe.products if recipe.terms == 1 else 1
    whole, split = ceil_div(tiles.whole_tiles, card.sms), ceil_div(tiles.split_tiles * tiles.splits, card.sms)
    together, occupied = min(usage.occupancy, whole + split), tiles.items / ((whole + split) * card.sms)
    stages = sweeps * (whole * ceil_div(product.k, config.depth) + split * tiles.k_per_split // config.depth)

    rate = card.rate(recipe.primitive, tensor_cores=config.recipe != "native") / 1e6
    multiply = config.rows * config.columns * config.depth * recipe.products / sweeps / rate
    multiply *= loop.multiply_factor * (1 + loop.thin_tile_extra * (64 / config.rows + 64 / config.columns))
    if usage.has_n_remainder and not usage.ping_pong:
        multiply *= 1 + loop.n_remainder_extra * (128 / config.columns) ** 2
    waits = loop.stage_us + loop.latency_us / config.stages + loop.serial_factor * multiply * 4 / config.warps
    fetch = stalls = 0.0
    for operand, rows, sharers in (
        (product.a, usage.copied_rows, order.cluster_columns),
        (product.b, config.columns, order.cluster_rows),
    ):
        if usage.shifts:
            past_edge = max(0, 1 - operand.rows / (rows if operand.side else min(rows, WARPGROUP_ROWS)))
        else:
            past_edge = 1 - operand.rows / round_up(operand.rows, rows * order.cluster // sharers)
        slowdown, loads = 1 + loop.past_edge_extra * past_edge, rows * config.depth / (32 * config.warps)
        is_in_place = operand.side not in packed
        if is_in_place and operand.plane_type.itemsize == 1 and operand.is_across_k:
            stalls += loop.transposed_byte_us * loads
        if not is_in_place:
            pass
        elif operand.read_as.is_complex:
            stalls += loop.complex_load_us * loads
        elif (nbytes := operand.vector * operand.view.dtype.itemsize) >= ALIGNMENT:
            slowdown += loop.misaligned_extra * operand.straddling
            slowdown += loop.split_sector_extra * (operand.straddling > 1 - _SECTOR_BYTES / 128)
        else:
            slowdown += loop.scalar_load_extra * 4 / max(4, nbytes)
            waits += loop.scalar_load_us * loads / operand.vector
            stalls += loop.narrow_load_us * loads / operand.vector * (nbytes < 4)
        slowdown *= 1 + loop.contention_extra * occupied / sharers
        fetch += (
            rows
            * config.depth
            * operand.plane_type.itemsize
            * (operand.planes if recipe.terms > 1 else 1)
            * slowdown
        )
    stage = longest(multiply, fetch * loop.fetch_ps_per_byte / 1e6, waits / together) + stalls

    products = stages * stage + (whole + split) * loop.tile_us / together
    storing = _storing(product, loop, usage.stores, ragged, whole, split)
    if usage.ping_pong:  # only the last tile's finish shows, unless each takes longer than the products
        storing *= loop.ping_pong_store_factor
        return longest(products, storing / 2) + storing / whole
    return products + storing


def _storing(
    product: TiledProduct[Tiling], loop: LoopCosts, path: StorePath, ragged: bool, whole: int, split: int
) -> float:
    """Return the microseconds for the epilogue and stores of this many whole tiles and split-K slices."""
    c, program = product.problem.c, product.problem.epilogue
    if path == "vectors":
        store = loop.vector_store_ps_per_byte * c.dtype.real.itemsize * (1 + loop.ragged_store_extra * ragged)
    elif path == "sectors":
        store = loop.sector_store_ps_per_byte * c.dtype.real.itemsize
        store *= 1 - loop.overlap_saving_share * (product.scheduler.order.overlap > 0)
    else:
        store = loop.scalar_store_ps * (1 + loop.strided_store_extra * (not c.row_major))
    picos = whole * store * (1 + product.mirrors)
    picos += split * loop.partial_sum_ps_per_byte * product.recipe.accumulator.itemsize
    if program:
        picos += (whole + split / product.scheduler.splits) * COSTS.epilogue_ps * len(program.steps)
    return _elements(product) * picos / 1e6


def _traffic(product: TiledProduct[Tiling], loop: LoopCosts, packed: list[int], ragged: bool) -> float:
    """Return the microseconds of the main loop's traffic with memory."""
    card, tiles, problem = product.card, product.scheduler, product.problem
    moved: float = problem.c.nbytes
    if ragged and tiles.across > 1 and not tiles.order.overlap:
        moved *= 1 + loop.shared_sector_extra * min(1, moved / card.l2)
    for operand in (product.a, product.b):
        nbytes: float = operand.packed_bytes if operand.side in packed else operand.nbytes
        if problem.ragged == "nm"[operand.side]:  # the weights, of which an empty group reads none
            nbytes *= -math.expm1(-(product.m, product.n)[1 - operand.side] / problem.count)
        moved += nbytes
    return moved * 1e6 / card.bandwidth * COSTS.memory_factor


def _other_launches(product: TiledProduct[Tiling], usage: Usage) -> float:
    """Return the microseconds of the packing pass, the guard and split-K's reduction."""
    tiles, recipe = product.scheduler, product.recipe
    micros = COSTS.guard_us * recipe.is_split
    if product.config.triples:
        micros += COSTS.bf16x6_us
    elif isinstance(recipe, Fp16x3):
        shortness = min(1, _SHORT_K / product.k)
        micros += COSTS.short_k_guard_ps_per_byte * shortness * product.problem.c.nbytes / 1e6
    if usage.packed:
        micros += COSTS.pack_us + COSTS.scalar_pack_us * (not all(map(_in_vectors, usage.packed)))
    for operand in usage.packed[: 1 if product.shares_planes else 2]:
        slowdown = COSTS.pack_factor + COSTS.scalar_pack_factor * (not _in_vectors(operand))
        slowdown += COSTS.transposing_pack_factor * operand.is_across_k
        stays_in_l2 = operand.packed_bytes < product.card.l2 // 2
        written = operand.packed_bytes * (1 - COSTS.pack_cached_share * stays_in_l2)
        micros += (operand.nbytes + written) * 1e6 / product.card.bandwidth * slowdown
    if tiles.split_tiles:
        nbytes = tiles.split_tiles * tiles.splits * _elements(product) * recipe.accumulator.itemsize
        micros += COSTS.reduce_us + COSTS.reduce_us_per_split * tiles.splits
        micros += COSTS.reduce_ps_per_byte * nbytes / 1e6
    return micros
