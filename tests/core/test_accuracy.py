"""The measuring stick itself: it passes right answers and fails each kind of wrong one."""

import math
from fractions import Fraction

import numpy as np
import pytest

from anymul import accuracy
from anymul.accuracy import Poisoned, Reference, exact
from anymul.core import dtypes
from anymul.core.problem import View, dense


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_numpy_meets_the_contract_on_every_family(dtype):
    wide = dtype if dtype.is_exact else dtype.accumulator
    for family in accuracy.families(dtype):
        for mirrored in (False, True):
            a, b = accuracy.operands(family, dtype, 13, 11, 20, batch=(2,), mirrored=mirrored)
            assert (a.shape, b.shape, a.dtype) == ((2, 13, 20), (2, 20, 11), dtype.numpy)
            with np.errstate(all="ignore"):
                product = np.einsum("bik,bkj->bij", a.astype(wide.numpy), b.astype(wide.numpy))
                product = product.astype(dtypes.promote(dtype, dtype).numpy)
            verdict = Reference(a, b).judge(product, exactly=accuracy.is_exact(family, dtype))
            assert verdict.passed, (family, verdict)


@pytest.mark.parametrize("family", ["normal", "lognormal_10", "scaled_inner", "near_overflow", "cancelling"])
def test_the_float64_reference_agrees_with_fractions(family):
    a, b = accuracy.operands(family, dtypes.float64, 3, 4, 50)
    fractions = np.vectorize(Fraction)
    high, low = exact.double_double(a, b)
    error = fractions(high) + fractions(low) - fractions(a) @ fractions(b)
    assert (abs(error) <= fractions(abs(a) @ abs(b)) / 2**95).all()


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)
def test_the_score_counts_unit_roundoffs(dtype):
    one = np.ones((1, 1), dtype.numpy)
    assert Reference(one, one).score(one + 10 * np.finfo(dtype.numpy).eps) == pytest.approx(20)


def test_one_rounding_to_a_narrow_result_is_free_and_two_are_not():
    a, b = accuracy.operands("normal", dtypes.float16, 20, 20, 64)
    assert Reference(a, b).score((a.astype(float) @ b.astype(float)).astype(np.float16)) == 0
    assert not Reference(a, b).judge(a[:, :32] @ b[:32] + a[:, 32:] @ b[32:]).passed


def test_the_imaginary_part_is_scored_apart():
    a, b = accuracy.operands("nearly_real", dtypes.complex64, 9, 9, 30)
    real, imaginary = a.real @ b.real, a.imag @ b.imag
    by_three = real - imaginary + 1j * ((a.real + a.imag) @ (b.real + b.imag) - real - imaginary)
    assert not Reference(a, b).judge(by_three).passed


def test_misplaced_nans_and_infinities_fail():
    a, b = np.array([[math.inf, 1], [1, 1]]), np.array([[0.0, -1], [1, 1]])
    right = np.array([[math.nan, -math.inf], [1, 0]])
    assert Reference(a, b).judge(right).passed
    for element, value in [((0, 0), 1), ((0, 1), math.inf), ((0, 1), math.nan), ((1, 0), math.nan)]:
        wrong = right.copy()
        wrong[element] = value
        assert Reference(a, b).score(wrong) == math.inf


def test_flushed_subnormal_operands_fail():
    a, b = accuracy.operands("subnormal", dtypes.bfloat16, 4, 4, 8)
    assert not Reference(a, b).judge(np.zeros((4, 4), a.dtype)).passed


def test_a_sample_includes_the_last_cell_of_a_broadcast_batch():
    a, b = accuracy.operands("normal", dtypes.int32, 200, 150, 3, batch=(7,))
    a, b = a[:, None], b[:5]
    product = a @ b
    assert Reference(a, b).judge(product).passed
    product[-1, -1, -1, -1] += 1
    assert "[6, 4, 199, 149]" in Reference(a, b).judge(product).worst


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.float32, dtypes.complex128], ids=str)
def test_poison_names_skipped_rows(dtype):
    out = Poisoned(dense(dtype, (100, 90)))
    assert out.untouched()
    out.array[:48] = 1
    assert out.fault() == "rows 48-99 never written"
    out.array[48:] = 1
    assert out.fault() is None


def test_poison_finds_a_write_between_the_cells():
    out = Poisoned(View(dtypes.float32, (3, 4), (-10, 2)))
    out.array[...] = 1
    assert out.fault() is None
    out.memory[out.offset + 4] = 0
    assert "outside the result" in out.fault()


@pytest.mark.parametrize("dtype", [dtypes.uint8, dtypes.int64, dtypes.bfloat16, dtypes.complex64], ids=str)
def test_a_checksum_finds_one_wrong_tile(dtype):
    a, b = accuracy.operands("normal", dtype, 300, 400, 50)
    product, checksum = (a @ b).astype(dtype.numpy), accuracy.Checksum(a, b, dtype)
    assert checksum.fault(product) is None
    product[208:224, 32:48] = product[:16, :16]
    assert "from row 208 to 223" in checksum.fault(product)


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.float32, dtypes.float64], ids=str)
def test_kernel_matrices_decay_through_the_subnormals_to_zero(dtype):
    for matrix in accuracy.operands("gaussian_kernels", dtype, 200, 200, 200):
        assert matrix.max() > 0.99 and 0.1 < np.mean(matrix == 0) < 0.4
        assert ((matrix > 0) & (matrix < dtype.limits.smallest_normal)).any()


def test_one_row_in_a_hundred_has_a_nan():
    a, b = accuracy.operands("nan_rows", dtypes.float32, 300, 5, 40)
    assert np.isnan(a).any(axis=1).sum() == 3 and np.isfinite(b).all()
