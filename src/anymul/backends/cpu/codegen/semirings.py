"""A semiring's operations, on whole vectors."""

from __future__ import annotations

import math

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.functions import OPERATIONS
from anymul.backends.cpu.codegen.ir import Value
from anymul.core.dtypes import DType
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


def multiply_add(semiring: Semiring, sums: Value, a: Value, b: Value, dtype: DType, has_nan: bool) -> Value:
    if semiring.multiply == "squared_difference":
        return ir.multiply_add(difference := a - b, difference, sums)
    terms = multiply(semiring.multiply, a, b, dtype, has_nan)
    if (
        semiring.is_metric and semiring.add == "maximum"
    ):  # as integers, magnitudes are in order and NaN is last
        bits = ir.unsigned(sums.dtype.itemsize)
        return ir.maximum(sums.view(bits), terms.view(bits)).view(sums.dtype)
    return add(str(semiring.add), sums, terms, has_nan)


def may_give_nan(semiring: Semiring, values: Value) -> Value:
    """Return which of an operand's floats could make a term NaN. The identity is the harmless infinity."""
    if semiring.multiply != "add":
        return values.differs(values)
    return ~(values > -math.inf) if semiring.add == "minimum" else ~(values < math.inf)
