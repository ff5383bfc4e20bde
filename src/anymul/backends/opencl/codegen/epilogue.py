"""Writes an epilogue's program as OpenCL C."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from anymul.backends.opencl.codegen.elements import c_type
from anymul.core.epilogue.program import Program

_OPERATIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "less": "{0} < {1} ? (number)1 : (number)0",
    "less_equal": "{0} <= {1} ? (number)1 : (number)0",
    "equal": "{0} == {1} ? (number)1 : (number)0",
    "minimum": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "maximum": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "where": "{0} != (number)0 ? {1} : {2}",
    "round": "rint({0})",
    **{name: name + "({0})" for name in ("exp", "log", "sqrt", "tanh", "erf")},
}
# PoCL's erf takes three times as long. The polynomials are minimax fits, of erf(x) / x - 1 in x^2 below 1
# and of log(erfc(x)) in x - 1 above; the result is within two roundings.
ERF = """
INLINE floatN fitted_erf(floatN x) {
    const floatN size = fabs(x), s = x * x, t = (size > 4.2f ? 4.2f : size) - 1;
    const floatN near = (((((7.853774e-05f * s - 0.0008010169f) * s + 0.005188325f) * s - 0.026853811f) * s
                          + 0.112835854f) * s - 0.37612626f) * s + 0.12837917f;
    const floatN far = (((((0.00013861929f * t - 0.0016360901f) * t + 0.009627131f) * t - 0.041346572f) * t
                         - 0.8431553f) * t - 2.638964f) * t - 1.8496056f;
    return size < 1 ? x + x * near : copysign(1 - exp(far), x);
}
#undef erf
#define erf fitted_erf"""
_WRAPPING = ("add", "subtract", "multiply", "negative")


def emit(
    program: Program, acc_part: Callable[[int], str], array_part: Callable[[int, int], str]
) -> tuple[list[str], Sequence[str]]:
    """Statements that run the program, and the names of the result's parts.

    The two functions give expressions for the leaves, in the program's dtype.
    """
    lane = c_type(program.dtype)
    statements, names = [f"typedef {lane}N number;"], (f"step{i}" for i in itertools.count())

    def assign(expression: Callable[..., str], *arguments: object) -> str:
        name = next(names)
        statements.append(f"const number {name} = {expression(*arguments)};")
        return name

    def constant(value: float) -> str:
        with np.errstate(over="ignore"):
            bits = np.array(value).astype(program.dtype.numpy).view(f"u{program.dtype.itemsize}")
        return f"(number)as_{lane}({bits:#x}{'UL' if program.dtype.itemsize == 8 else 'U'}) /* {value:g} */"

    def wrapping(template: str, *operands: str) -> str:
        """Apply an operation as unsigned, since C leaves signed overflow undefined."""
        return f"as_{lane}N({template.format(*(f'as_u{lane}N({x})' for x in operands))})"

    expressions: dict[str, Callable[..., str]] = {name: text.format for name, text in _OPERATIONS.items()}
    if program.dtype.kind == "i":
        expressions |= {name: partial(wrapping, _OPERATIONS[name]) for name in _WRAPPING}
    expressions |= {
        "sum": acc_part,
        "array": array_part,
        "scalar": "(number)p->scalar{}".format,
        "constant": constant,
    }
    return statements, program.evaluate({name: partial(assign, text) for name, text in expressions.items()})
