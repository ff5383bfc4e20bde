"""Splits a block of float32 rows into the terms of FP16x3 or BF16x6, and takes its range statistics."""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device import guard

# A row's `top` is the biased exponent of its largest entry, which is scaled to 2^14. Entries are strong
# within `_STRONG` binades below that, and faint beyond `_FAINT`.
_SCALED_TOP = tl.constexpr(14)
_STRONG = tl.constexpr(8)
_FAINT = tl.constexpr(27)
LEAST_STRONG, FAINT_BELOW = tl.constexpr(2.0**6), tl.constexpr(2.0**-13)  # the same bounds, after scaling
_LEAST_TOP, _GREATEST_TOP = tl.constexpr(127 - 60), tl.constexpr(127 + 60)
# Lifted by this, even a subnormal float32 splits into normal bfloat16 terms. An interval's sum of lifted
# products is finite while the entries are below 2^36.
LIFT = tl.constexpr(2.0**24)
_TOO_LARGE_TO_LIFT = tl.constexpr(127 + 36)
_INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def _magnitudes(x):
    """Return the magnitudes' bits, which order as the floats do and put NaN above infinity."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def has_fraction(x):
    capped = tl.minimum(tl.abs(x), 2.0**23)
    return capped + 2.0**23 - 2.0**23 != capped


@triton.jit
def _below(bits, exponent):
    """Return which magnitudes are under a power of two, and not zero."""
    return (bits - 1).to(tl.uint32, bitcast=True) < tl.cast((exponent << 23) - 1, tl.uint32)


@triton.jit
def clamped_top(largest):
    """Return the exponent by which a row is scaled, from the bits of its largest magnitude."""
    return tl.minimum(tl.maximum(largest >> 23, _LEAST_TOP), _GREATEST_TOP)


@triton.jit
def unscaling(top):
    """Return the power of two that takes a scaled row back to its size."""
    return ((top - _SCALED_TOP) << 23).to(tl.float32, bitcast=True)


@triton.jit
def scaled_rows(x, top):
    return x * ((254 + _SCALED_TOP - top) << 23).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def _full_stats(x, largest, least, top, strong):
    """Return the word of range statistics of a block that fails `survey`'s quick test."""
    scaled = scaled_rows(x, top)
    has_low = scaled.to(tl.float16).to(tl.float32) != scaled
    is_faint = _below(_magnitudes(x), (top - _FAINT)[:, None])
    # One reduction makes three counts, in fields of 10 bits.
    counts = tl.sum(is_faint + tl.where(has_fraction(x), 1 << 10, 0) + tl.where(has_low, 1 << 20, 0), 1)
    faint, fractions, lows = counts & 1023, counts >> 10 & 1023, counts >> 20
    # A NaN makes NaN of all its row's results at any level, so that row matters as little as one of zeros.
    matters = (largest > 0) & (largest <= _INFINITY)
    surplus = tl.where(matters, strong - faint, guard.NO_ROW)
    faint_surplus = tl.min(tl.where(faint > 0, surplus, guard.NO_ROW), 0)
    has_integers = (fractions == 0) & _below(least, 127 + 24)
    flags = (
        tl.where(lows + faint > 0, guard.HAS_LOW, 0)
        | tl.where(has_integers, guard.HAS_INTEGERS, 0)
        | tl.where(has_integers & (strong == 1) & (largest & 0x7FFFFF == 0), guard.HAS_ONE_HOT, 0)
        | tl.where(top != largest >> 23, guard.NEEDS_BF16X6, 0)
        | tl.where(largest >> 23 >= _TOO_LARGE_TO_LIFT, guard.EXTREME, 0)
    )
    flags = tl.where(matters, flags, 0)
    # A block that could pass only beside a nearly uniform partner goes straight to BF16x6.
    hopeless = tl.where(faint_surplus < x.shape[1] // 16, guard.NEEDS_BF16X6, 0)
    return guard.make_stats(tl.reduce(flags, 0, guard.either) | hopeless, tl.min(surplus, 0), faint_surplus)


@triton.jit
def survey(x):
    """Return the block's word of range statistics, and the exponent by which each row is scaled."""
    bits = _magnitudes(x)
    largest = tl.max(bits, 1)
    least = tl.min((bits - 1).to(tl.uint32, bitcast=True), 1).to(tl.int32, bitcast=True) + 1  # zeros apart
    top = clamped_top(largest)
    strong = tl.sum((bits >= ((top - _STRONG) << 23)[:, None]).to(tl.int32), 1)
    # Most blocks have no row that is faint, out of range or integer, and need no closer look. A row whose
    # largest entry has a fraction is also small enough to lift.
    is_plain = (top == largest >> 23) & ~_below(least, top - _FAINT)
    is_plain &= has_fraction(largest.to(tl.float32, bitcast=True))
    surplus = tl.min(tl.where(is_plain, strong, -1), 0)
    if surplus >= 0:
        stats = guard.make_stats(guard.HAS_LOW, surplus, guard.NO_ROW)
    else:
        stats = _full_stats(x, largest, least, top, strong)
    return stats, top


@triton.jit
def to_fp16x3(x, top):
    """Return two float16 terms, the low one times 2^11, and the power of two that unscales each row."""
    scaled = scaled_rows(x, top)
    high = scaled.to(tl.float16)
    low = ((scaled - high.to(tl.float32)) * 2048).to(tl.float16)
    return (high, low), unscaling(top).to(tl.bfloat16)


@triton.jit
def three_terms(x):
    """Return three float32 numbers of eight bits each that add up to `x`."""
    # Truncating the first keeps it finite, and keeps every partial sum of integers in range.
    high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    # Rounding by hand spares a conversion of one element, which runs at a quarter of the rate.
    middle = ((x - high).to(tl.int32, bitcast=True) + 0x8000 & -0x10000).to(tl.float32, bitcast=True)
    return high, middle, x - high - middle


@triton.jit
def to_bf16x6(x):
    """Return three bfloat16 terms that add up to `x * LIFT`."""
    high, middle, low = three_terms(x * LIFT)
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), low.to(tl.bfloat16)
