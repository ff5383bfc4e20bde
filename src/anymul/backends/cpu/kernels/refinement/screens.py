"""Screens: tiled products whose sums rule columns out of a row's neighbours, and the bounds that they give.

Every screen's test has one form. A column is ruled out if

    value[column] - slope * error[column] >= limit

where the values come from the row's sums, and the `Cutoff` from its k-th distance so far.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from anymul.backends.cpu.codegen import instructions, ir
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.primitives import Primitive, fallback_order
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.refinement import elements, quantization
from anymul.backends.cpu.kernels.refinement.heap import Heap
from anymul.backends.cpu.kernels.refinement.quantization import STATISTICS
from anymul.core import semirings
from anymul.core.dtypes import DType, float32, int8, int16, int32
from anymul.core.epilogue.program import Program
from anymul.core.problem import Problem, dense
from anymul.core.semirings import BIT_HAMMING, COSINE, EUCLIDEAN, HAMMING, INNER, SQEUCLIDEAN, Semiring

QUANTIZABLE = EUCLIDEAN, SQEUCLIDEAN, COSINE, INNER
_TILED = {EUCLIDEAN: SQEUCLIDEAN, HAMMING: semirings.MISMATCHES}
_UNSATURATED = 64  # two products of such an integer and an unsigned byte fit in 16 bits


class Screen(NamedTuple):
    primitive: Primitive
    dtype: DType  # of the product
    integers: DType | None = None  # to which the points are quantised; None if it reads them as they are
    largest: tuple[int, int] = (0, 0)  # of x's integers, and of y's
    transposed: bool = False  # x's rows are the lanes, which serves only k = 1

    def __str__(self) -> str:
        if self.integers:
            return f"{self.primitive.name} products of quantised points"
        return f"{self.primitive.semiring} in {self.primitive.name}" + ", transposed" * self.transposed


def _primitive(
    isa: InstructionSet, operands: DType, dtype: DType, semiring: Semiring | None = None
) -> Primitive:
    """Return the fastest primitive that takes all values."""
    a, c = dense(operands, (1, 1)), dense(dtype, (1, 1))
    return fallback_order(isa, replace(Problem(a, a, c, dtype), semiring=semiring))[-1]


@cache
def quantized(isa: InstructionSet) -> Sequence[Screen]:
    """Return the screens on integers, the fastest and coarsest first."""
    fine = Screen(_primitive(isa, int16, int32), int32, int16, (int16.limits.max,) * 2)
    if instructions.best(isa, int8):
        return Screen(_primitive(isa, int8, int32), int32, int8, (int8.limits.max,) * 2), fine
    if narrow := instructions.best(isa, int8, instructions.NARROW_INSTRUCTIONS):
        quads = Primitive.of(narrow)
        chain = quantization.NARROW_CHAIN // quads.group
        quads = replace(quads, offset=-int8.limits.min, narrow_sums=int16, longest_chain=chain)
        return Screen(quads, int32, int8, (int8.limits.max, _UNSATURATED)), fine
    return (fine,)


@cache
def direct(isa: InstructionSet, metric: Semiring, element: DType, dtype: DType) -> Sequence[Screen]:
    """Return the screen that sums the metric's own terms, if a main loop takes them."""
    if metric is BIT_HAMMING:
        return (Screen(_primitive(isa, int8, int32, metric), int32),)
    if metric in (COSINE, INNER) or element is not dtype:
        return ()
    return (Screen(_primitive(isa, dtype, dtype, _TILED.get(metric, metric)), dtype),)


class Cutoff(NamedTuple):
    slope: Value
    limit: Value

    def spares(self, values: Value, errors: Value | None) -> Value:
        """Return which columns it does not rule out. NaN rules nothing out."""
        if errors is not None:
            values = ir.multiply_add(errors, (-self.slope).broadcast(values.lanes), values)
        return ~(values >= self.limit.broadcast(values.lanes))


class DirectBounds:
    """One row's test, where the sums are the metric's own."""

    def __init__(self, threshold: Program, d: Value) -> None:
        self.threshold, self.d = threshold, d

    def values(self, sums: Value, of_columns: Sequence[Value]) -> Value:
        return sums.cast(self.threshold.dtype)

    def cutoff(self, heap: Heap) -> Cutoff:
        limit = elements.run(self.threshold, heap.farthest, [self.d.cast(self.threshold.dtype)] * 3)
        return Cutoff(limit.match(0), limit)


class QuantizedBounds:
    """One row's test, where the sums are products of integers.

    Both of its sides are divided by the row's scale, which saves a multiplication for each column.
    """

    def __init__(self, metric: Semiring, d: Value, statistics: Matrix) -> None:
        self.metric, self.d = metric, d
        self.scale, self.base, self.error = (statistics.at(index).start.load() for index in STATISTICS)
        self.inverse = self.scale.match(1) / ir.maximum(self.scale, quantization.LEAST_SCALE)
        self.weight = self.inverse * (self.error if metric is INNER else 0.5)

    def values(self, sums: Value, of_columns: Sequence[Value]) -> Value:
        """Return the columns' values, given their scales and bases."""
        scales, bases = of_columns
        return ir.multiply_add(bases, self.weight.broadcast(sums.lanes), -(scales * sums.cast(float32)))

    def _radius(self, heap: Heap) -> Value:
        """Return the Euclidean distance beyond which a column cannot enter the heap."""
        farthest = heap.farthest
        if self.metric is COSINE:  # which is half the squared distance of the normalised points
            farthest = 2 * farthest + 8 * quantization.slack(self.d, farthest.dtype).cast(farthest.dtype)
        return (farthest if self.metric is EUCLIDEAN else ir.intrinsic("sqrt", farthest)).cast(float32)

    def cutoff(self, heap: Heap) -> Cutoff:
        slack = quantization.slack(self.d)
        if self.metric is INNER:
            farthest, slope = heap.farthest.cast(float32), -self.base * self.inverse
            limit = (farthest + slack * ir.intrinsic("fabs", farthest)) * self.inverse
            limit = ir.maximum(limit.match(float(float32.limits.min)), limit)  # above an unbounded column's
        else:
            reach = (self._radius(heap) + self.error) * (1 + 2 * slack)
            slope, limit = reach * self.inverse, (reach * reach - self.base) * self.weight
        # A row without a bound needs every column, unless all its distances are NaN.
        is_settled = self.base.equals(math.inf) & heap.is_full
        unbounded, is_bounded = ir.select(is_settled, limit.match(-math.inf), math.nan), self.scale > 0
        return Cutoff(ir.select(is_bounded, slope, 0), ir.select(is_bounded, limit, unbounded))

    def estimate(self, heap: Heap) -> Value:
        """Return about the value of a column at the k-th distance. No result depends on it."""
        if self.metric is INNER:
            return heap.farthest.cast(float32) * self.inverse + self.base * self.weight
        radius = self._radius(heap)
        return (radius * radius - self.base) * self.weight


Bounds = DirectBounds | QuantizedBounds
