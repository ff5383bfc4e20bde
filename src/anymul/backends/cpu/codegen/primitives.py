"""The multiply instructions. A dtype is one of these and a rule for packing, never another kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.conversions import convert, convert_operand
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.memory import Variable
from anymul.backends.cpu.isa import InstructionSet
from anymul.core.dtypes import DType, bfloat16, bool_, float32, int8, int16, int32, int64, uint8, uint16
from anymul.core.problem import Problem

Range = tuple[int, int]

# The bfloat16 instruction flushes subnormals. Products of values from 2^-56 up, and their sums, have none.
_SMALLEST_BFLOAT16 = (127 - 56) << 7
_LOW_HALF = 2**32 - 1


@dataclass(frozen=True)
class Primitive:
    """`sums += a * b` on vectors of cells. A cell holds `group` elements that are neighbours along K."""

    name: str
    element: DType
    sums: DType
    group: int = 1
    intrinsic: str = ""  # LLVM's name for it, unless it is plain arithmetic
    cycles: float = 0.5  # for a vector
    limits: tuple[Range | None, Range | None] = (None, None)  # what each operand must be checked against
    offset: int = 0  # added to the left operand, where the instruction takes it as unsigned
    longest_chain: int = 1 << 30  # cells that can be summed before the sums might overflow
    by_halves: bool = False  # 64-bit products are made of 32-bit ones

    @property
    def cell(self) -> DType:
        return self.sums if self.group == 1 else int32

    @property
    def parts(self) -> int:
        """The sums that are kept for each cell of the result, until `join` makes them one."""
        return 2 if self.by_halves else ir.parts_of(self.sums)

    @property
    def is_guarded(self) -> bool:
        return any(self.limits)

    @property
    def needs_spare(self) -> bool:
        """Whether the product passes through a register of its own on the way to the sums."""
        return self.cycles > 0.5

    def lanes(self, isa: InstructionSet) -> int:
        return isa.vector_bytes // self.cell.itemsize

    def cells(self, words: Value) -> Value:
        """From words that hold a group's elements in order."""
        if self.element is bfloat16:
            # The instruction adds a pair's second product first. Exchanged, they give float32's very bits.
            return ir.intrinsic("fshl", words.view(int32), words.view(int32), 16)
        return words.view(self.cell)

    def multiply_add(self, sums: Value, a: Value, b: Value, part: int) -> Value:
        if self.element is bool_:
            return sums | (a & b)
        if self.by_halves and part:  # each low half times the other's high half
            return (sums.view(int32) + _exchange_pairs(a.view(int32)) * b.view(int32)).view(int64)
        if self.by_halves:
            return sums + (a & _LOW_HALF) * (b & _LOW_HALF)
        if self.intrinsic.endswith(("pmadd.wd", "pmaddw.d.512")):
            return sums + sums.like(ir.call(self.intrinsic, sums.ref.type, a.view(int16), b.view(int16)))
        if "sdot" in self.intrinsic:
            a, b = a.view(int8), b.view(int8)
        if self.intrinsic:
            return sums.like(ir.call(self.intrinsic, sums.ref.type, sums, a, b))
        if self.element is not self.sums:  # LLVM sees a widening multiply in this
            a, b = (a << 32) >> 32, (b << 32) >> 32
        return ir.multiply_add(a, b, sums)

    def join(self, first: Value, second: Value) -> Value:
        if self.by_halves:
            return first + (second << 32) + (second & ~_LOW_HALF)
        signs = ir.constant([-1, 1] * (first.lanes // 2), first.dtype, first.lanes)
        return ir.multiply_add(_exchange_pairs(second), signs, first).view(self.sums)


def _exchange_pairs(vector: Value) -> Value:
    return vector.shuffle(lane ^ 1 for lane in range(vector.lanes))


class Encoder:
    """Turns vectors of one operand into a primitive's elements, and notes any value that does not fit."""

    def __init__(self, primitive: Primitive, side: int, dtype: DType, source: DType, lanes: int) -> None:
        self._primitive, self._dtype = primitive, dtype
        self._limits, self._offset = primitive.limits[side], 0 if side else primitive.offset
        self._checked = bfloat16 if primitive.element is bfloat16 else _effective(source, dtype)
        if self._limits:
            self._farthest = Variable(ir.constant(0, ir.unsigned(self._checked.itemsize), lanes))

    def __call__(self, values: Value) -> Value:
        primitive = self._primitive
        if self._limits:
            values = convert_operand(values, self._dtype, self._checked)
            bits = values.view(ir.unsigned(values.dtype.itemsize))
            # Negating a float's doubled bits puts zero first, and the smallest magnitudes last.
            distance = -(bits + bits) if values.dtype is bfloat16 else bits - self._limits[0]
            self._farthest.value = ir.intrinsic("umax", self._farthest.value, distance)
            values = convert(values, primitive.element)
        else:
            values = convert_operand(values, self._dtype, primitive.element)
        if primitive.group == 1:
            return convert(values, primitive.cell)
        bits = values.view(ir.unsigned(values.dtype.itemsize)) + self._offset
        return bits.differs(0) if primitive.element is bool_ else bits

    def misfit(self) -> Value:
        if not self._limits:
            return ir.constant(0, ir.MASK)
        return (self._farthest.value > self._limits[1] - self._limits[0]).any()


def _effective(source: DType, dtype: DType) -> DType:
    """The narrowest type known to hold an operand once it is converted to `dtype`."""
    return source if dtype.holds(source) else dtype


def _range(dtype: DType) -> Range:
    return -(1 << dtype.digits) * (dtype.kind == "i"), (1 << dtype.digits) - 1


def _guarded(primitive: Primitive, dtype: DType, sources: tuple[DType, DType], *ranges: Range) -> Primitive:
    """An integer primitive that is exact within `ranges`, with a check for each operand that needs one."""
    if dtype.itemsize <= primitive.element.itemsize:  # the result wraps as the elements do
        return replace(primitive, offset=0)

    def limits(source: DType, allowed: Range) -> Range | None:
        low, high = _range(source)
        return (
            None
            if allowed[0] <= low and high <= allowed[1]
            else (max(low, allowed[0]), min(high, allowed[1]))
        )

    return replace(primitive, limits=(limits(sources[0], ranges[0]), limits(sources[1], ranges[1])))


@cache
def plain(isa: InstructionSet, dtype: DType) -> Primitive:
    """The arithmetic of the type that a product is summed in, which takes any values."""
    sums = dtype.accumulator
    fast = isa.is_amd  # which multiplies integers as fast as floats
    cycles = {int32: 0.55 if fast else 1.5, int64: 0.6 if fast else 2.5}.get(sums, 0.5)
    return Primitive(sums.name, sums, sums, cycles=cycles)


@cache
def unpacked(isa: InstructionSet, dtype: DType) -> Primitive:
    """For operands that are read in place: a lane for each element, as narrow as the result allows."""
    if dtype is bool_:
        return Primitive("bytes", bool_, uint8)
    if dtype.is_exact and dtype.itemsize <= 2:
        return Primitive("int16", int16, int16, cycles=0.55 if isa.is_amd else 1)
    return plain(isa, dtype)


def _integer_primitives(isa: InstructionSet, dtype: DType, sources: tuple[DType, DType]) -> list[Primitive]:
    found, bits, wide = [], 8 * isa.vector_bytes, dtype.itemsize == 8
    vnni = isa.has("avx512vnni") or isa.has("avxvnni")
    if vnni:
        signed = sources[0].kind == "i"
        quads = Primitive("int8", int8, int32, 4, f"llvm.x86.avx512.vpdpbusd.{bits}", offset=128 * signed)
        found.append(_guarded(quads, dtype, sources, _range(int8 if signed else uint8), _range(int8)))
    elif isa.has("dotprod"):
        quads = Primitive("int8", int8, int32, 4, "llvm.aarch64.neon.sdot.v4i32.v16i8")
        found.append(_guarded(quads, dtype, sources, _range(int8), _range(int8)))
    if isa.is_x86:
        names = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
        name = f"avx512.vpdpwssd.{bits}" if vnni else names[bits]
        pairs = Primitive("int16", int16, int32, 2, f"llvm.x86.{name}", cycles=0.5 if vnni else 0.8)
        # For a 64-bit result the 32-bit sums must not wrap: 256 products of 12-bit values cannot.
        allowed = (-2048, 2047) if wide else _range(int16)
        found.append(
            _guarded(replace(pairs, longest_chain=128) if wide else pairs, dtype, sources, allowed, allowed)
        )
    if wide and plain(isa, int64).cycles > 1:
        found.append(
            _guarded(Primitive("int32", int32, int64, cycles=1), dtype, sources, _range(int32), _range(int32))
        )
    if wide and isa.has("avx2") and not isa.has("avx512dq"):  # which brings a 64-bit multiply
        found.append(Primitive("int64", int64, int64, cycles=1.5, by_halves=True))
    return found


def ladder(isa: InstructionSet, problem: Problem) -> Sequence[Primitive]:
    """The primitives to try, fastest first. Only the last takes every value of the operands' types."""
    dtype = problem.dtype
    return _ladder(isa, dtype, (_effective(problem.a.dtype, dtype), _effective(problem.b.dtype, dtype)))


@cache
def _ladder(isa: InstructionSet, dtype: DType, sources: tuple[DType, DType]) -> Sequence[Primitive]:
    found = []
    if dtype is bool_:
        found = [Primitive("bits", bool_, int32, 32, cycles=0.5 if isa.has("avx512f") else 0.7)]
    elif dtype.is_exact:
        found = _integer_primitives(isa, dtype, sources)
    elif isa.has("avx512bf16") and dtype.accumulator is float32 and all(map(bfloat16.holds, sources)):
        check = (0, _range(uint16)[1] + 1 - 2 * _SMALLEST_BFLOAT16)
        left, right = (check if source is bfloat16 else None for source in sources)
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        found = [Primitive("bfloat16", bfloat16, float32, 2, name, limits=(left, right))]
    found.append(plain(isa, dtype))
    return found[: 1 + next(index for index, each in enumerate(found) if not each.is_guarded)]
