"""Flattens a traced expression into a kernel's program."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.epilogue import elementary, formulas, inference, integers
from anymul.core.epilogue.expression import Expression, apply, fold, lift, value_of
from anymul.core.epilogue.formulas import Parts
from anymul.core.epilogue.inference import Context, Types
from anymul.core.epilogue.program import Program, Step

_ROUNDING = ("rint", "floor", "ceil")


class Lowered(NamedTuple):
    program: Program
    types: Types


def is_complex(kind: type) -> bool:
    return issubclass(kind, (complex, np.complexfloating))


def parts_of(number: Any) -> tuple[Any, ...]:
    return (number.real, number.imag) if is_complex(type(number)) else (number,)


def lower(root: Expression, context: Context) -> Lowered:
    types = inference.infer(root, context)
    context, arithmetic, result = context._replace(product=types.sums), types.arithmetic, types.stored
    product, arrays = context.product, context.arrays
    starts = [0, *itertools.accumulate(1 + is_complex(kind) for kind in context.scalars)]

    def leaf(node: Expression) -> Parts:
        name, index = node.operation, node.literal
        if name == "constant":
            return tuple(map(lift, parts_of(node.literal)))
        if name == "scalar":
            return tuple(Expression(name, literal=(i,)) for i in range(starts[index], starts[index + 1]))
        dtype, prefix = (product, ()) if name == "sum" else (arrays[index], (index,))
        return tuple(Expression(name, literal=(*prefix, part)) for part in range(1 + dtype.is_complex))

    def expand(node: Expression, operands: list[Parts]) -> Parts:
        name = node.operation
        if not operands:
            return leaf(node)
        if name == "power":
            return _power(node, operands[0], operands[1], arithmetic)
        if any(len(parts) == 2 for parts in operands):
            if name not in formulas.COMPLEX:
                raise TypeError(f"an epilogue cannot take {name} of a complex number")
            return formulas.COMPLEX[name](*operands)
        if name in _ROUNDING and arithmetic.is_exact:
            return operands[0]
        reals = [real for (real,) in operands]
        if name == "gelu":
            return (formulas.gelu(reals[0], result),)
        if name in elementary.FUNCTIONS:
            return (elementary.FUNCTIONS[name](reals[0], arithmetic),)
        return (formulas.REAL[name](*reals) if name in formulas.REAL else apply(name, *reals),)

    parts = fold(integers.adapted(value_of(root), context, arithmetic), expand)
    if types.result is dtypes.bool_:
        parts = (formulas.where(parts[0], 1, 0),)
    if result.is_complex:
        parts = formulas.widened(parts)
    return Lowered(_flatten(parts, arithmetic, starts[-1]), types)


def _power(node: Expression, base: Parts, exponent: Parts, arithmetic: DType) -> Parts:
    is_real = len(base) == len(exponent) == 1
    if is_real and not arithmetic.is_exact and inference.goes_by_logarithm(node):
        return (elementary.power(base[0], exponent[0], arithmetic),)
    constant = exponent[0].literal
    if is_real and constant == 0.5:
        return (apply("sqrt", base[0]),)
    if len(exponent) == 2 or exponent[0].operation != "constant" or not float(constant).is_integer():
        raise TypeError("in an epilogue a complex power (**) needs a constant integer exponent")
    return formulas.whole_power(base, int(constant))


def _flatten(parts: Parts, dtype: DType, scalars: int) -> Program:
    steps: list[Step] = []
    positions: dict[str, int] = {}  # by the step's text, in which 0.0 and -0.0 differ

    def emit(node: Expression, operands: list[int]) -> int:
        if node.operation == "constant":
            value = integers.checked(node.literal, dtype) if dtype.is_exact else float(node.literal)
            step = Step("constant", (value,))
        else:
            step = Step(node.operation.replace("rint", "round"), tuple(operands) or node.literal)
        position = positions.setdefault(repr(step), len(steps))
        if position == len(steps):
            steps.append(step)
        return position

    outputs = tuple(fold(part, emit) for part in parts)
    return Program(dtype, tuple(steps), outputs, scalars)
