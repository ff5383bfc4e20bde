"""Every operation of `anymul.ops`, real and complex, in terms of the few that back ends emit."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from anymul.core.dtypes import DType, float16
from anymul.core.epilogue.expression import Expression, apply, lift

Parts = tuple[Expression, ...]  # a real value, or the real and imaginary parts of a complex one

ZERO = lift(0)
# A minimax fit of log(Phi(t)) for t <= 0, highest power first, where Phi is the normal distribution function.
# Phi comes out within 2^-15 * Phi + 2^-26: a small part of one rounding to a 16-bit type.
_LOG_PHI = (0.00027877801, 0.0045581428, 0.035087501, -0.31956775, 0.7975264, -math.log(2))


def where(condition: Expression, yes: Expression | float, no: Expression | float) -> Expression:
    return apply("where", condition, yes, no)


def absolute(x: Expression) -> Expression:
    return where(x <= 0, 0 - x, x)


def _floor(x: Expression) -> Expression:
    nearest = apply("rint", x)
    return nearest - (x < nearest)


def _times_sigmoid(factor: Expression | float, negated: Expression) -> Expression:
    return factor / (1 + apply("exp", negated))


def _gelu_tanh(x: Expression) -> Expression:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel.
    slope = -2 * math.sqrt(2 / math.pi)
    return _times_sigmoid(x, x * (x * x * (0.044715 * slope) + slope))


def gelu(x: Expression, result: DType) -> Expression:
    if result.digits > float16.digits:
        return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))
    # gelu(x) = max(x, 0) + t * Phi(t) for t = -|x|, which takes half the instructions of erf.
    # Phi(-16) underflows to 0, and the bound keeps an infinite x from multiplying that.
    tail = apply("maximum", apply("minimum", x, -x), -16)
    log_phi = functools.reduce(
        lambda total, coefficient: total * tail + coefficient, _LOG_PHI[1:], lift(_LOG_PHI[0])
    )
    return tail * apply("exp", log_phi) + apply("maximum", x, 0)


REAL: dict[str, Callable[..., Expression]] = {
    "absolute": absolute,
    "conjugate": lambda x: x,
    "real": lambda x: x,
    "imag": lambda x: ZERO,
    "greater": lambda x, y: apply("less", y, x),
    "greater_equal": lambda x, y: apply("less_equal", y, x),
    "not_equal": lambda x, y: 1 - (x == y),
    "logical_and": lambda x, y: where(x, y, 0),
    "logical_or": lambda x, y: where(x, 1, y),
    "logical_not": lambda x: x == 0,
    "to_bool": lambda x: 1 - (x == 0),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "relu": lambda x: apply("maximum", x, 0),
    "sigmoid": lambda x: _times_sigmoid(1, -x),
    "silu": lambda x: _times_sigmoid(x, -x),
    "gelu_tanh": _gelu_tanh,
}


def widened(z: Parts) -> Parts:
    return (*z, ZERO)[:2]


def _add(z: Parts, w: Parts) -> Parts:
    (a, b), (c, d) = widened(z), widened(w)
    return a + c, b + d


def _subtract(z: Parts, w: Parts) -> Parts:
    (a, b), (c, d) = widened(z), widened(w)
    return a - c, b - d


def _multiply(z: Parts, w: Parts) -> Parts:
    if len(z) == len(w) == 1:
        return (z[0] * w[0],)
    (a, b), (c, d) = widened(z), widened(w)
    return a * c - b * d, a * d + b * c


def _divide(z: Parts, w: Parts) -> Parts:
    """Smith's algorithm, with the infinities and NaN that it gives in NumPy and PyTorch."""
    if len(z) == len(w) == 1:
        return (z[0] / w[0],)
    (a, b), (c, d) = widened(z), widened(w)
    # Multiplying both sides by -i brings the divisor's larger part to the front.
    in_order = absolute(c) >= absolute(d)
    a, b, c, d = (where(in_order, x, y) for x, y in ((a, b), (b, -a), (c, d), (d, -c)))
    is_zero = where(c == 0, d == 0, 0)
    ratio, half = d / c, where(absolute(c) > 2.0**100, 0.5, 1)  # halving keeps the sums below finite
    a, b, size = a * half, b * half, c * half + d * half * ratio
    size = where(is_zero, 0, size)
    return where(is_zero, a, a + b * ratio) / size, where(is_zero, b, b - a * ratio) / size


def _magnitude(z: Parts) -> Parts:
    """`hypot`: scaled so that the squares stay in range, and infinite even beside a NaN."""
    x, y = map(absolute, z)
    larger = apply("maximum", x, y)
    ratio = apply("minimum", x, y) / where(larger == 0, 1, larger)
    is_infinite = where(x == math.inf, 1, y == math.inf)
    return (where(is_infinite, math.inf, larger * apply("sqrt", 1 + ratio * ratio)),)


def whole_power(z: Parts, exponent: int) -> Parts:
    """`z` to a constant integer power, by repeated squaring."""
    if exponent == 0:
        return (lift(1), ZERO)[: len(z)]
    result = z
    for bit in f"{abs(exponent):b}"[1:]:
        result = _multiply(result, result)
        result = _multiply(result, z) if bit == "1" else result
    return result if exponent > 0 else _divide((lift(1),), result)


def _equal(z: Parts, w: Parts) -> Parts:
    z, w = widened(z), widened(w)
    return (where(z[0] == w[0], z[1] == w[1], 0),)


def _choose(condition: Parts, yes: Parts, no: Parts) -> Parts:
    holds = where(condition[0], 1, condition[1]) if len(condition) == 2 else condition[0]
    chosen = tuple(where(holds, *pair) for pair in zip(widened(yes), widened(no), strict=True))
    return chosen[: max(len(yes), len(no))]


# These apply where at least one operand is complex. As in the array libraries, a real one then has the
# imaginary part 0, which an infinity turns into NaN.
COMPLEX: dict[str, Callable[..., Parts]] = {
    "add": _add,
    "subtract": _subtract,
    "multiply": _multiply,
    "divide": _divide,
    "negative": lambda z: (-z[0], -z[1]),
    "absolute": _magnitude,
    "conjugate": lambda z: (z[0], -z[1]),
    "real": lambda z: z[:1],
    "imag": lambda z: z[1:],
    "equal": _equal,
    "not_equal": lambda z, w: (1 - _equal(z, w)[0],),
    "to_bool": lambda z: (1 - _equal(z, (ZERO,))[0],),
    "rint": lambda z: tuple(apply("rint", part) for part in z),
    "where": _choose,
}
