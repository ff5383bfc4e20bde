"""The derivatives of a semiring's elements by their terms, in the operations of PyTorch or of JAX.

Tied terms share a derivative evenly, as under `amin`, and a Euclidean distance of 0 has none.
"""

from __future__ import annotations

import math
from typing import Any

from anymul.arrays.base import Array
from anymul.core import semirings
from anymul.core.semirings import Semiring

_ALONG_K = {"axis": -2, "keepdims": True}


def slopes(xp: Any, semiring: Semiring, a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """Return each element's derivatives by a and by b. All are (..., m, k, n), or broadcast to it.

    `xp` is `torch` or `jax.numpy`, and the arrays have one float type.
    """

    def shares(weights: Array) -> Array:
        total = xp.sum(weights, **_ALONG_K)
        return weights / xp.where(total == 0, 1, total)

    def ones_where(condition: Array, like: Array) -> Array:
        return xp.where(condition, xp.ones_like(like), 0)

    if semiring is semirings.INNER:
        return b, a
    if semiring is semirings.LOG:
        weights = shares(xp.exp(a + b - xp.where(c == -math.inf, 0, xp.amax(a + b, **_ALONG_K))))
        return weights, weights
    if semiring is semirings.COSINE:
        p, q = (xp.linalg.vector_norm(each, **_ALONG_K) for each in (a, b))
        return ((1 - c) * (a / p) - b / q) / p, ((1 - c) * (b / q) - a / p) / q
    if not semiring.is_metric:
        terms = a + b if semiring.multiply == "add" else xp.minimum(a, b)
        best = (xp.amin if semiring.add == "minimum" else xp.amax)(terms, **_ALONG_K)
        weights = shares(ones_where(terms == best, terms))
        if semiring.multiply == "add":
            return weights, weights
        left = xp.where(a == b, weights / 2, weights * (a < b))
        return left, weights - left
    difference = a - b
    if semiring is semirings.EUCLIDEAN:
        slope = xp.where(c == 0, 0, difference / xp.where(c == 0, 1, c))
    elif semiring is semirings.SQEUCLIDEAN:
        slope = 2 * difference
    elif semiring is semirings.CHEBYSHEV:
        sizes = xp.abs(difference)
        slope = xp.sign(difference) * shares(ones_where(sizes == xp.amax(sizes, **_ALONG_K), sizes))
    elif semiring is semirings.CITYBLOCK:
        slope = xp.sign(difference)
    else:  # a count of mismatches is flat
        slope = xp.zeros_like(difference)
    return slope, -slope
