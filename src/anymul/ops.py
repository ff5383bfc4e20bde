"""The functions that an epilogue may call, beside Python's arithmetic and comparison operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anymul.core.epilogue.expression import Expression, apply

Operand = Expression | complex


def _named(function: Any, operation: str, summary: str) -> Any:
    """Give the function the name that it has in this module, by which `pickle` finds it."""
    name = {"absolute": "abs", "conjugate": "conj", "rint": "round"}.get(operation, operation)
    function.__name__, function.__qualname__, function.__doc__ = name, name, summary
    return function


def _unary(operation: str, summary: str) -> Callable[[Operand], Expression]:
    def function(x: Operand) -> Expression:
        return apply(operation, x)

    return _named(function, operation, summary)


def _binary(operation: str, summary: str) -> Callable[[Operand, Operand], Expression]:
    def function(x: Operand, y: Operand) -> Expression:
        return apply(operation, x, y)

    return _named(function, operation, summary)


add = _binary("add", "`x + y`.")
subtract = _binary("subtract", "`x - y`.")
multiply = _binary("multiply", "`x * y`.")
divide = _binary("divide", "`x / y`, which is a float for integers too.")
power = _binary("power", "`x ** y`.")
negative = _unary("negative", "`-x`.")
abs = _unary("absolute", "The magnitude of `x`.")
conj = _unary("conjugate", "The complex conjugate.")
real = _unary("real", "The real part.")
imag = _unary("imag", "The imaginary part.")

less = _binary("less", "`x < y`.")
less_equal = _binary("less_equal", "`x <= y`.")
greater = _binary("greater", "`x > y`.")
greater_equal = _binary("greater_equal", "`x >= y`.")
equal = _binary("equal", "`x == y`.")
not_equal = _binary("not_equal", "`x != y`.")
to_bool = _unary("to_bool", "`x != 0`. As an epilogue's last step, it makes the result an array of bools.")
minimum = _binary("minimum", "The smaller of two values, or NaN if either is.")
maximum = _binary("maximum", "The larger of two values, or NaN if either is.")

round = _unary("rint", "The nearest integer; halves go to the even one.")
floor = _unary("floor", "The largest integer that is not above `x`.")
ceil = _unary("ceil", "The smallest integer that is not below `x`.")

exp = _unary("exp", "e to the power `x`.")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "`log(1 + x)`, accurate near 0.")
sqrt = _unary("sqrt", "The square root.")
sin = _unary("sin", "The sine of `x` radians.")
cos = _unary("cos", "The cosine of `x` radians.")
tanh = _unary("tanh", "The hyperbolic tangent.")
erf = _unary("erf", "The error function.")

relu = _unary("relu", "`maximum(x, 0)`.")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-x))`.")
silu = _unary("silu", "`x * sigmoid(x)`.")


def gelu(x: Operand, approximate: str = "none") -> Expression:
    """`x` times the standard normal distribution function; `approximate="tanh"` gives the tanh form."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return apply("gelu" if approximate == "none" else "gelu_tanh", x)


def where(condition: Operand, yes: Operand, no: Operand) -> Expression:
    """`yes` where `condition` is not zero, and `no` elsewhere."""
    return apply("where", condition, yes, no)


def clip(x: Any, min: Operand | None = None, max: Operand | None = None) -> Expression:
    """`x` brought within the bounds that are given."""
    raised = x if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)
