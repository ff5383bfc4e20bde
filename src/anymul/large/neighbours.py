"""`nearest` on a `y` in blocks: each is searched alone, and the lists of neighbours are merged."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anymul.arrays.base import Array
from anymul.core.semirings import INNER, Semiring

Neighbours = tuple[Array, Array]


def merged(parts: Sequence[Neighbours], k: int, metric: Semiring) -> Neighbours:
    """Return the k nearest in lists of NumPy or CuPy arrays, whose blocks of `y` are in order."""
    distances, indices = (np.concatenate(each, axis=1) for each in zip(*parts, strict=True))
    order = np.argsort(-distances if metric is INNER else distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)
