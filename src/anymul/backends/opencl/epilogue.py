"""Writes an epilogue's program as OpenCL C."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from anymul.backends.opencl.elements import c_type
from anymul.epilogues.program import Program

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
_WRAPPING = ("add", "subtract", "multiply", "negative")


def emit(
    program: Program, sum_part: Callable[[int], str], array_part: Callable[[int, int], str]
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
        """C leaves signed overflow undefined."""
        return f"as_{lane}N({template.format(*(f'as_u{lane}N({x})' for x in operands))})"

    expressions: dict[str, Callable[..., str]] = {name: text.format for name, text in _OPERATIONS.items()}
    if program.dtype.kind == "i":
        expressions |= {name: partial(wrapping, _OPERATIONS[name]) for name in _WRAPPING}
    expressions |= {
        "sum": sum_part,
        "array": array_part,
        "scalar": "(number)p->scalar{}".format,
        "constant": constant,
    }
    return statements, program.evaluate({name: partial(assign, text) for name, text in expressions.items()})
