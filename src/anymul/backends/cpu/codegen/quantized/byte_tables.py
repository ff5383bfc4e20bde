"""Looks 4-bit codes up in a table of 16 floats on AVX2, whose only quick permutation is one of bytes.

    table ---> a plane for each byte of a float, in both halves of a register
    codes ---> vpshufb on each plane ---> interleave the bytes ---> 32 floats

Interleaving works within each half of a register, so the codes are first put in the order that it undoes.
"""

from __future__ import annotations

from collections.abc import Iterable

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.ir import Value, constant
from anymul.backends.cpu.codegen.memory import Pointer
from anymul.core.dtypes import float32, uint8, uint16, uint32, uint64

# The code of each entry that `planes` is given.
ORDER = (
    0,
    1,
    2,
    3,
    8,
    9,
    10,
    11,
    4,
    5,
    6,
    7,
    12,
    13,
    14,
    15,
)


def planes(table: Value, is_bfloat16: bool) -> list[Value]:
    """Return the planes, the lowest byte's first. Floats that are bfloat16 values have only the upper two."""
    by_bytes = _bytes(4 * (i % 4) + i // 4 % 4 for i in range(32))
    halves = (table.shuffle(range(first, first + 8)).view(uint8) for first in (0, 8))
    pairs = _interleaved(*(_pick(half, by_bytes).view(uint32) for half in halves))[is_bfloat16:]
    return [pair.view(uint64).shuffle((i, i + 2, i, i + 2)).view(uint8) for pair in pairs for i in (0, 1)]


def look_up(planes: list[Value], unit: Pointer) -> list[Value]:
    """Return a unit's 32 weights as four vectors."""
    stored = unit.load(16).shuffle([*range(16)] * 2)
    if len(planes) == 2:  # each float then shares its lane with the one that is 8 further on
        order = _bytes(i // 16 * 4 + i % 8 // 2 + i % 2 * 8 for i in range(32))
    else:
        order = _bytes(i // 16 * 4 + i % 4 + i % 8 // 4 * 8 for i in range(32))
    codes = _pick(stored, order).view(uint32) >> constant([0, 0, 4, 4] * 2, uint32, 8) & 0x0F0F0F0F
    parts = [_pick(plane, codes.view(uint8)) for plane in planes]
    high = _interleaved(*parts[-2:])
    if len(planes) == 2:
        return [y.view(float32) for x in high for y in (x.view(uint32) << 16, x.view(uint32) & 0xFFFF0000)]
    pairs = zip(_interleaved(*parts[:2]), high, strict=True)
    return [x.view(float32) for pair in pairs for x in _interleaved(*(half.view(uint16) for half in pair))]


def _bytes(numbers: Iterable[int]) -> Value:
    return constant(list(numbers), uint8, 32)


def _pick(table: Value, places: Value) -> Value:
    return table.like(ir.call("llvm.x86.avx2.pshuf.b", table.ref.type, table, places))


def _interleaved(first: Value, second: Value) -> list[Value]:
    """Interleave the lower, and then the upper, quarters of two vectors within each half."""
    lanes, half = first.lanes, first.lanes // 2
    return [
        first.shuffle(
            (i // half * half + start + i % half // 2 + i % 2 * lanes for i in range(lanes)), second
        )
        for start in (0, half // 2)
    ]
