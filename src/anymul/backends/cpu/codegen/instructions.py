"""The dot-product instructions, as data. Each multiplies groups of narrow elements into 32-bit lanes.

The x86 ones are specified under their mnemonics in volume 2 of Intel's Software Developer's Manual, and SDOT
in the Arm Architecture Reference Manual for A-profile.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anymul.backends.cpu.isa import InstructionSet
from anymul.core.dtypes import DType, bfloat16, float32, int8, int16, int32


class Instruction(NamedTuple):
    mnemonic: str  # to look it up by
    feature: str  # that an instruction set needs for it, by LLVM's name
    intrinsic: str  # LLVM's name for it, in which {bits} is the width of a vector
    element: DType
    accumulator: DType = int32
    operands: DType = int32  # the type as which the intrinsic takes its two vectors
    accumulates: bool = True  # else a separate addition follows it
    unsigned_left: bool = False
    cycles: float = 0.5  # for a vector, with that addition


_PMADDWD = Instruction("pmaddwd", "", "", int16, operands=int16, accumulates=False, cycles=0.8)
PAIRWISE = (
    _PMADDWD._replace(feature="avx512bw", intrinsic="x86.avx512.pmaddw.d.512"),
    _PMADDWD._replace(feature="avx2", intrinsic="x86.avx2.pmadd.wd"),
    _PMADDWD._replace(feature="sse2", intrinsic="x86.sse2.pmadd.wd"),
)

# For each type of element, the best comes first.
INSTRUCTIONS = (
    Instruction("vpdpbusd", "avx512vnni", "x86.avx512.vpdpbusd.{bits}", int8, unsigned_left=True),
    Instruction("vpdpbusd", "avxvnni", "x86.avx512.vpdpbusd.{bits}", int8, unsigned_left=True),
    Instruction("sdot", "dotprod", "aarch64.neon.sdot.v4i32.v16i8", int8, operands=int8),
    Instruction("vpdpwssd", "avx512vnni", "x86.avx512.vpdpwssd.{bits}", int16),
    Instruction("vpdpwssd", "avxvnni", "x86.avx512.vpdpwssd.{bits}", int16),
    *PAIRWISE,
    Instruction("vdpbf16ps", "avx512bf16", "x86.avx512bf16.dpbf16ps.{bits}", bfloat16, float32),
)


# Twice the products of `pmaddwd`, but in 16-bit sums. Only operands that are scaled for it may use it.
_PMADDUBSW = Instruction(
    "pmaddubsw", "", "", int8, operands=int8, accumulates=False, unsigned_left=True, cycles=0.66
)
NARROW_INSTRUCTIONS = (
    _PMADDUBSW._replace(feature="avx512bw", intrinsic="x86.avx512.pmaddubs.w.512"),
    _PMADDUBSW._replace(feature="avx2", intrinsic="x86.avx2.pmadd.ub.sw"),
)


def best(
    isa: InstructionSet, element: DType, among: Sequence[Instruction] = INSTRUCTIONS
) -> Instruction | None:
    """Return the instruction set's fastest dot-product instruction for this type, if it has one."""
    return next((each for each in among if each.element is element and isa.has(each.feature)), None)
