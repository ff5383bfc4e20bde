"""The cost model that the tiled kernels share. Each kernel's `costs` holds the constants of its main loop."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.product import TiledProduct, Tiling
from anymul.core.problem import ALIGNMENT, View
from anymul.core.symbolic import maximum

LAUNCH = 1.5e-6  # what one more launch adds, in a queue of them
MEMORY_SHARE = 0.88  # of the data sheet's bandwidth that a streaming kernel gets

StorePath = Literal["vectors", "sectors", "elements"]  # the ways in which C is stored


class LoopCosts(NamedTuple):
    """The constants of a main loop's time on one SM.

    A stage takes the longest of its arithmetic, its fetch and its chain of waits. Other blocks on the SM
    overlap the waits.
    """

    start: float = 0  # us for the launch
    multiply: float = 0  # times what the multiply unit's peak allows
    thin: float = 0  # more of that, for each of 64 / rows and 64 / columns
    fetch: float = 0  # ps a byte
    scalar: float = 0  # more of that for an operand that is not read in whole vectors
    outside: float = 0  # more of that for the part of a tile that lies past the operand's edge
    straddle: float = 0  # more of that for an operand whose runs do not start on cache lines
    crowd: float = 0  # more of that when every SM is busy
    heat: float = 0  # more time for arithmetic when every SM is busy, for long enough to lower the clock
    stage: float = 0  # us of waiting in each stage
    latency: float = 0  # us that the stages in flight share
    single: float = 0  # us for each element that a thread loads on its own
    serial: float = 0  # times the arithmetic's time that four warps, alone, take over it
    item: float = 0  # us for each tile
    store: float = 0  # ps for each byte of a tile that leaves in vectors
    scatter: float = 0  # ps for each element of one that does not
    turned: float = 0  # more of that if the elements of a row of the tile are not neighbours
    partial: float = 0  # ps for each byte of a split's sums
    epilogue: float = 3.6  # ps for each element and step
    cluster: float = 0  # us for the blocks of a cluster to meet
    n_remainder: float = 0  # more time for arithmetic in a tile with an N remainder, scaled to a width of 128
    ragged: float = 0  # more of `store` if rows of C start in the middle of sectors
    alone: float = 0  # times as long to finish a tile, for a warpgroup in ping-pong
    sectors: float = 0  # ps for each byte of a tile that leaves by `device.sectors`
    seam: float = 0  # more traffic with memory for a large C, if tiles share sectors of it
    halves: float = 0  # us for each load of under four bytes, which nothing overlaps
    woven: float = 0  # us for each number of a complex operand that a thread loads and interleaves


class PassCosts(NamedTuple):
    """The constants of the launches around the main loop: a least-squares fit to timings of an H100."""

    memory: float  # times what the data sheet's bandwidth allows, in the main loop
    pack_start: float  # us
    pack_wait: float  # more us if an operand is not read in whole vectors
    pack: float  # times what the data sheet's bandwidth allows
    pack_scalar: float  # more of that for an operand that is not read in whole vectors
    cached: float  # the share of a packed operand's second reading that L2 serves, if it fits
    guard: float  # us
    bf16x6: float  # us
    reduce_start: float  # us
    reduce_round: float  # us for every 32 splits
    reduce: float  # ps a byte


PASSES = PassCosts(
    memory=1.23,
    pack_start=0.442,
    pack_wait=0.78,
    pack=1.08,
    pack_scalar=0.073,
    cached=0.724,
    guard=3.49,
    bf16x6=0.576,
    reduce_start=1.35,
    reduce_round=0.5,
    reduce=0.539,
)


class Usage(NamedTuple):
    """What a kernel tells the shared cost model about its launch."""

    packed: list[GemmOperand]
    occupancy: int  # blocks that fit on an SM
    copied_rows: int  # of A, into each stage
    stores: StorePath
    ping_pong: bool = False
    has_n_remainder: bool = False


def longest(*times: float) -> float:
    """Return a smooth maximum of the times, because work that can overlap never does so perfectly."""
    return math.fsum(time**4 for time in times) ** 0.25


def _in_vectors(operand: GemmOperand) -> bool:
    return operand.vector * operand.view.dtype.itemsize >= ALIGNMENT


def is_ragged(c: View) -> bool:
    """Whether its runs start in the middle of sectors, which two stores then have to share."""
    return not c.aligned or maximum(*map(abs, c.strides[-2:])) * c.dtype.itemsize % 32 > 0


def estimate(product: TiledProduct[Tiling], loop: LoopCosts, usage: Usage) -> float:
    """Return the seconds that the whole product takes."""
    main = longest(_busy(product, loop, usage), _traffic(product, loop, usage))
    start = loop.start + loop.cluster * (product.scheduler.order.cluster > 1)
    return (start + main + _other_launches(product, usage)) / 1e6


def _elements(product: TiledProduct[Tiling]) -> int:
    return min(product.config.rows, product.m) * min(product.config.columns, product.n)


def _busy(product: TiledProduct[Tiling], loop: LoopCosts, usage: Usage) -> float:
    """Return the microseconds that the busiest SM takes, if memory keeps up."""
    card, config, recipe, order = product.card, product.config, product.recipe, product.scheduler.order
    sweeps = recipe.products if recipe.terms == 1 else 1
    whole, split = (
        ceil_div(product.scheduler.whole_tiles, card.sms),
        ceil_div(product.scheduler.split_tiles * product.scheduler.splits, card.sms),
    )
    together, occupied = (
        min(usage.occupancy, whole + split),
        product.scheduler.items / ((whole + split) * card.sms),
    )
    stages = sweeps * (
        whole * ceil_div(product.k, config.depth) + split * (product.scheduler.k_per_split // config.depth)
    )

    rate = card.rate(recipe.primitive, tensor_cores=config.recipe != "native") / 1e6
    multiply = config.rows * config.columns * config.depth * recipe.products / sweeps / rate
    multiply *= loop.multiply * (1 + loop.thin * (64 / config.rows + 64 / config.columns))
    if usage.has_n_remainder and not usage.ping_pong:
        multiply *= 1 + loop.n_remainder * (128 / config.columns) ** 2
    waits = loop.stage + loop.latency / config.stages + loop.serial * multiply * 4 / config.warps
    multiply *= 1 + loop.heat * occupied * min(1, stages * multiply / 100)
    fetch = stalls = 0.0
    sides = (
        (product.a, usage.copied_rows, order.cluster_columns),
        (product.b, config.columns, order.cluster_rows),
    )
    for operand, rows, sharers in sides:
        grain = rows * order.cluster // sharers
        slowdown = 1 + loop.outside * (1 - operand.rows / (round_up(operand.rows, grain)))
        is_in_place = not any(operand is x for x in usage.packed)
        if is_in_place and operand.read_as.is_complex:
            stalls += loop.woven * rows * config.depth / (32 * config.warps)
        elif is_in_place and _in_vectors(operand):
            slowdown += loop.straddle * operand.straddling
        elif is_in_place:
            nbytes = operand.vector * operand.view.dtype.itemsize
            loads = rows * config.depth / (32 * config.warps * operand.vector)
            slowdown += loop.scalar * 4 / max(4, nbytes)
            waits += loop.single * loads
            stalls += loop.halves * loads * (nbytes < 4)
        slowdown *= 1 + loop.crowd * occupied / sharers
        fetch += rows * config.depth * operand.plane_type.itemsize * recipe.stored_terms * slowdown
    stage = longest(multiply, fetch * loop.fetch / 1e6, waits / together) + stalls

    products = stages * stage + (whole + split) * loop.item / together
    storing = _storing(product, loop, usage, whole, split)
    if usage.ping_pong:  # only the last tile's finish shows, unless each takes longer than the products
        return longest(products, loop.alone * storing / 2) + loop.alone * storing / whole
    return products + storing


def _storing(product: TiledProduct[Tiling], loop: LoopCosts, usage: Usage, whole: int, split: int) -> float:
    """Return the microseconds for the epilogue and stores of this many whole tiles and split-K slices."""
    c, program = product.problem.c, product.problem.epilogue
    if usage.stores == "vectors":
        store = loop.store * c.dtype.real.itemsize * (1 + loop.ragged * is_ragged(c))
    elif usage.stores == "sectors":
        store = loop.sectors * c.dtype.real.itemsize
    else:
        store = loop.scatter * (1 + loop.turned * (not c.row_major))
    stores = (
        whole * store * (1 + product.mirrors) + split * loop.partial * product.recipe.accumulator.itemsize
    )
    epilogues = (
        (whole + split / product.scheduler.splits) * loop.epilogue * len(program.steps if program else ())
    )
    return _elements(product) * (stores + epilogues) / 1e6


def _traffic(product: TiledProduct[Tiling], loop: LoopCosts, usage: Usage) -> float:
    """Return the microseconds of the main loop's traffic with memory."""
    c = product.problem.c
    has_seams = is_ragged(c) and product.scheduler.across > 1 and not product.scheduler.order.overlap
    moved = c.nbytes * (1 + loop.seam * has_seams * min(1, c.nbytes / product.card.l2))
    for operand in (product.a, product.b):
        if any(operand is x for x in usage.packed):
            moved += operand.packed_bytes * (
                1 - PASSES.cached * (operand.packed_bytes < product.card.l2 // 2)
            )
        else:
            moved += operand.nbytes
    return moved * 1e6 / product.card.bandwidth * PASSES.memory


def _other_launches(product: TiledProduct[Tiling], usage: Usage) -> float:
    micros = PASSES.pack_start * bool(usage.packed)
    micros += PASSES.pack_wait * (not all(map(_in_vectors, usage.packed)))
    micros += PASSES.guard * product.recipe.is_split + PASSES.bf16x6 * product.config.triples
    for operand in usage.packed[: 1 if product.shares_planes else 2]:
        slowdown = PASSES.pack + (0 if _in_vectors(operand) else PASSES.pack_scalar)
        micros += (operand.nbytes + operand.packed_bytes) * 1e6 / product.card.bandwidth * slowdown
    if product.scheduler.split_tiles:
        parts = (
            product.scheduler.split_tiles
            * product.scheduler.splits
            * _elements(product)
            * product.recipe.accumulator.itemsize
        )
        micros += (
            PASSES.reduce_start
            + PASSES.reduce_round * product.scheduler.splits / 32
            + PASSES.reduce * parts / 1e6
        )
    return micros
