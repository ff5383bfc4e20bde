"""The operations that take the place of a product's multiply and add: semirings, and distances."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from anymul.core import dtypes
from anymul.core.dtypes import DType


@dataclass(frozen=True, eq=False, repr=False)
class Semiring:
    """`c[i, j]` is the `add` over k of `multiply(a[i, k], b[k, j])`. Each exists once, so compare with `is`.

    `multiply` is one of:
        add                  integers saturate
        minimum
        absolute_difference, squared_difference
        not_equal            1 or 0
        differing_bits       of two bytes
    `add` is add, minimum or maximum. Minima and maxima are NaN if either side is.
    """

    name: str
    multiply: str
    add: str | None  # None if it is more than one fold, so that no main loop takes it
    is_metric: bool = False

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)

    def identity(self, dtype: DType) -> float:
        """Return the value that `add` ignores. Multiplied by a zero it stays that, so it can pad A."""
        if self.is_metric:
            return 0
        low, high = (dtype.limits.min, dtype.limits.max) if dtype.is_exact else (-math.inf, math.inf)
        return high if self.add == "minimum" else low


MIN_PLUS = Semiring("min_plus", "add", "minimum")
MAX_PLUS = Semiring("max_plus", "add", "maximum")
MAX_MIN = Semiring("max_min", "minimum", "maximum")
LOG = Semiring("log", "add", None)

EUCLIDEAN = Semiring("euclidean", "absolute_difference", None, True)
SQEUCLIDEAN = Semiring("sqeuclidean", "squared_difference", "add", True)
COSINE = Semiring("cosine", "absolute_difference", None, True)
CITYBLOCK = Semiring("cityblock", "absolute_difference", "add", True)
CHEBYSHEV = Semiring("chebyshev", "absolute_difference", "maximum", True)
HAMMING = Semiring("hamming", "not_equal", None, True)
BIT_HAMMING = Semiring("bit_hamming", "differing_bits", "add", True)
INNER = Semiring("inner", "absolute_difference", None, True)  # the plain product, in a metric's dtype
MISMATCHES = Semiring("mismatches", "not_equal", "add", True)  # the count of which `hamming` is the mean

SEMIRINGS = {each.name: each for each in (MIN_PLUS, MAX_PLUS, MAX_MIN, LOG)}
METRICS = {
    each.name: each
    for each in (EUCLIDEAN, SQEUCLIDEAN, COSINE, CITYBLOCK, CHEBYSHEV, HAMMING, BIT_HAMMING, INNER)
}
_BY_NAME = {**SEMIRINGS, **METRICS, MISMATCHES.name: MISMATCHES}


def named(name: str) -> Semiring:
    return _BY_NAME[name]


def check(name: object) -> None:
    """Raise unless `matmul` takes this as its `semiring`."""
    if not isinstance(name, str):
        raise TypeError(f"semiring must be str, not {type(name).__name__}")
    if name not in SEMIRINGS and name not in METRICS:
        raise ValueError(f"semiring must be one of {tuple(SEMIRINGS)} or a metric of cdist, not {name!r}")


def metric(name: object, caller: str) -> Semiring:
    """Return the metric of this name. Raises in the words of `caller` if there is none."""
    if not isinstance(name, str):
        raise TypeError(f"{caller}: metric must be str, not {type(name).__name__}")
    if name not in METRICS:
        raise ValueError(f"{caller}: metric must be one of {tuple(METRICS)}, not {name!r}")
    return METRICS[name]


def of_product(name: str | None, dtype: DType) -> Semiring | None:
    """Return what a kernel is asked for under `semiring=name`: None if that is the plain product."""
    semiring = named(name) if name else None
    return None if semiring is INNER or (semiring is MAX_MIN and dtype is dtypes.bool_) else semiring


def working_type(dtype: DType) -> DType:
    """Return the type in which a result of `dtype` is computed. Unlike a sum, an order needs the sign."""
    return dtype if dtype.is_exact and dtype.itemsize >= 4 else dtype.accumulator


def element_type(semiring: Semiring, a: DType, b: DType, dtype: DType) -> DType:
    """Return the type that `multiply` takes. Integers are subtracted as such, where floats would round."""
    working = working_type(dtype)
    if semiring is BIT_HAMMING:
        return dtypes.int32
    if semiring.is_metric and a.is_exact and b.is_exact and not (working.holds(a) and working.holds(b)):
        return dtypes.uint64 if dtypes.uint64 in (a, b) else dtypes.int64
    return working


def result_type(
    semiring: Semiring, a: DType, b: DType, promoted: DType, given: DType | None, default_float: DType
) -> DType:
    """Return the dtype of a result, given the library's `promoted` type and any `dtype=`.

    Raises if the semiring does not take these types.
    """
    name, result = semiring.name, given or promoted
    if a.is_complex or b.is_complex or result.is_complex:
        raise TypeError(f"{name} needs real numbers, not {result if given else promoted}")
    if semiring is BIT_HAMMING:
        if not all(x in (dtypes.uint8, dtypes.int8) for x in (a, b)) or given not in (None, dtypes.int32):
            raise TypeError(
                f"{name} counts the bits of uint8 or int8 rows in int32, not of {a} and {b} in "
                f"{given or dtypes.int32}; use numpy.packbits for bools, and view wider integers as bytes"
            )
        return dtypes.int32
    if semiring.is_metric:
        if given not in (None, dtypes.float32, dtypes.float64):
            raise TypeError(f"{name} distances are float32 or float64, not {given}")
        if {a.kind, b.kind} == {"i", "u"} and dtypes.uint64 in (a, b):
            raise TypeError(f"{name}: no integer type holds both {a} and {b}; convert one to the other")
        return given or (default_float if promoted.is_exact else promoted).accumulator
    if semiring is LOG and result.is_exact:
        if given:
            raise TypeError(f"{name} gives floats, not {given}")
        return default_float
    if result is dtypes.bool_ and semiring is not MAX_MIN:
        raise TypeError(f"{name} needs numbers, not bool; give an integer dtype=")
    return result
