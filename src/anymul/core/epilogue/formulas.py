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


def _absolute(x: Expression) -> Expression:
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
    "absolute": _absolute,
    "conjugate": lambda x: x,
    "real": lambda x: x,
    "imag": lambda x: ZERO,
    "greater": lambda x, y: apply("less", y, x),
    "greater_equal": lambda x, y: apply("less_equal", y, x),
    "not_equal": lambda x, y: 1 - (x == y),
    "logical_and": lambda x, y: where(x, y, 0),
    "logical_or": lambda x, y: where(x, 1, y),
    "logical_not": lambda x: x == 0,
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
    return z[0] + w[0], z[1] + w[1] if len(z) == len(w) else max(z, w, key=len)[1]


def _negative(z: Parts) -> Parts:
    return tuple(-part for part in z)


def _multiply(z: Parts, w: Parts) -> Parts:
    if len(z) != len(w):
        (factor,), parts = sorted((z, w), key=len)
        return tuple(factor * part for part in parts)
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _normalised(z: Parts) -> tuple[Expression, Expression, Expression]:
    """The larger part's magnitude, and both parts divided by it, so that their squares stay in range."""
    scale = apply("maximum", *map(_absolute, z))
    scale = where(scale == 0, 1, where(scale == math.inf, 1, scale))
    return scale, z[0] / scale, z[1] / scale


def _divide(z: Parts, w: Parts) -> Parts:
    if len(w) == 1:
        return tuple(part / w[0] for part in z)
    scale, x, y = _normalised(w)
    return tuple(part / (x * x + y * y) / scale for part in _multiply(z, (x, -y)))


def _magnitude(z: Parts) -> Parts:
    scale, x, y = _normalised(z)
    return (scale * apply("sqrt", x * x + y * y),)


def _equal(z: Parts, w: Parts) -> Parts:
    z, w = widened(z), widened(w)
    return (where(z[0] == w[0], z[1] == w[1], 0),)


def _choose(condition: Parts, yes: Parts, no: Parts) -> Parts:
    holds = where(condition[0], 1, condition[1]) if len(condition) == 2 else condition[0]
    chosen = tuple(where(holds, *pair) for pair in zip(widened(yes), widened(no), strict=True))
    return chosen[: max(len(yes), len(no))]


# These apply where at least one operand is complex.
COMPLEX: dict[str, Callable[..., Parts]] = {
    "add": _add,
    "subtract": lambda z, w: _add(z, _negative(w)),
    "multiply": _multiply,
    "divide": _divide,
    "negative": _negative,
    "absolute": _magnitude,
    "conjugate": lambda z: (z[0], -z[1]),
    "real": lambda z: z[:1],
    "imag": lambda z: z[1:],
    "equal": _equal,
    "not_equal": lambda z, w: (1 - _equal(z, w)[0],),
    "rint": lambda z: tuple(apply("rint", part) for part in z),
    "where": _choose,
}
