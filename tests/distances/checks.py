"""Runs a call on a target's arrays, and checks its result against the exact reference."""

import numpy as np

import anymul
from anymul.accuracy import distances

FLOAT_METRICS = ("euclidean", "sqeuclidean", "cosine", "cityblock", "chebyshev", "hamming", "inner")
TROPICAL = ("min_plus", "max_plus", "max_min")


def check_cdist(target, x, y, metric, **options):
    result = target.get(anymul.cdist(*target.put(x, y), metric, **options))
    assert not (fault := distances.cdist_fault(result, x, y, metric)), fault
    return result


def check_nearest(target, x, y, k, metric, **options):
    found, indices = map(target.get, anymul.nearest(*target.put(x, y), k, metric, **options))
    assert found.shape == indices.shape == (len(x), k)
    assert indices.dtype == np.int64
    assert not (fault := distances.nearest_fault(found, indices, x, y, metric)), fault
    return found, indices


def check_semiring(target, a, b, semiring, **options):
    result = target.matmul(a, b, semiring=semiring, **options)
    assert not (fault := distances.semiring_fault(result, a, b, semiring)), fault
    return result


def operands(family, dtype, m, n, k):
    a, b = distances.points(family, dtype, m, n, k)
    return a, np.ascontiguousarray(b.T)
