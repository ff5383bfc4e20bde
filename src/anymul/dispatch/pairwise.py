"""Plans a contraction of two tensors as one matrix product."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from anymul.arrays import tensors
from anymul.arrays.base import Array, Library
from anymul.backends.base import Arrangement, Device, Kernel
from anymul.core import shapes
from anymul.core.contractions.equations import Equation, Term
from anymul.core.contractions.pairs import Groups, Pair, Product
from anymul.core.dtypes import DType
from anymul.core.options import Options
from anymul.core.problem import Feature, Problem, View, dense
from anymul.core.symbolic import deferred, minimum
from anymul.dispatch import selection
from anymul.dispatch.calls import Call, Numbers, Planner
from anymul.dispatch.execution import Allocate, Run
from anymul.dispatch.plan import Plan
from anymul.dispatch.plan_cache import lookup

_GATE_SIDE = 16  # a side this short is taken for a quantum gate, applied to a few axes of a large state


class Arranged(NamedTuple):
    """A pair as a product."""

    views: Sequence[View]  # of A, B and C, as stacks of matrices
    swapped: bool  # the first is the second operand's
    copies: Sequence[View | None] = (None, None, None)  # the layout of each array that must be copied
    is_elementwise: bool = False  # folding would turn a contiguous stack into strided columns

    def folded(self, problem: Problem) -> tuple[Problem, bool]:
        """Return the problem of these views at its simplest, and whether it is the pair's transpose."""
        if self.is_elementwise or Feature.GATHER in problem.features:
            return problem, self.swapped
        problem, swapped = shapes.fold(problem)
        return problem, swapped != self.swapped

    def with_copies(self, reason: str) -> str:
        """Return the reason for a plan, followed by what is copied."""
        copied = " and ".join(name for name, view in zip("ABC", self.copies, strict=True) if view)
        return deferred("{}; {} transposed in a copy".format)(reason, copied) if copied else reason


class Arranger(NamedTuple):
    """Makes a pair into a product that a device's kernels take. Sizes may be symbolic."""

    pair: Pair
    dtype: DType
    device: Device
    kernels: Sequence[Kernel[Any]]  # those that may be given the arrays where they lie

    def _arrangement(self, product: Product) -> Arrangement:
        if product.strides_suffice():
            return Arrangement.STACK
        if not any(Feature.GATHER in kernel.features for kernel in self.kernels):
            return Arrangement.COPY
        return self.device.arrangement(self.dtype, self.pair.m, self.pair.n, self.pair.k, product.run())

    def fastest_result(self) -> View:
        """Return the layout for `order="K"`, which is C order unless that would cost time."""
        pair, in_order = self.pair, dense(self.dtype, self.pair.result)
        if 0 in pair.result:
            return in_order
        if pair.suits_c_order():
            product = pair.product(in_order)
            is_gate = minimum(pair.m, pair.n) <= _GATE_SIDE  # whose state should keep its order
            if product.strides_suffice() or (is_gate and self._arrangement(product) is not Arrangement.COPY):
                return in_order
        return pair.grouped(self.dtype)

    def into(self, result: View) -> Arranged:
        product, interleaves = self.pair.product(result), any(x.runs_along_batch for x in self.kernels)
        if product.is_elementwise() or (interleaves and product.is_interleaved()):
            return Arranged(product.elementwise(), False, is_elementwise=True)
        match self._arrangement(product):
            case Arrangement.GATHER:
                return Arranged(*product.gathered())
            case Arrangement.STACK:
                return Arranged(product.stacked(), False)
        a, b, c = copies = self.pair.rearranged(result)
        return Arranged(self.pair.product(c or result, a, b).stacked(), False, copies)


class PairwiseCall(Call):
    """The calls of one pairwise `PathStep` that differ only in their shapes and strides."""

    equation: Equation

    def planner(self, *arguments: Any) -> Planner:
        return _PairwisePlanner(self, *arguments)

    def summed_last(self, numbers: Numbers) -> Term:
        """Return `Pair.summed_last` for these sizes, which may be symbolic."""
        a, b, *_ = self.views(numbers)
        return Pair(self.equation, a, b, self.target.long_axis).summed_last() if a and b else ()


