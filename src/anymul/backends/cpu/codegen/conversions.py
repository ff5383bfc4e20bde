"""Conversions between any two element types, as NumPy makes them."""

from __future__ import annotations

import math
from typing import NamedTuple

from llvmlite import ir as llvm

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.ir import Value, select
from anymul.core import dtypes
from anymul.core.dtypes import (
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)

_FRACTION_BITS, _BIAS, _INFINITY = 23, 127, 0x7F800000  # of float32


class _Format(NamedTuple):
    """A float narrower than float32."""

    bias: int
    overflow: int  # the bits of the first magnitude that is not finite
    nan: int


_FORMATS = {
    bfloat16: _Format(127, 0x7F80, 0x7FC0),
    float16: _Format(15, 0x7C00, 0x7E00),
    dtypes.float8_e5m2: _Format(15, 0x7C, 0x7E),
    dtypes.float8_e4m3fn: _Format(7, 0x7F, 0x7F),
}


def convert(value: Value, dtype: DType) -> Value:
    """Return the value as another type."""
    if value.dtype is bool_:  # any byte but 0 is true
        value = ir.minimum(value.view(uint8), 1)
    if value.dtype is dtype:
        return value
    if value.dtype in _FORMATS:
        value = _widen(value)
    if dtype.is_complex and not value.dtype.is_complex:
        real = convert(value, dtype.real)
        return ir.interleave(real, real.match(0))
    if dtype is bool_:
        return value.differs(0).cast(bool_)
    if dtype in _FORMATS:
        return _narrow(_round_to_odd(value) if value.dtype is float64 else value.cast(float32), dtype)
    if dtype.is_exact and not value.dtype.is_exact and dtype is not uint64:
        value = value.cast(int32 if int32.holds(dtype) else int64)  # so that it wraps
    return value.cast(dtype)


def convert_operand(value: Value, dtype: DType, wanted: DType) -> Value:
    """Convert an operand to the product's `dtype`, and then to the type `wanted` by the multiplier."""
    return convert(value if dtype.holds(value.dtype) else convert(value, dtype), wanted)


def _converts_halves(dtype: DType) -> bool:
    return dtype is float16 and (ir.target.get().has("f16c") or ir.target.get().is_arm)


def _halves(lanes: int) -> llvm.Type:
    return llvm.HalfType() if lanes == 1 else llvm.VectorType(llvm.HalfType(), lanes)


def _widen(value: Value) -> Value:
    """Return a narrow float as a float32."""
    dtype, emit = value.dtype, ir.builder.get()
    if _converts_halves(dtype):
        halves = emit.bitcast(value.ref, _halves(value.lanes))
        return Value(emit.fpext(halves, ir.llvm_type(float32, value.lanes)), float32, value.lanes)
    bits, width = value.view(ir.unsigned(dtype.itemsize)).cast(uint32), 8 * dtype.itemsize
    if dtype is bfloat16:
        return (bits << 16).view(float32)
    (bias, overflow, nan), fraction_bits = _FORMATS[dtype], dtype.digits - 1
    magnitude = bits & ((1 << width - 1) - 1)
    normal = (magnitude << _FRACTION_BITS - fraction_bits) + (_BIAS - bias << _FRACTION_BITS)
    subnormal = magnitude.view(int32).cast(float32) * 2.0 ** (1 - bias - fraction_bits)
    result = select(magnitude < 1 << fraction_bits, subnormal, normal.view(float32))
    result = select(magnitude.equals(overflow), math.nan if overflow == nan else math.inf, result)
    result = select(magnitude > overflow, math.nan, result)
    return (result.view(uint32) | (bits >> width - 1 << 31)).view(float32)


def _narrow(value: Value, dtype: DType) -> Value:
    """Round a float32 to the nearest value of a narrower type, ties to even."""
    if _converts_halves(dtype):
        emit = ir.builder.get()
        halves = emit.fptrunc(value.ref, _halves(value.lanes))
        return Value(emit.bitcast(halves, ir.llvm_type(dtype, value.lanes)), dtype, value.lanes)
    (bias, overflow, nan), dropped = _FORMATS[dtype], float32.digits - dtype.digits
    bits = value.view(uint32)

    def rounded(bits: Value) -> Value:
        return (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) >> dropped

    if dtype is bfloat16:  # which has float32's exponents
        return select(value.differs(value), nan, rounded(bits)).cast(uint16).view(dtype)
    magnitude = bits & 0x7FFFFFFF
    normal = ir.minimum(rounded(magnitude - (_BIAS - bias << _FRACTION_BITS)), overflow)
    # Adding a float whose last bit is worth the smallest subnormal makes the hardware round.
    anchor = value.match(2.0 ** (1 - bias + dropped))
    subnormal = (magnitude.view(float32) + anchor).view(uint32) - anchor.view(uint32)
    result = select(magnitude.view(float32) < 2.0 ** (1 - bias), subnormal, normal)
    result = select(magnitude > _INFINITY, nan, result) | (bits >> 31 << 8 * dtype.itemsize - 1)
    return result.cast(ir.unsigned(dtype.itemsize)).view(dtype)


def _round_to_odd(value: Value) -> Value:
    """Return a float32 whose last bit is set if it is inexact, so that rounding it again is right."""
    nearest = value.cast(float32)
    back = nearest.cast(float64)
    went_up = ir.intrinsic("fabs", back) > ir.intrinsic("fabs", value)
    return ((nearest.view(uint32) - went_up.cast(uint32)) | back.differs(value).cast(uint32)).view(float32)
