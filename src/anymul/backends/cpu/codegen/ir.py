"""Typed values over llvmlite's builder, so that a generator reads like the code that it generates."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

from llvmlite import ir as llvm

from anymul.backends.cpu.codegen.llvmlite_private import intrinsic_name
from anymul.backends.cpu.isa import InstructionSet
from anymul.core import dtypes
from anymul.core.dtypes import DType, float32, float64, int32, int64

MASK = DType("mask", "b", 0, 1)  # what a comparison gives
POINTER = llvm.PointerType()

builder: ContextVar[llvm.IRBuilder] = ContextVar("builder")
target: ContextVar[InstructionSet] = ContextVar("target")


def parts_of(dtype: DType) -> int:
    return 2 if dtype.is_complex else 1


def unsigned(itemsize: int) -> DType:
    return dtypes.named(f"uint{8 * itemsize}")


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> llvm.Type:
    """Return LLVM's type. Complex values are interleaved reals, and floats narrower than float32 are bits."""
    special = {float32: llvm.FloatType(), float64: llvm.DoubleType(), MASK: llvm.IntType(1)}
    scalar = special.get(dtype.real) or llvm.IntType(8 * dtype.itemsize)
    count = lanes * parts_of(dtype)
    return scalar if count == 1 else llvm.VectorType(scalar, count)


def constant(numbers: float | Sequence[float], dtype: DType = int64, lanes: int = 1) -> Value:
    """Return a constant with one number in every lane and part, or with a number for each."""
    number = float if dtype.real in (float32, float64) else int
    each = numbers if isinstance(numbers, Sequence) else [numbers] * (lanes * parts_of(dtype))
    return Value(_literal(dtype.real, tuple(repr(number(x)) for x in each)), dtype, lanes)


@cache
def _literal(dtype: DType, numbers: tuple[str, ...]) -> llvm.Constant:
    """Return LLVM's constant, cached since vectors are slow to make. Text as a key tells -0.0 from 0.0."""
    scalar = llvm_type(dtype)
    if len(numbers) == 1:
        return scalar((int if isinstance(scalar, llvm.IntType) else float)(numbers[0]))
    return llvm_type(dtype, len(numbers))([_literal(dtype, (number,)) for number in numbers])


def lift(number: Index) -> Value:
    return number if isinstance(number, Value) else constant(number)


def _arithmetic(signed: str, without_sign: str, real: str = "") -> Callable[[Value, Value | float], Value]:
    def operator(self: Value, other: Value | float) -> Value:
        if isinstance(other, int) and self.dtype.is_exact and other == {"add": 0, "mul": 1}.get(signed):
            return self
        name = real if not self.dtype.is_exact else signed if self.dtype.kind == "i" else without_sign
        return self.like(getattr(builder.get(), name)(self.ref, self.match(other).ref))

    return operator


