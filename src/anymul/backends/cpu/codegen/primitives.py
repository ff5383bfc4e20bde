"""The ways to multiply and accumulate. A dtype is one of these and a rule for packing, not a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from anymul.backends import llvm_jit
from anymul.backends.cpu.codegen import instructions, ir, semirings
from anymul.backends.cpu.codegen.conversions import convert, convert_operand
from anymul.backends.cpu.codegen.instructions import Instruction
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.memory import Variable
from anymul.backends.cpu.isa import InstructionSet
from anymul.core.dtypes import DType, bfloat16, bool_, float32, int8, int16, int32, int64, uint8, uint16
from anymul.core.problem import Problem
from anymul.core.semirings import BIT_HAMMING, CITYBLOCK, Semiring, working_type

Range = tuple[int, int]

# The bfloat16 instruction flushes subnormals. Products of values from 2^-56 up, and their sums, have none.
_SMALLEST_BFLOAT16 = (127 - 56) << 7
_LOW_HALF = 2**32 - 1


@dataclass(frozen=True, eq=False)  # the functions below make each one once
class Primitive:
    """One way to compute `accumulator += a * b` on vectors.

    A lane of an operand holds `group` elements that are neighbours along K. One such group is a k-step.
    A chain is the k-steps that are summed in registers between two accumulator promotions.
    """

    name: str
    element: DType
    accumulator: DType
    group: int = 1
    instruction: Instruction | None = None  # None for LLVM's ordinary arithmetic
    cycles: float = 0.5  # for a vector
    limits: tuple[Range | None, Range | None] = (None, None)  # what each operand must be checked against
    offset: int = 0  # added to A, where the instruction takes it as unsigned
    longest_chain: int = 1 << 30  # k-steps that can be summed before the accumulator might overflow
    by_halves: bool = False  # 64-bit products are made of 32-bit ones
    semiring: Semiring | None = None  # in the place of multiply and add; with `limits`, it must meet no NaN
    result: DType | None = None  # of a semiring, at whose limits integers saturate
    narrow_sums: DType | None = None  # a lane holds several sums of this type, until `finish` adds them
    adds_by_fma: bool = False  # a semiring's addition is `x * 1 + y`, which leaves the adders to the rest
    constants: int = 0  # the registers that it keeps masks and the like in
    slices: tuple[int, int] = (1, 1)  # the bytes of each operand that are packed apart, as `element`s

    @staticmethod
    def of(instruction: Instruction) -> Primitive:
        element, accumulator = instruction.element, instruction.accumulator
        group = accumulator.itemsize // element.itemsize
        return Primitive(element.name, element, accumulator, group, instruction, instruction.cycles)

    @property
    def packed(self) -> DType:
        """The type of one lane of a packed operand."""
        return self.accumulator if self.group == 1 else int32

    @property
    def parts(self) -> int:
        """The number of accumulators for each element of the result, which `combine` makes one."""
        return 2 if self.by_halves else ir.parts_of(self.accumulator)

    @property
    def is_guarded(self) -> bool:
        """Whether packing must check that the values fit."""
        return any(self.limits)

    @property
    def reads_in_place(self) -> bool:
        """Whether an operand of its own type needs no packing."""
        return self.element is self.packed and not self.is_guarded

    @property
    def identity(self) -> float:
        """The value of an empty sum."""
        return self.semiring.identity(self.result) if self.semiring and self.result else 0

    @property
    def needs_spare(self) -> bool:
        """Whether the product passes through a register of its own on the way to the accumulator."""
        return self.cycles > 0.5

    def lanes(self, isa: InstructionSet) -> int:
        return isa.vector_bytes // self.packed.itemsize

    def as_packed(self, words: Value) -> Value:
        """Return words that hold a group's elements in order, as the instruction wants them."""
        if self.element is bfloat16 and self.instruction:
            # The instruction adds a pair's second product first. Exchanged, they give float32's very bits.
            return ir.intrinsic("fshl", words.view(int32), words.view(int32), 16)
        return words.view(self.packed)

    def multiply_add(self, sums: Value, a: Value, b: Value, part: int) -> Value:
        """Return `sums + a * b`, for one of the `parts`."""
        if self.semiring is BIT_HAMMING and self.element is uint16:
            return sums + semirings.count_differing_nibbles(a, b).view(int32)
        if self.semiring is BIT_HAMMING and self.narrow_sums:
            return sums + ir.intrinsic("ctpop", (a ^ b).view(uint8)).view(int32)
        if self.semiring and self.result:
            one = ir.opaque(sums.match(1)) if self.adds_by_fma else None
            return semirings.multiply_add(self.semiring, sums, a, b, self.result, not self.is_guarded, one)
        if instruction := self.instruction:
            name = "llvm." + instruction.intrinsic.format(bits=8 * ir.target.get().vector_bytes)
            operands = a.view(instruction.operands), b.view(instruction.operands)
            if instruction.accumulates:
                return sums.like(ir.call(name, sums.ref.type, sums, *operands))
            held = sums.view(self.narrow_sums or sums.dtype)
            return (held + held.like(ir.call(name, held.ref.type, *operands))).view(sums.dtype)
        if self.element is bool_:
            return sums | (a & b)
        if self.element is bfloat16:  # as the instruction does it, but flushing nothing
            sums = ir.multiply_add((a & -65536).view(float32), (b & -65536).view(float32), sums)
            return ir.multiply_add((a << 16).view(float32), (b << 16).view(float32), sums)
        if self.by_halves and part:  # each low half times the other's high half
            return (sums.view(int32) + _exchange_pairs(a.view(int32)) * b.view(int32)).view(int64)
        if self.by_halves:
            return sums + (a & _LOW_HALF) * (b & _LOW_HALF)
        if self.element is not self.accumulator:  # LLVM sees a widening multiply in this
            a, b = (a << 32) >> 32, (b << 32) >> 32
        return ir.multiply_add(a, b, sums)

    def finish(self, sums: Value) -> Value:
        """Return the sums that an accumulator of one part stands for."""
        if not self.narrow_sums:
            return sums
        if self.narrow_sums is uint8:
            sums = (sums & 0x00FF00FF) + ((sums >> 8) & 0x00FF00FF)
        if not (pairs := instructions.best(ir.target.get(), int16, instructions.PAIRWISE)):
            return ((sums << 16) >> 16) + (sums >> 16)
        halves = sums.view(int16)
        return sums.like(ir.call(f"llvm.{pairs.intrinsic}", sums.ref.type, halves, halves.match(1)))

    def combine(self, first: Value, second: Value) -> Value:
        """Return the sums that the accumulators of two `parts` stand for."""
        if self.by_halves:
            return first + (second << 32) + (second & ~_LOW_HALF)
        signs = ir.constant([-1, 1] * (first.lanes // 2), first.dtype, first.lanes)
        return ir.multiply_add(_exchange_pairs(second), signs, first).view(self.accumulator)


# It has the bits of the bfloat16 instruction wherever that flushes nothing.
EMULATED_PAIRS = Primitive("float32", bfloat16, float32, 2, cycles=2)


def _exchange_pairs(vector: Value) -> Value:
    return vector.shuffle(lane ^ 1 for lane in range(vector.lanes))


@dataclass(frozen=True, eq=False)
class Witnessed(Value):
    """bfloat16 values that are within a primitive's limits if some float32 `witnesses` are.

    Decoded weights have their group's table for a witness, which is checked just once.
    """

    witnesses: Sequence[Value] = ()

    @staticmethod
    def of(values: Value, *witnesses: Value) -> Witnessed:
        return Witnessed(values.ref, values.dtype, values.lanes, witnesses)


class Encoder:
    """Converts vectors of one operand to a primitive's elements, and tracks whether any does not fit."""

    def __init__(
        self, primitive: Primitive, side: int, dtype: DType, source: DType, lanes: int, byte: Index = 0
    ) -> None:
        self._byte = byte  # which of the primitive's `slices`
        # A quantised operand is rounded as it is decoded.
        self._primitive, self._dtype = primitive, dtype if source is source.decoded else primitive.element
        self._limits, self._offset = primitive.limits[side], 0 if side else primitive.offset
        self._checked = bfloat16 if primitive.element is bfloat16 else _effective(source, dtype)
        if primitive.semiring:
            self._checked = primitive.element
        if self._checked is bfloat16 and source is not source.decoded:
            self._checked, lanes = float32, min(lanes, 16)
            self._limits = self._limits and (0, self._limits[1] << 16)
            self._witnesses: set[Value] = set()
        if self._limits:
            self._farthest = Variable(ir.constant(0, ir.unsigned(self._checked.itemsize), lanes))

    def _track(self, values: Value, least: int) -> None:
        bits = values.view(ir.unsigned(values.dtype.itemsize))
        if semiring := self._primitive.semiring:
            distance = semirings.may_give_nan(semiring, values).cast(bits.dtype)
        else:  # negating a float's doubled bits puts zero first, and the smallest magnitudes last
            distance = bits - least if values.dtype.is_exact else -(bits + bits)
        self._farthest.value = ir.intrinsic("umax", self._farthest.value, distance)

    def __call__(self, values: Value) -> Value:
        primitive = self._primitive
        if isinstance(values, Witnessed):
            for witness in values.witnesses if self._limits else ():
                if witness not in self._witnesses:
                    self._witnesses.add(witness)
                    for first in range(0, witness.lanes, 16):
                        self._track(witness.shuffle(range(first, min(first + 16, witness.lanes))), 0)
        elif self._limits:
            values = convert_operand(values, self._dtype, self._checked)
            self._track(values, self._limits[0])
        if isinstance(self._byte, Value):
            values = convert_operand(values, self._dtype, self._checked)
            values >>= (8 * self._byte).cast(values.dtype).broadcast(values.lanes)
        if self._limits:
            values = convert(values, primitive.element)
        elif primitive.semiring is BIT_HAMMING and primitive.element is uint16:  # a byte for each nibble
            values = convert_operand(values, self._dtype, uint8).cast(uint16)
            values = (values | values << 4) & 0x0F0F
        else:
            values = convert_operand(values, self._dtype, primitive.element)
        if primitive.group == 1:
            return convert(values, primitive.packed)
        bits = values.view(ir.unsigned(values.dtype.itemsize)) + self._offset
        return bits.differs(0) if primitive.element is bool_ else bits

    def misfit(self) -> Value:
        """Return whether any value so far was outside the primitive's limits."""
        if not self._limits:
            return ir.constant(0, ir.MASK)
        return (self._farthest.value > self._limits[1] - self._limits[0]).any()


def _effective(source: DType, dtype: DType) -> DType:
    """Return the narrowest type known to hold an operand once it is converted to `dtype`."""
    return source if dtype.holds(source) else dtype


def integer_range(dtype: DType) -> Range:
    return -(1 << dtype.digits) * (dtype.kind == "i"), (1 << dtype.digits) - 1


def _guarded(primitive: Primitive, dtype: DType, sources: tuple[DType, DType], *ranges: Range) -> Primitive:
    """Return an integer primitive that is exact within `ranges`, with limits where an operand needs them."""
    if dtype.itemsize <= primitive.element.itemsize:  # the result wraps as the elements do
        return replace(primitive, offset=0)

    def limits(source: DType, allowed: Range) -> Range | None:
        low, high = integer_range(source)
        return (
            None
            if allowed[0] <= low and high <= allowed[1]
            else (max(low, allowed[0]), min(high, allowed[1]))
        )

    return replace(primitive, limits=(limits(sources[0], ranges[0]), limits(sources[1], ranges[1])))


@cache
def native(isa: InstructionSet, dtype: DType) -> Primitive:
    """Return the arithmetic of the accumulator's own type, which takes any values."""
    sums = dtype.accumulator
    fast = isa.is_amd  # which multiplies integers as fast as floats
    cycles = {int32: 0.55 if fast else 1.5, int64: 0.6 if fast else 2.5}.get(sums, 0.5)
    return Primitive(sums.name, sums, sums, cycles=cycles)


@cache
def for_unpacked(isa: InstructionSet, dtype: DType) -> Primitive:
    """Return the primitive for operands read in place: a lane for each element, as narrow as can be."""
    if dtype is bool_:
        return Primitive("bytes", bool_, uint8)
    if dtype.is_exact and dtype.itemsize <= 2:
        return Primitive("int16", int16, int16, cycles=0.55 if isa.is_amd else 1)
    return native(isa, dtype)


def _integer_primitives(isa: InstructionSet, dtype: DType, sources: tuple[DType, DType]) -> list[Primitive]:
    found, wide = [], dtype.itemsize == 8
    if instruction := instructions.best(isa, int8):
        signed = sources[0].kind == "i"
        quads = replace(Primitive.of(instruction), offset=128 * (signed and instruction.unsigned_left))
        left = uint8 if instruction.unsigned_left and not signed else int8
        found.append(_guarded(quads, dtype, sources, integer_range(left), integer_range(int8)))
    if instruction := instructions.best(isa, int16):
        pairs, allowed = Primitive.of(instruction), integer_range(int16)
        if wide:  # then the 32-bit sums must not wrap: 256 products of 12-bit values cannot
            pairs, allowed = replace(pairs, longest_chain=128), (-2048, 2047)
        found.append(_guarded(pairs, dtype, sources, allowed, allowed))
    if wide and native(isa, int64).cycles > 1:
        found.append(
            _guarded(
                Primitive("int32", int32, int64, cycles=1),
                dtype,
                sources,
                integer_range(int32),
                integer_range(int32),
            )
        )
    if wide and isa.has("avx2") and not isa.has("avx512dq"):  # which brings a 64-bit multiply
        found.append(Primitive("int64", int64, int64, cycles=1.5, by_halves=True))
    return found


def fallback_order(isa: InstructionSet, problem: Problem) -> Sequence[Primitive]:
    """Return the primitives to try, fastest first. Only the last takes every value of the operands' types."""
    dtype = problem.dtype
    if problem.semiring:
        return _semiring_primitives(isa, problem.semiring, dtype)
    return _fallback_order(isa, dtype, operand_types(problem))


def operand_types(problem: Problem) -> tuple[DType, DType]:
    """Return the narrowest types that hold A and B, once they are converted to the product's."""
    a, b = problem.a.dtype, problem.b.dtype
    return _effective(a.decoded, problem.dtype), _effective(b.decoded, problem.dtype)


def bfloat16_limits(sources: tuple[DType, DType]) -> tuple[Range | None, Range | None]:
    """Return the limits within which an instruction that flushes subnormals meets none."""
    check = (0, integer_range(uint16)[1] + 1 - 2 * _SMALLEST_BFLOAT16)
    left, right = (check if source is bfloat16 else None for source in sources)
    return left, right


def unguarded(isa: InstructionSet, problem: Problem) -> Primitive:
    """Return the plainest primitive for a problem, which takes any values."""
    return fallback_order(isa, problem)[-1] if problem.semiring else native(isa, problem.dtype)


@cache
def _semiring_primitives(isa: InstructionSet, semiring: Semiring, dtype: DType) -> Sequence[Primitive]:
    working = working_type(dtype)
    general = Primitive(working.name, working, working, cycles=1, semiring=semiring, result=dtype)
    if semiring is BIT_HAMMING:
        words = replace(general, element=uint8, group=4)
        if isa.has("avx512vpopcntdq"):
            return [words]
        if isa.has("avx2"):  # which counts bits by a table of nibbles, so packing takes them apart
            return [replace(words, element=uint16, group=2, narrow_sums=uint8, longest_chain=32, constants=1)]
        return [replace(words, cycles=2, narrow_sums=uint8, longest_chain=255 // 8)]
    if dtype.is_exact:
        return [general]
    has_sum = semiring is CITYBLOCK or semiring.multiply == "add"
    by_fma = has_sum and isa.has("fma") and _has_idle_multipliers()
    quick = replace(
        general, adds_by_fma=by_fma, constants=by_fma + (semiring.multiply == "absolute_difference")
    )
    if semiring.is_metric:
        return [quick]
    return [
        replace(quick, name=f"{working} without NaN", limits=((0, 0), (0, 0))),
        replace(general, cycles=2),
    ]


def _has_idle_multipliers() -> bool:
    """Return whether float sums, minima and maxima share two pipes that FMAs do not use: from Zen 3 on."""
    name = llvm_jit.host().name
    return name.startswith("znver") and name not in ("znver1", "znver2")


@cache
def _fallback_order(isa: InstructionSet, dtype: DType, sources: tuple[DType, DType]) -> Sequence[Primitive]:
    found, dot = [], instructions.best(isa, bfloat16)
    if dtype is bool_:
        found = [Primitive("bits", bool_, int32, 32, cycles=0.5 if isa.has("avx512f") else 0.7)]
    elif dtype.is_exact:
        found = _integer_primitives(isa, dtype, sources)
    elif dot and dtype.accumulator is float32 and all(map(bfloat16.holds, sources)):
        found = [replace(Primitive.of(dot), limits=bfloat16_limits(sources))]
    found.append(native(isa, dtype))
    return found[: 1 + next(index for index, each in enumerate(found) if not each.is_guarded)]
