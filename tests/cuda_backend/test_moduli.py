"""The constants of residue arithmetic at the ends of their ranges, which no sample of products reaches."""

import numpy as np
import pytest

from anymul.backends.cuda.kernels.residues import moduli
from anymul.backends.cuda.kernels.residues.schemes import Scheme
from anymul.numerics.crt import MODULI, Basis

from .products import product

EVERY_MODULUS = range(2, 257)


def reach(weights, low, high):
    """The least and the greatest weighted sum of numbers from `low` to `high`."""
    ends = [sorted((weight * x, weight * y)) for weight, x, y in zip(weights, low, high, strict=True)]
    return [sum(end) for end in zip(*ends, strict=True)]


def test_every_sum_of_weighted_bytes_reduces_to_a_byte():
    planes = [plane for modulus in EVERY_MODULUS for plane in moduli.planes((modulus,), 2, False)]
    for plane in (*planes, *moduli.planes(moduli.float_moduli(True), 2, True)):
        weights = np.int32(plane.weights).view(np.int8).tolist()
        least, most = reach(weights, [0] * len(weights), [255] * len(weights))
        # The quotient's error grows with the sum, so a whole period at each end covers the rest.
        sums = np.r_[least : least + 256, most - 255 : most + 1]
        congruent = (plane.start + sums).astype(np.int32).view(np.float32).astype(np.float64)
        residues = congruent - np.rint(congruent * np.float32(1 / plane.modulus)) * plane.modulus
        assert congruent.min() >= 2**23 and congruent.max() < 2**24
        assert np.abs(residues).max() <= min(plane.modulus // 2 + 1, 128)
        assert residues.max() < 128 or plane.modulus == 256


def test_the_longest_sums_reduce_rightly():
    for modulus in EVERY_MODULUS:
        reducer = moduli.reducer(modulus)
        largest = moduli.longest_sum([modulus]) * min(modulus // 2 + 1, 128) ** 2
        sums = np.r_[-largest : 256 - largest, largest - 255 : largest + 1]
        fraction = (sums * reducer.multiplier + reducer.half) % 2**32
        assert largest < 2**31
        np.testing.assert_array_equal(fraction * modulus >> 32, sums * reducer.factor % modulus)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_float64_sums_each_limb_exactly(dtype):
    scheme = Scheme(product(dtype, 1, 1, 1).problem)
    for crt in scheme.crts:
        tops = np.array(scheme.moduli[: crt.planes // len(crt.weights)], object) - 1
        ranges = [(0 * tops, 2 * tops), (-tops, tops)] if scheme.is_complex else [(0 * tops, tops)]
        for limbs, (low, high) in zip(crt.weights, ranges, strict=True):
            fractions = np.sum(limbs, axis=0)[:-1] * crt.reciprocal
            least, most = reach(fractions, low, high)
            for limb in limbs:
                whole = [int(weight) for weight in limb]
                unit = min((weight & -weight for weight in whole if weight), default=1)
                ends = reach(whole, [*low, round(least) - 1], [*high, round(most) + 1])
                assert max(map(abs, ends)) < 2**53 * unit


@pytest.mark.parametrize("count", range(1, 27))
def test_fixed_point_quotients_neither_overflow_nor_round_wrongly(count):
    """26 moduli hold 2**63 products of the largest residues."""
    basis, one = Basis(MODULI[:count]), 2**moduli.FRACTION_BITS
    fractions = moduli.integer_crt(basis.moduli, 0, None).fractions
    quotient = max(map(abs, reach(fractions, [0] * count, basis.moduli))) // one + 1
    assert (sum(basis.moduli) + quotient + 2) * one // 2 < 2**31
    widest = basis.capacity * 32 // 33
    assert widest / basis.product + sum(basis.moduli) / 2 / one < 0.5
