"""A check of every element for gross faults, such as one wrong tile, which a sample may miss."""

from __future__ import annotations

import numpy as np

from anymul.core import dtypes
from anymul.core.dtypes import DType


class Checksum:
    """Compares `c @ x` with `a @ (b @ x)` for a vector of random signs.

    It suits integers, which wrap around alike on both sides, and floats of like magnitudes.
    """

    def __init__(self, a: np.ndarray, b: np.ndarray, dtype: DType) -> None:
        self._type = (dtype if dtype.is_exact else dtype.accumulator).numpy
        self._signs = np.random.default_rng(0).choice([-1, 1], (b.shape[-1], 1)).astype(self._type)
        left, right = (x.astype(dtype.numpy, copy=False).astype(self._type, copy=False) for x in (a, b))
        self._sums = left @ (right @ self._signs)
        self._tolerance = 0.0
        if not dtype.is_exact:
            size = np.sqrt(np.mean(abs(self._sums) ** 2))
            is_narrow = dtype in dtypes.HALVES or min(a.itemsize, b.itemsize) == 1
            self._tolerance = float(size) / (8 if is_narrow else 128)

    def fault(self, result: np.ndarray) -> str | None:
        with np.errstate(all="ignore"):
            sums = result.astype(self._type, copy=False) @ self._signs
            wrong = ~(abs(sums - self._sums) <= self._tolerance) if self._tolerance else sums != self._sums
        rows = np.nonzero(wrong)[-2]
        return (
            f"{len(rows)} rows hold wrong values, from row {rows.min()} to {rows.max()}"
            if len(rows)
            else None
        )
