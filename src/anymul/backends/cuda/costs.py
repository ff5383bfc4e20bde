"""The cost model of the tiled kernels. Its constants are a least-squares fit to timings of an H100."""

from __future__ import annotations

import math
from typing import NamedTuple

from anymul.backends.cuda.operands import Operand, cdiv
from anymul.backends.cuda.tiled import Layout
from anymul.problem import ALIGNMENT

LAUNCH = 1.5e-6  # what one more launch adds, in a queue of them
MEMORY_SHARE = 0.88  # of the data sheet's bandwidth that a streaming kernel gets


class Loop(NamedTuple):
    """What a main loop takes on one processor. A stage takes the longest of its arithmetic, its fetch and
    its chain of waits, which other blocks on the processor overlap."""

    start: float  # us for the launch
    multiply: float  # times what the multiply unit's peak allows
    thin: float  # more of that, for each of 64 / rows and 64 / columns
    fetch: float  # ps a byte
    scalar: float  # more of that for an operand that is not read in whole vectors
    outside: float  # more of that for the part of a tile that lies past the operand's edge
    straddle: float  # more of that for an operand whose runs do not start on cache lines
    crowd: float  # more of that when every processor is busy
    heat: float  # more time for arithmetic when every processor is busy, for long enough to lower the clock
    stage: float  # us of waiting in each stage
    latency: float  # us that the stages in flight share
    single: float  # us for each element that a thread loads on its own
    serial: float  # times the arithmetic's time that four warps, alone, take over it
    item: float  # us for each tile
    store: float  # ps for each byte of a tile that leaves in vectors
    scatter: float  # ps for each cell of one that does not
    turned: float  # more of that if the cells of a row of the tile are not neighbours
    partial: float  # ps for each byte of a split's sums


class Passes(NamedTuple):
    """What the launches around the main loop take."""

    memory: float  # times what the data sheet's bandwidth allows, in the main loop
    pack_start: float  # us
    pack: float  # times what the data sheet's bandwidth allows
    pack_scalar: float  # more of that for an operand that is not read in whole vectors
    cached: float  # the share of a packed operand's second reading that L2 serves, if it fits
    guard: float  # us
    triples: float  # us
    reduce_start: float  # us
    reduce_round: float  # us for every 32 splits
    reduce: float  # ps a byte


# fmt: off
# ruff: noqa: E501
LOOPS = {
    "hopper": Loop(1.8, 0.85, 0.1, 2.9, 0.0, 2.18, 0.313, 2.91, 0.0, 0.083, 0.567, 0.005, 0.22, 0.0, 26.0, 169.0, 0.625, 0.0),
    "hopper pairs": Loop(1.59, 1.1, 0.0, 2.72, 0.0, 1.04, 0.3, 4.16, 0.049, 0.0, 1.18, 0.005, 0.493, 0.217, 50.2, 298.0, 0.247, 4.38),
    "hopper inline": Loop(2.26, 1.1, 0.766, 2.4, 14.2, 2.3, 0.0, 0.117, 0.0, 0.283, 0.221, 0.005, 0.822, 0.0, 28.9, 179.0, 0.038, 42.7),
    "hopper float64": Loop(1.7, 0.905, 0.0, 10.5, 0.406, 0.536, 0.3, 0.662, 0.0, 0.068, 0.0, 0.009, 1.26, 0.0, 24.3, 595.0, 0.0, 0.0),
    "portable": Loop(1.43, 0.85, 0.0, 8.82, 3.82, 0.819, 0.179, 0.386, 0.0, 0.263, 0.0, 0.01, 0.726, 0.0, 54.8, 176.0, 0.3, 23.0),
    "portable float32": Loop(0.613, 0.85, 0.0, 26.5, 4.01, 0.061, 1.46, 0.0, 0.0, 0.089, 0.267, 0.026, 3.48, 0.203, 66.9, 1270.0, 0.3, 252.0),
    "portable float64": Loop(1.42, 1.07, 0.0, 8.07, 0.954, 0.0, 0.027, 0.424, 0.0, 0.0, 0.671, 0.006, 1.23, 0.0, 42.1, 230.0, 0.3, 10.3),
}
PASSES = Passes(1.22, 1.17, 1.04, 0.118, 0.691, 2.7, 1.13, 1.39, 0.212, 0.524)
# fmt: on


