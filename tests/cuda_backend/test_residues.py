"""Residue arithmetic on a GPU, at sizes that fill the main loops' tiles."""

import numpy as np
import pytest

from anymul import backends
from anymul.accuracy import families
from anymul.core import dtypes

from .products import config_of, kernel_of, product
from .residue_cases import DIVISIONS, MODULI, at_the_limits, check_modulus, first_panel, unlike_operands

pytestmark = pytest.mark.gpu


@pytest.fixture
def residues():
    return kernel_of(backends.find("cuda"), "residues")


@pytest.fixture(params=["residues", "modular"])
def reducing(request):
    return kernel_of(backends.find("cuda"), request.param)


def check(kernel, case, **changes):
    return case.check(kernel, config_of(kernel, case.problem, **changes))


@pytest.mark.parametrize(("dtype", "into", "modulus"), MODULI)
def test_a_modulus_gives_what_pythons_integers_give(reducing, dtype, into, modulus):
    check_modulus(reducing, at_the_limits(dtype, into, modulus, 67, 70, 256, "nn" if modulus % 3 else "tt"))


@pytest.mark.parametrize("modulus", [192, 255, 2**61 - 1])
def test_the_largest_sums_over_a_long_k(reducing, modulus):
    check_modulus(reducing, at_the_limits("int64", "int64", modulus, 4, 4, 140_001, "nt"))


@pytest.mark.parametrize(("sizes", "batch", "division"), DIVISIONS)
def test_each_division_of_a_product_with_a_modulus(sizes, batch, division):
    check_modulus(kernel_of(backends.find("cuda"), "modular"), unlike_operands(sizes, batch), **division)


@pytest.mark.parametrize(("dtype", "layout"), [("float64", "nn"), ("complex128", "tt")])
def test_the_guard_keeps_the_contract(residues, dtype, layout):
    for i, family in enumerate(families(dtypes.named(dtype))):
        check(residues, product(dtype, 264, 136, 300, layout, family, mirrored=i % 2 == 1))


@pytest.mark.parametrize("stretch", [256, 1024])
def test_a_batch_of_odd_sizes_at_unaligned_addresses(residues, stretch):
    case = product("float64", 259, 261, 601, "tn", batch=(2,), aligned=False)
    assert check(residues, case, stretch=stretch).score < 1


def test_one_bad_line_costs_only_its_cell_and_panels_keep_their_bits(residues):
    case = product("float64", 600, 520, 512)
    config = config_of(residues, case.problem)
    before = case.run(residues, config)
    case.a[300, 0] = 1e200
    case.check(residues, config)
    after = case.run(residues, config)
    np.testing.assert_array_equal(after[:256], before[:256])
    np.testing.assert_array_equal(after[:512, :256], first_panel(case, 512, 256).run(residues, config))


@pytest.mark.parametrize(
    ("dtype", "modulus"), [("float64", None), ("complex128", None), ("int64", 2**61 - 1)]
)
def test_strips_and_stretches_change_no_bits(residues, dtype, modulus):
    case = product(dtype, 264, 776, 512, modulus=modulus)
    case.b[0, 300] *= 2**60
    whole, *cut = (
        case.run(residues, config_of(residues, case.problem, **changes))
        for changes in ({}, {"strip": 256}, {"stretch": 256})
    )
    np.testing.assert_array_equal(cut, [whole, whole])


def test_a_gram_matrix_is_mirrored(residues):
    case = product("float64", 776, 776, 400, "ns")
    check(residues, case)
    case.a[300, 0] = 1e150
    check(residues, case)


def test_integers_take_digits_or_residues_by_their_size(residues):
    case = product("int64", 520, 272, 256)
    for shift in (0, 9, 8, 16, 24):
        case.a[:256] >>= shift
        case.b[:, 256:] >>= shift
        check(residues, case)
