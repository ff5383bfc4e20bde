"""Problems that between them reach every program that the default choices use."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from anymul.backends.probes import FORMS, probe
from anymul.core.dtypes import DType
from anymul.core.problem import Problem

# A default program depends on whether a size is 1, is small, and is a whole number of vectors.
_SIDES = (1024, 16, 1, 1023, 15, 2, 3, 4)
_DEPTHS = (128, 127, 1, 2**17, 2**17 - 1)  # the long ones are split


def problems(dtype: DType, aligns: bool) -> Iterator[Problem]:
    """Yield dense products in each layout, the usual first. `aligns` says whether alignment shapes code."""
    sides = [side for side in _SIDES if aligns or side <= 2 or side % 16 == 0]
    depths = [k for k in _DEPTHS if aligns or k == 1 or k % 2 == 0]
    for k, m, n in itertools.product(depths, sides, sides):
        for layouts, has_bias in FORMS:
            yield (problem := probe(dtype, m, n, k, layouts, has_bias))
            if not has_bias and m > 1 and problem.b == problem.a.T:
                yield replace(problem, symmetric=True)
