"""References for distances, neighbours and semirings, and the families of points that are hard for them.

Each `..._fault` says how a result breaks the contract, or is None. They are for small arrays.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anymul.accuracy.scoring import Verdict
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.semirings import MISMATCHES, Semiring

WIDE = np.longdouble
EUCLIDEAN_UNITS = 256
_SUM_UNITS = 16  # the least allowance for a direct formula, as for a product
_SAMPLED_TERMS = 2**19

Points = tuple[np.ndarray, np.ndarray]


def _spoiled(value: float, x: np.ndarray, y: np.ndarray) -> Points:
    x[len(x) // 2, 0] = y[::7, -1] = value
    return x, y


def _clusters(x: np.ndarray, y: np.ndarray) -> Points:
    centres = 4 * y[: min(10, len(y))]
    return tuple(np.resize(centres, each.shape) + each / 1024 for each in (x, y))


def _far_to_near(x: np.ndarray, y: np.ndarray) -> Points:
    return x / 16, y * np.linspace(8, 0.5, len(y))[:, None]


def _scaled_rows(x: np.ndarray, y: np.ndarray, limits: Any) -> Points:
    exponents = np.linspace(limits.minexp + 2, limits.maxexp - 10, 9).astype(int)
    return np.ldexp(x, np.resize(exponents, (len(x), 1))), np.ldexp(y, np.resize(exponents, (len(y), 1)))


# Each makes its points from normal ones, given the dtype's `finfo`.
FAMILIES: dict[str, Callable[[np.ndarray, np.ndarray, Any], Points]] = {
    "normal": lambda x, y, _: (x, y),
    "positive": lambda x, y, _: (abs(x), abs(y)),
    "far_from_origin": lambda x, y, limits: (x + 0.05 / limits.eps, y + 0.05 / limits.eps),
    "tight_clusters": lambda x, y, _: _clusters(x, y),
    "duplicates": lambda x, y, _: (np.resize(y[:5], x.shape), np.resize(y[:7], y.shape)),
    "all_equal": lambda x, y, _: (np.resize(y[0], x.shape), np.resize(y[0], y.shape)),
    "far_to_near": lambda x, y, _: _far_to_near(x, y),
    "integer_valued": lambda x, y, _: (np.round(x), np.round(y)),
    "lognormal": lambda x, y, _: (np.exp(2 * x), np.exp(2 * y)),
    "scaled_rows": _scaled_rows,
    "near_overflow": lambda x, y, limits: (x * (float(limits.max) / 2**10), y * (float(limits.max) / 2**10)),
    "subnormal": lambda x, y, limits: (x * float(limits.smallest_normal), y * float(limits.smallest_normal)),
    "nan": lambda x, y, _: _spoiled(np.nan, x, y),
    "infinity": lambda x, y, _: _spoiled(np.inf, x, y),
}


def points(family: str, dtype: Any, m: int, n: int, d: int, seed: int = 0) -> Points:
    """Return (m, d) and (n, d) points. Integers have their full range, and some of `y` is near `x`."""
    kind, random = dtypes.parse(dtype), np.random.default_rng(seed)
    if kind.is_exact:
        low, high = (0, 1) if kind is dtypes.bool_ else (kind.limits.min, kind.limits.max)
        x, y = (random.integers(low, high, (rows, d), kind.numpy, endpoint=True) for rows in (m, n))
        y[: min(m, n) : 2] = x[: min(m, n) : 2] ^ np.ones(1, kind.numpy)
        return x, y
    with np.errstate(all="ignore"):
        x, y = FAMILIES[family](random.standard_normal((m, d)), random.standard_normal((n, d)), kind.limits)
        return x.astype(kind.numpy), y.astype(kind.numpy)


def direct(x: np.ndarray, y: np.ndarray, metric: str, dtype: Any = WIDE) -> np.ndarray:
    """Return the distances by their direct formula in `dtype`. Integers are subtracted exactly."""
    x, y = x[..., :, None, :], y[..., None, :, :]
    if metric == "bit_hamming":
        return np.unpackbits(x.view(np.uint8) ^ y.view(np.uint8), axis=-1).sum(-1).astype(dtype)
    if metric == "hamming":
        return (x != y).sum(-1).astype(dtype) / dtype(x.shape[-1])
    with np.errstate(all="ignore"):
        a, b = (
            each.astype(np.float64 if each.dtype.kind == "V" else each.dtype).astype(dtype) for each in (x, y)
        )
        if metric == "inner":
            return (a * b).sum(-1)
        if metric == "cosine":
            return 1 - (a * b).sum(-1) / (np.sqrt((a * a).sum(-1)) * np.sqrt((b * b).sum(-1)))
        are_integers = x.dtype.kind in "iu" and y.dtype.kind in "iu"
        gaps = abs(x.astype(object) - y.astype(object)).astype(dtype) if are_integers else abs(a - b)
        if metric in ("cityblock", "chebyshev"):
            return gaps.sum(-1) if metric == "cityblock" else gaps.max(-1)
        if metric == "sqeuclidean":
            return (gaps * gaps).sum(-1)
        top = gaps.max(-1)  # scaling serves platforms whose long double is a double
        is_plain = (top > 0) & (top < np.inf)
        return np.where(is_plain, top * np.sqrt(((gaps / top[..., None]) ** 2).sum(-1)), top)


def tolerance(x: np.ndarray, y: np.ndarray, metric: str, dtype: Any, exact: np.ndarray) -> np.ndarray:
    """Return the error that the contract allows each distance in `dtype`."""
    if metric == "bit_hamming":
        return np.zeros_like(exact)
    limits, d = np.finfo(dtype), x.shape[-1]
    # Summed in order, as SciPy does, the error of a direct formula grows with the root of its length.
    units = {"euclidean": EUCLIDEAN_UNITS, "chebyshev": 1, "hamming": 4}.get(metric, _SUM_UNITS + d**0.5)
    scale = abs(exact)
    if metric in ("cosine", "inner"):
        scale = (
            np.ones_like(exact)
            if metric == "cosine"
            else direct(abs(x.astype(float)), abs(y.astype(float)), metric)
        )
    return units * WIDE(limits.eps) / 2 * scale + d * WIDE(limits.smallest_subnormal)


def _may_overflow(allowed: np.ndarray, dtype: Any) -> np.ndarray:
    """Return where an inner product with this tolerance has terms that may overflow on the way."""
    return allowed > np.finfo(dtype).max * np.finfo(dtype).eps


def _is_wrong(result: np.ndarray, exact: np.ndarray, allowed: np.ndarray, metric: str) -> np.ndarray:
    with np.errstate(all="ignore"):
        is_right = (abs(result - exact) <= allowed) & np.isfinite(exact)
        is_right |= (result == exact.astype(result.dtype)) | (np.isnan(result) & np.isnan(exact))
        if metric == "inner":
            is_right |= _may_overflow(allowed, result.dtype)
        return ~is_right | ((exact == 0) & (result != 0) & (metric == "euclidean"))


def _first_fault(is_wrong: np.ndarray, result: np.ndarray, exact: np.ndarray, what: str) -> str | None:
    if not is_wrong.any():
        return None
    at = tuple(map(int, np.argwhere(is_wrong)[0]))
    return f"{is_wrong.sum()} of {is_wrong.size} {what}; at {at}, {result[at]!r} for {exact[at]!r}"


def cdist_fault(result: np.ndarray, x: np.ndarray, y: np.ndarray, metric: str) -> str | None:
    exact = direct(x, y, metric)
    if result.shape != exact.shape:
        return f"the shape is {result.shape}, not {exact.shape}"
    is_wrong = _is_wrong(result, exact, tolerance(x, y, metric, result.dtype, exact), metric)
    return _first_fault(is_wrong, result, exact, "distances are wrong")


def nearest_fault(
    distances: np.ndarray, indices: np.ndarray, x: np.ndarray, y: np.ndarray, metric: str
) -> str | None:
    """Return the fault of neighbours: a wrong distance, a wrong order, or a nearer row that is left out."""
    exact, sign = direct(x, y, metric), -1 if metric == "inner" else 1
    allowed = tolerance(x, y, metric, distances.dtype, exact)
    if indices.min() < 0 or indices.max() >= len(y) or (np.diff(np.sort(indices), axis=1) == 0).any():
        return "an index is repeated or out of range"
    chosen, slack = np.take_along_axis(exact, indices, 1), np.take_along_axis(allowed, indices, 1)
    if fault := _first_fault(
        _is_wrong(distances, chosen, slack, metric), distances, chosen, "distances are wrong"
    ):
        return fault
    if (np.lexsort((indices, sign * distances), axis=1) != np.arange(indices.shape[1])).any():
        return "the neighbours are out of order"
    is_left_out = np.ones(exact.shape, bool)
    np.put_along_axis(is_left_out, indices, False, 1)
    last, last_index = sign * distances[:, -1:], indices[:, -1:]
    with np.errstate(all="ignore"):
        farthest = (sign * exact + allowed).astype(distances.dtype)
    is_nearer = (farthest < last) | (np.isfinite(farthest) & np.isnan(last))
    if metric == "inner":
        is_nearer &= ~_may_overflow(allowed, distances.dtype)
    is_twin = np.stack([(y == y[index]).all(1) for index in last_index[:, 0]]) & (
        np.arange(len(y)) < last_index
    )
    return _first_fault(
        is_left_out & (is_nearer | is_twin),
        exact,
        np.broadcast_to(last, exact.shape),
        "nearer rows are left out",
    )


def broadcast_product(a: np.ndarray, b: np.ndarray, semiring: str) -> np.ndarray:
    """Return NumPy's expression for a min or max semiring, in which integer sums saturate."""
    a, b = a[..., :, :, None], b[..., None, :, :]
    with np.errstate(all="ignore"):
        if semiring == "max_min":
            return np.minimum(a, b).max(-2)
        if (dtype := np.result_type(a, b)).kind in "iu":
            terms = np.clip(
                a.astype(object) + b.astype(object), np.iinfo(dtype).min, np.iinfo(dtype).max
            ).astype(dtype)
        else:
            terms = a + b
        return terms.min(-2) if semiring == "min_plus" else terms.max(-2)


