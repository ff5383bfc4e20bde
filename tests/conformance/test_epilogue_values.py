"""Each operation of an epilogue gives NumPy's value on every back end, at the ends of its range too."""

import math
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymul
from anymul import ops

from .targets import BACK_ENDS, on

pytestmark = [on(*BACK_ENDS), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, -2.5, math.inf, -math.inf, math.nan]


def elementwise(target, function, *columns, dtype=None):
    """The function of these vectors, computed in the epilogue of a product of `dtype` that it ignores."""
    a, b = (
        np.ones((1, 1), dtype or columns[0].dtype),
        np.ones((1, len(columns[0])), dtype or columns[0].dtype),
    )
    a, b, *arrays = target.put(a, b, *columns)
    epilogue = anymul.epilogue(lambda acc, *values: function(*values))(*arrays)
    return target.get(anymul.matmul(a, b, epilogue=epilogue))[0]


def pairs(first, second):
    return [grid.flatten() for grid in np.meshgrid(first, second)]


def assert_within(result, expected, eps):
    """Within `eps` of a wider reference, with its infinities, its NaN and the signs of its zeros."""
    limits, rounded = np.finfo(result.dtype), expected.astype(result.dtype)
    expected = np.where(np.isinf(rounded), rounded, expected)
    assert_allclose(result, expected, rtol=eps * limits.eps, atol=eps * limits.smallest_subnormal)
    assert_array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))


def of_every_size(dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    sizes = random.choice([-1, 1], 2000) * 2 ** random.uniform(limits.minexp, limits.maxexp, 2000)
    return np.concatenate([SPECIAL, [limits.max], sizes, random.normal(0, 2, 4000)]).astype(dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", ["sin", "cos", "expm1", "log1p"])
def test_elementary_functions(target, name, dtype):
    x = np.concatenate([of_every_size(dtype), (np.arange(500) * math.pi / 2).astype(dtype)])
    assert_within(elementwise(target, getattr(ops, name), x), getattr(np, name)(x.astype(np.longdouble)), 5)


@pytest.mark.parametrize(("dtype", "eps"), [("f4", 1), ("f8", 16)])
def test_real_powers(target, dtype, eps):
    x = of_every_size(dtype)
    y = np.random.default_rng(1).uniform(-4, 4, len(x))
    x, y = (
        np.concatenate(parts).astype(dtype) for parts in zip((x, y), pairs(SPECIAL, SPECIAL), strict=True)
    )
    assert_within(elementwise(target, operator.pow, x, y), x.astype(np.longdouble) ** y, eps)


def test_a_float_exponent_makes_floats_of_integers(target):
    x = np.array([2**16, -3], "i4")  # whose square wraps, and whose results PyTorch's float32 holds too
    assert_array_equal(elementwise(target, lambda x: x**2.0 + x**1.0, x), x**2.0 + x)
    assert_array_equal(elementwise(target, lambda x: x**3, x), x**3, strict=True)
    assert_array_equal(elementwise(target, lambda x: 1 / -(x * 0), x), [math.inf] * 2)


def order(x, y, library=ops):
    smaller, larger = library.minimum(x, y), library.maximum(x, y)
    tests = x < y, x <= y, x > y, x >= y, x == y, x != y, x > -1, smaller < 0, larger > 2**62, abs(x) > 5
    return sum(2**bit * test for bit, test in enumerate(tests))


@pytest.mark.parametrize("product", ["u8", "i8"])
def test_uint64_is_compared_exactly_with_signed_values(target, product):
    x, y = pairs(
        np.array([0, 1, 2**63 - 1, 2**63, 2**64 - 1], "u8"), np.array([-(2**63), -1, 0, 1, 2**63 - 1])
    )
    expected = order(x.astype(object), y.astype(object), np)
    assert_array_equal(elementwise(target, order, x, y, dtype=product), expected)


@pytest.mark.parametrize(
    "function", [operator.truediv, operator.mul, lambda z, w: z / w.real, lambda z, w: abs(z) + 0j]
)
def test_complex_infinities_and_zeros(target, function):
    numbers = np.array(list(map(complex, *pairs(SPECIAL[::2], [*SPECIAL[1::2], 0, math.nan]))), "c8")
    z, w = pairs(numbers, numbers)
    assert_allclose(
        elementwise(target, function, z, w).view("f4"), function(z, w).view("f4"), rtol=1e-6, atol=1e-6
    )


def test_values_are_not_narrowed_before_a_step_that_can_tell(target):
    big, fine = np.array([2**24 + 1, 2**31 - 1], "i4"), np.array([1 + 2**-40, 1e300])
    assert_array_equal(elementwise(target, lambda x, y: (x - y) * np.float32(1), big, big - 1), [1, 1])
    assert_array_equal(elementwise(target, lambda x: x + x > 0, big), [1, 1])
    assert_array_equal(elementwise(target, lambda x: (x - 1) / x, fine, dtype="f4"), np.float32([2**-40, 1]))


def test_a_comparison_can_give_bools(target):
    a = np.arange(-300, 300, dtype="f4").reshape(200, 3)
    result = target.matmul(a, a.T.copy(), epilogue=anymul.epilogue(lambda acc: ops.to_bool(acc > 5)))
    assert_array_equal(result.view("u1"), a @ a.T > 5)
    assert result.dtype == bool


@pytest.mark.parametrize(("narrow", "wide", "addend"), [("i1", "i4", 1000), ("f2", "f4", 1e5)])
def test_gemm_into_a_wider_c(target, narrow, wide, addend):
    host = np.full((32, 32), 100, narrow)
    a, c = target.put(host, np.full((32, 32), addend, wide))
    assert_array_equal(
        target.get(anymul.gemm(a, a, c, out=c)), np.full((32, 32), 320_000 + addend, wide), strict=True
    )
    assert_array_equal(target.get(anymul.gemm(a, a, alpha=0.125)), np.full((32, 32), 40_000))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_cpus_erf_is_within_two_eps_and_is_not_fitted(target, dtype, tmp_path, monkeypatch):
    if target.device.kind != "cpu":
        pytest.skip("the other back ends call their compilers' erf")
    monkeypatch.setenv("ANYMUL_CACHE_DIR", str(tmp_path))
    monkeypatch.delattr(np.linalg, "lstsq")
    x = np.concatenate([SPECIAL, np.linspace(-7, 7, 100_001)]).astype(dtype)
    assert_within(elementwise(target, ops.erf, x), np.vectorize(math.erf)(x.astype(float)), 2)
