"""A narrow multiply instruction is used only where it is exact."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import anymul
from anymul import accuracy
from anymul.core import dtypes

from .conftest import on
from .test_configs import problem_of, run

EDGES = [sign * 2**bits + step for bits in (7, 8, 11, 15, 31) for sign in (1, -1) for step in (-1, 0)]


def multiply(device, a, b, dtype=None):
    """On the shape's usual kernel, which must be one that tries a narrow primitive."""
    plan = anymul.plan(a, b, dtype=dtype, device=device)
    assert plan.kernel == "blocked"
    return plan(a, b)


@on(None, "avx512", "avx2", "avx2_vnni", "baseline")
@pytest.mark.parametrize("dtype", ["int64", "uint32"])
def test_values_at_the_edge_of_each_range(device, dtype):
    for left in EDGES:
        for right in (left, 127, -128):
            a, b = np.full((72, 1030), left).astype(dtype), np.full((1030, 72), right).astype(dtype)
            assert (multiply(device, a, b) == (a[:1] @ b[:, :1])).all(), (left, right)


@on(None, "avx2")
@pytest.mark.parametrize("order", "CF")
def test_one_large_value_is_noticed_wherever_it_is(device, order):
    rng = np.random.default_rng(0)
    shapes = (131, 1100), (1100, 77)
    for side in (0, 1):
        for corner in ((0, 0), (-1, -1), (-1, 0), (70, 70)):
            operands = [np.asarray(rng.integers(-99, 99, shape, np.int32), order=order) for shape in shapes]
            operands[side][corner] = 1 << 20
            expected = np.matmul(*(x.astype(float) for x in operands))
            assert np.array_equal(multiply(device, *operands), expected)


@on(None, "avx2")
@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8"), ("uint8", "uint8")])
def test_signed_and_unsigned_bytes(device, left, right):
    rng = np.random.default_rng(0)
    a, b = rng.integers(256, size=(70, 301)).astype(left), rng.integers(256, size=(301, 90)).astype(right)
    assert np.array_equal(multiply(device, a, b, "int32"), a.astype(float) @ b.astype(float))


@pytest.mark.parametrize(
    ("small", "large"), [(2.0**-130, 2.0**100), (2.0**-64, 2.0**-64), (2.0**-56, 2.0**-56)]
)
def test_bfloat16_is_never_flushed_to_zero(small, large):
    a, b = np.eye(96) * small, np.full((96, 96), large)
    a, b = a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16)
    for operands in ((a, b), (b, a)):
        assert (multiply(None, *operands, "float32") == small * large).all()


def test_bfloat16_has_the_bits_of_float32():
    a, b = accuracy.operands("lognormal_4", dtypes.bfloat16, 96, 96, 701)
    plan, wide = anymul.plan(a, b, dtype="float32", kernel="blocked"), (a.astype("f4"), b.astype("f4"))
    # Under the same config, since with many cores the two dtypes may split K differently.
    config = replace(plan.config, primitive="float32")
    assert np.array_equal(plan(a, b), run(plan.device.kernels[0], config, problem_of(*wide), *wide))


@on(None, "avx2")
@pytest.mark.parametrize("order", "CF")
def test_every_bit_of_a_bool_operand_is_in_its_place(device, order):
    a = np.eye(301, dtype=bool, order=order)
    b = np.asarray(np.random.default_rng(0).random((301, 77)) < 0.5, order=order)
    assert np.array_equal(multiply(device, a, b), b)


@on(None, "avx2")
@pytest.mark.parametrize("kernel", ["blocked", "dot", "stream"])
def test_dense_bools_stop_early_only_once_every_cell_is_true(device, kernel):
    a, b = np.ones((3, 70_000), bool), np.ones((70_000, 21), bool, order="F" if kernel == "dot" else "C")
    assert anymul.matmul(a, b, device=device, kernel=kernel).all()
    for first_true in (64, 1024, 16384, 69_999, 70_000):
        b[:first_true, -1] = False
        assert np.array_equal(anymul.matmul(a, b, device=device, kernel=kernel), a @ b), first_true


@on("avx2")
def test_full_range_int64_by_halves(device):
    a, b = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 131, 700))
    assert np.array_equal(multiply(device, a, b.T), a @ b.T)
