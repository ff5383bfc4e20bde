"""Epilogues inside every kernel. Small whole numbers make each expected value exact."""

import contextlib
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymul
from anymul import ops
from anymul.accuracy import Poisoned
from anymul.backends.base import Unsupported
from anymul.core import dtypes
from anymul.core.problem import dense

from . import cases
from .cases import SHAPES, counting
from .targets import BACK_ENDS, on

pytestmark = on(*BACK_ENDS)


@anymul.epilogue
def mixed(acc, scale, rows, columns, cells):
    return scale * acc * rows + columns - cells


def check_mixed(target, dtype, shape, **options):
    m, n, k, batch = SHAPES[shape]
    shapes = ((*batch, m, k), (*batch, k, n), (m, 1), (n,), (*batch, m, n))
    a, b, rows, columns, cells = (counting(*each, dtype=dtype.numpy) for each in shapes)
    wide = complex if dtype.is_complex else float
    sums = a.astype(wide) @ b.astype(wide)
    expected = mixed.function(sums, 3, *(x.astype(wide) for x in (rows, columns, cells)))
    expected = (expected.astype(int) if dtype.is_exact else expected).astype(dtype.numpy)
    out = Poisoned(dense(dtype, expected.shape))
    a, b, *arrays = target.put(a, b, rows, columns, cases.laid_out(cells, cases.shifted))
    target.into(out, a, b, epilogue=mixed(3, *arrays), **options)
    assert out.fault() is None
    assert_array_equal(out.array, expected, err_msg=str(options))


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        *((dtypes.float32, shape) for shape in SHAPES if shape != "aligned"),
        (dtypes.bfloat16, "aligned"),
        (dtypes.int8, "large"),
        (dtypes.complex64, "small"),
    ],
    ids=str,
)
def test_rows_columns_cells_and_scalars(target, dtype, shape):
    check_mixed(target, dtype, shape)
    for kernel in cases.kernels(target.device, dtype, shape)[1:]:
        with contextlib.suppress(Unsupported):
            check_mixed(target, dtype, shape, kernel=kernel)


def test_arrays_are_cut_into_panels_with_the_result(target, set_environment):
    set_environment(ANYMUL_SCRATCH_LIMIT="8MB")
    check_mixed(target, dtypes.float32, "large")


def every_operation(x, library=ops, erf=ops.erf):
    size = abs(x) + 1
    smooth = library.exp(-size) + library.log(size) + library.sqrt(size) / size + library.tanh(x) + erf(x)
    return smooth + library.where(x > 0, library.round(2 * x), library.clip(x, -1, 0)) + (x == 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_every_operation(target, dtype, tolerance):
    m, n, k, _ = SHAPES["small"]
    a, b = counting(m, k, dtype=dtype) / 64, counting(k, n, dtype=dtype)
    expected = every_operation(a.astype(float) @ b, np, np.vectorize(math.erf))
    result = target.matmul(a, b, epilogue=anymul.epilogue(every_operation))
    assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


def test_the_alignment_of_a_bias_is_part_of_the_key(target):
    x, weight, biases = (counting(*shape, dtype=np.float16) for shape in ((256, 64), (256, 64), (257,)))
    for bias in (biases[:-1], biases[1:]):
        expected = x.astype(float) @ weight.T + bias
        assert_array_equal(target.get(anymul.linear(*target.put(x, weight, bias))), expected)


def test_an_epilogue_may_read_out_and_sees_an_empty_sum(target):
    a, b, c = counting(4, 0), counting(0, 5), counting(4, 5)
    left, right, out = target.put(a, b, c)
    assert_array_equal(target.get(anymul.gemm(left, right, out, beta=2, out=out)), 2 * c)


def test_c_is_not_read_when_beta_is_zero(target):
    a, b = counting(67, 131), counting(131, 45)
    left, right, c = target.put(a, b, np.full((67, 45), np.nan, np.float32))
    assert_array_equal(target.get(anymul.gemm(left, right, c, alpha=2, beta=0, out=c)), 2 * a @ b)
