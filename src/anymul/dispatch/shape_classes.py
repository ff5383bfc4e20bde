"""Classes of shapes: problems that are so alike that one choice of kernel serves them all.

A class fixes the dtypes, the options, which way each array runs and how well it is aligned, and the sizes as
the device rounds them up. Its representative is built from those alone, so the choice that is made for it
never depends on which member came first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from anymul.backends.base import Device, Scope, round_up
from anymul.core.dtypes import DType
from anymul.core.epilogue.program import Program
from anymul.core.problem import ALIGNMENT, Problem, TensorView, View
from anymul.core.semirings import Semiring
from anymul.core.symbolic import deferred, gcd, item, minimum


class MemoryOrder(NamedTuple):
    """What a class keeps of a view, apart from numbers."""

    dtype: DType
    aligned: bool
    conjugate: bool
    broadcast: tuple[bool, ...]  # for each axis, whether its stride is 0
    inner: int  # the matrix's axis with the shorter stride, -1 or -2
    is_strided: bool  # even that stride is not 1
    is_interleaved: bool  # but that of the batch's last axis is
    gathered: tuple[bool, ...]  # for a `TensorView`, whether its rows and its columns span several axes


@dataclass(frozen=True)
class Family:
    """The classes that differ only in their numbers."""

    orders: tuple[MemoryOrder, ...]  # of A, B, C and the epilogue's arrays
    dtype: DType
    precision: str
    epilogue: Program | None
    modulus: int | None
    symmetric: bool
    alignments: tuple[int, ...]  # the levels that its classes tell apart
    semiring: Semiring | None = None
    pooling: int = 1
    batch_invariant: bool = field(default=False, kw_only=True)
    ragged: str | None = field(default=None, kw_only=True)
    indexed: bool = field(default=False, kw_only=True)

    def representative(self, numbers: Sequence[int]) -> Problem:
        """Return the problem that stands for the class with these numbers."""
        rank = len(self.orders[0].broadcast)
        batch, sizes, rest = numbers[: rank - 2], numbers[rank - 2 : rank + 1], numbers[rank + 1 :]
        # A size that is not a whole number of vectors is below its rounding, if that is one.
        m, n, k = (
            x - bool(vector and not x % vector) for x, vector in zip(sizes, rest or (0, 0, 0), strict=False)
        )
        if self.symmetric:
            m = n = min(m, n)
        shapes = [(*batch, m, k), (*batch, k, n)] + [(*batch, m, n)] * (len(self.orders) - 2)
        alignments = rest[3:] or [1] * len(shapes)
        a, b, c, *extras = (
            _view(*parts, self.alignments) for parts in zip(self.orders, shapes, alignments, strict=True)
        )
        b = a.T if self.symmetric else b
        asked = self.modulus, self.symmetric, self.semiring, self.pooling
        problem = Problem(a, b, c, self.dtype, self.precision, self.epilogue, tuple(extras), *asked)
        return replace(
            problem, batch_invariant=self.batch_invariant, ragged=self.ragged, indexed=self.indexed
        )


def classify(problem: Problem, device: Device, scope: Scope) -> tuple[Family, tuple[int, ...]]:
    """Return the problem's family, and the numbers of its class.

    They are the rounded sizes. Where the device has levels of alignment there follow, for each of M, N and K,
    the vector length that fails to divide it (or 0), and then each view's level.
    """
    orders = tuple(map(_memory_order, problem.views))
    levels = device.alignments if scope is Scope.KERNEL else device.alignments[-1:]
    asked = problem.modulus, problem.symmetric, levels, problem.semiring, problem.pooling
    family = Family(orders, problem.dtype, problem.precision, problem.epilogue, *asked)
    family = replace(
        family, batch_invariant=problem.batch_invariant, ragged=problem.ragged, indexed=problem.indexed
    )
    batch, side, depth = map(deferred, device.size_classes(problem, scope))
    lengths = (
        *((batch, size) for size in problem.batch),
        (side, problem.m),
        (side, problem.n),
        (depth, problem.k),
    )
    sizes = tuple(1 if size == 1 else rounded(size) for rounded, size in lengths)
    if not levels:
        return family, sizes

    # Along an axis with a unit stride, it matters whether the length is a whole number of vectors.
    vectors = dict.fromkeys("mnk", 1)
    for order, axes in zip(orders, ("mk", "kn", *["mn"] * (len(orders) - 2)), strict=True):
        if not (order.is_strided or order.broadcast[order.inner]):
            axis = axes[order.inner]
            vectors[axis] = max(vectors[axis], ALIGNMENT // order.dtype.itemsize)
    ragged = [
        minimum(getattr(problem, axis) % vector, 1) * vector if vector > 1 else 0
        for axis, vector in vectors.items()
    ]
    level_of = _levels_by_divisor(levels)
    alignments = [
        item(
            level_of,
            gcd(
                levels[0],
                *(x * view.dtype.itemsize for x in (*view.batch_strides, view.strides[-3 - order.inner])),
            ),
        )
        for view, order in zip(problem.views, orders, strict=True)
    ]
    return family, (*sizes, *ragged, *alignments)


def _memory_order(view: View) -> MemoryOrder:
    broadcast = tuple(stride == 0 for stride in view.strides)
    if broadcast[-1] or broadcast[-2]:
        inner = -2 if broadcast[-1] else -1
    elif 1 in view.strides[:-3:-1]:
        inner = -1 if view.column_stride == 1 else -2
    else:
        inner = -2 if abs(view.row_stride) < abs(view.column_stride) else -1
    is_strided = not broadcast[inner] and view.strides[inner] != 1
    gathered = (bool(view.row_axes), bool(view.column_axes)) if isinstance(view, TensorView) else ()
    runs = inner, is_strided, is_strided and view.batch_strides[-1:] == (1,)
    return MemoryOrder(view.dtype, view.aligned, view.conjugate, broadcast, *runs, gathered)


@cache
def _levels_by_divisor(levels: tuple[int, ...]) -> dict[int, int]:
    """Return, for each power of two up to the highest level, the largest level within it, or else 1."""
    divisors = (1 << bits for bits in range(levels[0].bit_length()))
    return {divisor: next((level for level in levels if level <= divisor), 1) for divisor in divisors}


def _view(order: MemoryOrder, shape: tuple[int, ...], alignment: int, levels: Sequence[int]) -> View:
    """Return the densest view that has this order, and this alignment but not the next."""
    strides, size = [0] * len(shape), order.dtype.itemsize
    step, batch = 1 + order.is_strided, [*range(len(shape) - 2)]
    if order.is_interleaved:
        strides[batch.pop()], step = 1, shape[-3]
    if not order.broadcast[order.inner]:
        strides[order.inner] = step
        step *= shape[order.inner]
    unit = max(1, alignment // size)
    step = round_up(step, unit)
    step += unit * any(level > alignment and step * size % level == 0 for level in levels)
    for axis in (-3 - order.inner, *reversed(batch)):
        if not order.broadcast[axis]:
            strides[axis] = step
            step *= shape[axis]
    if not order.gathered:
        return View(order.dtype, shape, tuple(strides), order.aligned, order.conjugate)
    rows, columns = (((shape[axis], strides[axis]),) * order.gathered[axis] for axis in (-2, -1))
    return TensorView(order.dtype, shape, tuple(strides), order.aligned, order.conjugate, rows, columns)