def semiring_fault(result: np.ndarray, a: np.ndarray, b: np.ndarray, semiring: str) -> str | None:
    with np.errstate(all="ignore"):
        if semiring != "log":
            exact = broadcast_product(a, b, semiring)
            is_wrong = (result != exact) & ((result == result) | (exact == exact))
            return _first_fault(is_wrong, result, exact, "elements differ")
        terms = a.astype(float).astype(WIDE)[..., :, :, None] + b.astype(float).astype(WIDE)[..., None, :, :]
        top = terms.max(-2, keepdims=True)
        weights = np.exp(terms - top)
        rest = np.where(terms < top, weights, 0).sum(-2) + ((terms == top).sum(-2) - 1)
        exact = np.where(np.isfinite(top[..., 0, :]), top[..., 0, :] + np.log1p(rest), top[..., 0, :])
        # Any logsumexp rounds each term, and the logarithm, before it adds them.
        scale = np.nansum(weights * abs(terms), -2) / weights.sum(-2) + np.log1p(rest)
        limits = dtypes.parse(result.dtype).limits
        sums = dtypes.parse(result.dtype).accumulator
        allowed = (
            _SUM_UNITS * 2.0**-sums.digits * scale
            + float(limits.eps) / 2 * abs(exact)
            + float(limits.smallest_subnormal)
        )
        values = result.astype(sums.numpy)
        is_wrong = _is_wrong(values, exact, allowed, semiring) & (
            result != exact.astype(float).astype(result.dtype)
        )
        return _first_fault(is_wrong, result, exact, "elements are wrong")


