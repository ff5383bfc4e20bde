"""Checks of residue arithmetic that run both in the interpreter and on a GPU, at sizes that suit each."""

from dataclasses import replace

import numpy as np

from anymul.accuracy import exact
from anymul.dispatch import panels

from .products import config_of, product

MODULI = [
    ("bool", "int8", 2),
    ("int8", "int8", 3),
    ("uint8", "uint8", 192),
    ("uint64", "uint8", 255),
    ("int64", "uint8", 256),
    ("int16", "int16", 257),
    ("int8", "int64", 2**61 - 1),
    ("uint32", "int64", 2**40),
    ("int32", "int32", 2**31 - 1),
    ("int64", "int64", 2**32 + 15),
    ("int64", "int64", 2**63 - 1),
    ("uint64", "uint64", 2**63 - 25),
]
# M, N and K, the batch, and how the `modular` kernel divides them.
DIVISIONS = [
    ((3, 3, 3), (2, 50), {"lanes": 1, "warps": 1}),
    ((7, 2, 37), (), {"lanes": 4, "warps": 2, "run": 2}),
    ((2, 3, 70), (2,), {"lanes": 2, "warps": 8, "run": 1, "splits": 3}),
    ((1, 1, 150), (), {"lanes": 1, "warps": 2, "run": 2, "splits": 35}),
]


def check_modulus(kernel, case, **changes):
    result = case.run(kernel, config_of(kernel, case.problem, **changes))
    np.testing.assert_array_equal(
        result, exact.modular(case.a, case.b, case.problem.modulus).astype(result.dtype)
    )


def at_the_limits(dtype, into, modulus, m, n, k, layout):
    """Random lines, and some whose sums are as large as they can be, of either sign."""
    case = product(dtype, m, n, k, layout, into=into, modulus=modulus)
    if dtype != "bool":
        limits = np.iinfo(dtype)
        ends = [limits.min, limits.max, min(modulus // 2, limits.max), min(modulus // 2 + 1, limits.max)]
        for line, value in enumerate(ends):
            case.a[line] = case.b[:, line] = value
    return case


def unlike_operands(sizes, batch):
    """Signed words times unsigned double words, at addresses that are not aligned."""
    options = {"batch": batch, "into": "int64", "aligned": False, "modulus": 2**61 - 1}
    left, right = (product(dtype, *sizes, "tn", **options) for dtype in ("int32", "uint64"))
    return replace(left, b=right.b, problem=replace(left.problem, b=right.problem.b))


def first_panel(case, m, n):
    problem = panels.resized(case.problem, (m, n))
    return replace(case, problem=replace(problem, c=replace(problem.c, strides=(n, 1))))
