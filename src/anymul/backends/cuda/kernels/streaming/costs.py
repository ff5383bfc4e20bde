"""The streaming kernel's cost model. Its constants are a least-squares fit to timings of an H100."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common.costs import longest
from anymul.backends.cuda.kernels.streaming.arguments import LINE, VECTOR, Access, Image, Work
from anymul.backends.cuda.kernels.streaming.layout import Staging
from anymul.backends.cuda.runtime.cards import Card
from anymul.core import dtypes


class Rates(NamedTuple):
    start: float  # us for the launch
    memory: float  # times what the data sheet's bandwidth allows
    seek: float  # bytes that each separate run of an operand costs beyond its own
    crowd: float  # more of the memory's time for each long-lived block past two on a processor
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


RATES = Rates(
    1.02, 1.08, 9.79, 0.014, 0.045, 0.294, 1.04, 0.858, 0.394, 0.05, 0.752, 0.604, 0.519, 1.22, 1.01
)


class Load(NamedTuple):
    """What one block asks of its processor, summed over its warps."""

    instructions: float
    banks: float  # cycles of shared memory
    multiplies: float  # cycles of the multiply unit
    vectors: int  # that it copies
    trips: int


def seconds(staging: Staging, card: Card) -> float:
    work, load, residents = staging.work, _load(staging, card), _residents(staging.work, card)
    each, per_cycle = ceil_div(staging.blocks, card.processors), 1e6 / card.clock

    waste = RATES.seek * sum(_seeks(staging, side) for side in (0, 1))
    waste += RATES.reread * VECTOR * sum(x.vectors for x in (staging.a, staging.b) if x.reused)
    moved = staging.problem.nbytes + waste * load.trips * staging.blocks
    memory = moved * RATES.memory * 1e6 / card.bandwidth
    memory *= 1 + RATES.crowd * max(0, min(each, residents) - 2) * (work.stages > 1)
    busy = longest(
        RATES.issue * load.instructions,
        RATES.bank * load.banks,
        RATES.multiply * load.multiplies,
        RATES.copy * load.vectors,
    )
    alone = RATES.first + RATES.latency * (load.trips - 1) / max(1, work.stages - 1)
    alone += RATES.serial * load.instructions / work.warps * per_cycle
    micros = RATES.start + RATES.tail * work.stage_bytes / 1e4
    micros += longest(memory, each * busy * per_cycle, ceil_div(each, residents) * alone)
    if staging.splits > 1:
        micros += RATES.reduce_start + RATES.reduce * staging.partials.nbytes / 1e6
    return micros / 1e6


def _residents(work: Work, card: Card) -> int:
    """How many blocks a processor holds at once."""
    sums = work.rows * work.columns * work.parts**2 * work.pair * work.sums.itemsize // 4
    operands = (work.rows + work.columns) * work.parts * work.run * work.primitive.itemsize // 4
    registers = min(255, sums * (1 + (work.period > 0)) + operands + (24 if work.stages == 1 else 56))
    return max(1, min(card.shared // (work.shared + 1024), 2048 // (max(32, registers) * work.warps)))


def _seeks(staging: Staging, side: int) -> int:
    """The separate stretches of main memory in a stage of an operand."""
    image = (staging.a, staging.b)[side]
    if image.reused or not image.vectors:
        return 0
    strides, runs = staging.strides(side), image.vectors // image.radices[-1]
    span = (staging.extents[image.run_axis] - 1) * image.run_stride + image.run_item
    for axis in reversed(image.axes):
        if abs(strides[axis]) > span + 2 * VECTOR:
            break
        runs, span = runs // staging.extents[axis], abs(strides[axis]) * staging.extents[axis]
    return runs


def _load(staging: Staging, card: Card) -> Load:
    work, (outlet, stored), images = staging.work, staging.stored, (staging.a, staging.b)
    threads, trips = 32 * work.warps, ceil_div(staging.depths, staging.splits)
    passes = ceil_div(work.items, threads) * work.warps
    steps = passes * trips * (work.steps + (work.remainder > 0))
    sums = work.rows * work.columns * work.parts**2 * work.pair
    conversions = sum(_conversions(image, staging) for image in images)
    multiplies, cycles = _multiplies(work, card)
    if staging.config.recipe == "widened":
        cycles = max(cycles, 2 * conversions)

    copies = trips * work.warps * sum(ceil_div(image.vectors, threads) for image in images)
    drains = passes * ceil_div(trips, work.period) if work.period else 0
    stores = ceil_div(outlet.vectors, threads) * work.warps
    collected = outlet.lanes * outlet.vector * outlet.dtype.itemsize // outlet.width
    epilogue = len(stored.epilogue.steps) if stored.epilogue else 0
    indexing = 6 * sum(radix > 1 for radix in outlet.radices)
    instructions = (
        80 * work.warps
        + 18 * copies
        + steps * (sum(len(image.access.starts) for image in images) + conversions + multiplies)
        + 5 * drains * sums
        + passes * (8 + 40 * (trips - 1) + sums + len(outlet.deposit.access.starts))
        + stores * (8 + indexing + collected + outlet.vector * (outlet.lanes + 3 * epilogue))
    )
    banks = (
        4 * copies
        + steps * sum(_bank_cycles(image.access, work.radices) for image in images)
        + passes * _bank_cycles(outlet.deposit.access, work.radices)
        + stores * (collected + 1) * max(1, outlet.width // 4)
    )
    return Load(instructions, banks, steps * cycles, trips * sum(image.vectors for image in images), trips)


def _conversions(image: Image, staging: Staging) -> int:
    """The instructions that turn one step's elements into what the multiply unit takes."""
    dtype, elements = image.dtype.real, len(image.access.ranks)
    if dtype in dtypes.FP8:
        return 8 * elements
    in_words = image.access.width >= 4 and image.step == staging.step * dtype.itemsize
    return 0 if dtype is staging.recipe.primitive and (dtype.itemsize >= 4 or in_words) else elements


def _multiplies(work: Work, card: Card) -> tuple[int, float]:
    """A warp's instructions in one step, and the cycles for which they hold the multiply unit."""
    count = ceil_div(work.rows * work.parts, work.pair) * work.columns * work.parts
    if work.pair == 2:
        return count, count * 16 * 8 * 4 * work.run * card.clock / card.rate(work.primitive)
    count *= work.run * (4 if work.primitive is dtypes.int64 else 1)
    rates = {dtypes.float32: card.single_rate, dtypes.float64: min(64, card.double_rate)}
    return count, count * 32 / rates.get(work.primitive, 64)


@lru_cache(1024)
def _bank_cycles(access: Access, radices: tuple[int, ...]) -> int:
    """How long shared memory takes over the first warp's accesses."""
    addresses = [0]
    for weight, radix in zip(reversed(access.weights), reversed(radices), strict=True):
        digits = range(min(radix, ceil_div(32, len(addresses))))
        addresses = [address + digit * weight for digit in digits for address in addresses]
    word = max(4, access.width)
    together, words = LINE // word, [address // word for address in addresses[:32]]
    served = (set(words[first : first + together]) for first in range(0, len(words), together))
    return len(access.starts) * sum(max(Counter(x % together for x in group).values()) for group in served)