def _comparison(symbol: str) -> Callable[[Value, Value | float], Value]:
    def operator(self: Value, other: Value | float) -> Value:
        if self.dtype.is_exact:
            name = "icmp_signed" if self.dtype.kind == "i" else "icmp_unsigned"
        else:
            name = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        return Value(getattr(builder.get(), name)(symbol, self.ref, self.match(other).ref), MASK, self.lanes)

    return operator


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. A Python number beside one takes its type."""

    ref: Any
    dtype: DType
    lanes: int = 1

    __add__ = __radd__ = _arithmetic("add", "add", "fadd")
    __sub__ = _arithmetic("sub", "sub", "fsub")
    __mul__ = __rmul__ = _arithmetic("mul", "mul", "fmul")
    __truediv__ = _arithmetic("", "", "fdiv")
    __floordiv__ = _arithmetic("sdiv", "udiv")  # towards zero
    __mod__ = _arithmetic("srem", "urem")
    __and__ = _arithmetic("and_", "and_")
    __or__ = _arithmetic("or_", "or_")
    __xor__ = _arithmetic("xor", "xor")
    __lshift__ = _arithmetic("shl", "shl")
    __rshift__ = _arithmetic("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def __rsub__(self, other: float) -> Value:
        return self.match(other) - self

    def __neg__(self) -> Value:
        return 0 - self if self.dtype.is_exact else self.like(builder.get().fneg(self.ref))

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known yet: branch on it with `when`")

    def like(self, ref: Any) -> Value:
        return Value(ref, self.dtype, self.lanes)

    def match(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else constant(other, self.dtype, self.lanes)

    def view(self, dtype: DType) -> Value:
        """The same bits as another type."""
        lanes = self.lanes * (8 * self.dtype.itemsize or 1) // (8 * dtype.itemsize)
        return Value(builder.get().bitcast(self.ref, llvm_type(dtype, lanes)), dtype, lanes)

    def cast(self, dtype: DType) -> Value:
        """C's conversion between integers, float32 and float64, or between the complex types."""
        wider, signed = dtype.itemsize > self.dtype.itemsize, self.dtype.kind == "i"
        if self.dtype.is_exact and dtype.is_exact:
            name = "trunc" if not wider else "sext" if signed else "zext"
        elif self.dtype.is_exact:
            name = "sitofp" if signed else "uitofp"
        elif dtype.is_exact:
            name = "fptosi" if dtype.kind == "i" else "fptoui"
        else:
            name = "fpext" if wider else "fptrunc"
        return Value(getattr(builder.get(), name)(self.ref, llvm_type(dtype, self.lanes)), dtype, self.lanes)

    def shuffle(self, order: Iterable[int], other: Value | None = None) -> Value:
        """The chosen lanes of this vector followed by `other`."""
        parts, emit = parts_of(self.dtype), builder.get()
        picks = [lane * parts + part for lane in order for part in range(parts)]
        vector = llvm.VectorType(llvm_type(self.dtype.real), self.lanes * parts)
        first, second = (emit.bitcast(each.ref, vector) for each in (self, self if other is None else other))
        if len(picks) == 1:
            return Value(emit.extract_element(first, constant(picks[0], int32).ref), self.dtype)
        mask = constant(picks, int32, len(picks)).ref
        return Value(emit.shuffle_vector(first, second, mask), self.dtype, len(picks) // parts)

    def broadcast(self, lanes: int) -> Value:
        return self if lanes == self.lanes else self.shuffle([0] * lanes)

    def resized(self, lanes: int) -> Value:
        """The first `lanes` lanes, padded with zeros."""
        if lanes == self.lanes:
            return self
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], self.match(0))

    def parts(self) -> list[Value]:
        """The real part and, of a complex value, the imaginary part."""
        if not self.dtype.is_complex:
            return [self]
        reals = self.view(self.dtype.real)
        return [reals.shuffle(range(part, reals.lanes, 2)) for part in range(2)]

    def any(self) -> Value:
        bits = builder.get().bitcast(self.ref, llvm.IntType(self.lanes))
        return Value(builder.get().icmp_unsigned("!=", bits, bits.type(0)), MASK)


Index = int | Value


def interleave(real: Value, imaginary: Value) -> Value:
    order = [lane + part * real.lanes for lane in range(real.lanes) for part in range(2)]
    return real.shuffle(order, imaginary).view(dtypes.promote(real.dtype, dtypes.complex64))


