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
    "hopper": Loop(2.2, 1.25, 0.05, 12.0, 0.0, 1.0, 0.05, 0.9, 1.1, 0.3, 10.0, 70.0, 15.0),
    "hopper pairs": Loop(2.2, 1.3, 0.05, 12.0, 0.0, 1.0, 0.1, 0.9, 1.3, 0.3, 10.0, 70.0, 15.0),
    "hopper inline": Loop(2.2, 1.3, 0.2, 12.0, 0.0, 1.0, 0.4, 0.9, 1.5, 0.3, 10.0, 70.0, 15.0),
    "hopper float64": Loop(2.2, 0.9, 0.04, 12.0, 0.0, 1.0, 0.1, 0.9, 1.4, 0.3, 10.0, 70.0, 15.0),
    "portable": Loop(2.2, 1.6, 0.1, 18.0, 3.0, 0.0, 0.1, 0.5, 1.5, 0.3, 15.0, 50.0, 15.0),
    "portable float32": Loop(2.2, 1.2, 0.05, 18.0, 0.5, 0.0, 0.1, 0.5, 1.5, 0.3, 15.0, 50.0, 15.0),
    "portable float64": Loop(2.2, 1.0, 0.05, 18.0, 0.5, 0.0, 0.1, 0.5, 1.3, 0.3, 15.0, 50.0, 15.0),
}
PASSES = Passes(1.12, 2.5, 1.1, 0.1, 0.5, 1.5, 3.0, 2.0, 0.7, 0.3)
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
