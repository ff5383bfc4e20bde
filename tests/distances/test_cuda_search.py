"""CUDA's screen, at sizes that reach each of its programs."""

import numpy as np
import pytest
from conformance.targets import CUDA, on

import anymul
from anymul.accuracy.distances import FAMILIES, nearest_fault, points

from .checks import check_nearest, check_semiring, operands


def _check_some_rows(target, x, y, k, metric):
    found, indices = map(target.get, anymul.nearest(*target.put(x, y), k, metric))
    rows = slice(None, None, -(-len(x) // 8))
    return nearest_fault(found[rows], indices[rows], x[rows], y, metric)


@on(CUDA)
@pytest.mark.parametrize(
    ("dtype", "metric", "k"),
    [
        ("float32", "euclidean", 1),
        ("float32", "euclidean", 9),
        ("float32", "cosine", 9),
        ("float32", "inner", 9),
        ("bfloat16", "euclidean", 1),
    ],
)
def test_many_rows_on_every_family(target, dtype, metric, k):
    for family in FAMILIES:
        assert not _check_some_rows(target, *points(family, dtype, 300, 1100, 45), k, metric), family


@on(CUDA)
@pytest.mark.parametrize("d", [45, 125, 189])
def test_runs_of_tiles_which_keep_their_rows_or_fetch_them_again(target, d):
    assert not _check_some_rows(target, *points("normal", "float32", 40_000, 20_000, d), 9, "euclidean")


@on(CUDA)
@pytest.mark.parametrize("m", [21, 300])
def test_points_that_all_round_the_same_way(target, m):
    """Each coordinate loses almost half a unit of bfloat16, which is the worst case of the bound."""
    x = np.full((m, 45), 1 + 2**-8 - 2**-20, np.float32)
    y = x[0] * np.linspace(1 - 2**-12, 1, 1100, dtype=np.float32)[:, None]
    for metric in ("euclidean", "cosine", "inner"):
        assert not _check_some_rows(target, x, y, 9, metric)


@on(CUDA)
def test_rows_of_zeros_have_no_cosine(target):
    x, y = points("normal", "float32", 21, 1100, 45)
    x[3] = y[5::3] = 0
    check_nearest(target, x, y, 9, "cosine")


@on(CUDA)
def test_a_semiring_whose_k_is_near_one_stage(target):
    for k in (5, 7, 9, 15):
        check_semiring(target, *operands("positive", "float32", 37, 70, k), "min_plus")
