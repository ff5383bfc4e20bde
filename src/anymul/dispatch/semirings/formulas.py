"""The arithmetic of distances and of the log semiring, written once for every back end.

docs/internals/distances.md proves the bounds. A program gives NaN where its way cannot be trusted.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from anymul import ops
from anymul.backends.refinement import Fold, Formula
from anymul.core import semirings
from anymul.core.dtypes import DType
from anymul.core.epilogue.program import Program
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.semirings import Semiring

Function = Callable[..., Any]
_LEAST_SHARE = 3 / 16  # of |x|^2 + |y|^2, that a squared distance must be for the expansion to give it


class Range(NamedTuple):
    """What a dtype's arithmetic can be trusted with."""

    unit: float  # of rounding
    tiny: float  # a sum of squares above this has lost nothing to underflow that matters
    huge: float  # and below this, a few can be added
    reach: float  # two numbers between its reciprocal and itself can be multiplied

    @staticmethod
    def of(dtype: DType) -> Range:
        top = dtype.limits.maxexp
        return Range(2.0**-dtype.digits, 2.0 ** (48 - top), 2.0 ** (top - 8), 2.0 ** (top // 2 - 4))

    def summing(self, k: Any) -> Any:
        """Return a bound on the relative error of a few sums of `k` terms, in any order and rounding mode."""
        return (k + 32) * (8 * self.unit)


def program(function: Function, dtype: DType, scalars: int = 0) -> Program:
    """Return `function(sum, *arrays, *scalars)` as a program in which everything has this dtype."""
    arrays = len(inspect.signature(function).parameters) - 1 - scalars
    return Epilogue(function, (object(),) * arrays + (0.0,) * scalars).lower(dtype, [dtype] * arrays)[0]


def _if_within(low: float, x: Any, high: float, value: Any) -> Any:
    return ops.where((low < x) & (x < high), value, math.nan)


def _formula(
    multiply: str,
    element: DType,
    dtype: DType,
    folds: list[tuple[str, Function]],
    result: Function,
    fallback: Formula | None = None,
) -> Formula:
    """Return a formula. Its functions take the term, a, b, K, and the values of the folds before them."""
    lowered = tuple(Fold(program(term, dtype), add) for add, term in folds)
    return Formula(multiply, element, lowered, program(result, dtype), fallback)


@cache
def exact(semiring: Semiring, element: DType, dtype: DType) -> Formula:
    """Return the formula that meets the contract on any values. For `inner` it gives the negative."""
    safe = Range.of(dtype)

    def formula(*parts: Any) -> Formula:
        return _formula(semiring.multiply, element, dtype, *parts)

    if semiring is semirings.EUCLIDEAN:
        scaled = formula(
            [("maximum", lambda t: t), ("add", lambda t, a, b, k, top: (t / top) * (t / top))],
            lambda t, a, b, k, top, s: ops.where((top > 0) & (top < math.inf), top * ops.sqrt(s), top),
        )
        return formula(
            [("add", lambda t: t * t)],
            lambda t, a, b, k, s: _if_within(safe.tiny, s, math.inf, ops.sqrt(s)),
            scaled,
        )
    if semiring is semirings.COSINE:
        scaled = formula(
            [
                ("maximum", lambda t, a: ops.abs(a)),
                ("maximum", lambda t, a, b: ops.abs(b)),
                ("add", lambda t, a, b, k, p, q: (a / p) * (a / p)),
                ("add", lambda t, a, b, k, p, q: (b / q) * (b / q)),
                ("add", lambda t, a, b, k, p, q: (a / p) * (b / q)),
            ],
            lambda t, a, b, k, p, q, aa, bb, ab: _cosine(aa, bb, ab, safe),
        )
        sums = [("add", lambda t, a: a * a), ("add", lambda t, a, b: b * b), ("add", lambda t, a, b: a * b)]
        return formula(sums, lambda t, a, b, k, aa, bb, ab: _cosine(aa, bb, ab, safe), scaled)
    if semiring is semirings.LOG:
        # The largest terms are counted apart, so that the others keep their digits beside them.
        return formula(
            [
                ("maximum", lambda t: t),
                ("add", lambda t, a, b, k, top: ops.where(t < top, ops.exp(t - top), 0.0)),
                ("add", lambda t, a, b, k, top: ops.where(t < top, 0.0, 1.0)),
            ],
            lambda t, a, b, k, top, rest, largest: top + ops.log1p(rest + (largest - 1)),
        )
    if semiring is semirings.INNER:
        return formula([("add", lambda t, a, b: a * b)], lambda t, a, b, k, s: -s)
    if semiring is semirings.HAMMING:
        return formula([("add", lambda t: t)], lambda t, a, b, k, s: s / k)
    if semiring is semirings.SQEUCLIDEAN:  # integers are subtracted first, and squared as floats
        squares = [("add", lambda t: t * t)]
        return _formula("absolute_difference", element, dtype, squares, lambda t, a, b, k, s: s)
    return formula([(semiring.add, lambda t: t)], lambda t, a, b, k, s: s)


def _cosine(aa: Any, bb: Any, ab: Any, safe: Range) -> Any:
    """The root of a rounded square is the number itself, so equal rows give 0."""
    distance = ops.clip(1 - ab / ops.sqrt(aa * bb), 0, 2)
    return _if_within(1 / safe.reach, aa, safe.reach, _if_within(1 / safe.reach, bb, safe.reach, distance))


def _of_norm(dtype: DType, result: Function) -> Formula:
    return _formula("not_equal", dtype, dtype, [("add", lambda t, a, b: b * b)], result)


class Expansion(NamedTuple):
    """An element from the ordinary product, and from one number for its row and one for its column."""

    side: Formula  # gives that number, from B alone
    combine: Program  # of the product, the two numbers, and perhaps a scalar


@cache
def expansion(semiring: Semiring, dtype: DType) -> Expansion:
    """Return how the ordinary product gives the elements for which that meets the contract."""
    safe = Range.of(dtype)
    if semiring is semirings.COSINE:

        def cosine(s: Any, p: Any, q: Any) -> Any:
            distance = 1 - s * (p * q)
            return ops.where(distance > 1024 * safe.unit, ops.minimum(distance, 2), math.nan)

        return Expansion(_reciprocal_norm(dtype, safe), program(cosine, dtype))
    if semiring is semirings.EUCLIDEAN:

        def euclidean(s: Any, p: Any, q: Any) -> Any:
            square = (p + q) - 2 * s
            return ops.where(square > _LEAST_SHARE * (p + q) + safe.tiny, ops.sqrt(square), math.nan)

        norm = _of_norm(dtype, lambda t, a, b, k, s: ops.where(s < safe.huge, s, math.nan))
        return Expansion(norm, program(euclidean, dtype))

    def log(s: Any, p: Any, q: Any) -> Any:
        value = (p + q) + ops.log(s)
        is_large = (ops.abs(value) >= 1 + ops.abs(ops.log(s)) / 2) & (ops.abs(value) < math.inf)
        return ops.where((s > safe.tiny) & is_large, value, math.nan)

    largest = _formula(
        "not_equal", dtype, dtype, [("maximum", lambda t, a, b: b)], lambda t, a, b, k, top: top
    )
    return Expansion(largest, program(log, dtype))


def _reciprocal_norm(dtype: DType, safe: Range) -> Formula:
    return _of_norm(dtype, lambda t, a, b, k, s: _if_within(1 / safe.reach, s, safe.reach, 1 / ops.sqrt(s)))


@cache
def shifted_exponential(dtype: DType) -> Program:
    """Return the epilogue that makes an operand of the log semiring's ordinary product.

    A row whose largest element is not finite gets zeros, which keep that product on its fastest recipe.
    """
    return program(lambda s, x, top: ops.where(ops.abs(top) < math.inf, ops.exp(x - top), 0.0), dtype)


@cache
def root(dtype: DType, is_safe: bool) -> Program:
    """Return the epilogue from a sum of squares to its root. It `is_safe` if no square leaves the range."""
    tiny = Range.of(dtype).tiny
    return program(lambda s: ops.sqrt(s) if is_safe else _if_within(tiny, s, math.inf, ops.sqrt(s)), dtype)


@cache
def mean(dtype: DType) -> Program:
    return program(lambda s, k: s / k, dtype, scalars=1)


@cache
def unchanged(dtype: DType) -> Program:
    return program(lambda s: s, dtype)


@cache
def lower_bound(metric: Semiring, dtype: DType, sums: DType, rounding: float) -> Expansion:
    """Return how a product in `sums` gives a bound below each distance, or below a Euclidean one's square.

    `rounding` is the relative error of each of its terms. The scalar is `rounding + summing(k)`.
    """
    safe = Range.of(sums)
    if metric is semirings.COSINE:
        combine = program(lambda s, p, q, error: (1 - error) - s * (p * q), dtype, scalars=1)
        return Expansion(_reciprocal_norm(dtype, safe), combine)
    if metric is semirings.INNER:
        norm = _of_norm(
            dtype, lambda t, a, b, k, s: ops.where(s < safe.huge, ops.sqrt(s + safe.tiny), math.nan)
        )
        return Expansion(norm, program(lambda s, p, q, error: -s - error * (p * q), dtype, scalars=1))

    def shrunk(t: Any, a: Any, b: Any, k: Any, s: Any) -> Any:
        return ops.where(s < safe.huge, s * (1 - rounding - safe.summing(k)) - safe.tiny, math.nan)

    return Expansion(_of_norm(dtype, shrunk), program(lambda s, p, q: (p + q) - 2 * s, dtype))


@cache
def threshold(metric: Semiring, dtype: DType) -> Program:
    """Return the program from a distance to the bound from which a tiled product's element is no nearer."""
    safe = Range.of(dtype)

    def widened(x: Any, k: Any) -> Any:
        limit = x * (1 + safe.summing(k)) + safe.tiny
        return ops.where(limit < safe.huge, limit, math.nan)

    functions: dict[Semiring, Function] = {
        semirings.EUCLIDEAN: lambda x, a, b, k: widened(x * x, k),
        semirings.SQEUCLIDEAN: lambda x, a, b, k: widened(x, k),
        semirings.CITYBLOCK: lambda x, a, b, k: widened(x, k),
        semirings.HAMMING: lambda x, a, b, k: ops.round(x * k),
    }
    return program(functions[metric], dtype) if metric in functions else unchanged(dtype)
