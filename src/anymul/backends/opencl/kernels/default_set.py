"""Problems that between them reach every program that the default choices use."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from anymul.core import shapes
from anymul.core.dtypes import DType
from anymul.core.epilogue.program import Program, Step
from anymul.core.problem import Problem, View, dense

# A default program depends on whether a size is 1, is small, and is a whole number of vectors.
_SIDES = (1024, 16, 1, 1023, 15, 2, 3, 4)
_DEPTHS = (128, 127, 1, 2**17, 2**17 - 1)  # the long ones are split


def probes(dtype: DType, aligns: bool) -> Iterator[Problem]:
    """Yield dense products in each layout, the usual first. `aligns` says whether alignment shapes code."""
    sides = [side for side in _SIDES if aligns or side <= 2 or side % 16 == 0]
    depths = [k for k in _DEPTHS if aligns or k == 1 or k % 2 == 0]
    for k, m, n in itertools.product(depths, sides, sides):
        for a, b in itertools.product(_layouts(dtype, m, k), _layouts(dtype, k, n)):
            c = next(_layouts(dtype, m, n))
            yield shapes.fold(problem := Problem(a, b, c, dtype))[0]
            if dtype.kind == "f" and a.row_major and b.column_major:
                yield shapes.fold(_with_bias(problem))[0]
            if b == a.T and m > 1:
                yield replace(problem, symmetric=True)


def _with_bias(problem: Problem) -> Problem:
    """Return the problem with the epilogue of `linear`."""
    steps = Step("sum", (0,)), Step("array", (0, 0)), Step("add", (0, 1))
    bias = problem.c.with_axes([(problem.m, 0), (problem.n, 1)])
    return replace(problem, epilogue=Program(problem.dtype.accumulator, steps, (2,), 0), extras=(bias,))


def _layouts(dtype: DType, rows: int, columns: int) -> Iterator[View]:
    """Yield a row-major matrix, and a column-major one if that differs."""
    views = dense(dtype, (rows, columns)), dense(dtype, (columns, rows)).T
    yield from dict.fromkeys(view.with_axes(view.axes()) for view in views)
