"""The streaming kernel's cost model. Constants are fitted to timings of an H100."""

from __future__ import annotations

import math
from collections import Counter
from functools import lru_cache

from anymul import dtypes
from anymul.backends.cuda import costs
from anymul.backends.cuda.cards import Card
from anymul.backends.cuda.operands import cdiv
from anymul.backends.cuda.staging import Staging

_LATENCY = 0.9e-6  # of a copy from memory under load


def resident(staging: Staging, card: Card) -> int:
    """How many blocks a processor holds at once."""
    work = staging.work
    sums = work.rows * work.columns * work.parts**2 * work.pair * work.sums.itemsize // 4
    operands = (work.rows + work.columns) * work.parts * work.run * work.primitive.itemsize // 4
    registers = min(255, sums * (1 + (work.period > 0)) + operands + (24 if work.stages == 1 else 64))
    return max(1, min(card.shared // (work.shared + 1024), 2048 // (max(32, registers) * work.warps)))


@lru_cache(1024)
def _cycles(weights: tuple[int, ...], radices: tuple[int, ...], width: int) -> int:
    """How long shared memory takes over one access by the first warp."""
    addresses = [0]
    for weight, radix in zip(reversed(weights), reversed(radices), strict=True):
        addresses = [
            address + digit * weight
            for digit in range(min(radix, cdiv(32, len(addresses))))
            for address in addresses
        ]
    word = max(4, width)
    together = 128 // word
    words = [address // word for address in addresses[:32]]
    groups = (set(words[first : first + together]) for first in range(0, len(words), together))
    return sum(max(Counter(x % together for x in group).values()) for group in groups)


def features(staging: Staging, card: Card) -> dict[str, float]:
    work, config, problem = staging.work, staging.config, staging.problem
    outlet, images = staging.stored[0], (staging.a, staging.b)
    threads = 32 * work.warps
    trips = cdiv(staging.depths, staging.splits)
    passes = cdiv(work.items, threads) * work.warps
    steps = passes * trips * (work.steps + (work.remainder > 0))
    cells = work.rows * work.columns * work.parts**2
    loads = sum(len(image.access.starts) for image in images)
    shuffled = sum(
        len(image.access.ranks) * (8 if image.dtype in dtypes.FP8 else 1)
        for image in images
        if image.dtype.real is not work.primitive
        or (image.dtype.itemsize < 4 and image.access.width < 4)
        or (image.dtype.itemsize < 4 and image.step > staging.step * image.dtype.itemsize)
    )
    if config.tensor_cores:
        multiplies = cdiv(work.rows * work.parts, 2) * work.columns * work.parts
        pipe = multiplies * (4 if work.primitive is dtypes.float64 else 1.6 * 2048 / card.half_rate)
    else:
        multiplies = cells * work.run * (4 if work.primitive is dtypes.int64 else 1)
        rate = {dtypes.float32: card.single_rate, dtypes.float64: min(64, card.double_rate)}.get(
            work.primitive, 64
        )
        pipe = multiplies * 32 / rate
    if config.recipe == "widened":
        pipe = max(pipe, 2 * shuffled)
    copies = trips * sum(cdiv(image.vectors, threads) for image in images) * work.warps
    drains = passes * cdiv(trips, work.period) * cells * work.pair * 5 if work.period else 0
    stores = cdiv(outlet.vectors, threads) * work.warps
    collected = outlet.lanes * outlet.vector * outlet.dtype.itemsize // outlet.width
    epilogue = len(problem.epilogue.steps) if problem.epilogue and staging.splits == 1 else 0
    instructions = (
        steps * (loads + shuffled + multiplies + 3)
        + 18 * copies
        + drains
        + passes * (30 + 40 * trips + cells * work.pair + len(outlet.access.starts))
        + stores
        * (
            8
            + 6 * len(outlet.radices) * (outlet.radices[0] > 1)
            + collected
            + outlet.vector * (outlet.lanes + 3 * epilogue)
        )
        + 80 * work.warps
    )
    banks = (
        steps
        * sum(len(x.access.starts) * _cycles(x.access.weights, work.radices, x.access.width) for x in images)
        + 4 * copies
        + passes
        * len(outlet.access.starts)
        * _cycles(outlet.access.weights, work.radices, outlet.access.width)
        + stores * (collected + 1) * max(1, outlet.width // 4)
    )
    staged = trips * sum(image.vectors for image in images) * 16
    return {
        "instructions": instructions,
        "banks": banks,
        "pipe": steps * pipe,
        "staged": staged,
        "trips": trips,
        "blocks": staging.blocks,
        "resident": resident(staging, card),
        "shared": work.shared,
    }


def seconds(staging: Staging, card: Card) -> float:
    f, work = features(staging, card), staging.work
    each = cdiv(staging.blocks, card.processors)
    memory = staging.problem.nbytes / (card.bandwidth * costs.MEMORY_SHARE)
    busy = (
        each * max(f["instructions"] / 3.4, f["banks"] * 1.1, f["pipe"] * 1.1, f["staged"] / 32) / card.clock
    )
    alone = (
        _LATENCY * (1 + (f["trips"] - 1) / max(1, work.stages - 1))
        + 2 * f["instructions"] / work.warps / card.clock
    )
    waiting = math.ceil(each / f["resident"]) * alone
    total = 1.5e-6 + (memory**4 + busy**4 + waiting**4) ** 0.25
    if staging.splits > 1:
        total += 1.5 * costs.LAUNCH + staging.partials.nbytes / card.bandwidth
    return total
