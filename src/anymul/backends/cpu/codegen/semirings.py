"""A semiring's operations, on whole vectors."""

from __future__ import annotations

import math

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.functions import OPERATIONS
from anymul.backends.cpu.codegen.ir import Value
from anymul.core.dtypes import DType, uint8
from anymul.core.semirings import Semiring


def multiply(operation: str, a: Value, b: Value, dtype: DType, has_nan: bool = True) -> Value:
    """Return the terms. Integer sums saturate at the limits of `dtype`, and differences are unsigned."""
    if operation == "add" and a.dtype.is_exact:
        lowest, highest = dtype.limits.min - ir.minimum(a, 0), dtype.limits.max - ir.maximum(a, 0)
        return a + ir.maximum(ir.minimum(b, highest), lowest)
    if operation in ("add", "minimum"):
        return add(operation, a, b, has_nan)
    if operation == "not_equal":
        return ir.select(a.differs(b), 1, a.match(0))
    if operation == "differing_bits":
        return ir.intrinsic("ctpop", a ^ b)
    if a.dtype.is_exact:
        return (ir.maximum(a, b) - ir.minimum(a, b)).view(ir.unsigned(a.dtype.itemsize))
    return (a - b) * (a - b) if operation == "squared_difference" else ir.intrinsic("fabs", a - b)


def add(operation: str, x: Value, y: Value, has_nan: bool = True) -> Value:
    """Return the sum, minimum or maximum. Without NaN to mind, the last two take one instruction on x86."""
    if operation == "add":
        return x + y
    if has_nan and not x.dtype.is_exact:
        return OPERATIONS[operation](x, y)
    return ir.minimum(x, y) if operation == "minimum" else ir.maximum(x, y)


def multiply_add(
    semiring: Semiring, sums: Value, a: Value, b: Value, dtype: DType, has_nan: bool, one: Value | None = None
) -> Value:
    """Return the sums with one more term. Given a `one`, the addition is an FMA, which has the same bits."""
    if semiring.multiply == "squared_difference":
        return ir.multiply_add(difference := a - b, difference, sums)
    if one is not None and semiring.multiply == "add":
        return add(str(semiring.add), sums, ir.multiply_add(a, one, b), has_nan)
    if one is not None:
        gaps = (a - b).view(ir.unsigned(a.dtype.itemsize))
        magnitudes = gaps & ir.opaque(gaps.match(gaps.dtype.limits.max >> 1))
        return ir.multiply_add(magnitudes.view(a.dtype), one, sums)
    terms = multiply(semiring.multiply, a, b, dtype, has_nan)
    if (
        semiring.is_metric and semiring.add == "maximum"
    ):  # as integers, magnitudes are in order and NaN is last
        bits = ir.unsigned(sums.dtype.itemsize)
        return ir.maximum(sums.view(bits), terms.view(bits)).view(sums.dtype)
    return add(str(semiring.add), sums, terms, has_nan)


def count_differing_nibbles(a: Value, b: Value) -> Value:
    """Return how many bits differ in each pair of bytes, all of which are below 16. It needs AVX2."""
    bits = 8 * ir.target.get().vector_bytes
    table = ir.constant([(lane % 16).bit_count() for lane in range(bits // 8)], uint8, bits // 8)
    name = "llvm.x86.avx2.pshuf.b" if bits == 256 else "llvm.x86.avx512.pshuf.b.512"
    return table.like(ir.call(name, table.ref.type, ir.opaque(table), (a ^ b).view(uint8)))


def may_give_nan(semiring: Semiring, values: Value) -> Value:
    """Return which of an operand's floats could make a term NaN. The identity is the harmless infinity."""
    if semiring.multiply != "add":
        return values.differs(values)
    return ~(values > -math.inf) if semiring.add == "minimum" else ~(values < math.inf)
