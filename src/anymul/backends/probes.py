"""Sample problems, from which a kernel lists the binaries of its default set."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anymul.core import dtypes, shapes
from anymul.core.dtypes import DType
from anymul.core.epilogue.expression import Expression
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.problem import Problem, View, dense

# The layouts of A and B, and whether there is a bias. A layer's forward and backward passes come first.
FORMS = (("nt", True), ("nn", False), ("tn", False), ("nt", False), ("nn", True), ("tt", False))


def probe(dtype: DType, m: int, n: int, k: int, layouts: str, has_bias: bool) -> Problem:
    """Return the product of dense matrices, as a kernel would get it."""
    product = dtypes.promote(dtype, dtype)
    a, b = (_matrix(dtype, *part) for part in zip(((m, k), (k, n)), layouts, strict=True))
    problem = Problem(a, b, _matrix(product, (m, n), "n"), product)
    return shapes.fold(with_bias(problem) if has_bias else problem)[0]


def with_bias(problem: Problem) -> Problem:
    """Return the plain product of two matrices with a row added to each of the result's."""
    program, result = Epilogue(_biased, (problem,)).lower(problem.dtype, [problem.dtype])
    bias = problem.c.with_axes([(problem.m, 0), (problem.n, 1)])
    return replace(problem, c=replace(problem.c, dtype=result), epilogue=program, extras=(bias,))


def probes(dtype: DType, m: int, n: int, k: int) -> Iterator[Problem]:
    """Yield the product in each of the `FORMS`."""
    return (probe(dtype, m, n, k, *form) for form in FORMS)


def _matrix(dtype: DType, shape: tuple[int, int], layout: str) -> View:
    view = dense(dtype, shape, (0, 1) if layout == "n" else (1, 0))
    return view.with_axes(view.axes())


def _biased(acc: Expression, bias: Expression) -> Expression:
    return acc + bias
