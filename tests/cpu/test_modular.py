"""Products modulo a number, against Python's integers."""

import itertools
import math

import numpy as np
import pytest

import anymul
from anymul.numerics import crt

from .conftest import on

CASES = [("modular", (20, 37, 50)), ("modular_direct", (2, 37, 600)), ("modular_direct", (3, 1, 9000))]


def assert_right(a, b, modulus, **options):
    expected = a.astype(object) @ b.astype(object) % modulus
    assert anymul.matmul(a, b, modulus=modulus, **options).tolist() == expected.tolist()


def test_a_basis_rebuilds_the_ends_of_its_range():
    assert all(math.gcd(x, y) == 1 for x, y in itertools.combinations(crt.MODULI, 2))
    for magnitude in (1, 127, 128, 2**64, 2**150):
        basis = crt.basis_for(magnitude)
        for x in (magnitude, -magnitude, basis.capacity):
            y = [x * inverse % m for inverse, m in zip(basis.inverses, basis.moduli, strict=True)]
            turns = round(sum(part / m for part, m in zip(y, basis.moduli, strict=True)))
            assert sum(map(int.__mul__, y, basis.cofactors)) - turns * basis.product == x


@on(None, "avx2")
@pytest.mark.parametrize("modulus", [2, 3, 255, 256, 257, 2**31 - 1, 2**32, 2**61 - 1, 2**63 - 2, 2**63 - 1])
@pytest.mark.parametrize(("kernel", "shape"), CASES, ids=str)
def test_any_modulus(device, modulus, kernel, shape):
    rng, (m, n, k) = np.random.default_rng(0), shape
    a, b = rng.integers(-(2**63), 2**63, (m, k)), rng.integers(modulus, size=(k, n))
    assert_right(a, b, modulus, device=device, kernel=kernel)
    for left, right in itertools.product((modulus // 2, modulus // 2 + 1, -1, -(2**63)), (modulus // 2, -1)):
        assert_right(np.full_like(a, left), np.full_like(b, right), modulus, device=device, kernel=kernel)


@pytest.mark.parametrize(("left", "right"), [("uint64", "int8"), ("bool", "uint16")])
def test_operands_keep_their_own_values(left, right):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-(2**63), 2**63, shape) for shape in ((2, 1, 33, 21), (3, 35, 42)))
    a, b = (a > 0 if left == "bool" else a.astype(left)), b.astype(right)[:, ::-1, ::2].mT
    for kernel in ("modular", "modular_direct"):
        assert_right(a, b, 10**18 + 9, dtype="int64", kernel=kernel)


def test_sums_too_long_for_32_bits():
    a = np.broadcast_to(np.int64(128), (20, 2**17 + 9))
    for modulus in (256, 2**40):
        assert (
            anymul.matmul(a, a.T, modulus=modulus, kernel="modular") == 128**2 * a.shape[1] % modulus
        ).all()
