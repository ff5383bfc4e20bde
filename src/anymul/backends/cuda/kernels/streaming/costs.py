"""The streaming kernel's cost model."""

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

_REGISTER_FILE, _MOST_REGISTERS = 65536, 255
_LEAST_REGISTERS = 32  # with fewer, the limit of 2,048 threads on an SM binds
_SYSTEM_SHARED_BYTES = 1024  # that the driver reserves for each block
_BASE_REGISTERS, _PIPELINE_REGISTERS = 24, 32  # of a thread, beside its operands and accumulators
_INTEGER_RATE = _FP64_RATE = 64  # multiply-adds a cycle on an SM's CUDA cores, at most
_FP8_INSTRUCTIONS = 8  # to convert one element


class StreamingCosts(NamedTuple):
    """The fitted constants. Their names end in their units, as in `common.costs`."""

    start_us: float
    memory_factor: float  # on what the data sheet's bandwidth allows
    issue_cycles: float  # for each instruction of a warp
    bank_factor: float  # on the cycles of shared memory
    multiply_factor: float  # on what the multiply unit's peak allows
    latency_us: float  # which the later stages in flight share
    reduce_us: float  # for split-K's second launch
    reduce_ps_per_byte: float = 0
    seek_bytes: float = 0  # that each separate run of an operand costs beyond its own
    contention_extra: float = 0  # on memory's time, for each long-lived block past two on an SM
    copy_cycles: float = 0  # for each vector
    serial_cycles: float = 0  # for each instruction of a warp that runs alone
    last_stage_ps_per_byte: float = 0  # which nothing overlaps
    # What a warp issues beside its loads, multiplies and stores:
    start_instructions: float = 0
    copy_instructions: float = 0  # for each vector
    loop_instructions: float = 0  # for each pass over the tile, and each vector that is stored
    index_instructions: float = 0  # for each axis of a vector that is stored
    epilogue_instructions: float = 0  # for each element and step


COSTS = StreamingCosts(
    start_us=1.16,
    memory_factor=1.07,
    seek_bytes=11.2,
    contention_extra=0.0226,
    issue_cycles=0.234,
    bank_factor=1.02,
    multiply_factor=1.27,
    copy_cycles=0.458,
    latency_us=0.63,
    serial_cycles=0.751,
    last_stage_ps_per_byte=42.9,
    reduce_us=1.1,
    reduce_ps_per_byte=1.32,
    start_instructions=65.1,
    copy_instructions=36.8,
    loop_instructions=6.75,
    index_instructions=5.66,
    epilogue_instructions=3,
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

    waste = COSTS.seek_bytes * sum(_seeks(layout, side) for side in (0, 1))
    moved = layout.problem.nbytes + waste * load.trips * layout.blocks
    memory = moved * COSTS.memory_factor * 1e6 / card.bandwidth
    memory *= 1 + COSTS.contention_extra * max(0, min(each, occupancy) - 2) * (loop.stages > 1)
    busy = longest(
        COSTS.issue_cycles * load.instructions,
        COSTS.bank_factor * load.banks,
        COSTS.multiply_factor * load.multiplies,
        COSTS.copy_cycles * load.vectors,
    )
    alone = COSTS.latency_us * (load.trips - 1) / max(1, loop.stages - 1)
    alone += COSTS.serial_cycles * load.instructions / loop.warps * per_cycle
    micros = COSTS.start_us + COSTS.last_stage_ps_per_byte * loop.stage_bytes / 1e6
    micros += longest(memory, each * busy * per_cycle, ceil_div(each, occupancy) * alone)
    if layout.splits > 1:
        micros += COSTS.reduce_us + COSTS.reduce_ps_per_byte * layout.partials.nbytes / 1e6
    return micros / 1e6


def _occupancy(loop: LoopSizes, card: Card) -> int:
    """Return how many blocks an SM holds at once."""
    acc = loop.rows * loop.columns * loop.parts**2 * loop.pair * loop.accumulator.itemsize // 4
    operands = (loop.rows + loop.columns) * loop.parts * loop.run * loop.primitive.itemsize // 4
    others = _BASE_REGISTERS + _PIPELINE_REGISTERS * (loop.stages > 1)
    registers = min(_MOST_REGISTERS, acc * (1 + (loop.period > 0)) + operands + others)
    by_registers = _REGISTER_FILE // (max(_LEAST_REGISTERS, registers) * 32 * loop.warps)
    return max(1, min(card.shared // (loop.shared + _SYSTEM_SHARED_BYTES), by_registers))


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
    stores = ceil_div(store_layout.vectors, threads) * loop.warps
    collected = store_layout.lanes * store_layout.vector * store_layout.dtype.itemsize // store_layout.width
    epilogue = COSTS.epilogue_instructions * len(stored.epilogue.steps) if stored.epilogue else 0
    indexing = COSTS.index_instructions * sum(radix > 1 for radix in store_layout.radices)
    instructions = (
        COSTS.start_instructions * loop.warps
        + COSTS.copy_instructions * copies
        + steps * (sum(len(smem.access.starts) for smem in smems) + conversions + multiplies)
        + passes * (acc + len(store_layout.deposit.access.starts))
        + stores * (indexing + collected + store_layout.vector * (store_layout.lanes + epilogue))
        + COSTS.loop_instructions * (passes + stores)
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
        return _FP8_INSTRUCTIONS * elements
    in_words = smem.access.width >= 4 and smem.step == layout.step * dtype.itemsize
    return 0 if dtype is layout.recipe.primitive and (dtype.itemsize >= 4 or in_words) else elements


def _multiplies(loop: LoopSizes, card: Card) -> tuple[int, float]:
    """Return a warp's multiply instructions in one step, and the cycles for which they hold the unit."""
    count = ceil_div(loop.rows * loop.parts, loop.pair) * loop.columns * loop.parts
    if loop.pair == 2:
        return count, count * 16 * 8 * 4 * loop.run * card.clock / card.rate(loop.primitive)
    count *= loop.run * (4 if loop.primitive is dtypes.int64 else 1)
    rates = {dtypes.float32: card.single_rate, dtypes.float64: min(_FP64_RATE, card.double_rate)}
    return count, count * 32 / rates.get(loop.primitive, _INTEGER_RATE)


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
