"""Each function beyond the plain product, as a function of an (m, k) and a (k, n) matrix."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import anymul


def grouped(a, b, **options):
    """Three groups, one of them empty, which all meet `b`."""
    ends = [len(a) // 3, len(a) // 3, len(a)]
    if hasattr(b, "expand"):
        return anymul.grouped_matmul(a, b.expand(3, *b.shape), b.new_tensor(ends, dtype=int), **options)
    return anymul.grouped_matmul(a, np.broadcast_to(b, (3, *b.shape)), np.asarray(ends, like=b), **options)


def quantised(a, b, **options):
    return anymul.linear(a, anymul.quantize(b.T, "int4"), **options)


def nearest(a, b):
    return anymul.nearest(a, b.T, 2)[1]


PRODUCTS = {
    "einsum": partial(anymul.einsum, "ik,kj->ij"),
    "tensordot": partial(anymul.tensordot, axes=1),
    "grouped": grouped,
    "invariant": partial(anymul.matmul, batch_invariant=True),
}
EVERY_WAY = PRODUCTS | {
    "quantised": quantised,
    "min_plus": partial(anymul.matmul, semiring="min_plus"),
    "log": partial(anymul.matmul, semiring="log"),
    "cdist": lambda a, b, **options: anymul.cdist(a, b.T, **options),
    "nearest": nearest,
}


def peak_bytes(way, a, b):
    """Return the most memory that a warm call takes beyond its result."""
    way(a, b)
    tracemalloc.start()
    try:
        return -way(a, b).nbytes + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def each(ways):
    return pytest.mark.parametrize("way", ways.values(), ids=ways)
