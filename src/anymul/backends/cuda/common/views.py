"""Turns a problem's views into the arguments of programs."""

from __future__ import annotations

import math

from anymul.backends.cuda.common.arguments import Matrix, Result
from anymul.backends.cuda.steps import Number, Pointer, Scalar
from anymul.core.operands import Operand, Slot, first_scalar, operands
from anymul.core.problem import ALIGNMENT, Problem, View


def needs_wide_indices(problem: Problem) -> bool:
    return max(problem.count, problem.m, problem.n, problem.k) >= 2**29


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


def vector_length(view: View) -> int:
    """Return how many consecutive elements can always be moved as one aligned access, edges included."""
    if not view.aligned or 1 not in view.strides[-2:]:
        return 1
    run = -1 if view.column_stride == 1 else -2
    others = [stride for axis, stride in enumerate(view.strides, -len(view.strides)) if axis != run]
    return math.gcd(ALIGNMENT // view.dtype.itemsize, view.shape[run], *others)


def matrix(view: View, pointer: Pointer, wide: bool) -> Matrix:
    parts, vector = 1 + view.dtype.is_complex, vector_length(view)

    def size(axis: int) -> Number:
        return Number(view.shape[axis], wide, vector if view.strides[axis] == 1 else 1)

    def stride(value: int) -> Number:
        return Number(value * parts, True, vector * parts)

    row_stride, column_stride = (parts if value == 1 else stride(value) for value in view.strides[-2:])
    batch_strides = tuple(map(stride, view.batch_strides))
    return Matrix(
        pointer, size(-2), size(-1), row_stride, column_stride, batch_strides, view.dtype, view.conjugate
    )


def pointer_to(operand: Operand) -> Pointer:
    """Return a pointer to the operand's real numbers."""
    return Pointer(operand.slot, operand.view.dtype.real, operand.view.aligned)


def as_reals(view: View) -> View:
    """View a row-major complex matrix as the real one with twice the columns."""
    *outer, (columns, _) = view.axes()
    axes = [(n, 2 * stride) for n, stride in outer] + [(2 * columns, 1)]
    return View(view.dtype.real, (), (), view.aligned).with_axes(axes)


def result(problem: Problem, symmetric: bool = False) -> Result:
    wide, view = needs_wide_indices(problem), problem.c
    if problem.dtype.is_complex and view.row_major:
        view = as_reals(view)
    c = matrix(view, pointer_to(Operand(view, Slot.C)), wide)
    if problem.dtype.is_complex and view.dtype.is_complex:
        c = c._replace(columns=Number(2 * view.columns, wide, 2))

    def extra(operand: Operand) -> Matrix:
        view = operand.view
        described = matrix(view, pointer_to(operand), wide)
        return described._replace(
            row_stride=described.row_stride if view.row_stride else None,
            column_stride=described.column_stride if view.column_stride else None,
        )

    extras = tuple(extra(operand) for operand in operands(problem) if operand.slot >= Slot.EXTRAS)
    program, first = problem.epilogue, first_scalar(problem)
    scalars = tuple(Scalar(first + i, program.dtype) for i in range(program.scalars)) if program else ()
    return Result(c, numbers(problem.batch, wide), extras, scalars, problem.dtype, program, symmetric)
