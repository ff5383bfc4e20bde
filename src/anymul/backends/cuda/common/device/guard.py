"""Decides, for each cell of a float32 product, which recipe meets the contract. See docs/accuracy.md.

The splitting pass sums up each block of an operand in a note: one word with these flags and two counts.
"""

import triton
import triton.language as tl

from anymul.backends.cuda.common import arguments
from anymul.backends.cuda.common.device.matrices import batch_offset
from anymul.backends.cuda.common.device.ptx.pdl import await_inputs
from anymul.backends.cuda.toolchain.builtins import given

CELL = tl.constexpr(arguments.GUARD_CELL)
PAIRS, TRIPLES, NATIVE = (
    tl.constexpr(tier) for tier in (arguments.PAIRS, arguments.TRIPLES, arguments.NATIVE)
)

HAS_LOW = tl.constexpr(1)  # some entry needs more than the leading plane
HAS_INTEGERS = tl.constexpr(2)  # some line holds only integers, so the result may have to be exact
UNPAIRED = tl.constexpr(4)  # the block has no usable pair of planes
EXTREME = tl.constexpr(8)  # some entry is not finite, or is too small for three planes

# A line's surplus is its strong entries less its faint ones. A note holds the least over the lines that are
# not all zero, and the least over those with a faint entry.
_SURPLUS_BITS = tl.constexpr(11)
_SURPLUS_BIAS = tl.constexpr(512)
NO_LINE = tl.constexpr(1024)


@triton.jit
def make_note(flags, surplus, faint_surplus):
    return flags | (surplus + _SURPLUS_BIAS) << 4 | (faint_surplus + _SURPLUS_BIAS) << 4 + _SURPLUS_BITS


@triton.jit
def either(x, y):
    return x | y


@triton.jit
def _read_notes(notes, place, line, chunks):
    """For each of these chunks, the flags and both surpluses of the cell's lines."""
    blocks = line // CELL * (CELL // notes.lines) + tl.arange(0, CELL // notes.lines)[:, None]
    inside = (blocks < notes.blocks) & (chunks < notes.chunks)[None, :]
    words = notes.words + (place * notes.blocks + blocks).to(tl.int64) * notes.chunks + chunks[None, :]
    note = tl.load(words, inside, other=make_note(0, NO_LINE, NO_LINE))
    surplus = tl.min(note >> 4 & (1 << _SURPLUS_BITS) - 1, 0) - _SURPLUS_BIAS
    return tl.reduce(note & 15, 0, either), surplus, tl.min(note >> 4 + _SURPLUS_BITS, 0) - _SURPLUS_BIAS


@triton.jit
def verdict(gate, batch, matrix, row, column):
    a_place, b_place = batch_offset(matrix, batch, gate.a.places), batch_offset(matrix, batch, gate.b.places)
    found = tl.zeros((128,), tl.int32)
    for first in range(0, gate.a.chunks, 128):
        chunks = first + tl.arange(0, 128)
        a_flags, a_surplus, a_faint = _read_notes(gate.a, a_place, row, chunks)
        b_flags, b_surplus, b_faint = _read_notes(gate.b, b_place, column, chunks)
        width = tl.minimum(gate.k - chunks * gate.chunk, gate.chunk)
        too_faint = (a_faint + b_surplus < width) | (b_faint + a_surplus < width)
        a_exact, b_exact = a_flags & HAS_INTEGERS != 0, b_flags & HAS_INTEGERS != 0
        inexact = a_exact & (b_flags & HAS_LOW != 0) | b_exact & (a_flags & HAS_LOW != 0)
        found |= a_flags | b_flags | tl.where(too_faint | inexact, UNPAIRED, 0)
    flags = tl.reduce(found, 0, either)
    return tl.where(flags & UNPAIRED == 0, PAIRS, tl.where(flags & EXTREME == 0, TRIPLES, NATIVE))


@triton.jit
def judge(gate, batch):
    """Record each cell's verdict, the tiers that have any work, and the lines that need three planes."""
    cell = tl.program_id(0)
    matrix = cell // (gate.down * gate.across)
    i, j = cell // gate.across % gate.down, cell % gate.across
    await_inputs()
    tier = verdict(gate, batch, matrix, i * CELL, j * CELL)
    tl.store(gate.verdicts + cell, tier)
    if tier != PAIRS:
        tl.store(gate.busy + tier, 1)
    if tier == TRIPLES:
        tl.store(gate.a.wanted + batch_offset(matrix, batch, gate.a.places) * gate.down + i, 1)
        tl.store(gate.b.wanted + batch_offset(matrix, batch, gate.b.places) * gate.across + j, 1)


@triton.jit
def is_open(gate):
    """Whether the launch may have any work."""
    if given(gate) and gate.verdicts is not None and gate.tier != PAIRS:
        opened = tl.load(gate.busy + gate.tier) != 0
    else:
        opened = True
    return opened


@triton.jit
def admits(gate, schedule, matrix, row, column):
    """Whether this launch computes the tile. With no verdicts on record, it redoes what pairs got wrong."""
    if not given(gate):
        admitted = True
    elif gate.verdicts is None:
        admitted = verdict(gate, schedule.batch, matrix, row, column) != PAIRS
    else:
        cell = (matrix * gate.down + row // CELL) * gate.across + column // CELL
        admitted = tl.load(gate.verdicts + cell) == gate.tier
    return admitted