class Usage(NamedTuple):
    """What only the kernel knows of a launch."""

    packed: list[Operand]
    residents: int  # blocks that fit on a processor
    copied_rows: int  # of A, into each stage
    stores_vectors: bool


def longest(*times: float) -> float:
    """A maximum with soft corners: work that could overlap never does so perfectly."""
    return math.fsum(time**4 for time in times) ** 0.25


def _in_vectors(operand: Operand) -> bool:
    return operand.vector * operand.view.dtype.itemsize >= ALIGNMENT


def estimate(layout: Layout, loop: Loop, usage: Usage) -> float:
    """Seconds for the whole product."""
    main = longest(_busy(layout, loop, usage), _traffic(layout, usage))
    return (loop.start + main + _other_launches(layout, usage)) / 1e6


def _cells(layout: Layout) -> int:
    return min(layout.config.rows, layout.m) * min(layout.config.columns, layout.n)


def _busy(layout: Layout, loop: Loop, usage: Usage) -> float:
    """Microseconds that the busiest processor takes, if memory keeps up."""
    card, config, recipe = layout.card, layout.config, layout.recipe
    sweeps = recipe.products if recipe.planes == 1 else 1
    whole, cut = cdiv(layout.whole, card.processors), cdiv(layout.cut * layout.splits, card.processors)
    together, occupied = min(usage.residents, whole + cut), layout.items / ((whole + cut) * card.processors)
    stages = sweeps * (whole * cdiv(layout.k, config.depth) + cut * (layout.stretch // config.depth))

    rate = card.rate(recipe.primitive, tensor_cores=config.recipe != "native") / 1e6
    multiply = config.rows * config.columns * config.depth * recipe.products / sweeps / rate
    multiply *= loop.multiply * (1 + loop.thin * (64 / config.rows + 64 / config.columns))
    waits = loop.stage + loop.latency / config.stages + loop.serial * multiply * 4 / config.warps
    multiply *= 1 + loop.heat * occupied * min(1, stages * multiply / 100)
    fetch = 0.0
    for operand, lines in ((layout.a, usage.copied_rows), (layout.b, config.columns)):
        slowdown = 1 + loop.outside * (1 - operand.lines / (cdiv(operand.lines, lines) * lines))
        is_in_place = not any(operand is x for x in usage.packed)
        if is_in_place and _in_vectors(operand):
            slowdown += loop.straddle * operand.straddles_lines
        elif is_in_place:
            slowdown += loop.scalar
            waits += loop.single * lines * config.depth / (32 * config.warps * operand.vector)
        fetch += lines * config.depth * operand.plane_type.itemsize * recipe.stored_planes * slowdown
    stage = longest(multiply, fetch * loop.fetch / 1e6 * (1 + loop.crowd * occupied), waits / together)

    c = layout.problem.c
    scatter = loop.scatter * (1 + loop.turned * (not c.row_major))
    store = loop.store * c.dtype.real.itemsize if usage.stores_vectors else scatter
    stores = whole * store * (1 + layout.mirrors) + cut * loop.partial * recipe.sums.itemsize
    return stages * stage + (whole + cut) * loop.item / together + _cells(layout) * stores / 1e6


def _traffic(layout: Layout, usage: Usage) -> float:
    """Microseconds that the main loop's traffic with memory takes."""
    moved: float = layout.problem.c.nbytes
    for operand in (layout.a, layout.b):
        if any(operand is x for x in usage.packed):
            moved += operand.packed_bytes * (1 - PASSES.cached * (operand.packed_bytes < layout.card.l2 // 2))
        else:
            moved += operand.nbytes
    return moved * 1e6 / layout.card.bandwidth * PASSES.memory


def _other_launches(layout: Layout, usage: Usage) -> float:
    micros = PASSES.pack_start * bool(usage.packed)
    micros += PASSES.guard * layout.recipe.is_split + PASSES.triples * layout.config.triples
    for operand in usage.packed[: 1 if layout.shares_planes else 2]:
        slowdown = PASSES.pack + (0 if _in_vectors(operand) else PASSES.pack_scalar)
        micros += (operand.nbytes + operand.packed_bytes) * 1e6 / layout.card.bandwidth * slowdown
    if layout.cut:
        parts = layout.cut * layout.splits * _cells(layout) * layout.recipe.sums.itemsize
        micros += PASSES.reduce_start + PASSES.reduce_round * layout.splits / 32 + PASSES.reduce * parts / 1e6
    return micros
