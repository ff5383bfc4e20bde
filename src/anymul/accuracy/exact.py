"""Reference products of negligible error, made from float64 BLAS calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np


def double_double(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `a @ b` for finite float64 operands of any range, as an unevaluated sum of two arrays.

    As in the Ozaki scheme, the operands are cut into integer slices so short that BLAS multiplies and sums
    them without rounding.
    """
    bits = (53 - a.shape[-1].bit_length()) // 2
    high = a[..., :0] @ b[..., :0, :]
    low = np.zeros_like(high)
    for (left, up), (right, across) in itertools.product(_slices(a, -1, bits), _slices(b, -2, bits)):
        term = np.ldexp(left @ right, up + across)
        total = high + term
        absorbed = total - high
        low += (high - (total - absorbed)) + (term - absorbed)
        high = total
    return high, low


def _slices(values: np.ndarray, axis: int, bits: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield slices below `2**bits`, and the exponents along `axis` with which they sum to `values`."""
    while values.any():
        exponents = np.frexp(np.abs(values).max(axis, keepdims=True))[1] - bits
        integers = np.trunc(np.ldexp(values, -exponents))
        yield integers, exponents
        values = values - np.ldexp(integers, exponents)


def non_finite(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The NaNs and infinities that IEEE arithmetic spreads from the operands into `a @ b`; zero elsewhere."""
    left, right = (np.where(np.isfinite(x), np.sign(x), x) for x in (a, b))
    # BLAS may skip zeros, which einsum never does.
    spread = np.einsum("...ik,...kj->...ij", left, right)
    return np.where(np.isfinite(spread), 0, spread)


def modular(a: np.ndarray, b: np.ndarray, modulus: int) -> np.ndarray:
    """`a @ b % modulus`, in Python's integers."""
    return (a.astype(object) @ b.astype(object) % modulus).astype(np.uint64)
