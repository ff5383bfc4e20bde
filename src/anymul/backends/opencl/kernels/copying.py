"""Copies between any two layouts and dtypes, as a product whose epilogue returns the source."""

from __future__ import annotations

from typing import Any

from anymul.backends.base import Kernel, Launch
from anymul.backends.opencl.runtime.launcher import Location
from anymul.core import dtypes
from anymul.core.epilogue.program import Program, Step
from anymul.core.operands import arguments
from anymul.core.problem import Problem, View


def build(kernel: Kernel[Any], source: View, target: View) -> Launch:
    """Return `launch(queue, source, target)` for views of one shape, which casts as NumPy's `astype` does."""
    source, target = (
        view.with_axes([(1, 0)] * (2 - len(view.shape)) + view.axes()) for view in (source, target)
    )
    # The operands are one byte of the source, repeated. Their product is never used.
    a, b = (View(dtypes.uint8, target.resized(k, 1).shape, (0,) * len(target.shape)) for k in (-1, -2))
    problem = Problem(a, b, target, dtypes.uint8, epilogue=_returning(source, target), extras=(source,))
    config = min(kernel.defaults(problem), key=lambda config: kernel.estimate(problem, config))
    product = kernel.build(problem, config)

    def launch(queue: Any, values: Location, out: Location) -> None:
        product(queue, *arguments((values, values, out, values)))

    return launch


def _returning(source: View, target: View) -> Program:
    """Return the epilogue that ignores the product and gives its first array."""
    dtype = source.dtype
    wide = (
        (dtypes.uint64 if dtype is dtypes.uint64 else dtypes.int64)
        if dtype.is_exact
        else dtype.accumulator.real
    )
    imaginary = Step("array", (0, 1)) if dtype.is_complex else Step("constant", (0,))
    steps = (Step("array", (0, 0)), imaginary, Step("where", (0, 0, 1)))
    outputs = (0, 1) if target.dtype.is_complex else (2,) if target.dtype is dtypes.bool_ else (0,)
    return Program(wide, steps, outputs, scalars=0)
