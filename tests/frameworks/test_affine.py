"""`gemm` and `linear`."""

import ml_dtypes
import numpy as np
import pytest

import anymul
from anymul import ops

RANDOM = np.random.default_rng(0)
A, B, C = (RANDOM.integers(-9, 9, shape).astype("f4") for shape in ((5, 7), (7, 3), (5, 3)))


@pytest.mark.parametrize(
    ("alpha", "beta"), [(1, 1), (0.5, -2.0), (1j, 2), (np.float32(2), np.array(3, "f4"))]
)
def test_gemm(alpha, beta):
    np.testing.assert_array_equal(
        anymul.gemm(A, B, C, alpha=alpha, beta=beta), alpha * A @ B + beta * C, strict=True
    )
    np.testing.assert_array_equal(anymul.gemm(A, B, alpha=alpha, beta=beta), alpha * A @ B, strict=True)


@pytest.mark.parametrize("zero", [0, 0.0, 0j, np.float32(0)])
def test_c_is_not_read_when_beta_is_zero(zero):
    np.testing.assert_array_equal(anymul.gemm(A, B, C * np.nan, beta=zero), A @ B)


def test_gemm_accumulates_in_place():
    c = C.copy()
    assert anymul.gemm(A, B, c, out=c) is c
    np.testing.assert_array_equal(c, A @ B + C)


@pytest.mark.parametrize("dtype", ["i1", "i8", "u8"])
def test_integers_stay_exact(dtype):
    limits = np.iinfo(dtype)
    a, b, c = (RANDOM.integers(limits.min, limits.max, x.shape, dtype) for x in (A, B, C))
    np.testing.assert_array_equal(anymul.gemm(a, b, c, alpha=3, beta=5), 3 * (a @ b) + 5 * c, strict=True)


@pytest.mark.parametrize(("stored", "summed"), [("i1", "i4"), (ml_dtypes.float8_e4m3fn, "f4")])
def test_row_and_column_scales(stored, summed):
    scaled = anymul.epilogue(lambda acc, rows, columns: acc * rows * columns)
    rows, columns = np.float32([[1], [2], [4], [8], [0.5]]), np.float32([0.25, 3, 1])
    result = anymul.matmul(A.astype(stored), B.astype(stored), dtype=summed, epilogue=scaled(rows, columns))
    np.testing.assert_array_equal(result, A @ B * rows * columns, strict=True)


@pytest.mark.parametrize("activation", ["relu", ops.relu, anymul.epilogue(lambda x: ops.maximum(x, 0))])
def test_linear(activation):
    np.testing.assert_array_equal(anymul.linear(A, B.T, C[0], activation), np.maximum(A @ B + C[0], 0))


def test_linear_without_bias_or_activation():
    np.testing.assert_array_equal(anymul.linear(A, B.T), A @ B)
    np.testing.assert_array_equal(anymul.linear(A, B.T, activation="relu"), np.maximum(A @ B, 0))
    assert anymul.linear([1, 2], [3, 4], 5) == 16


def test_bad_input():
    with pytest.raises(ValueError, match="swish"):
        anymul.linear(A, B.T, activation="swish")
    with pytest.raises(TypeError, match="activation"):
        anymul.linear(A, B.T, activation=3)
    with pytest.raises(ValueError, match=r"\(1, 3, 7\)"):
        anymul.linear(A, B.T[None])
    with pytest.raises(ValueError, match=r"\(5,\)"):
        anymul.gemm(A, B, C[:, 0])


def test_dtypes_that_have_no_epilogues_take_the_plain_forms():
    a, b, out = A.astype(object), B.astype(object), C.astype(object)
    np.testing.assert_array_equal(anymul.gemm(a, b, out=out), A @ B)
    np.testing.assert_array_equal(anymul.gemm(a, b, out, beta=0.0), A @ B)
    np.testing.assert_array_equal(anymul.linear(a, b.T, out=out), A @ B)


@pytest.mark.opencl
def test_a_long_k_is_sliced_without_wrapping(set_environment):
    set_environment(ANYMUL_DEVICE_MEMORY="100kB")
    a = np.full((3, 200_000), -128, "i1")
    result = anymul.gemm(a, a.T.copy(), np.ones(3, "f4"), alpha=0.5, device="opencl")
    np.testing.assert_array_equal(result, np.full((3, 3), 200_000 * 2.0**13 + 1), strict=True)
