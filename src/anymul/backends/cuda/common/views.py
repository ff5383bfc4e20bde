"""Turns a problem's views into the arguments of programs."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from typing import Any

from anymul.backends.cuda.common.arguments import Axes, Matrix, Result
from anymul.backends.cuda.steps import Number, Pointer, Scalar
from anymul.core.operands import Operand, Slot, first_scalar, operands
from anymul.core.problem import ALIGNMENT, Problem, TensorView, View, per_problem
from anymul.core.symbolic import gcd, maximum, pin


@per_problem
def needs_wide_indices(problem: Problem) -> bool:
    return reduce(maximum, (problem.count, problem.m, problem.n, problem.k)) >= 2**29


def numbers(values: tuple[int, ...], wide: bool = False) -> tuple[Number, ...]:
    return tuple(Number(value, wide) for value in values)


def distinct(view: View) -> tuple[int, ...]:
    """Return the batch with 1 along each axis on which the operand is broadcast."""
    return tuple(n if stride else 1 for n, stride in view.axes()[:-2])


def places(batch: tuple[int, ...]) -> tuple[int, ...]:
    """Return the dense strides of a batch, counted in matrices, with 0 for axes of length 1."""
    return tuple(math.prod(batch[i + 1 :]) * (n > 1) for i, n in enumerate(batch))


def is_across_k(view: View) -> bool:
    """Whether an operand is MN-major: its rows lie closer together in memory than its steps along K."""
    return 0 < abs(view.row_stride) < abs(view.column_stride)


def longest_vector(view: View) -> int:
    """Return how many consecutive elements can always be moved as one aligned access, edges included."""
    if not view.aligned or 1 not in view.strides[:-3:-1]:
        return 1
    run = -1 if view.column_stride == 1 else -2
    if isinstance(view, TensorView):
        *outer, (length, inner) = view.sides[run]
        apart = [*view.batch_strides, *(stride for _, stride in (*outer, *view.sides[-3 - run]))]
        return gcd(ALIGNMENT // view.dtype.itemsize, length, *apart) if inner == 1 else 1
    others = [stride for axis, stride in enumerate(view.strides, -len(view.strides)) if axis != run]
    return gcd(ALIGNMENT // view.dtype.itemsize, view.shape[run], *others)


def vector_length(view: View) -> int:
    """Return the elements in an access: a whole vector, or else one. Each width between would be a binary."""
    whole = ALIGNMENT // view.dtype.itemsize
    return whole if longest_vector(view) == whole else 1


def matrix(view: View, pointer: Pointer, wide: bool, vector: int | None = None) -> Matrix:
    parts, vector = 1 + view.dtype.is_complex, vector or vector_length(view)
    strides = view.strides[-2:]
    # A lone column takes the code of rows that lie side by side.
    is_unit = (False, True) if vector == 1 and view.columns == 1 else [stride == 1 for stride in strides]

    def stride(value: int) -> Number:
        return Number(value * parts, True, vector * parts)

    rows, columns = (
        Number(n, wide, vector if unit else 1) for n, unit in zip(view.shape[-2:], is_unit, strict=True)
    )
    row_stride, column_stride = (
        parts if unit else stride(x) for x, unit in zip(strides, is_unit, strict=True)
    )
    batch_strides = tuple(map(stride, view.batch_strides))
    pointer = replace(pointer, aligned=pointer.aligned and vector * parts > 1)
    described = Matrix(
        pointer, rows, columns, row_stride, column_stride, batch_strides, view.dtype, view.conjugate
    )
    if not isinstance(view, TensorView):
        return described
    fields: list[tuple[Any, ...]] = []
    for *outer, (length, inner) in view.sides:
        # Triton sees that a vector lies within one run if it is told what divides the run's length.
        sizes = *(Number(n, wide) for n, _ in outer), Number(length, wide, vector if inner == 1 else 1)
        fields += sizes, (*(stride(x) for _, x in outer), parts if inner == 1 else stride(inner))
    return described._replace(row_stride=None, column_stride=None, axes=Axes(*fields))


def pointer_to(operand: Operand) -> Pointer:
    """Return a pointer to the operand's real numbers."""
    return Pointer(operand.slot, operand.view.dtype.real, operand.view.aligned)


def has_real_rows(view: View) -> bool:
    """Return whether `as_reals` can view this complex matrix."""
    return view.row_major and not isinstance(view, TensorView)


def as_reals(view: View) -> View:
    """View a row-major complex matrix as the real one with twice the columns."""
    *outer, (columns, _) = view.axes()
    axes = [(n, 2 * stride) for n, stride in outer] + [(2 * columns, 1)]
    return View(view.dtype.real, (), (), view.aligned).with_axes(axes)


def result(problem: Problem, symmetric: bool = False, exact: bool = False) -> Result:
    """Return where the sums go. With `exact`, vectors have whatever width the arrays allow."""

    def described_as(view: View, slot: int) -> Matrix:
        vector = pin(longest_vector(view)) if exact else None
        return matrix(view, pointer_to(Operand(view, slot)), wide, vector)

    wide, view = needs_wide_indices(problem), problem.c
    if problem.dtype.is_complex and has_real_rows(view):
        view = as_reals(view)
    c = described_as(view, Slot.C)
    if problem.dtype.is_complex and view.dtype.is_complex:
        c = c._replace(columns=Number(2 * view.columns, wide, 2))

    def extra(operand: Operand) -> Matrix:
        view = operand.view
        described = described_as(view, operand.slot)
        return described._replace(
            row_stride=described.row_stride if view.row_stride else None,
            column_stride=described.column_stride if view.column_stride else None,
        )

    arrays = operands(problem)[: -1 - problem.indexed if problem.ragged else None]  # less index and offsets
    extras = tuple(extra(operand) for operand in arrays if operand.slot >= Slot.EXTRAS)
    program, first = problem.epilogue, first_scalar(problem)
    scalars = tuple(Scalar(first + i, program.dtype) for i in range(program.scalars)) if program else ()
    batch = numbers(problem.batch, wide)
    return Result(c, batch, extras, scalars, problem.dtype, program, symmetric, problem.pooling)
