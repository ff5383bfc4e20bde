"""The float32 guard, which gives each guard block of C a fallback level, and the tests of a tile predicate.

The packing pass leaves one word of range statistics for each block of an operand: the flags below and two
counts. docs/internals/proofs.md defines the terms, and proves the test.
"""

import triton
import triton.language as tl

from anymul.backends.cuda.common import arguments
from anymul.backends.cuda.common.device.matrices import batch_offset
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.toolchain.builtins import given

GUARD_BLOCK = tl.constexpr(arguments.GUARD_BLOCK)
FP16X3_LEVEL, BF16X6_LEVEL, NATIVE_LEVEL = (
    tl.constexpr(level) for level in (arguments.FP16X3_LEVEL, arguments.BF16X6_LEVEL, arguments.NATIVE_LEVEL)
)

HAS_LOW = tl.constexpr(1)  # some entry needs more than the leading term
HAS_INTEGERS = tl.constexpr(2)  # some row holds only integers, so the result may have to be exact
NEEDS_BF16X6 = tl.constexpr(4)  # the block cannot use FP16x3
EXTREME = tl.constexpr(8)  # some entry is infinite, or is too large for BF16x6
HAS_ONE_HOT = tl.constexpr(16)  # some row may select entries of the other operand, which must come out whole
_FLAG_BITS = tl.constexpr(5)

# A row's surplus is its strong entries less its faint ones. A word holds the least over the rows that are
# not all zero, and the least over those with a faint entry.
_SURPLUS_BITS = tl.constexpr(11)
_SURPLUS_BIAS = tl.constexpr(512)
NO_ROW = tl.constexpr(1024)


@triton.jit
def make_stats(flags, surplus, faint_surplus):
    return flags | (surplus + _SURPLUS_BIAS | (faint_surplus + _SURPLUS_BIAS) << _SURPLUS_BITS) << _FLAG_BITS


@triton.jit
def either(x, y):
    return x | y


@triton.jit
def _read_stats(statistics, place, row, k_blocks):
    """Return the flags and both surpluses of a guard block's rows, for each of these intervals of K."""
    blocks = (
        row // GUARD_BLOCK * (GUARD_BLOCK // statistics.rows)
        + tl.arange(0, GUARD_BLOCK // statistics.rows)[:, None]
    )
    inside = (blocks < statistics.blocks) & (k_blocks < statistics.k_blocks)[None, :]
    words = (
        statistics.words
        + (place * statistics.blocks + blocks).to(tl.int64) * statistics.k_blocks
        + k_blocks[None, :]
    )
    stats = tl.load(words, inside, other=make_stats(0, NO_ROW, NO_ROW))
    surplus = tl.min(stats >> _FLAG_BITS & (1 << _SURPLUS_BITS) - 1, 0) - _SURPLUS_BIAS
    faint_surplus = tl.min(stats >> _FLAG_BITS + _SURPLUS_BITS, 0) - _SURPLUS_BIAS
    return tl.reduce(stats & (1 << _FLAG_BITS) - 1, 0, either), surplus, faint_surplus


@triton.jit
def choose_level(ranges, batch, matrix, row, column):
    """Return the fastest level that meets the contract on the guard block at this row and column."""
    a_place, b_place = (
        batch_offset(matrix, batch, ranges.a.places),
        batch_offset(matrix, batch, ranges.b.places),
    )
    found = tl.zeros((128,), tl.int32)
    for first in range(0, ranges.a.k_blocks, 128):
        k_blocks = first + tl.arange(0, 128)
        a_flags, a_surplus, a_faint = _read_stats(ranges.a, a_place, row, k_blocks)
        b_flags, b_surplus, b_faint = _read_stats(ranges.b, b_place, column, k_blocks)
        width = tl.minimum(ranges.k - k_blocks * ranges.interval, ranges.interval)
        too_faint = (a_faint + b_surplus < width) | (b_faint + a_surplus < width)
        integers = a_flags & b_flags & HAS_INTEGERS != 0
        a_exact, b_exact = integers | (a_flags & HAS_ONE_HOT != 0), integers | (b_flags & HAS_ONE_HOT != 0)
        inexact = a_exact & (b_flags & HAS_LOW != 0) | b_exact & (a_flags & HAS_LOW != 0)
        found |= a_flags | b_flags | tl.where(too_faint | inexact, NEEDS_BF16X6, 0)
    flags = tl.reduce(found, 0, either)
    return tl.where(
        flags & NEEDS_BF16X6 == 0, FP16X3_LEVEL, tl.where(flags & EXTREME == 0, BF16X6_LEVEL, NATIVE_LEVEL)
    )


@triton.jit
def assign_levels(predicate, batch):
    """Record each guard block's level, the levels that have any work, and the rows that need BF16x6."""
    block = tl.program_id(0)
    matrix = block // (predicate.down * predicate.across)
    i, j = block // predicate.across % predicate.down, block % predicate.across
    grid_dependency_wait()
    level = choose_level(predicate.ranges, batch, matrix, i * GUARD_BLOCK, j * GUARD_BLOCK)
    tl.store(predicate.levels + block, level)
    if level != FP16X3_LEVEL:
        tl.store(predicate.busy + level, 1)
    if level == BF16X6_LEVEL:
        tl.store(
            predicate.ranges.a.wanted
            + batch_offset(matrix, batch, predicate.ranges.a.places) * predicate.down
            + i,
            1,
        )
        tl.store(
            predicate.ranges.b.wanted
            + batch_offset(matrix, batch, predicate.ranges.b.places) * predicate.across
            + j,
            1,
        )


@triton.jit
def is_open(predicate):
    """Whether the launch may have any work."""
    if given(predicate) and predicate.levels is not None and predicate.may_be_idle:
        opened = tl.load(predicate.busy + predicate.level) != 0
    else:
        opened = True
    return opened


@triton.jit
def admits(predicate, schedule, matrix, row, column):
    """Whether this launch computes the tile. With no levels on record, it redoes what FP16x3 got wrong."""
    if not given(predicate):
        admitted = True
    elif predicate.levels is None:
        admitted = choose_level(predicate.ranges, schedule.batch, matrix, row, column) != FP16X3_LEVEL
    else:
        block = (matrix * predicate.down + row // GUARD_BLOCK) * predicate.across + column // GUARD_BLOCK
        admitted = tl.load(predicate.levels + block) == predicate.level
    return admitted
