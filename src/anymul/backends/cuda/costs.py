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
    stage: float  # us of waiting in each stage
    latency: float  # us that the stages in flight share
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
LOOPS = {
    "hopper": Loop(1.5, 0.799, 0.0, 11.9, 0.0, 0.67, 0.0, 0.764, 0.711, 0.0, 34.0, 192.0, 9.18),
    "hopper pairs": Loop(0.852, 0.898, 0.0, 14.0, 0.0, 0.051, 0.0, 0.282, 1.7, 0.088, 62.3, 296.0, 24.2),
    "hopper inline": Loop(2.07, 0.815, 1.11, 18.5, 0.0, 1.38, 0.153, 0.0, 0.984, 0.067, 26.9, 218.0, 60.5),
    "hopper float64": Loop(1.94, 0.744, 0.291, 3.75, 0.0, 1.29, 0.0, 0.136, 0.137, 0.0, 22.8, 337.0, 2.71),
    "portable": Loop(1.44, 0.168, 1.09, 12.7, 3.94, 0.576, 0.237, 0.0, 1.79, 0.0, 55.2, 161.0, 24.6),
    "portable float32": Loop(1.01, 1.34, 0.0, 27.7, 1.22, 0.0, 0.067, 0.207, 1.72, 0.292, 53.8, 708.0, 100.0),
    "portable float64": Loop(1.67, 1.01, 0.0, 13.7, 0.776, 0.0, 0.0, 0.0, 1.89, 0.007, 42.1, 276.0, 16.0),
}
PASSES = Passes(1.25, 1.36, 1.09, 0.09, 0.423, 2.69, 0.877, 1.51, 0.218, 0.522)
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
    fetch = inputs = 0.0
    for operand, lines in ((layout.a, config.rows), (layout.b, config.columns)):
        is_packed = any(operand is x for x in packed)
        slowdown = 1 + loop.outside * max(0, 1 - operand.lines / lines)
        slowdown += 0 if is_packed or _in_vectors(operand) else loop.scalar
        fetch += lines * config.depth * operand.plane_type.itemsize * recipe.stored_planes * slowdown
        cached = PASSES.cached if problem.nbytes < card.l2 else 0
        inputs += operand.packed_bytes * (1 - cached) if is_packed else operand.nbytes
    waits = loop.stage + loop.latency / config.stages + loop.serial * multiply * 4 / config.warps
    stage = _longest(multiply, fetch * loop.fetch / 1e6, waits / together)

    cells = min(config.rows, layout.m) * min(config.columns, layout.n)
    store = loop.store * problem.c.dtype.real.itemsize if stores_vectors else loop.scatter
    stores = whole * store * (1 + layout.mirrors) + cut * loop.partial * recipe.sums.itemsize
    busy = stages * stage + (whole + cut) * loop.item / together + cells * stores / 1e6
    per_byte = 1e6 / card.bandwidth
    micros = loop.start + _longest(busy, (inputs + problem.c.nbytes) * per_byte * PASSES.memory)

    for operand in packed[: 1 if layout.symmetric else 2]:
        slowdown = PASSES.pack + (0 if _in_vectors(operand) else PASSES.pack_scalar)
        micros += (operand.nbytes + operand.packed_bytes) * per_byte * slowdown
    micros += (
        PASSES.pack_start * bool(packed) + PASSES.guard * recipe.is_split + PASSES.triples * config.triples
    )
    if layout.cut:
        parts = layout.cut * layout.splits * cells * recipe.sums.itemsize
        micros += PASSES.reduce_start + PASSES.reduce_round * layout.splits / 32 + PASSES.reduce * parts / 1e6
    return micros / 1e6