class SemiringReference:
    """Judges a product under a semiring that a main loop takes, on a sample of its matrices' lines."""

    def __init__(self, a: np.ndarray, b: np.ndarray, semiring: Semiring, dtype: DType) -> None:
        self._semiring, (m, k), n = semiring, a.shape[-2:], b.shape[-1]
        lines = max(2, math.isqrt(_SAMPLED_TERMS // k))
        self._rows, self._columns = (np.unique(np.linspace(0, size - 1, lines, dtype=int)) for size in (m, n))
        a, b = _last_matrix(a)[self._rows], _last_matrix(b)[:, self._columns]
        self._a, self._b = (x if semiring.is_metric else x.astype(dtype.numpy) for x in (a, b))

    def judge(self, result: np.ndarray) -> Verdict:
        sample = _last_matrix(result)[np.ix_(self._rows, self._columns)]
        a, b, name = self._a, self._b, self._semiring.name
        if self._semiring is MISMATCHES:
            sample, name = sample / a.shape[-1], "hamming"
        fault = (
            cdist_fault(sample, a, b.T, name)
            if self._semiring.is_metric
            else semiring_fault(sample, a, b, name)
        )
        return Verdict(math.inf, 0, fault) if fault else Verdict(0, 0, "every sampled element is right")


def _last_matrix(stack: np.ndarray) -> np.ndarray:
    return stack[(-1,) * (stack.ndim - 2)]
