"""The operations of an epilogue, on whole vectors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

from anymul.backends.cpu.codegen.ir import Value, intrinsic, multiply_add, round_to_even, select, unsigned
from anymul.core.dtypes import DType, float32, float64, int32, int64

_BITS = {float32: int32, float64: int64}
_BIAS = {float32: 127, float64: 1023}
# Inexact decimals are text, or hexadecimal: on import, Python would parse them in the caller's rounding mode.
_LN2_HEAD, _LN2_TAIL = 355 / 512, float.fromhex("-0x1.bd0105c610ca8p-13")  # head * exponent is exact


def _floats(text: str) -> list[float]:
    return [float(word) for word in text.split()]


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
    dtype, bits, fraction_bits = x.dtype, unsigned(x.dtype.itemsize), x.dtype.digits - 1
    subnormal = x < 2.0 ** (1 - _BIAS[dtype])
    normal = select(subnormal, x * 2.0**dtype.digits, x).view(bits)
    # x = 2^n (1 + f), with 1 + f from sqrt(1/2) to sqrt(2).
    least = x.match(math.sqrt(0.5)).view(bits)
    shifted = normal + (x.match(1).view(bits) - least)
    f = ((shifted & ((1 << fraction_bits) - 1)) + least).view(dtype) - 1
    # AVX2 cannot convert 64-bit integers, so the exponent is put in the last bits of a float.
    anchor = 2.0**fraction_bits
    biased = ((shifted >> fraction_bits) | x.match(anchor).view(bits)).view(dtype)
    n = biased - select(subnormal, anchor + _BIAS[dtype] + dtype.digits, x.match(anchor + _BIAS[dtype]))
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    s = f / (f + 2)
    series = [2 / (2 * power + 3) for power in range(4 if dtype is float32 else 10)]
    near_one = multiply_add(s, multiply_add(s * s, _polynomial(s * s, series), -f), f)
    result = multiply_add(n, _LN2_HEAD, multiply_add(n, _LN2_TAIL, near_one))
    return select(x > 0, select(x < math.inf, result, x), select(x.equals(0), -math.inf, x.match(math.nan)))


# Polynomials for erf, constant term first. Each interpolates its function at the Chebyshev nodes of its
# interval, as `mpmath.chebyfit(function, interval, len(coefficients))` gives it at 50 digits.
_ERF_IS_ONE = {float32: 4.0, float64: 6.0}  # from here on, after rounding
# erf(x) / x - 1 in x^2, for x up to 1.
_ERF_NEAR = {
    float32: """
        0.12837916584835093 -0.37612626666720334 0.11283594715160218 -0.026854212010626412
        0.005189087423433974 -0.000801686428716587 7.875875062685488e-05
    """,
    float64: """
        0.12837916709551256 -0.37612638903183543 0.11283791670945006 -0.02686617064323777
        0.0052239776071164225 -0.0008548325975389692 0.00012055294904839707 -1.492473690741966e-05
        1.6447424703317362e-06 -1.6208483801871705e-07 1.3720064546777686e-08 -7.795898827002142e-10
    """,
}
# erfc(x) exp(x^2) in 1/x - 1/2, for x from 1 to _ERF_IS_ONE.
_ERF_FAR = {
    float32: """
        0.255395653404473 0.4271861707060699 -0.18552294433096672 0.022801451815162185 0.06451671271437592
        -0.08605061100814929 0.05986184780895466 -0.019605029369706144
    """,
    float64: """
        0.2553956763105058 0.42718584741396515 -0.18552765317153377 0.0228480399414253 0.06458588467999028
        -0.0875044743276049 0.06278840210078587 -0.011639573868598012 -0.04318651712940917
        0.08087009372760295 -0.08631213346740291 0.053572771212678345 0.011686287394301264
        -0.09132986719609983 0.15803263156227718 -0.1855199431105127 0.14902699004402276
        -0.0015854839246452277 -0.27632763702658325 0.5099032222148917 -0.43501164145120297
        0.15009096484598697
    """,
}


def _erf(x: Value) -> Value:
    size = intrinsic("fabs", x)
    large = _clamp(size, 1, _ERF_IS_ONE[x.dtype])
    n, fraction = _split_exponential(-large * large)
    scaled = _polynomial(x.match(1) / large - 0.5, _floats(_ERF_FAR[x.dtype]))
    complement = (fraction + 1) * _power_of_two(n, x.dtype) * scaled
    near = multiply_add(x, _polynomial(x * x, _floats(_ERF_NEAR[x.dtype])), x)
    return select(size < 1, near, intrinsic("copysign", 1 - complement, x))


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
