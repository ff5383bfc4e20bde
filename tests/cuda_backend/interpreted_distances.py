"""Semirings, distances and neighbours in Triton's interpreter. test_interpreted.py runs this file."""

import numpy as np
import pytest
from conformance.targets import NUMPY
from distances.checks import FLOAT_METRICS, check_cdist, check_nearest, check_semiring, operands

import anymul
from anymul.accuracy.distances import points
from anymul.arrays.numpy import LIBRARY
from anymul.dispatch.semirings import refined

from .interpreter import InterpretedDevice

DEVICE = InterpretedDevice()


@pytest.fixture(autouse=True)
def _on_the_interpreter(monkeypatch):
    monkeypatch.setattr(LIBRARY, "device", lambda array: DEVICE)


@pytest.mark.parametrize(
    ("semiring", "dtype"),
    [("min_plus", "float32"), ("max_plus", "int8"), ("min_plus", "uint64"), ("max_min", "float16")],
)
def test_semirings(semiring, dtype):
    check_semiring(NUMPY, *operands("nan", dtype, 70, 33, 11), semiring)


def test_log_through_the_product(monkeypatch):
    monkeypatch.setattr(refined, "_FEW_TERMS", 0)
    a, b = operands("normal", "float32", 5, 20, 40)
    a[0], a[1] = -np.inf, 100 * a[1]
    check_semiring(NUMPY, a, b, "log")


@pytest.mark.parametrize("metric", FLOAT_METRICS)
def test_every_metric(metric):
    x, y = points("nan", "float32", 5, 70, 20)
    y[3] = y[40] = x[0]
    check_cdist(NUMPY, x, y, metric)
    check_nearest(NUMPY, x, y, 3, metric)


@pytest.mark.parametrize(("metric", "dtype"), [("bit_hamming", "int8"), ("euclidean", "int64")])
def test_integers(metric, dtype):
    x, y = points("normal", dtype, 5, 20, 9)
    check_cdist(NUMPY, x, y, metric)
    check_nearest(NUMPY, x, y, 2, metric)


def test_symmetry_and_the_expansion(monkeypatch):
    monkeypatch.setattr(refined, "_EXPANDED_OPERATIONS", 0)
    x, _ = points("tight_clusters", "float32", 12, 10, 64)
    assert anymul.plan(x, x.T, semiring="euclidean").config.route == "expansion"
    for each, metric in ((x, "euclidean"), (points("normal", "float32", 130, 1, 3)[0], "cityblock")):
        result = check_cdist(NUMPY, each, each, metric)
        np.testing.assert_array_equal(result, result.T)


def test_many_pools_and_one_query():
    x, y = points("normal", "float32", 2, 17000, 3)
    y[5] = y[16384 + 5] = x[0] + 0.001  # two pools of one lane
    assert check_nearest(NUMPY, x, y, 4, "euclidean")[1][0, :2].tolist() == [5, 16384 + 5]
    check_nearest(NUMPY, *points("duplicates", "float64", 1, 70, 33), 12, "euclidean")


def test_rounds_and_panels(monkeypatch):
    monkeypatch.setattr(DEVICE.refiner, "most_neighbours", 32)
    monkeypatch.setattr(DEVICE.refiner, "bounds_bytes", 64)
    check_nearest(NUMPY, *points("integer_valued", "float32", 2, 80, 3), 80, "cityblock")


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner"])
@pytest.mark.parametrize("family", ["tight_clusters", "scaled_rows"])
def test_a_few_rows_are_screened_in_one_pass(family, metric):
    check_nearest(NUMPY, *points(family, "float32", 2, 270, 20), 3, metric)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_many_rows_are_screened_by_the_product(dtype):
    x, y = points("normal", dtype, 130, 270, 20)
    y[264] = y[7] = y[0] = x[129]  # a tie within a pool, and across tiles
    x[5, 0] = np.nan
    assert check_nearest(NUMPY, x, y, 1, "euclidean")[1][[5, 129], 0].tolist() == [0, 0]