class _PairwisePlanner(Planner):
    call: PairwiseCall

    def _arrange(self) -> int:
        self.pair = Pair(self.call.equation, self.inputs[0], self.inputs[1], self.call.target.long_axis)
        return self.pair.k

    @property
    def _arranger(self) -> Arranger:
        stays, forced = self.call.target is self.device, self.options.kernel
        kernels = [kernel for kernel in self.device.kernels if stays and forced in (None, kernel.name)]
        return Arranger(self.pair, self.product, self.device, kernels)

    def _fresh(self, dtype: DType) -> View:
        (equation, shape), order = (self.pair.equation, self.pair.result), self._order()
        # As PyTorch's own, the result is contiguous if its axes are those of a stack of matrices.
        is_stack = not self.library.keeps_order and sum(Groups.of(equation)[:3], ()) == equation.output
        if order == "K" and not is_stack:
            return self._arranger.fastest_result()
        return dense(dtype, shape, tuple(range(len(shape)))[::-1] if order == "F" else None)

    def _order(self) -> str:
        keeps = self.library.has_layouts and (self.options.order or "K").upper() == "K"
        return "K" if keeps else super()._order()

    def _may_be_symmetric(self) -> bool:
        return self.pair.may_be_symmetric()

    def _writing(self, result: View) -> Plan | None:
        if 0 in result.shape:
            return super()._writing(result)
        library, self.arranged = self.library, self._arranger.into(result)
        if any(copies := self.arranged.copies) and not library.has_layouts:
            return Plan(self._by_library(), selection.LIBRARY, f"{library.name} must transpose an array")
        plan = super()._writing(result)
        if plan is None or plan.kernel == selection.LIBRARY or not any(copies):
            return plan
        allocators = [library.allocator(view, self.device) if view else None for view in copies]
        run = _with_copies(library, plan.run, library.allocator(self.fresh, self.device), *allocators)
        return replace(plan, run=run, reason=self.arranged.with_copies(plan.reason), launch=None)

    def _stacks(self, result: View) -> Sequence[View]:
        return self.arranged.views

    def _folded(self, problem: Problem) -> tuple[Problem, bool]:
        return self.arranged.folded(problem)

    def _by_library(self) -> Run:
        return by_matmul(self.library, self.call.equation, self.options._replace(order=self._order()))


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
    is_elementwise = not k and operations.fuses and options.dtype is options.kernel is options.device is None
    left, right = (
        _as_stack(operations, term, batch, *sides)
        for term, sides in zip(equation.inputs, ((m, k), (k, n)), strict=True)
    )
    places = tuple(map((batch + m + n).index, equation.output))
    labels = equation.inputs[0] + equation.inputs[1]
    sources = [labels.index(label) for label in batch + m + n]

    def run(a: Array, b: Array, out: Array, epilogue: Any) -> Array:
        if is_elementwise and out is None and a.dtype == b.dtype and a.itemsize > 1:
            a, b = (
                _broadcast(operations, *x, equation.output) for x in zip((a, b), equation.inputs, strict=True)
            )
            return a * b
        lengths, given = (*a.shape, *b.shape), (left(a), right(b), None, None)
        result = lookup(*given, options)(*given)
        result = operations.reshape(result, tuple(lengths[source] for source in sources))
        result = operations.transpose(result, places)
        if out is None:
            return operations.copy(result, order) if order in "CF" else result
        operations.assign(out, result)
        return out

    return run


def _broadcast(operations: tensors.Tensors, array: Array, term: Term, output: Term) -> Array:
    """Return an operand with the result's axes, of which those that it lacks have length 1."""
    lengths = dict(zip(term, array.shape, strict=True))
    order = sorted(range(len(term)), key=lambda axis: (*output, *term).index(term[axis]))
    return operations.reshape(operations.transpose(array, order), tuple(lengths.get(x, 1) for x in output))


def _as_stack(
    operations: tensors.Tensors, term: Term, batch: Term, rows: Term, columns: Term
) -> Callable[[Array], Array]:
    """Return a function that reshapes an operand to a stack of matrices. Its other axes have length 1."""
    labels = batch + rows + columns
    axes = [term.index(label) for label in (*labels, *(x for x in term if x not in labels))]
    first, middle = len(batch), len(batch + rows)

    def stack(array: Array) -> Array:
        if len(rows) <= 1 >= len(columns) and len(labels) == len(term):
            # A transpose that comes last is one that JAX's kernels read in place.
            ones = iter(range(array.ndim, array.ndim + 2))
            order = [
                *axes[:first],
                *(term.index(side[0]) if side else next(ones) for side in (rows, columns)),
            ]
            shape = (*array.shape, *[1] * (len(order) - array.ndim))
            return operations.transpose(operations.reshape(array, shape), order)
        array = operations.transpose(array, axes)
        shape = tuple(array.shape)
        sides = math.prod(shape[first:middle]), math.prod(shape[middle:])
        return operations.reshape(array, (*shape[:first], *sides))

    return stack
