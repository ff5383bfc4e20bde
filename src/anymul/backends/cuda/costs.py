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
    "hopper": Loop(1.81, 0.846, 0.0, 3.41, 0.0, 1.09, 0.351, 2.57, 0.084, 0.0, 0.486, 0.005, 0.344, 0.002, 25.8, 168.0, 1.23),
    "hopper pairs": Loop(1.49, 0.867, 0.003, 7.72, 0.0, 0.045, 0.3, 0.829, 0.129, 0.001, 0.206, 0.005, 1.77, 0.061, 59.9, 298.0, 11.4),
    "hopper inline": Loop(2.07, 0.815, 1.11, 18.5, 0.0, 1.38, 0.3, 0.2, 0.1, 0.153, 0.0, 0.005, 0.984, 0.067, 26.9, 218.0, 60.5),
    "hopper float64": Loop(1.94, 0.744, 0.291, 3.75, 0.0, 1.29, 0.3, 0.2, 0.1, 0.0, 0.136, 0.005, 0.137, 0.0, 22.8, 337.0, 2.71),
    "portable": Loop(1.4, 0.105, 0.924, 5.07, 4.67, 1.59, 0.31, 1.23, 0.1, 0.288, 0.001, 0.007, 1.17, 0.0, 68.3, 143.0, 9.58),
    "portable float32": Loop(0.909, 1.31, 0.0, 26.8, 1.08, 0.0, 0.236, 0.0, 0.0, 0.065, 0.202, 0.012, 1.79, 0.381, 52.6, 637.0, 96.7),
    "portable float64": Loop(1.77, 0.936, 0.0, 12.7, 0.541, 0.0, 0.0, 0.179, 0.238, 0.0, 0.0, 0.008, 1.73, 0.0, 46.7, 282.0, 13.6),
}
PASSES = Passes(1.24, 1.23, 1.11, 0.075, 0.491, 2.72, 1.54, 1.57, 0.0, 0.532)
# fmt: on


def _longest(*times: float) -> float:
    """A maximum with soft corners: work that could overlap never does so perfectly."""
    return math.fsum(time**4 for time in times) ** 0.25


def _in_vectors(operand: Operand) -> bool:
    return operand.vector * operand.view.dtype.itemsize >= ALIGNMENT


def estimate(
    layout: Layout, loop: Loop, packed: list[Operand], residents: int, stores_vectors: bool
) -> float:
    """Seconds for the whole product. `residents` is how many blocks fit on a processor."""
    card, config, recipe, problem = layout.card, layout.config, layout.recipe, layout.problem
    sweeps = recipe.products if recipe.planes == 1 else 1
    whole, cut = cdiv(layout.whole, card.processors), cdiv(layout.cut * layout.splits, card.processors)
    together = min(residents, whole + cut)
    stages = sweeps * (whole * cdiv(layout.k, config.depth) + cut * (layout.stretch // config.depth))

    rate = card.rate(recipe.primitive, tensor_cores=config.recipe != "native") / 1e6
    multiply = config.rows * config.columns * config.depth * recipe.products / sweeps / rate
    multiply *= loop.multiply * (1 + loop.thin * (64 / config.rows + 64 / config.columns))
    fetch = inputs = singles = 0.0
    for operand, lines in ((layout.a, config.rows), (layout.b, config.columns)):
        slowdown = 1 + loop.outside * (1 - operand.lines / (cdiv(operand.lines, lines) * lines))
        if any(operand is x for x in packed):
            inputs += operand.packed_bytes * (1 - PASSES.cached * (operand.packed_bytes < card.l2 // 2))
        else:
            inputs += operand.nbytes
            slowdown += loop.scalar if not _in_vectors(operand) else loop.straddle * operand.straddles_lines
            singles += (
                0 if _in_vectors(operand) else lines * config.depth / (32 * config.warps * operand.vector)
            )
        fetch += lines * config.depth * operand.plane_type.itemsize * recipe.stored_planes * slowdown
    occupied = layout.items / ((whole + cut) * card.processors)
    fetch *= loop.fetch / 1e6 * (1 + loop.crowd * occupied)
    waits = (
        loop.stage
        + loop.latency / config.stages
        + loop.single * singles
        + loop.serial * multiply * 4 / config.warps
    )
    multiply *= 1 + loop.heat * occupied * min(1, stages * multiply / 100)
    stage = _longest(multiply, fetch, waits / together)

    cells = min(config.rows, layout.m) * min(config.columns, layout.n)
    store = loop.store * problem.c.dtype.real.itemsize if stores_vectors else loop.scatter
    stores = whole * store * (1 + layout.mirrors) + cut * loop.partial * recipe.sums.itemsize
    busy = stages * stage + (whole + cut) * loop.item / together + cells * stores / 1e6
    per_byte = 1e6 / card.bandwidth
    micros = loop.start + _longest(busy, (inputs + problem.c.nbytes) * per_byte * PASSES.memory)

    for operand in packed[: 1 if layout.shares_planes else 2]:
        slowdown = PASSES.pack + (0 if _in_vectors(operand) else PASSES.pack_scalar)
        micros += (operand.nbytes + operand.packed_bytes) * per_byte * slowdown
    micros += (
        PASSES.pack_start * bool(packed) + PASSES.guard * recipe.is_split + PASSES.triples * config.triples
    )
    if layout.cut:
        parts = layout.cut * layout.splits * cells * recipe.sums.itemsize
        micros += PASSES.reduce_start + PASSES.reduce_round * layout.splits / 32 + PASSES.reduce * parts / 1e6
    return micros / 1e6
