"""The parts of the cost model that the tiled kernels share. Constants are fitted to timings of an H100."""

from __future__ import annotations

from anymul.backends.cuda.operands import Operand
from anymul.backends.cuda.tiled import Layout

LAUNCH = 1.5e-6  # what one more launch adds, in a queue of them
MEMORY_SHARE = 0.88  # of the data sheet's bandwidth that a streaming kernel gets


def around_main_loop(layout: Layout, packed: list[Operand]) -> float:
    """The seconds that every launch but the main loop takes."""
    bandwidth, config, recipe = layout.card.bandwidth * MEMORY_SHARE, layout.config, layout.recipe
    seconds = 0.0
    if packed:
        moved = sum(x.view.nbytes + x.packed_bytes for x in packed[: 1 if layout.symmetric else 2])
        seconds += 2 * LAUNCH + moved / bandwidth
    seconds += LAUNCH * ((recipe.orders > 1) + recipe.scaled + 3 * config.triples)
    if layout.cut:
        cells = layout.cut * min(config.rows, layout.m) * min(config.columns, layout.n)
        seconds += 1.5 * LAUNCH + cells * layout.splits * recipe.sums.itemsize / bandwidth
    return seconds


def memory_floor(layout: Layout, packed: list[Operand]) -> float:
    """The seconds that the main loop's traffic with memory takes."""
    inputs = sum(x.packed_bytes if x in packed else x.view.nbytes for x in (layout.a, layout.b))
    return (inputs + layout.problem.c.nbytes) / (layout.card.bandwidth * MEMORY_SHARE)
