"""The cost model of the tiled kernels. Its constants are a least-squares fit to timings of an H100."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from anymul.backends.cuda.operands import Operand, cdiv
from anymul.backends.cuda.tiled import Layout
from anymul.problem import ALIGNMENT, View

LAUNCH = 1.5e-6  # what one more launch adds, in a queue of them
MEMORY_SHARE = 0.88  # of the data sheet's bandwidth that a streaming kernel gets

Stores = Literal["vectors", "sectors", "cells"]  # the ways in which C is stored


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
    epilogue: float = 3.6  # ps for each cell and step
    cluster: float = 0.2  # us for the blocks of a cluster to meet
    rim: float = 0.08  # more time for arithmetic in a tile with a rim, scaled to a width of 128
    ragged: float = 0.0  # more of `store` if rows of C start in the middle of sectors
    alone: float = 2.0  # times as long to finish a tile, for a warpgroup that takes turns
    sectors: float = 30.0  # ps for each byte of a tile that leaves by `programs.sectors`
    seam: float = 5.0  # ns for each row of one that shares a word or a sector with the next tile
    woven: float = 0.06  # us for each number of a complex operand that a thread loads and interleaves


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
# ruff: noqa: E501
LOOPS = {
    "hopper": Loop(1.74, 0.925, 0.0, 2.74, 0.0, 1.93, 0.573, 3.19, 0.195, 0.115, 0.424, 0.005, 0.0, 0.0, 24.4, 158.0, 0.658, 0.0, 3.64, 0.75, 0.086, 0.575, 2.47),
    "hopper pairs": Loop(1.44, 1.09, 0.0, 2.36, 0.0, 0.801, 0.3, 4.89, 0.046, 0.0, 1.06, 0.005, 0.405, 0.269, 55.9, 316.0, 0.103, 2.26),
    "hopper inline": Loop(2.21, 1.12, 0.766, 1.39, 22.2, 1.72, 0.0, 0.275, 0.0, 0.254, 0.18, 0.002, 0.867, 0.0, 25.8, 201.0, 0.0, 27.2),
    "hopper float64": Loop(1.65, 0.903, 0.0, 10.9, 0.395, 0.337, 0.3, 0.612, 0.0, 0.073, 0.0, 0.007, 1.26, 0.0, 24.0, 587.0, 0.0, 0.0),
    "unaligned": Loop(1.72, 0.85, 0.078, 12, 0.0, 0, 0.0, 0.5, 0.033, 0.2, 0.58, 0.0, 0.5, 1.0, 26.3, 167.0, 0.534, 10.0),
    "unaligned inline": Loop(1.72, 1.1, 0.1, 12, 0.0, 0, 0.0, 0.5, 0.033, 0.2, 0.58, 0.0, 0.5, 1.0, 26.3, 167.0, 0.534, 10.0),
    "portable": Loop(1.46, 0.85, 0.0, 7.42, 2.69, 0.733, 0.212, 0.757, 0.005, 0.168, 0.0, 0.01, 1.36, 0.0, 52.7, 185.0, 0.3, 18.4),
    "portable float32": Loop(1.19, 0.85, 0.0, 30.6, 3.22, 0.079, 1.09, 0.0, 0.0, 0.032, 0.122, 0.021, 3.9, 0.135, 104.0, 1090.0, 0.3, 212.0),
    "portable float64": Loop(1.7, 1.04, 0.0, 10.8, 0.872, 0.0, 0.027, 0.23, 0.0, 0.0, 0.392, 0.007, 1.39, 0.0, 38.8, 226.0, 0.3, 5.74),
    "portable widened": Loop(1.34, 1.03, 0.0, 9.47, 0.939, 0.003, 0.0, 0.118, 0.0, 0.0, 0.601, 0.008, 1.32, 0.0, 40.3, 229.0, 0.3, 8.49),
    "portable pairs": Loop(1.47, 0.85, 0.0, 8.9, 3.82, 0.593, 0.179, 1.01, 0.0, 0.401, 0.001, 0.01, 0.454, 0.025, 90.6, 423.0, 0.3, 19.0),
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
    main = longest(_busy(layout, loop, usage), _traffic(layout, usage))
    start = loop.start + loop.cluster * (layout.config.cluster > 1)
    return (start + main + _other_launches(layout, usage)) / 1e6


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
    if config.rim and not config.turns:
        multiply *= 1 + loop.rim * (128 / config.columns) ** 2
    waits = loop.stage + loop.latency / config.stages + loop.serial * multiply * 4 / config.warps
    multiply *= 1 + loop.heat * occupied * min(1, stages * multiply / 100)
    fetch = woven = 0.0
    sides = (
        (layout.a, usage.copied_rows, config.cluster_columns),
        (layout.b, config.columns, config.cluster_rows),
    )
    for operand, lines, sharers in sides:
        grain = lines * config.cluster // sharers
        slowdown = 1 + loop.outside * (1 - operand.lines / (cdiv(operand.lines, grain) * grain))
        is_in_place = not any(operand is x for x in usage.packed)
        if is_in_place and operand.read_as.is_complex:
            woven += loop.woven * lines * config.depth / (32 * config.warps)
        elif is_in_place and _in_vectors(operand):
            slowdown += loop.straddle * operand.straddling
        elif is_in_place:
            slowdown += loop.scalar
            waits += loop.single * lines * config.depth / (32 * config.warps * operand.vector)
        slowdown *= 1 + loop.crowd * occupied / sharers
        fetch += lines * config.depth * operand.plane_type.itemsize * recipe.stored_planes * slowdown
    stage = longest(multiply, fetch * loop.fetch / 1e6, waits / together) + woven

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
        seams = 0 if layout.config.overlap else is_ragged(c) + (c.row_stride * c.dtype.itemsize % 4 > 0)
        store = loop.sectors * c.dtype.real.itemsize + 1000 * loop.seam * seams / min(
            layout.config.columns, layout.n
        )
    else:
        store = loop.scatter * (1 + loop.turned * (not c.row_major))
    stores = whole * store * (1 + layout.mirrors) + cut * loop.partial * layout.recipe.sums.itemsize
    epilogues = (whole + cut / layout.splits) * loop.epilogue * len(program.steps if program else ())
    return _cells(layout) * (stores + epilogues) / 1e6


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
    micros += PASSES.pack_wait * (not all(map(_in_vectors, usage.packed)))
    micros += PASSES.guard * layout.recipe.is_split + PASSES.triples * layout.config.triples
    for operand in usage.packed[: 1 if layout.shares_planes else 2]:
        slowdown = PASSES.pack + (0 if _in_vectors(operand) else PASSES.pack_scalar)
        micros += (operand.nbytes + operand.packed_bytes) * 1e6 / layout.card.bandwidth * slowdown
    if layout.cut:
        parts = layout.cut * layout.splits * _cells(layout) * layout.recipe.sums.itemsize
        micros += PASSES.reduce_start + PASSES.reduce_round * layout.splits / 32 + PASSES.reduce * parts / 1e6
    return micros
