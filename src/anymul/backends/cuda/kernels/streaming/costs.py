"""The streaming kernel's cost model. Its constants are a least-squares fit to timings of an H100."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common.costs import longest
from anymul.backends.cuda.kernels.streaming.arguments import LINE, VECTOR, Access, LoopSizes, SharedLayout
from anymul.backends.cuda.kernels.streaming.layout import TileLayout
from anymul.backends.cuda.runtime.cards import Card
from anymul.core import dtypes


class StreamingCosts(NamedTuple):
    start: float  # us for the launch
    memory: float  # times what the data sheet's bandwidth allows
    seek: float  # bytes that each separate run of an operand costs beyond its own
    crowd: float  # more of the memory's time for each long-lived block past two on an SM
    reread: float  # the share of their bytes that copies of a reused operand cost
    issue: float  # cycles for each instruction of a warp
    bank: float  # cycles for each of shared memory's
    multiply: float  # times what the multiply unit's peak allows
    copy: float  # cycles for each vector that is copied
    first: float  # us until a block's first stage arrives
    latency: float  # us that the later stages in flight share
    serial: float  # cycles for each instruction of a warp that runs alone
    tail: float  # us for each 10 KB in the last stage, which nothing overlaps
    reduce_start: float  # us
    reduce: float  # ps a byte


COSTS = StreamingCosts(
    start=1.02,
    memory=1.08,
    seek=9.79,
    crowd=0.014,
    reread=0.045,
    issue=0.294,
    bank=1.04,
    multiply=0.858,
    copy=0.394,
    first=0.05,
    latency=0.752,
    serial=0.604,
    tail=0.519,
    reduce_start=1.22,
    reduce=1.01,
)


class BlockLoad(NamedTuple):
    """What one block asks of its SM, summed over its warps."""

    instructions: float
    banks: float  # cycles of shared memory
    multiplies: float  # cycles of the multiply unit
    vectors: int  # that it copies
    trips: int


def seconds(layout: TileLayout, card: Card) -> float:
    loop, load, occupancy = layout.loop, _load(layout, card), _occupancy(layout.loop, card)
    each, per_cycle = ceil_div(layout.blocks, card.sms), 1e6 / card.clock

    waste = COSTS.seek * sum(_seeks(layout, side) for side in (0, 1))
    waste += COSTS.reread * VECTOR * sum(x.vectors for x in (layout.a, layout.b) if x.reused)
    moved = layout.problem.nbytes + waste * load.trips * layout.blocks
    memory = moved * COSTS.memory * 1e6 / card.bandwidth
    memory *= 1 + COSTS.crowd * max(0, min(each, occupancy) - 2) * (loop.stages > 1)
    busy = longest(
        COSTS.issue * load.instructions,
        COSTS.bank * load.banks,
        COSTS.multiply * load.multiplies,
        COSTS.copy * load.vectors,
    )
    alone = COSTS.first + COSTS.latency * (load.trips - 1) / max(1, loop.stages - 1)
    alone += COSTS.serial * load.instructions / loop.warps * per_cycle
    micros = COSTS.start + COSTS.tail * loop.stage_bytes / 1e4
    micros += longest(memory, each * busy * per_cycle, ceil_div(each, occupancy) * alone)
    if layout.splits > 1:
        micros += COSTS.reduce_start + COSTS.reduce * layout.partials.nbytes / 1e6
    return micros / 1e6


def _occupancy(loop: LoopSizes, card: Card) -> int:
    """Return how many blocks an SM holds at once."""
    acc = loop.rows * loop.columns * loop.parts**2 * loop.pair * loop.accumulator.itemsize // 4
    operands = (loop.rows + loop.columns) * loop.parts * loop.run * loop.primitive.itemsize // 4
    registers = min(255, acc * (1 + (loop.period > 0)) + operands + (24 if loop.stages == 1 else 56))
    return max(1, min(card.shared // (loop.shared + 1024), 2048 // (max(32, registers) * loop.warps)))


def _seeks(layout: TileLayout, side: int) -> int:
    """Return the number of separate ranges of main memory in a stage of an operand."""
    smem = (layout.a, layout.b)[side]
    if smem.reused or not smem.vectors:
        return 0
    strides, runs = layout.strides(side), smem.vectors // smem.radices[-1]
    span = (layout.extents[smem.run_axis] - 1) * smem.run_stride + smem.run_item
    for axis in reversed(smem.axes):
        if abs(strides[axis]) > span + 2 * VECTOR:
            break
        runs, span = runs // layout.extents[axis], abs(strides[axis]) * layout.extents[axis]
    return runs


def _load(layout: TileLayout, card: Card) -> BlockLoad:
    loop, (store_layout, stored), smems = layout.loop, layout.stored, (layout.a, layout.b)
    threads, trips = 32 * loop.warps, ceil_div(layout.depths, layout.splits)
    passes = ceil_div(loop.items, threads) * loop.warps
    steps = passes * trips * (loop.steps + (loop.remainder > 0))
    acc = loop.rows * loop.columns * loop.parts**2 * loop.pair
    conversions = sum(_conversions(smem, layout) for smem in smems)
    multiplies, cycles = _multiplies(loop, card)
    if layout.config.recipe == "widened":
        cycles = max(cycles, 2 * conversions)

    copies = trips * loop.warps * sum(ceil_div(smem.vectors, threads) for smem in smems)
    promotions = passes * ceil_div(trips, loop.period) if loop.period else 0
    stores = ceil_div(store_layout.vectors, threads) * loop.warps
    collected = store_layout.lanes * store_layout.vector * store_layout.dtype.itemsize // store_layout.width
    epilogue = len(stored.epilogue.steps) if stored.epilogue else 0
    indexing = 6 * sum(radix > 1 for radix in store_layout.radices)
    instructions = (
        80 * loop.warps
        + 18 * copies
        + steps * (sum(len(smem.access.starts) for smem in smems) + conversions + multiplies)
        + 5 * promotions * acc
        + passes * (8 + 40 * (trips - 1) + acc + len(store_layout.deposit.access.starts))
        + stores * (8 + indexing + collected + store_layout.vector * (store_layout.lanes + 3 * epilogue))
    )
    banks = (
        4 * copies
        + steps * sum(_bank_cycles(smem.access, loop.radices) for smem in smems)
        + passes * _bank_cycles(store_layout.deposit.access, loop.radices)
        + stores * (collected + 1) * max(1, store_layout.width // 4)
    )
    return BlockLoad(instructions, banks, steps * cycles, trips * sum(smem.vectors for smem in smems), trips)


def _conversions(smem: SharedLayout, layout: TileLayout) -> int:
    """Return the instructions that turn one step's elements into what the multiply unit takes."""
    dtype, elements = smem.dtype.real, len(smem.access.ranks)
    if dtype in dtypes.FP8:
        return 8 * elements
    in_words = smem.access.width >= 4 and smem.step == layout.step * dtype.itemsize
    return 0 if dtype is layout.recipe.primitive and (dtype.itemsize >= 4 or in_words) else elements