def concatenate(values: Sequence[Value]) -> Value:
    """Join equal vectors, a power of two of them, end to end."""
    if len(values) == 1:
        return values[0]
    first, second = concatenate(values[: len(values) // 2]), concatenate(values[len(values) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def select(condition: Value, yes: Value | float, no: Value | float) -> Value:
    model = yes if isinstance(yes, Value) else no if isinstance(no, Value) else constant(0)
    return model.like(builder.get().select(condition.ref, model.match(yes).ref, model.match(no).ref))


def minimum(x: Index, y: Value | float) -> Value:
    x = lift(x)
    return select(x < y, x, y)


def maximum(x: Index, y: Value | float) -> Value:
    x = lift(x)
    return select(x > y, x, y)


def call(name: str, returns: llvm.Type | None, *arguments: Any) -> Any:
    """Call an intrinsic, a function of this module or one of the process."""
    refs = [getattr(argument, "ref", argument) for argument in arguments]
    module = builder.get().module
    if name not in module.globals:
        llvm.Function(module, llvm.FunctionType(returns or llvm.VoidType(), [ref.type for ref in refs]), name)
    return builder.get().call(module.globals[name], refs)


def suffix(dtype: DType, lanes: int) -> str:
    """Return a type as an overloaded intrinsic's name spells it."""
    count, scalar = lanes * parts_of(dtype), intrinsic_name(llvm_type(dtype.real))
    return scalar if count == 1 else f"v{count}{scalar}"


def intrinsic(name: str, first: Value, *rest: Value | float) -> Value:
    """Call one of LLVM's lane-by-lane intrinsics."""
    full_name = f"llvm.{name}.{suffix(first.dtype, first.lanes)}"
    return first.like(call(full_name, first.ref.type, first, *map(first.match, rest)))


def round_to_even(x: Value) -> Value:
    """Round to the nearest integer, ties to even, whatever the thread's rounding mode."""
    if target.get().has("avx2") or target.get().is_arm:
        return intrinsic("roundeven", x)
    # Elsewhere that would call a function that many C libraries lack. Each step here is exact.
    size = intrinsic("fabs", x)
    has_fraction = size < 2.0 ** (x.dtype.digits - 1)
    whole = select(has_fraction, size, 0).cast(int32 if x.dtype is float32 else int64)
    fraction = size - whole.cast(x.dtype)
    rounds_up = (fraction > 0.5) | (fraction.equals(0.5) & (whole & 1).equals(1))
    nearest = select(rounds_up, whole + 1, whole).cast(x.dtype)
    return select(has_fraction, intrinsic("copysign", nearest, x), x)


def scheduling_barrier(vectors: Sequence[Value]) -> None:
    """Make the compiler compute these vectors before the next load. No instruction is emitted."""
    whole_registers = vectors[0].lanes * vectors[0].dtype.itemsize >= 16
    if not whole_registers or not (target.get().is_x86 or target.get().is_arm):  # no constraint would fit
        return
    register = "v" if target.get().is_x86 else "w"
    kind = llvm.FunctionType(llvm.VoidType(), [vector.ref.type for vector in vectors])
    constraints = ",".join([register] * len(vectors) + ["~{memory}"])
    builder.get().asm(kind, "", constraints, [vector.ref for vector in vectors], side_effect=True)


def opaque(value: Value) -> Value:
    """Return a vector constant that LLVM on x86 neither folds away nor loads again at each use."""
    if not target.get().has("avx2"):
        return value
    emit, kind = builder.get(), llvm.FunctionType(value.ref.type, [value.ref.type])
    for made in emit.function.entry_basic_block.instructions:
        if isinstance(made, llvm.CallInstr) and made.args[0] is value.ref:
            return value.like(made)
    with emit.goto_entry_block():
        return value.like(emit.asm(kind, "", "=v,0", [value.ref], side_effect=False))


def free_registers() -> None:
    """Make the compiler keep no value in an x86 vector register across this point, with no instruction."""
    if target.get().is_x86:
        clobbers = ",".join(f"~{{xmm{index}}}" for index in range(target.get().registers))
        builder.get().asm(llvm.FunctionType(llvm.VoidType(), []), "", clobbers, [], side_effect=True)


def multiply_add(x: Value, y: Value | float, addend: Value | float) -> Value:
    return x * y + addend if x.dtype.is_exact else intrinsic("fmuladd", x, y, addend)
