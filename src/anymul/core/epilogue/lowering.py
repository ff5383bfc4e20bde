"""Gives a traced expression its types, and flattens it into a kernel's program."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.epilogue import formulas
from anymul.core.epilogue.expression import Expression, apply, fold, lift
from anymul.core.epilogue.formulas import Parts
from anymul.core.epilogue.program import Program, Step

BOOL, INTEGER, REAL, COMPLEX = range(4)  # the values of DType.rank

_ROUNDING = ("rint", "floor", "ceil")
_LOGICAL = {"logical_and": "&", "logical_or": "|", "logical_not": "~"}
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_FRACTIONAL = ("divide", "exp", "log", "sqrt", "tanh", "erf", "sigmoid", "silu", "gelu", "gelu_tanh")


class Types(NamedTuple):
    arithmetic: DType  # the real type in which every step is computed
    result: DType


def _rank_of(kind: type) -> int:
    if issubclass(kind, np.generic):
        return dtypes.parse(kind).rank
    return next(rank for rank, base in enumerate((bool, int, float, complex)) if issubclass(kind, base))


def is_complex(kind: type) -> bool:
    return issubclass(kind, (complex, np.complexfloating))


def parts_of(number: Any) -> tuple[Any, ...]:
    return (number.real, number.imag) if is_complex(type(number)) else (number,)


def checked_integer(number: Any, dtype: DType) -> int:
    integer, limit = int(number), 1 << dtype.digits
    if not (-limit if dtype.kind == "i" else 0) <= integer < limit:
        raise OverflowError(f"{integer} is out of bounds for an epilogue that computes in {dtype}")
    return integer


def infer(
    root: Expression, product: DType, arrays: Sequence[DType], scalars: Sequence[type], default_float: DType
) -> Types:
    """The result keeps the product's dtype, unless some value in the expression is of a higher kind."""
    typed = [product]  # the dtypes of the leaves that have one; Python's numbers have only a kind
    ranks = [product.rank]

    def leaf_rank(node: Expression) -> int:
        if node.operation in ("sum", "array"):
            typed.append(product if node.operation == "sum" else arrays[node.literal])
            return typed[-1].rank
        kind = scalars[node.literal] if node.operation == "scalar" else type(node.literal)
        if issubclass(kind, np.generic):
            typed.append(dtypes.parse(kind))
        return _rank_of(kind)

    def visit(node: Expression, operands: list[int]) -> int:
        if node.operation in _LOGICAL and max(operands) > BOOL:
            raise TypeError(
                f"in an epilogue {_LOGICAL[node.operation]} takes comparisons and bools, not numbers"
            )
        if not operands:
            ranks.append(leaf_rank(node))
        elif node.operation in _COMPARISONS:
            ranks.append(BOOL)
        else:
            values = operands[1:] if node.operation == "where" else operands
            ranks.append(max(*values, REAL if node.operation in _FRACTIONAL else BOOL))
        return ranks[-1]

    fold(root, visit)
    result = product if max(ranks) == product.rank else _raised(max(ranks), product, typed, default_float)
    if not result.is_exact:
        wide = 8 in (result.real.itemsize, product.accumulator.real.itemsize)
        return Types(dtypes.float64 if wide else dtypes.float32, result)
    if result is dtypes.uint64:
        return Types(result, result)
    return Types(dtypes.int32 if all(map(dtypes.int32.holds, [*typed, result])) else dtypes.int64, result)


def _raised(rank: int, product: DType, typed: list[DType], default_float: DType) -> DType:
    """The dtype of a result whose kind is above the product's."""
    if rank == INTEGER:
        integers = [dtype for dtype in typed if dtype.rank == INTEGER]
        return functools.reduce(dtypes.promote, integers or [dtypes.int64])
    floats = [dtype.real for dtype in typed if not dtype.is_exact] or [default_float]
    real = product if product.rank == REAL else functools.reduce(dtypes.promote, floats, floats[0])
    return dtypes.promote(real, dtypes.complex64) if rank == COMPLEX else real


def lower(
    root: Expression, product: DType, arrays: Sequence[DType], scalars: Sequence[type], default_float: DType
) -> tuple[Program, DType]:
    arithmetic, result = infer(root, product, arrays, scalars, default_float)
    starts = [0, *itertools.accumulate(1 + is_complex(kind) for kind in scalars)]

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
        if any(len(parts) == 2 for parts in operands):
            if name not in formulas.COMPLEX:
                raise TypeError(f"an epilogue cannot take {name} of a complex number")
            return formulas.COMPLEX[name](*operands)
        if name in _ROUNDING and arithmetic.is_exact:
            return operands[0]
        reals = [real for (real,) in operands]
        if name == "gelu":
            return (formulas.gelu(reals[0], result),)
        return (formulas.REAL[name](*reals) if name in formulas.REAL else apply(name, *reals),)

    parts = fold(root, expand)
    if result.is_complex:
        parts = formulas.widened(parts)
    elif result is dtypes.bool_:
        parts = (formulas.where(parts[0], 1, 0),)
    return _flatten(parts, arithmetic, starts[-1]), result


def _flatten(parts: Parts, dtype: DType, scalars: int) -> Program:
    steps: list[Step] = []
    positions: dict[str, int] = {}  # by the step's text, in which 0.0 and -0.0 differ

    def emit(node: Expression, operands: list[int]) -> int:
        if node.operation == "constant":
            value = checked_integer(node.literal, dtype) if dtype.is_exact else float(node.literal)
            step = Step("constant", (value,))
        else:
            step = Step(node.operation.replace("rint", "round"), tuple(operands) or node.literal)
        position = positions.setdefault(repr(step), len(steps))
        if position == len(steps):
            steps.append(step)
        return position

    outputs = tuple(fold(part, emit) for part in parts)
    return Program(dtype, tuple(steps), outputs, scalars)