def _multiplies(loop: LoopSizes, card: Card) -> tuple[int, float]:
    """Return a warp's multiply instructions in one step, and the cycles for which they hold the unit."""
    count = ceil_div(loop.rows * loop.parts, loop.pair) * loop.columns * loop.parts
    if loop.pair == 2:
        return count, count * 16 * 8 * 4 * loop.run * card.clock / card.rate(loop.primitive)
    count *= loop.run * (4 if loop.primitive is dtypes.int64 else 1)
    rates = {dtypes.float32: card.single_rate, dtypes.float64: min(64, card.double_rate)}
    return count, count * 32 / rates.get(loop.primitive, 64)


@lru_cache(1024)
def _bank_cycles(access: Access, radices: tuple[int, ...]) -> int:
    """Return the cycles that shared memory takes over the first warp's accesses."""
    addresses = [0]
    for weight, radix in zip(reversed(access.weights), reversed(radices), strict=True):
        digits = range(min(radix, ceil_div(32, len(addresses))))
        addresses = [address + digit * weight for digit in digits for address in addresses]
    word = max(4, access.width)
    together, words = LINE // word, [address // word for address in addresses[:32]]
    served = (set(words[first : first + together]) for first in range(0, len(words), together))
    return len(access.starts) * sum(max(Counter(x % together for x in group).values()) for group in served)
