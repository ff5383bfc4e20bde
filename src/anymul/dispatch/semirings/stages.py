"""One launch made of several products and refinements, which pass arrays to each other through scratch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from anymul.backends.base import Device, Launch, Scope, Stream, round_up
from anymul.backends.refinement import Formula
from anymul.core import shapes
from anymul.core.dtypes import DType
from anymul.core.epilogue.program import Program
from anymul.core.operands import Slot, arguments
from anymul.core.problem import Problem, View, dense
from anymul.core.symbolic import deferred, maximum
from anymul.dispatch import panels, selection
from anymul.dispatch.selection import Choice

_ALIGNMENT = 256  # bytes, of each array in scratch
_ROW_ALIGNMENT = 32  # elements, of its rows


class Placed(NamedTuple):
    """An array, and where the whole launch finds it."""

    view: View
    slot: int
    offset: int = 0  # bytes

    @property
    def T(self) -> Placed:
        return self._replace(view=self.view.T)

    def broadcast(self, shape: Sequence[int]) -> Placed:
        """Return it with this shape. Its axes of length 1 have the stride 0."""
        return self._replace(view=self.view.with_axes(list(zip(shape, self.view.strides, strict=True))))

    def distinct(self) -> Placed:
        """Return it without the matrices that its batch only repeats."""
        *batch, rows, columns = self.view.axes()
        return self.broadcast([*(n if stride else 1 for n, stride in batch), rows[0], columns[0]])


class _Stage(NamedTuple):
    build: Callable[[], Launch]
    arrays: Sequence[Placed]  # A, B, C and the extras
    scalars: tuple[float, ...] | int  # or the slot from which on the whole launch's are passed on
    has_scratch: bool = False


class Stages:
    """Collects the stages, whose sizes may be symbolic. Nothing is compiled before `launch`."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._stages: list[_Stage] = []
        self._reserved = self._shared = (
            0  # bytes of the arrays, and then of each kernel's own scratch in turn
        )

    @property
    def scratch(self) -> int:
        return self._reserved + self._shared

    def reserve(self, dtype: DType, shape: Sequence[int], row_length: int | None = None) -> Placed:
        """Return a new array in scratch. Each row has room for `row_length` elements."""
        padded = dense(dtype, (*shape[:-1], round_up(row_length or shape[-1], _ROW_ALIGNMENT)))
        placed = Placed(padded, Slot.SCRATCH, self._reserved).broadcast(shape)
        self._reserved += round_up(padded.strides[0] * shape[0] * dtype.itemsize, _ALIGNMENT)
        return placed

    def add(self, build: Callable[[], Launch], arrays: Sequence[Placed], scalars: Any = ()) -> None:
        self._stages.append(_Stage(build, arrays, scalars))

    def multiply(
        self,
        arrays: Sequence[Placed],
        dtype: DType,
        choose: Callable[[Problem], Choice] | None = None,
        scalars: Any = (),
        **asked: Any,
    ) -> Choice:
        """Add a product, and return the choice of its kernel. `asked` holds more fields of its `Problem`."""
        return self._product(problem_of(arrays, dtype, **asked), arrays, choose, scalars)

    def _product(
        self,
        problem: Problem,
        arrays: Sequence[Placed],
        choose: Callable[[Problem], Choice] | None,
        scalars: Any,
    ) -> Choice:
        choose = choose or partial(selection.choose, device=self.device, scope=Scope.CALL)
        kernel, config, _ = choice = choose(problem)
        assert kernel, "only the library's product has no kernel"
        scratch = panels.whole_scratch(problem, kernel, config)
        self._shared = maximum(self._shared, scratch)
        build = partial(kernel.build if kernel.traceable else deferred(kernel.build), problem, config)
        self._stages.append(_Stage(build, arrays, scalars, scratch > 0))
        return choice

    def map(self, program: Program, target: Placed, sources: Sequence[Placed], scalars: Any = ()) -> None:
        """Add an elementwise pass, as the epilogue of a product of the last source's first element."""
        *batch, m, n = target.view.shape
        term, zeros = sources[-1], (0,) * len(target.view.shape)
        a, b = (term._replace(view=View(term.view.dtype, (*batch, *x), zeros)) for x in ((m, 1), (1, n)))
        arrays = [a, b, target, *(source.broadcast(target.view.shape) for source in sources)]
        problem, _ = shapes.fold(problem_of(arrays, term.view.dtype, epilogue=program))
        self._product(problem, arrays, None, scalars)

    def recompute(
        self, formula: Formula, arrays: Sequence[Placed], everything: bool, pooling: int = 1
    ) -> None:
        """Add the pass that computes C's elements by the formula: those that are NaN, or `everything`."""
        problem = problem_of(arrays, formula.result.dtype, pooling=pooling)
        self.add(partial(self.device.refiner.recompute, problem, formula, everything), arrays)

    def per_column(self, formula: Formula, matrix: Placed) -> Placed:
        """Add the pass that makes one number of each of the matrix's columns, and return them as a row."""
        matrix = matrix.distinct()
        *batch, k, n = matrix.view.shape
        numbers = self.reserve(formula.result.dtype, (*batch, 1, n))
        self.recompute(formula, (matrix.T.broadcast((*batch, 1, k)), matrix, numbers), everything=True)
        return numbers

    def launch(self) -> Launch:
        steps = [
            (
                stage.build(),
                tuple((array.slot, array.offset) for array in stage.arrays),
                self._reserved if stage.has_scratch else None,
                stage.scalars,
            )
            for stage in self._stages
        ]
        return _in_turn(steps)


def problem_of(arrays: Sequence[Placed], dtype: DType, **asked: Any) -> Problem:
    a, b, c, *extras = (array.view for array in arrays)
    return replace(Problem(a, b, c, dtype, extras=tuple(extras)), **asked)


@deferred
def _in_turn(steps: Sequence[tuple[Launch, Sequence[tuple[int, int]], int | None, Any]]) -> Launch:
    def launch(stream: Stream, *given: Any) -> None:
        for stage, places, scratch, scalars in steps:
            addresses = [given[slot] + offset for slot, offset in places]
            own = None if scratch is None else given[Slot.SCRATCH] + scratch
            stage(stream, *arguments(addresses, own, scalars if type(scalars) is tuple else given[scalars:]))

    return launch
