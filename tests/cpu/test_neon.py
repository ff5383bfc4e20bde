"""A quick run of each kernel on Arm's instruction sets, which `make test-neon` makes under QEMU."""

import numpy as np
import pytest

import anymul
from anymul import ops
from anymul.core import dtypes

from .conftest import assert_exact, on


@on("neon_dot")
@pytest.mark.parametrize(
    ("kernel", "dtype", "shape", "layout"),
    [
        ("blocked", "float32", (67, 85, 300), "nn"),
        ("blocked", "int8", (37, 45, 70), "tt"),
        ("blocked", "bool", (19, 21, 3), "nt"),
        ("dot", "float16", (3, 21, 77), "nt"),
        ("dot", "int8", (2, 21, 77), "nt"),
        ("stream", "bfloat16", (3, 75, 41), "nn"),
        ("outer", "int64", (21, 37, 3), "nn"),
        ("small", "complex64", (5, 3, 7, 70), "nt"),
        ("tiny", "float64", (5, 3, 7, 9), "tn"),
    ],
)
def test_a_product_with_edges(device, kernel, dtype, shape, layout):
    assert_exact(device, kernel, dtypes.named(dtype), shape, layout)


@on("neon")
def test_an_epilogue_of_functions(device):
    @anymul.epilogue
    def functions(acc):
        return ops.log(1 + ops.exp(acc)) + ops.tanh(acc)

    a = np.random.default_rng(0).standard_normal((9, 5))
    expected = np.log(1 + np.exp(a @ a.T)) + np.tanh(a @ a.T)
    assert np.allclose(anymul.matmul(a, a.T, epilogue=functions, device=device), expected, 0, 1e-13)


@on("neon")
def test_a_modulus(device):
    a, modulus = np.random.default_rng(0).integers(2**62, size=(9, 7)), 2**61 - 1
    exact = a.astype(object)
    assert (anymul.matmul(a, a.T, modulus=modulus, device=device) == exact @ exact.T % modulus).all()
