"""Grouped and batch-invariant products in Triton's interpreter. test_cuda.py runs this file."""

from dataclasses import replace

import numpy as np
import pytest
from cuda_backend.interpreter import InterpretedDevice

from anymul.dispatch import selection

from .kernels import (
    SIZES,
    SPARE,
    Grouped,
    assert_meets_the_contract,
    bits,
    check_quantised_experts,
    drawn,
    invariant,
    run,
)

DEVICE = InterpretedDevice()


@pytest.mark.parametrize("ragged", "mk")
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        ("bfloat16", "nn"),
        ("float32", "tn"),
        ("float64", "nt"),
        ("complex64", "nn"),
        ("complex128", "tt"),
        ("int8", "nt"),
        ("int64", "tn"),
    ],
)
def test_groups(ragged, dtype, layout):
    Grouped(ragged, dtype, 24, 19, layout, index=np.int64 if layout == "nt" else np.int32).check(DEVICE)


def test_a_run_of_k_longer_than_a_span():
    case, kernel = Grouped("k", "float64", 8, 8, "tn", sizes=(5, 2100, 0)), DEVICE.kernel("portable")
    case.check(DEVICE, kernel, replace(kernel.legal_configs(case.problem)[0], splits=1))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_runs_of_k_in_slices(dtype):
    case, kernel = Grouped("k", dtype, 8, 8, "tn", sizes=(5, 700, 0, 129)), DEVICE.kernel("portable")
    case.check(DEVICE, kernel, replace(kernel.legal_configs(case.problem)[0], splits=3))


def test_a_bias_for_each_group():
    Grouped("m", "float32", 24, 40, bias=True).check(DEVICE)


def test_the_transposed_product():
    """Only the Hopper kernel offers it, with the same scheduler."""
    case, kernel = Grouped("m", "float32", 24, 40, sizes=(3, 0, 40, 16), bias=True), DEVICE.kernel("portable")
    case.check(DEVICE, kernel, replace(kernel.legal_configs(case.problem)[0], rows=32, columns=16, swap=True))


def test_quantised_experts():
    check_quantised_experts(DEVICE, "float32")


def test_more_groups_than_one_scan_takes():
    Grouped("m", "float16", 8, 8, sizes=[0] * 250 + [3, 0, 0, 0, 0, 40, 2, 0, 1, 5]).check(DEVICE)


@pytest.mark.parametrize("ragged", "mk")
def test_bad_offsets_stay_within_the_arrays(ragged):
    """`run` surrounds each array with NaNs, and fails if an element is missed or a neighbour is written."""
    case, rows = Grouped(ragged, "int8", 24, 19, index=np.int64), sum(SIZES) + SPARE
    chosen = selection.choose(case.problem, DEVICE)[:2]
    result = case.run(DEVICE, *chosen, [-5, 90, 40, 200, 2**40, 7, -(2**40), 9])
    if ragged == "m":
        np.testing.assert_array_equal(result, case.run(DEVICE, *chosen, [0, 90, 90, 200, *[rows] * 4]))


@pytest.mark.parametrize(("dtype", "k"), [("float32", 2100), ("float64", 130), ("bfloat16", 70)])
def test_a_row_alone_has_the_bits_that_it_has_among_others(dtype, k):
    a, b = drawn(dtype, 70, k), drawn(dtype, k, 20)
    whole, alone = (
        run(DEVICE, *selection.choose(x.problem, DEVICE)[:2], x)
        for x in (invariant(a, b), invariant(a[-1:], b))
    )
    assert_meets_the_contract(whole, a, b)
    np.testing.assert_array_equal(bits(alone), bits(whole[-1:]))
