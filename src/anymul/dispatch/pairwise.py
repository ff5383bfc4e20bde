"""Plans a contraction of two tensors as one matrix product."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from anymul.arrays import tensors
from anymul.arrays.base import Array, Library
from anymul.core import shapes
from anymul.core.contractions.equations import Equation, Term
from anymul.core.contractions.pairs import Groups, Pair, Product
from anymul.core.dtypes import DType
from anymul.core.options import Options
from anymul.core.problem import Feature, Problem, View, dense
from anymul.core.symbolic import deferred
from anymul.dispatch import selection
from anymul.dispatch.calls import Call, Planner
from anymul.dispatch.execution import Allocate, Run
from anymul.dispatch.plan import Plan
from anymul.dispatch.plan_cache import lookup


class PairwiseCall(Call):
    """The calls of one pairwise `Step` that differ only in their shapes and strides."""

    equation: Equation

    def planner(self, *arguments: Any) -> Planner:
        return _PairwisePlanner(self, *arguments)


class _PairwisePlanner(Planner):
    call: PairwiseCall

    def _arrange(self) -> int:
        self.pair = Pair(self.call.equation, *self.inputs)
        forced = self.options.kernel
        self.gathers = self.call.target is self.device and any(
            Feature.GATHER in kernel.features and forced in (None, kernel.name)
            for kernel in self.device.kernels
        )
        return self.pair.k

    def _fresh(self, dtype: DType) -> View:
        pair, order = self.pair, self._order()
        in_order = dense(dtype, pair.result, None if order != "F" else tuple(range(len(pair.result)))[::-1])
        if order != "K" or 0 in pair.result:
            return in_order
        # As PyTorch's own, the result is contiguous if its axes are those of a stack of matrices.
        if not self.library.keeps_order and sum(Groups.of(pair.equation)[:3], ()) == pair.equation.output:
            return in_order
        suits = pair.suits_c_order() and (self.gathers or pair.product(in_order).strides_suffice())
        return in_order if suits else pair.grouped(dtype)

    def _order(self) -> str:
        keeps = self.library.has_layouts and (self.options.order or "K").upper() == "K"
        return "K" if keeps else super()._order()

    def _may_be_symmetric(self) -> bool:
        return self.pair.may_be_symmetric()

    def _writing(self, result: View) -> Plan | None:
        self.arranged: Product = self.pair.product(result)
        if 0 in result.shape or self.gathers or self.arranged.strides_suffice():
            return super()._writing(result)
        if not self.library.has_layouts:
            return Plan(self._by_library(), selection.LIBRARY, f"{self.library.name} must transpose an array")
        a, b, c = layouts = self.pair.rearranged(result)
        self.arranged = self.pair.product(c or result, a, b)
        plan = super()._writing(c or result)
        if plan is None or plan.kernel == selection.LIBRARY:
            return plan
        library, copied = (
            self.library,
            " and ".join(x for x, view in zip("ABC", layouts, strict=True) if view),
        )
        allocators = [library.allocator(view, self.device) if view else None for view in layouts]
        reason = deferred("{}; {} copied".format)(plan.reason, copied) if copied else plan.reason
        run = _with_copies(library, plan.run, library.allocator(self.fresh, self.device), *allocators)
        return replace(plan, run=run, reason=reason, launch=None)

    def _stacks(self, result: View) -> Sequence[View]:
        if self.gathers and not self.arranged.strides_suffice():
            views, self.swapped = self.arranged.gathered()
            return views
        return self.arranged.strided()

    def _folded(self, problem: Problem) -> tuple[Problem, bool]:
        return (problem, self.swapped) if Feature.GATHER in problem.features else shapes.fold(problem)

    def _by_library(self) -> Run:
        options = self.options._replace(order=self._order())
        return by_matmul(self.library, self.call.equation, options)


@deferred
def _with_copies(
    library: Library,
    inner: Run,
    allocate: Allocate,
    for_a: Allocate | None,
    for_b: Allocate | None,
    for_c: Allocate | None,
) -> Run:
    """Return a run that passes each array that has an allocator through a copy in another layout."""
    assign = library.assign

    def copy(array: Array, allocate: Allocate) -> Array:
        assign(copied := allocate(array), array)
        return copied

    def run(a: Array, b: Array, out: Array, epilogue: None) -> Array:
        a, b = copy(a, for_a) if for_a else a, copy(b, for_b) if for_b else b
        if not for_c:
            return inner(a, b, out, None)
        result = inner(a, b, for_c(a), None)
        assign(out := allocate(a) if out is None else out, result)
        return out

    return run  # type: ignore[return-value]


def by_matmul(library: Library, equation: Equation, options: Options) -> Run:
    """Return a run that reshapes the operands in their library's operations, and calls `matmul`.

    The library sees each of those steps, so it can differentiate, trace, shard or defer them.
    """
    operations, (batch, m, n, k) = tensors.of(library), Groups.of(equation)
    order, options = (options.order or "K").upper(), options._replace(order="K")
    left, right = (
        _as_stack(operations, term, batch, *sides)
        for term, sides in zip(equation.inputs, ((m, k), (k, n)), strict=True)
    )
    places = tuple(map((batch + m + n).index, equation.output))
    labels = equation.inputs[0] + equation.inputs[1]
    sources = [labels.index(label) for label in batch + m + n]

    def run(a: Array, b: Array, out: Array, epilogue: Any) -> Array:
        lengths, given = (*a.shape, *b.shape), (left(a), right(b), None, None)
        result = lookup(*given, options)(*given).reshape(tuple(lengths[source] for source in sources))
        result = operations.transpose(result, places)
        if out is None:
            return operations.copy(result, order) if order in "CF" else result
        operations.assign(out, result)
        return out

    return run


def _as_stack(
    operations: tensors.Tensors, term: Term, batch: Term, rows: Term, columns: Term
) -> Callable[[Array], Array]:
    """Return a function that reshapes an operand to a stack of matrices. Its other axes have length 1."""
    labels = batch + rows + columns
    axes = [term.index(label) for label in (*labels, *(x for x in term if x not in labels))]
    first, middle = len(batch), len(batch + rows)

    def stack(array: Array) -> Array:
        array = operations.transpose(array, axes)
        shape = tuple(array.shape)
        return array.reshape((*shape[:first], math.prod(shape[first:middle]), math.prod(shape[middle:])))

    return stack
