"""The moduli that a problem takes, and the int8 problem that multiplies its residues."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import WORD
from anymul.backends.cuda.common.operands import GemmOperand, padded
from anymul.backends.cuda.kernels.residues import guard, moduli
from anymul.backends.cuda.kernels.residues.arguments import BarrettModulus
from anymul.backends.cuda.kernels.residues.moduli import CrtTable, Plane
from anymul.backends.cuda.steps import Number
from anymul.core import dtypes
from anymul.core.epilogue.program import Program, Step
from anymul.core.operands import Slot
from anymul.core.problem import Problem, View
from anymul.core.symbolic import deferred, minimum, pin
from anymul.numerics import recipes
from anymul.numerics.crt import MODULI

REDUCER_WORDS = 3  # that the products' epilogue reads for each plane
_FLOAT_MODULI_COUNTS = {
    False: (4, 7, 10, 13, 15, 16),
    True: (8, 13, 16, 17),
}  # counts of moduli, real and complex
_SLICE_TOTALS = (8, 10, 12)  # slices of two rows together; the last table takes any
_USUAL_TERMS = 12_000  # up to here, normal floats take the last table but one

# The epilogue of a `moduli.Reducer`, whose first fields are its arrays.
_REDUCTION = Program(
    WORD,
    (
        *(Step("array", (field, 0)) for field in range(REDUCER_WORDS)),
        Step("sum", (0,)),
        Step("multiply", (3, 1)),
        Step("add", (4, 2)),
        Step("multiply_high", (5, 0)),
    ),
    outputs=(6,),
    scalars=0,
)


def _moduli_for(magnitude: int) -> tuple[int, ...]:
    return pin(deferred(moduli.integer_moduli)(magnitude))


class Scheme:
    """A problem's moduli, planes and CRT tables. Its sizes may be symbolic."""

    def __init__(self, problem: Problem, b_offset: int = 0) -> None:
        self.problem, self.is_complex = problem, problem.dtype.is_complex
        self.a = GemmOperand.of(problem, recipes.INT8_RESIDUES, 0, Slot.A)
        self.b = replace(GemmOperand.of(problem, recipes.INT8_RESIDUES, 1, Slot.B), offset=b_offset)
        self.operands = (self.a,) if problem.symmetric else (self.a, self.b)
        self.modulus = None
        if problem.modulus:
            self.modulus = BarrettModulus(
                Number(problem.modulus, True), Number((2**64 - 1) // problem.modulus, True)
            )

    @cached_property
    def reduces(self) -> bool:
        """Whether the operands are first reduced by the problem's modulus."""
        modulus, digits = self.problem.modulus, max(x.read_as.digits for x in self.operands)
        return bool(modulus and 2**digits > (modulus // 2 if modulus > MODULI[0] else 2**63))

    @cached_property
    def magnitudes(self) -> list[int]:
        largest = (self.problem.modulus or 0) // 2 if self.reduces else 2**63
        return [min(2**x.read_as.digits, largest) for x in (self.a, self.b)]

    @cached_property
    def moduli(self) -> tuple[int, ...]:
        problem = self.problem
        if not problem.dtype.is_exact:
            return moduli.float_moduli(self.is_complex)
        if problem.modulus and problem.modulus <= MODULI[0]:
            return (problem.modulus,)
        return _moduli_for(problem.k * math.prod(self.magnitudes))

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        words = 1 if self.problem.dtype.is_exact and max(self.magnitudes) <= 2**31 else 2
        return moduli.planes(self.moduli, words, self.is_complex)

    @cached_property
    def crts(self) -> tuple[CrtTable, ...]:
        """A table for each number of moduli that the guard can choose."""
        problem = self.problem
        if not problem.dtype.is_exact:
            return tuple(
                moduli.float_crt(self.moduli[:n], self.is_complex)
                for n in _FLOAT_MODULI_COUNTS[self.is_complex]
            )
        # Signed slices reach a little further below zero than two's complement does.
        fewer = {_moduli_for(problem.k * 65 << 8 * n - 8): n for n in _SLICE_TOTALS if not problem.modulus}
        limits = {some: n for some, n in fewer.items() if len(some) < len(self.moduli)} | {self.moduli: 16}
        return tuple(moduli.integer_crt(some, n, problem.modulus) for some, n in limits.items())

    @property
    def usual_planes(self) -> int:
        is_usual = not self.problem.dtype.is_exact and guard.terms(self.problem) <= _USUAL_TERMS
        return self.crts[-2 if is_usual else -1].planes

    @property
    def pitch(self) -> int:
        """The bytes between rows of the sums' residues."""
        return padded(self.b.rows)

    def strip(self, first: int, width: int) -> Scheme:
        """Return the scheme of up to `width` columns, from the `first` on."""
        problem = self.problem
        b, c = (view.resized(-1, minimum(width, problem.n - first)) for view in (problem.b, problem.c))
        return Scheme(replace(problem, b=b, c=c), first * problem.b.column_stride)

    def inner(self, depth: int) -> Problem:
        """Return the batched int8 problem that multiplies the planes of one slice of K."""
        places, rows = (self.a.places, self.b.places), (self.a.rows, self.b.rows)
        sizes = self.problem.m, self.b.rows, depth
        return inner_problem(len(self.planes), *sizes, self.problem.batch, places, rows)


def inner_problem(
    plane_count: int,
    m: int,
    n: int,
    depth: int,
    batch: tuple[int, ...] = (),
    places: Sequence[Sequence[int]] = ((), ()),
    rows_apart: Sequence[int] = (),
) -> Problem:
    """Return the int8 problem with a matrix for each plane.

    `places` are those of A and of B, and `rows_apart` the rows from one of their planes to the next.
    """
    a_rows, b_rows = rows_apart or (m, n)

    def stack(dtype: dtypes.DType, places: Sequence[int], rows: int, columns: int, operand_rows: int) -> View:
        size = operand_rows * padded(columns)
        outer = [(length, place * plane_count * size) for length, place in zip(batch, places, strict=True)]
        axes = [*outer, (plane_count, size), (rows, padded(columns)), (columns, 1)]
        return View(dtype, (), (), aligned=True).with_axes(axes)

    a = stack(dtypes.int8, places[0], m, padded(depth), a_rows)
    b = stack(dtypes.int8, places[1], n, padded(depth), b_rows)
    c = stack(dtypes.uint8, views.places(batch), m, n, m)
    strides = [0] * len(batch) + [REDUCER_WORDS, 0, 0]
    constant = View(WORD, (), ()).with_axes(list(zip(c.shape, strides, strict=True)))
    return Problem(a, b.T, c, dtypes.int32, epilogue=_REDUCTION, extras=(constant,) * REDUCER_WORDS)
