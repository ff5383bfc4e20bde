"""The operations of an epilogue, on whole vectors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from anymul.backends.cpu.codegen.ir import Value, intrinsic, multiply_add, round_to_even, select
from anymul.core.dtypes import DType, float32, float64, int32, int64

_BITS = {float32: int32, float64: int64}
_BIAS = {float32: 127, float64: 1023}
# Floats are written in hexadecimal, since Python parses decimals in the rounding mode of the moment.
_LN2_HEAD, _LN2_TAIL = 355 / 512, float.fromhex("-0x1.bd0105c610ca8p-13")  # head * exponent is exact


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    result = x.match(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def _clamp(x: Value, low: float, high: float) -> Value:
    """Limit `x` to a range. NaN stays NaN."""
    return select(x < low, low, select(x > high, high, x))


def _power_of_two(exponent: Value, dtype: DType) -> Value:
    return ((exponent + _BIAS[dtype]) << dtype.digits - 1).view(dtype)


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """Return an integer n and a small f for which exp(x) = 2^n (1 + f)."""
    bits = _BITS[x.dtype]
    anchor = x.match(1.5 * 2.0 ** (x.dtype.digits - 1))  # adding it puts an integer in the last bits
    n = round_to_even(x * (1 / math.log(2)))
    rest = multiply_add(n, -_LN2_TAIL, multiply_add(n, -_LN2_HEAD, x))
    taylor = [1 / math.factorial(power) for power in range(2, 8 if x.dtype is float32 else 14)]
    fraction = multiply_add(rest * rest, _polynomial(rest, taylor), rest)
    return (n + anchor).view(bits) - anchor.view(bits), fraction


def _exp(x: Value) -> Value:
    """Return exp(x). A result of zero is selected, since a product that underflows is slow."""
    vanishes, highest = x < -math.log(2) * (_BIAS[x.dtype] + x.dtype.digits), _BIAS[x.dtype]
    n, fraction = _split_exponential(select(vanishes, 0, select(x > highest, highest, x)))
    # Two factors reach the subnormals and infinity, which one exponent field cannot.
    result = (fraction + 1) * _power_of_two(n >> 1, x.dtype) * _power_of_two(n - (n >> 1), x.dtype)
    return select(vanishes, 0, result)


def _tanh(x: Value) -> Value:
    n, fraction = _split_exponential(2 * _clamp(intrinsic("fabs", x), 0, 20))
    scale = _power_of_two(n, x.dtype)
    expm1 = multiply_add(fraction, scale, scale - 1)
    return intrinsic("copysign", expm1 / (expm1 + 2), x)


def _log(x: Value) -> Value:
    dtype, bits, fraction_bits = x.dtype, _BITS[x.dtype], x.dtype.digits - 1
    subnormal = x < 2.0 ** (1 - _BIAS[dtype])
    normal = select(subnormal, x * 2.0**dtype.digits, x).view(bits)
    exponent = (normal - x.match(math.sqrt(0.5)).view(bits)) >> fraction_bits
    f = (normal - (exponent << fraction_bits)).view(dtype) - 1
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    s = f / (f + 2)
    series = [2 / (2 * power + 3) for power in range(4 if dtype is float32 else 10)]
    near_one = multiply_add(s, multiply_add(s * s, _polynomial(s * s, series), -f), f)
    n = exponent.cast(int32).cast(dtype) - select(subnormal, dtype.digits, x.match(0))
    result = multiply_add(n, _LN2_HEAD, multiply_add(n, _LN2_TAIL, near_one))
    return select(x > 0, select(x < math.inf, result, x), select(x.equals(0), -math.inf, x.match(math.nan)))


@cache
def _erfc_fit(dtype: DType) -> tuple[float, list[float]]:
    """Where erf rounds to 1, and up to there erfc(x) exp(x^2) as a polynomial in 1/x - 1/2."""
    end, degree = (4.0, 7) if dtype is float32 else (6.0, 21)
    scaled = np.vectorize(lambda t: math.erfc(1 / (t + 0.5)) * math.exp((t + 0.5) ** -2))
    nodes = np.polynomial.polyutils.mapdomain(
        np.polynomial.chebyshev.chebpts1(200), (-1, 1), (1 / end - 0.5, 0.5)
    )
    fit = np.polynomial.Chebyshev.fit(nodes, scaled(nodes), degree)
    return end, list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef.real))


def _erf(x: Value) -> Value:
    end, fit = _erfc_fit(x.dtype)
    terms = range(11 if x.dtype is float32 else 19)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    size = intrinsic("fabs", x)
    large = _clamp(size, 1, end)
    n, fraction = _split_exponential(-large * large)
    complement = (fraction + 1) * _power_of_two(n, x.dtype) * _polynomial(x.match(1) / large - 0.5, fit)
    return select(size < 1, x * _polynomial(x * x, taylor), intrinsic("copysign", 1 - complement, x))


def _extreme(beats: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    return select(beats(x, y) | x.differs(x), x, y)


def _indicator(compare: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    return select(compare(x, y), 1, x.match(0))


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "less": partial(_indicator, operator.lt),
    "less_equal": partial(_indicator, operator.le),
    "equal": partial(_indicator, Value.equals),
    "minimum": partial(_extreme, operator.lt),
    "maximum": partial(_extreme, operator.gt),
    "where": lambda condition, yes, no: select(condition.differs(0), yes, no),
    "round": round_to_even,
    "sqrt": partial(intrinsic, "sqrt"),
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "erf": _erf,
}
