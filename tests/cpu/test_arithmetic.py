"""Conversions and the epilogue's functions, against NumPy over their whole range."""

import math

import numpy as np
import pytest

import anymul
from anymul.core import dtypes

from .conftest import on


def passed_through(values, device, **options):
    """The values as a product with one, which changes nothing but the sign of a zero."""
    return anymul.matmul(np.ones((1, 1), values.dtype), values[None], device=device, **options)[0]


def every_value(dtype):
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype.numpy)


@on(None, "baseline")
@pytest.mark.parametrize("dtype", (*dtypes.HALVES, *dtypes.FP8), ids=str)
def test_every_narrow_float_widens_exactly(device, dtype):
    values = every_value(dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            passed_through(values, device, dtype="float32"), values.astype("float32")
        )


@on(None, "baseline")
@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=str)
def test_narrowing_rounds_to_the_nearest_even(device, dtype):
    with np.errstate(all="ignore"):
        exact = every_value(dtype).astype(np.float64)
        ties = np.concatenate([(exact[1:] + exact[:-1]) / 2, exact * (1 + 2.0**-dtype.digits), exact * 2])
        ties = ties.astype(np.float32)
        values = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        result = passed_through(values, device, dtype=dtype.numpy, casting="unsafe")
        np.testing.assert_array_equal(result.astype(float), values.astype(dtype.numpy).astype(float))


def test_float64_is_rounded_to_float16_only_once():
    values = np.array([1 + 2**-11 + 2**-40, 1 + 3 * 2**-11 - 2**-40, 1e300, -1e-300])
    assert passed_through(values, None, dtype="float16").tolist() == [1 + 2**-10, 1 + 2**-10, math.inf, 0]


@on(None, "avx2")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf"])
def test_functions_are_right_to_a_few_ulps(device, dtype, name):
    limits = np.finfo(dtype)
    sizes = np.geomspace(float(limits.smallest_subnormal), float(limits.max) / 2, 5000)
    sizes = np.concatenate([sizes, np.linspace(0, 8, 5001), np.linspace(8, 800, 5000), [math.inf, math.nan]])
    values = np.concatenate([sizes, -sizes]).astype(dtype)
    function = anymul.epilogue(lambda product: getattr(anymul.ops, name)(product))
    with np.errstate(all="ignore"):
        expected = (np.vectorize(math.erf) if name == "erf" else getattr(np, name))(values.astype(float))
        np.testing.assert_allclose(
            passed_through(values, device, epilogue=function()),
            expected.astype(dtype),
            rtol=3 * limits.eps,
            atol=limits.smallest_subnormal,
        )
