"""Products whose right value is known, most of which some library has got wrong."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anymul
from anymul.accuracy import Reference
from anymul.core import dtypes

from . import cases
from .cases import SHAPES, Shape
from .targets import BACK_ENDS, on

pytestmark = on(*BACK_ENDS)


def test_a_small_int16_product(target):
    a, b = np.array([[15, 30, 21], [5, 8, 5]], np.int16), np.array([[3, 2], [7, 1], [9, 20]], np.int16)
    assert_array_equal(target.matmul(a, b), np.array([[444, 480], [116, 118]], np.int16), strict=True)


def test_a_small_float32_product(target):
    target.check(*cases.operands("normal", dtypes.float32, Shape(9, 7, 17)))


def test_column_major_float16_into_float32(target):
    a, b = cases.operands("normal", dtypes.float16, Shape(1024, 1024, 1024))
    a, b = a.T, b.T
    result = target.matmul(a, b, dtype="float32")
    verdict = Reference(a, b).judge(result, target.native(a, b))
    assert result.dtype == np.float32
    assert verdict.passed, verdict


def test_float32_times_a_transpose(target):
    a, b = cases.operands("normal", dtypes.float32, Shape(512, 512, 512))
    target.check(a, b.T)


def test_float32_integers_up_to_100_are_exact(target):
    a, b = np.random.default_rng(0).integers(101, size=(2, 1024, 1024)).astype(np.float32)
    assert_array_equal(target.matmul(a, b), a.astype(float) @ b.astype(float))


def test_no_plane_product_is_dropped(target):
    scaled = 2049 * np.eye(1024, dtype=np.float32)
    assert_array_equal(target.matmul(scaled, scaled), 4198401 * np.eye(1024))


def test_a_permutation_is_exact(target):
    m, n, k, _ = SHAPES["large"]
    a, _ = cases.operands("lognormal_4", dtypes.float32, Shape(m, 1, k))
    order = np.random.default_rng(0).permutation(k)[:n]
    assert_array_equal(target.matmul(a, np.eye(k, dtype=np.float32)[:, order].copy()), a[:, order])


def test_integers_do_not_pass_through_floats(target):
    assert target.matmul(np.array([51307], np.uint16), np.array([[[327]]], np.uint16)).tolist() == [[173]]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("k", [32, 200_000])
def test_int8_sums_never_saturate(target, k, dtype):
    for value in (-128, 127):
        a, b = np.full((33, k), value, np.int8), np.full((k, 40), value, np.int8)
        assert_array_equal(target.matmul(a, b, dtype=dtype), np.full((33, 40), value**2 * k).astype(dtype))


@pytest.mark.parametrize("k", [256, 65_536])
def test_bools_are_not_counted(target, k):
    assert_array_equal(target.matmul(np.ones((40, k), bool), np.ones((k, 40), bool)).view(np.uint8), 1)


def test_dtype_sets_the_arithmetic_and_out_does_not(target):
    vector, out = target.put(np.full(4, 100, np.int8), np.zeros((), np.int32))
    assert target.get(anymul.matmul(vector, vector)) == 64
    assert target.get(anymul.matmul(vector, vector, out=out)) == 64
    assert target.get(anymul.matmul(vector, vector, dtype="int32")) == 40_000


def test_precision_is_not_lowered(target):
    assert target.matmul(np.float32([1024.5]), np.float32([[1]])) == 1024.5
    stack = np.broadcast_to(np.float32([1 + 2**-12]), (3, 64, 64))
    assert_array_equal(target.matmul(stack, np.eye(64, dtype=np.float32)), stack)


def test_16_bit_products_are_summed_in_float32(target):
    ones = np.ones((1024, 1024), ml_dtypes.bfloat16)
    assert_array_equal(target.matmul(ones, ones).astype(float), 1024)


def test_16_bit_splits_of_k_are_summed_in_float32(target):
    a, b = cases.operands("integer_valued", dtypes.bfloat16, Shape(64, 64, 14336))
    target.check(a, np.tile(b, 64), exactly=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_zero_times_infinity_is_nan(target, shape):
    m, n, k, batch = SHAPES[shape]
    a, b = np.zeros((*batch, m, k), np.float32), np.ones((*batch, k, n), np.float32)
    b[..., -1, -1] = np.inf
    expected = np.zeros((*batch, m, n), np.float32)
    expected[..., -1] = np.nan
    assert_array_equal(target.matmul(a, b), expected)


@pytest.mark.parametrize("k", [4099, 65_537])
def test_every_k_is_summed_once(target, k):
    a, b = np.ones((17, k), np.float32), (np.arange(k * 9).reshape(k, 9) % 127 + 1).astype(np.float32)
    assert_array_equal(target.matmul(a, b), np.broadcast_to(b.sum(axis=0, dtype=float), (17, 9)))


@pytest.mark.parametrize("count", [65_536, 100_000])
def test_a_batch_past_the_limits_of_a_grid(target, count):
    a, b = cases.operands("integer_valued", dtypes.float32, Shape(3, 3, 3, (count,)))
    expected, taken = a @ b, cases.estimates(target.device, dtypes.float32, Shape(3, 3, 3, (count,)))
    # A kernel that pads each matrix to a whole tile would take minutes on a processor.
    for kernel in [kernel for kernel, seconds in taken.items() if seconds < 0.5] or [None]:
        assert_array_equal(target.matmul(a, b, kernel=kernel), expected, err_msg=kernel)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("int8", "uint8"),
        ("bool", "float32"),
        ("int32", "float64"),
        ("float32", "complex64"),
        ("float16", "bfloat16"),
    ],
)
def test_mixed_dtypes(target, left, right):
    a, _ = cases.operands("normal", dtypes.named(left), SHAPES["small"])
    _, b = cases.operands("normal", dtypes.named(right), SHAPES["small"])
    target.check(a, b)


@pytest.mark.parametrize(
    ("operand", "dtype"), [("uint8", "int32"), ("int64", "int8"), ("float64", "float16")]
)
def test_operands_are_converted_to_dtype_first(target, operand, dtype):
    a, b = cases.operands("normal", dtypes.named(operand), SHAPES["small"])
    target.check(a, b, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "modulus", "shape"),
    [
        ("int8", 2, "small"),
        ("int32", 2**31 - 1, "stack"),
        ("int64", 2**61 - 1, "large"),
        ("int64", 2**32, "deep"),
        ("uint64", 2**63 - 25, "small"),
    ],
)
def test_a_modulus_gives_what_pythons_integers_give(target, dtype, modulus, shape):
    for family in ("normal", "extremes"):
        target.check(*cases.operands(family, dtypes.named(dtype), SHAPES[shape]), modulus=modulus)


def test_native_precision_meets_the_contract(target):
    target.check(*cases.operands("scaled_inner", dtypes.float32, SHAPES["large"]), precision="native")


def test_tf32_keeps_ten_bits(target):
    a, b = cases.operands("normal", dtypes.float32, SHAPES["large"])
    assert Reference(a, b).score(target.matmul(a, b, precision="tf32")) < 2**15
