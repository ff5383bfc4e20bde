"""Checks of residue arithmetic that run both in the interpreter and on a GPU, at sizes that suit each."""

from dataclasses import replace

import numpy as np

from anymul import panels
from anymul.accuracy import exact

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


def first_panel(case, m, n):
    problem = panels.resized(case.problem, (m, n))
    return replace(case, problem=replace(problem, c=replace(problem.c, strides=(n, 1))))
