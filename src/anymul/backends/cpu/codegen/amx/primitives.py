"""The primitives that multiply on AMX, and the one that takes the bfloat16 values that AMX would flush."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from anymul.backends.cpu.codegen.primitives import (
    Primitive,
    Range,
    bfloat16_limits,
    integer_range,
    operand_types,
)
from anymul.backends.cpu.isa import InstructionSet
from anymul.core.dtypes import DType, bfloat16, bool_, float32, int8, int32, uint8
from anymul.core.problem import Problem

PREFIX = "amx_"  # of each name
_CYCLES = 0.11  # for a k-step of 16 sums. The unit could do it in 1/16, but waits for its loads
_LONGEST_CHAIN = 2**31 // (4 * 255**2)  # k-steps of bytes that an int32 sums without wrapping


@dataclass(frozen=True, eq=False)
class AmxPrimitive(Primitive):
    """A product on the tile registers. A wider integer is cut into byte `slices` (Ozaki scheme I)."""

    top_types: tuple[DType, DType] = (bfloat16, bfloat16)  # of each operand's last slice; others are uint8
    places: int = 1  # slices i and j multiply into place i + j, and those beyond the result's are skipped

    @property
    def products(self) -> int:
        """The number of pairs of slices that are multiplied."""
        return sum(i + j < self.places for i in range(self.slices[0]) for j in range(self.slices[1]))


@dataclass(frozen=True, eq=False)
class InAmxOrder(Primitive):
    """Float32 arithmetic that adds in the order of TDPBF16PS, and so has its bits but flushes nothing."""


_IN_AMX_ORDER = InAmxOrder("float32", float32, float32, cycles=0.6)


def amx_order(isa: InstructionSet, problem: Problem) -> Sequence[Primitive]:
    """Return the primitives to try, fastest first, or none if AMX cannot take the problem."""
    if not isa.has("amx-tile") or problem.semiring:
        return ()
    return _order(problem.dtype, operand_types(problem))


@cache
def _order(dtype: DType, sources: tuple[DType, DType]) -> Sequence[Primitive]:
    if dtype.is_exact and dtype is not bool_:
        widest = max(source.itemsize for source in sources)
        return [_sliced(dtype, sources, 1 << bit) for bit in range(widest.bit_length())]
    if dtype.accumulator is float32 and all(map(bfloat16.holds, sources)):
        limits = bfloat16_limits(sources)
        pairs = AmxPrimitive(f"{PREFIX}bfloat16", bfloat16, float32, 2, cycles=_CYCLES, limits=limits)
        return [pairs, _IN_AMX_ORDER] if pairs.is_guarded else [pairs]
    return ()


def _sliced(dtype: DType, sources: tuple[DType, DType], most: int) -> AmxPrimitive:
    """Return the primitive for integers of up to `most` bytes."""

    def operand(source: DType) -> tuple[int, DType, Range | None]:
        slices = min(most, source.itemsize)
        is_signed = source.kind == "i" and slices < dtype.itemsize  # else the result wraps before it matters
        low, high = (limit >> 8 * (source.itemsize - slices) for limit in integer_range(source))
        return slices, int8 if is_signed else uint8, (low, high) if slices < source.itemsize else None

    slices, top_types, limits = zip(*map(operand, sources), strict=True)
    primitive = AmxPrimitive(
        f"{PREFIX}int{8 * most}",
        int8,
        int32,
        4,
        limits=limits,
        slices=slices,
        top_types=top_types,
        places=min(sum(slices) - 1, dtype.itemsize),
    )
    chain = 1 << (_LONGEST_CHAIN // min(slices)).bit_length() - 1
    return replace(primitive, cycles=_CYCLES * primitive.products, longest_chain=chain)
