"""`expm1`, `log1p`, `power`, `sin` and `cos`, in terms of the operations that back ends emit.

A compiler may fuse a product into the sum that follows it, so each product that must be exact here is exact
whether or not it is fused.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from anymul.core.dtypes import DType, float32
from anymul.core.epilogue.expression import Expression, apply, lift
from anymul.core.epilogue.formulas import absolute, where

exp, log, rint = (functools.partial(apply, name) for name in ("exp", "log", "rint"))


def _polynomial(x: Expression, coefficients: Sequence[float]) -> Expression:
    """Horner's rule; the constant term comes first."""
    *rest, highest = coefficients
    return functools.reduce(lambda total, coefficient: total * x + coefficient, rest[::-1], lift(highest))


def _expm1(x: Expression, dtype: DType) -> Expression:
    series = [1 / math.factorial(n) for n in range(1, 11 if dtype is float32 else 18)]
    return where(absolute(x) < 0.7, x * _polynomial(x, series), exp(x) - 1)


def _log1p(x: Expression, dtype: DType) -> Expression:
    """`log(1 + x)`, corrected to first order for the rounding of that sum."""
    rounded = 1 + x
    correction = where(rounded > 0, (x - (rounded - 1)) / rounded, 0)
    return where(rounded == 1, x, log(rounded) + where(x < 2.0**dtype.digits, correction, 0))


def power(x: Expression, y: Expression, dtype: DType) -> Expression:
    """C's `pow`, as `exp(y * log(x))` with extra bits in the exponent, whose error `exp` would magnify."""
    size, (limit, grid) = absolute(x), (160, 2.0**5) if dtype is float32 else (1400, 2.0**16)
    logarithm = log(size)
    log_head, y_head = (rint(value * grid) * (1 / grid) for value in (logarithm, y))  # their product is exact
    # The rest of a large logarithm is found again, to more bits. Each `exp` is halved to keep it in range.
    root = exp(log_head * -0.5)
    log_tail = where(absolute(logarithm) > 1, log(size * root * root), logarithm - log_head)
    head, tail = y_head * log_head, (y - y_head) * log_head + y * log_tail
    is_moderate, half = where(absolute(head) < limit, absolute(tail) < 8, 0), exp(head * 0.5)
    magnitude = where(is_moderate, half * exp(tail) * half, exp(y * logarithm))
    magnitude = where(size == 1, where(x == 1, 1, where(y == y, 1, y)), magnitude)

    is_whole = rint(y) == y
    is_odd = where(rint(y * 0.5) == y * 0.5, 0, is_whole)
    has_sign = where(x == 0, 1 / x < 0, x < 0)
    signed = where(where(has_sign, is_odd, 0), -magnitude, magnitude)
    is_undefined = where(is_whole, 0, where(x < 0, size < math.inf, 0))
    return where(y == 0, 1, where(y == 1, x, where(is_undefined, math.nan, signed)))


@functools.cache
def _turns_per_radian(bits: int) -> int:
    """2^bits / (2 pi) as an integer, with pi from Machin's formula: 16 atan(1/5) - 4 atan(1/239)."""
    one = 1 << bits + 32
    fifth, small = (
        sum((-1) ** n * (one // ((2 * n + 1) * q ** (2 * n + 1))) for n in range(bits // 4 + 8))
        for q in (5, 239)
    )
    return (one << bits) // (32 * fifth - 8 * small)


def _turns(x: Expression, dtype: DType) -> tuple[Expression, Expression]:
    """x / (2 pi) as a number of quarter turns modulo 4, and what is left of it in turns (Payne and Hanek).

    x is cut in halves, and 1 / (2 pi) into words of that width, so that their products are exact. Words whose
    products are whole turns are skipped, by choosing a window of words from the size of x.
    """
    width, window = dtype.digits // 2, 8
    windows = (dtype.limits.maxexp - dtype.digits) // width + 1
    bits = width * (windows + window)
    words = [(_turns_per_radian(bits) >> shift) % 2**width for shift in range(bits - width, -1, -width)]
    size, scale = absolute(x), lift(1)
    chosen = [lift(word * 2.0 ** (-width * (i + 1))) for i, word in enumerate(words[:window])]
    for start in range(1, windows):
        skips = size >= 2.0 ** (dtype.digits - 1 + width * start)
        scale = where(skips, 2.0 ** (-width * start), scale)
        chosen = [
            where(skips, words[start + i] * 2.0 ** (-width * (i + 1)), old) for i, old in enumerate(chosen)
        ]
    x = x * scale
    spread = x * 2.0 ** (dtype.digits - width) + x  # Veltkamp's split
    head = spread - (spread - x)

    high = low = lift(0)
    for i, word in enumerate(chosen):
        for half in (head, x - head):
            term = half * word
            term = term - rint(term) if i < 4 else term
            total = high + term  # Knuth's two-sum
            added = total - high
            high, low = total, low + ((high - (total - added)) + (term - added))
        if i == 3:  # the later words are small, and must meet a sum that has already cancelled
            quarters = rint(4 * (high + low))
            high = high - quarters * 0.25
            high, low = high + low, low - ((high + low) - high)
    return quarters, high + low


def _sine(shift: int, x: Expression, dtype: DType) -> Expression:
    """The sine of x plus `shift` quarter turns."""
    quarters, rest = _turns(x, dtype)
    is_reduced = absolute(x) < math.pi / 4
    angle, quarters = where(is_reduced, x, rest * math.tau), where(is_reduced, 0, quarters) + shift
    square, terms = angle * angle, range(1, 6 if dtype is float32 else 10)
    sine = angle + angle * square * _polynomial(
        square, [(-1) ** n / math.factorial(2 * n + 1) for n in terms]
    )
    cosine = 1 + square * _polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in terms])
    quadrant = quarters - 4 * rint(quarters * 0.25 - 0.375)
    value = where(absolute(quadrant - 2) == 1, cosine, where(angle == 0, angle, sine))
    return where(quadrant > 1, -value, value)


Formula = Callable[[Expression, DType], Expression]
FUNCTIONS: dict[str, Formula] = {"expm1": _expm1, "log1p": _log1p}
# These take hundreds of steps, so they stay whole in a program, for back ends that have their own.
FALLBACKS: dict[str, Formula] = {"sin": functools.partial(_sine, 0), "cos": functools.partial(_sine, 1)}
