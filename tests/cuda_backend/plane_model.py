"""A NumPy model of the float32 recipes: what they would give if sums were exact."""

import ml_dtypes
import numpy as np

from anymul.numerics.recipes import FLOAT_INTERVAL

UNIT, LIFT = 2.0**-24, 2.0**24


def _half_pair(lines):
    """The two planes of one chunk of lines, in float64 at the operand's own scale."""
    scale = np.ldexp(1.0, 15 - np.frexp(np.abs(lines).max(axis=1, keepdims=True))[1])
    scaled = lines.astype("f8") * scale
    high = scaled.astype("f2").astype("f8")
    return high / scale, ((scaled - high) * 2048).astype("f2").astype("f8") / 2048 / scale


def pairs(a, b):
    total = 0
    for k in range(0, a.shape[1], FLOAT_INTERVAL):
        a_high, a_low = _half_pair(a[:, k : k + FLOAT_INTERVAL])
        b_high, b_low = _half_pair(b[k : k + FLOAT_INTERVAL].T)
        total += a_high @ b_high.T + a_high @ b_low.T + a_low @ b_high.T
    return total


def _bfloat_triple(x):
    x = x * np.float32(LIFT)
    high = (np.ascontiguousarray(x).view("u4") & 0xFFFF0000).view("f4")
    middle = (x - high).astype(ml_dtypes.bfloat16).astype("f4")
    return [plane.astype("f8") for plane in (high, middle, (x - high - middle).astype(ml_dtypes.bfloat16))]


def triples(a, b):
    left, right = _bfloat_triple(a), _bfloat_triple(b)
    return sum(left[i] @ right[j] for i in range(3) for j in range(3 - i)) / LIFT**2


def scores(model, a, b):
    """The error of splitting in each cell, in units of u * (|A| @ |B|)."""
    wide_a, wide_b = a.astype("f8"), b.astype("f8")
    with np.errstate(all="ignore"):
        error = np.abs(model(a, b) - wide_a @ wide_b)
        return np.where(
            (error == 0) | np.isnan(wide_a @ wide_b), 0, error / (np.abs(wide_a) @ np.abs(wide_b)) / UNIT
        )
