"""The cost model of the tiled kernels. Its constants are a least-squares fit to timings of an H100."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cuda.common.operands import Operand
from anymul.backends.cuda.common.tiled import Layout
from anymul.core.problem import ALIGNMENT, View

LAUNCH = 1.5e-6  # what one more launch adds, in a queue of them
MEMORY_SHARE = 0.88  # of the data sheet's bandwidth that a streaming kernel gets

Stores = Literal["vectors", "sectors", "cells"]  # the ways in which C is stored


class Loop(NamedTuple):
    """What a main loop takes on one processor. A stage takes the longest of its arithmetic, its fetch and
    its chain of waits, which other blocks on the processor overlap."""

    start: float = 0  # us for the launch
    multiply: float = 0  # times what the multiply unit's peak allows
    thin: float = 0  # more of that, for each of 64 / rows and 64 / columns
    fetch: float = 0  # ps a byte
    scalar: float = 0  # more of that for an operand that is not read in whole vectors
    outside: float = 0  # more of that for the part of a tile that lies past the operand's edge
    straddle: float = 0  # more of that for an operand whose runs do not start on cache lines
    crowd: float = 0  # more of that when every processor is busy
    heat: float = (
        0  # more time for arithmetic when every processor is busy, for long enough to lower the clock
    )
    stage: float = 0  # us of waiting in each stage
    latency: float = 0  # us that the stages in flight share
    single: float = 0  # us for each element that a thread loads on its own
    serial: float = 0  # times the arithmetic's time that four warps, alone, take over it
    item: float = 0  # us for each tile
    store: float = 0  # ps for each byte of a tile that leaves in vectors
    scatter: float = 0  # ps for each cell of one that does not
    turned: float = 0  # more of that if the cells of a row of the tile are not neighbours
    partial: float = 0  # ps for each byte of a split's sums
    epilogue: float = 3.6  # ps for each cell and step
    cluster: float = 0  # us for the blocks of a cluster to meet
    rim: float = 0  # more time for arithmetic in a tile with a rim, scaled to a width of 128
    ragged: float = 0  # more of `store` if rows of C start in the middle of sectors
    alone: float = 0  # times as long to finish a tile, for a warpgroup that takes turns
    sectors: float = 0  # ps for each byte of a tile that leaves by `programs.sectors`
    seam: float = 0  # more traffic with memory for a large C, if tiles share sectors of it
    halves: float = 0  # us for each load of under four bytes, which nothing overlaps
    woven: float = 0  # us for each number of a complex operand that a thread loads and interleaves


class Passes(NamedTuple):
    """What the launches around the main loop take."""

    memory: float  # times what the data sheet's bandwidth allows, in the main loop
    pack_start: float  # us
    pack_wait: float  # more us if an operand is not read in whole vectors
    pack: float  # times what the data sheet's bandwidth allows
    pack_scalar: float  # more of that for an operand that is not read in whole vectors
    cached: float  # the share of a packed operand's second reading that L2 serves, if it fits
    guard: float  # us
    triples: float  # us
    reduce_start: float  # us
    reduce_round: float  # us for every 32 splits
    reduce: float  # ps a byte


# fmt: off
LOOPS = {
    "hopper": Loop(
        start=1.79, multiply=0.926, fetch=2.88, outside=1.87, straddle=0.561, crowd=2.94, heat=0.097,
        stage=0.08, latency=0.623, serial=0.138, store=24.9, scatter=158, turned=0.62, cluster=0.815,
        rim=0.107, ragged=0.545, alone=1.97, sectors=60.7, seam=0.575,
    ),
    "hopper pairs": Loop(
        start=1.22, multiply=1.12, fetch=2.83, outside=1.21, straddle=0.3, crowd=3.84, heat=0.018,
        latency=1.14, serial=0.398, item=0.305, store=54.3, scatter=284, turned=0.102, partial=0.489,
        ragged=0.27, sectors=91.1, seam=0.429,
    ),
    "hopper inline": Loop(
        start=2.22, multiply=1.03, thin=0.846, fetch=2.12, scalar=8.15, outside=8.13, crowd=1.11, stage=0.241,
        latency=0.142, single=0.003, serial=0.897, store=27.8, scatter=197, partial=36.3, ragged=0.408,
        sectors=46.7,
    ),
    "hopper float64": Loop(
        start=1.74, multiply=0.872, thin=0.056, fetch=9.71, scalar=1.16, outside=0.487, straddle=0.319,
        crowd=0.668, stage=0.034, single=0.006, serial=1.25, store=23.5, scatter=481, ragged=0.368, seam=1.07,
    ),
    "unaligned": Loop(
        start=2.73, multiply=0.85, fetch=9.7, outside=0.778, straddle=0.015, crowd=2.17, heat=0.022,
        stage=0.039, latency=0.162, serial=2.86, scatter=167, turned=0.534, partial=0.374, sectors=62.1,
        seam=1.01,
    ),
    "unaligned inline": Loop(
        start=2.32, multiply=1.23, fetch=18.4, outside=0.251, crowd=0.783, stage=0.223, latency=0.03,
        single=0.001, serial=1.02, item=0.056, scatter=167, turned=0.534, partial=33.9, sectors=50.2,
    ),
    "portable": Loop(
        start=1.44, multiply=0.85, fetch=8.9, scalar=1.83, outside=0.723, straddle=0.245, crowd=0.426,
        stage=0.213, single=0.003, serial=0.864, store=55.1, scatter=186, turned=0.3, partial=19.4,
        ragged=0.055, seam=0.4, halves=0.005,
    ),
    "portable float32": Loop(
        start=1.19, multiply=0.85, fetch=30.6, scalar=3.22, outside=0.079, straddle=1.09, stage=0.032,
        latency=0.122, single=0.021, serial=3.9, item=0.135, store=104, scatter=1090, turned=0.3, partial=212,
        woven=0.03,
    ),
    "portable float64": Loop(
        start=1.88, multiply=1.01, fetch=11.2, scalar=1.77, straddle=0.419, crowd=0.185, latency=0.285,
        single=0.006, serial=1.51, store=33.1, scatter=276, turned=0.3, partial=2.38, seam=0.277, woven=0.057,
    ),
    "portable widened": Loop(
        start=1.33, multiply=1.06, fetch=9.14, scalar=0.927, outside=0.054, crowd=0.154, latency=0.663,
        single=0.008, serial=1.21, store=36.4, scatter=232, turned=0.3, partial=6.94, ragged=1.37, seam=0.014,
    ),
    "portable pairs": Loop(
        start=1.62, multiply=0.85, fetch=3.48, scalar=3.82, outside=1.26, straddle=0.179, crowd=3.94,
        stage=0.354, latency=0.001, single=0.01, serial=0.681, item=0.057, store=84.1, scatter=419,
        turned=0.3, partial=20.9, ragged=0.032, seam=0.402,
    ),
}
PASSES = Passes(1.23, 0.442, 0.78, 1.08, 0.073, 0.724, 3.49, 0.576, 1.35, 0.5, 0.539)
# fmt: on


class Usage(NamedTuple):
    """What only the kernel knows of a launch."""

    packed: list[Operand]
    residents: int  # blocks that fit on a processor
    copied_rows: int  # of A, into each stage
    stores: Stores


def longest(*times: float) -> float:
    """A maximum with soft corners: work that could overlap never does so perfectly."""
    return math.fsum(time**4 for time in times) ** 0.25


def _in_vectors(operand: Operand) -> bool:
    return operand.vector * operand.view.dtype.itemsize >= ALIGNMENT


def is_ragged(c: View) -> bool:
    """Whether its runs start in the middle of sectors, which two stores then have to share."""
    return not c.aligned or max(map(abs, c.strides[-2:])) * c.dtype.itemsize % 32 > 0


def estimate(layout: Layout, loop: Loop, usage: Usage) -> float:
    """Seconds for the whole product."""
    main = longest(_busy(layout, loop, usage), _traffic(layout, loop, usage))
    start = loop.start + loop.cluster * (layout.config.cluster > 1)
    return (start + main + _other_launches(layout, usage)) / 1e6


def _cells(layout: Layout) -> int:
    return min(layout.config.rows, layout.m) * min(layout.config.columns, layout.n)


def _busy(layout: Layout, loop: Loop, usage: Usage) -> float:
    """Microseconds that the busiest processor takes, if memory keeps up."""
    card, config, recipe = layout.card, layout.config, layout.recipe
    sweeps = recipe.products if recipe.planes == 1 else 1
    whole, cut = (
        ceil_div(layout.whole, card.processors),
        ceil_div(layout.cut * layout.splits, card.processors),
    )
    together, occupied = min(usage.residents, whole + cut), layout.items / ((whole + cut) * card.processors)
    stages = sweeps * (whole * ceil_div(layout.k, config.depth) + cut * (layout.stretch // config.depth))

    rate = card.rate(recipe.primitive, tensor_cores=config.recipe != "native") / 1e6
    multiply = config.rows * config.columns * config.depth * recipe.products / sweeps / rate
    multiply *= loop.multiply * (1 + loop.thin * (64 / config.rows + 64 / config.columns))
    if config.rim and not config.turns:
        multiply *= 1 + loop.rim * (128 / config.columns) ** 2
    waits = loop.stage + loop.latency / config.stages + loop.serial * multiply * 4 / config.warps
    multiply *= 1 + loop.heat * occupied * min(1, stages * multiply / 100)
    fetch = stalls = 0.0
    sides = (
        (layout.a, usage.copied_rows, config.cluster_columns),
        (layout.b, config.columns, config.cluster_rows),
    )
    for operand, lines, sharers in sides:
        grain = lines * config.cluster // sharers
        slowdown = 1 + loop.outside * (1 - operand.lines / (round_up(operand.lines, grain)))
        is_in_place = not any(operand is x for x in usage.packed)
        if is_in_place and operand.read_as.is_complex:
            stalls += loop.woven * lines * config.depth / (32 * config.warps)
        elif is_in_place and _in_vectors(operand):
            slowdown += loop.straddle * operand.straddling
        elif is_in_place:
            nbytes = operand.vector * operand.view.dtype.itemsize
            loads = lines * config.depth / (32 * config.warps * operand.vector)
            slowdown += loop.scalar * 4 / max(4, nbytes)
            waits += loop.single * loads
            stalls += loop.halves * loads * (nbytes < 4)
        slowdown *= 1 + loop.crowd * occupied / sharers
        fetch += lines * config.depth * operand.plane_type.itemsize * recipe.stored_planes * slowdown
    stage = longest(multiply, fetch * loop.fetch / 1e6, waits / together) + stalls

    products = stages * stage + (whole + cut) * loop.item / together
    finishing = _finishing(layout, loop, usage, whole, cut)
    if config.turns:  # only the last tile's finish shows, unless each takes longer than the products
        return longest(products, loop.alone * finishing / 2) + loop.alone * finishing / whole
    return products + finishing


def _finishing(layout: Layout, loop: Loop, usage: Usage, whole: int, cut: int) -> float:
    """Microseconds for the epilogue and the stores of this many whole tiles, and parts of split ones."""
    c, program = layout.problem.c, layout.problem.epilogue
    if usage.stores == "vectors":
        store = loop.store * c.dtype.real.itemsize * (1 + loop.ragged * is_ragged(c))
    elif usage.stores == "sectors":
        store = loop.sectors * c.dtype.real.itemsize
    else:
        store = loop.scatter * (1 + loop.turned * (not c.row_major))
    stores = whole * store * (1 + layout.mirrors) + cut * loop.partial * layout.recipe.sums.itemsize
    epilogues = (whole + cut / layout.splits) * loop.epilogue * len(program.steps if program else ())
    return _cells(layout) * (stores + epilogues) / 1e6


def _traffic(layout: Layout, loop: Loop, usage: Usage) -> float:
    """Microseconds that the main loop's traffic with memory takes."""
    c = layout.problem.c
    has_seams = is_ragged(c) and layout.across > 1 and not layout.config.overlap
    moved = c.nbytes * (1 + loop.seam * has_seams * min(1, c.nbytes / layout.card.l2))
    for operand in (layout.a, layout.b):
        if any(operand is x for x in usage.packed):
            moved += operand.packed_bytes * (1 - PASSES.cached * (operand.packed_bytes < layout.card.l2 // 2))
        else:
            moved += operand.nbytes
    return moved * 1e6 / layout.card.bandwidth * PASSES.memory


def _other_launches(layout: Layout, usage: Usage) -> float:
    micros = PASSES.pack_start * bool(usage.packed)
    micros += PASSES.pack_wait * (not all(map(_in_vectors, usage.packed)))
    micros += PASSES.guard * layout.recipe.is_split + PASSES.triples * layout.config.triples
    for operand in usage.packed[: 1 if layout.shares_planes else 2]:
        slowdown = PASSES.pack + (0 if _in_vectors(operand) else PASSES.pack_scalar)
        micros += (operand.nbytes + operand.packed_bytes) * 1e6 / layout.card.bandwidth * slowdown
    if layout.cut:
        parts = layout.cut * layout.splits * _cells(layout) * layout.recipe.sums.itemsize
        micros += PASSES.reduce_start + PASSES.reduce_round * layout.splits / 32 + PASSES.reduce * parts / 1e6
    return micros
