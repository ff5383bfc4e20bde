"""Single elements of a product, with vectors along K, and the search for each row's nearest columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from llvmlite.ir import Module

from anymul.backends.base import Launch, ceil_div, round_up
from anymul.backends.cpu.codegen import ir, semirings
from anymul.backends.cpu.codegen.control import choose, loop, when, while_
from anymul.backends.cpu.codegen.conversions import convert
from anymul.backends.cpu.codegen.functions import OPERATIONS
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.layouts import StaticView
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Pointer, Variable
from anymul.backends.cpu.codegen.microkernel import horizontal_sums
from anymul.backends.cpu.codegen.tasks import Signature, define_task
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.base import COLUMNS, DEPTH, ROWS, CpuConfig, grid
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, task_count
from anymul.backends.refinement import SEARCH_SCALARS, Fold, Formula, Refiner, Search, index_type
from anymul.core.dtypes import int64, uint8
from anymul.core.epilogue.program import Program
from anymul.core.problem import Problem
from anymul.core.symbolic import minimum

_CHAIN = 64  # vectors that are summed before they join the total
_SCANNED = 64  # bounds that are compared at a time
# Rough cycles, by which work is shared among threads.
_ELEMENT, _STEP, _LOOK = 30, 0.1, 0.2  # to compute one, for each of its K, and to find that it is not needed


class CpuRefiner(Refiner):
    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa

    def recompute(self, problem: Problem, formula: Formula, everything: bool) -> Launch:
        m, n, each = problem.m, problem.n, _ELEMENT + _STEP * problem.k
        cycles = problem.count * m * n * (each if everything else _LOOK + each / _SCANNED)
        tasks = ceil_div(task_count(cycles), problem.count)
        # Where all is computed, a task's columns of B stay in the cache for each row.
        across = minimum(tasks, ceil_div(n, _SCANNED)) if everything else ceil_div(tasks, m)
        size = ceil_div(m, ceil_div(tasks, across)), round_up(ceil_div(n, across), _SCANNED)
        code = Code(self.isa, _recompute, (_signature(problem), formula, everything))
        return Job(code, problem.views, grid(problem, CpuConfig(), *size), cycles).launcher()

    def select(self, search: Search) -> Launch:
        problem, k = search.problem, search.problem.extras[0].columns
        cycles = problem.m * (_LOOK * problem.n + 4 * k * (3 * _ELEMENT + _STEP * problem.k))
        axes = grid(problem, CpuConfig(), ceil_div(problem.m, task_count(cycles)), problem.n)
        signature = _signature(problem)._replace(epilogue=SEARCH_SCALARS)
        code = Code(self.isa, _select, (signature, search.formula, search.threshold))
        return Job(code, problem.views, axes, cycles, SEARCH_SCALARS, (k,)).launcher()


def _signature(problem: Problem) -> Signature:
    a, b, *others = problem.views
    return Signature(problem.dtype, (StaticView.of(a), StaticView.of(b.T).T, *map(StaticView.of, others)))


def _run(program: Program, term: Value, arrays: Sequence[Value]) -> Value:
    leaves: dict[str, Callable[..., Value]] = {
        "sum": lambda part: term,
        "array": lambda index, part: arrays[index].broadcast(term.lanes),
        "constant": term.match,
    }
    return program.evaluate(OPERATIONS | leaves)[0]


def _fold(formula: Formula, fold: Fold, a: Matrix, b: Matrix, k: Value, known: Sequence[Value]) -> Value:
    dtype, add = formula.result.dtype, partial(semirings.add, fold.add)
    lanes = ir.target.get().vector_bytes // max(dtype.itemsize, formula.element.itemsize)
    identity = ir.constant(0 if fold.add == "add" else -math.inf, dtype, lanes)

    def element(row: Matrix, start: Value, count: Value | None) -> Value:
        values = row.at(0, start).read(lanes, count)
        return convert(
            values.view(uint8) if formula.multiply == "differing_bits" else values, formula.element
        )

    def terms(start: Value, count: Value | None = None) -> Value:
        left, right = element(a, start, count), element(b, start, count)
        product = semirings.multiply(formula.multiply, left, right, formula.element)
        return _run(fold.term, product.cast(dtype), [left.cast(dtype), right.cast(dtype), *known])

    total, whole = Variable(identity), k & -lanes
    with loop(whole, _CHAIN * lanes) as first:
        chain = Variable(identity)
        with loop(ir.minimum(first + _CHAIN * lanes, whole), lanes, start=first) as start:
            chain.value = add(chain.value, terms(start))
        total.value = add(total.value, chain.value)
    with when(whole < k):
        inside = ir.constant(range(lanes), int64, lanes) < (k - whole).broadcast(lanes)
        total.value = add(total.value, ir.select(inside, terms(whole, k - whole), identity))
    return horizontal_sums([total.value], add)


def _evaluate(formula: Formula, a: Matrix, b: Matrix, k: Value) -> Value:
    """Return the formula's value for the first rows of two matrices."""
    known = [depth := k.cast(formula.result.dtype)]
    for fold in formula.folds:
        known.append(_fold(formula, fold, a, b, k, known))
    value = _run(formula.result, depth, [depth, depth, *known])
    if (fallback := formula.fallback) is None:
        return value
    return choose(value.differs(value), lambda: _evaluate(fallback, a, b, k), lambda: value)


@contextmanager
def _each_lane(mask: Value) -> Iterator[Value]:
    """Loop over the lanes that are set, in order."""
    padded = mask.resized(64) if mask.lanes < 64 else mask
    bits = Variable(padded.view(int64))
    with while_(lambda: bits.value.differs(0)):
        lane = bits.value.like(
            ir.call("llvm.cttz.i64", bits.value.ref.type, bits.value, ir.constant(1, ir.MASK))
        )
        bits.value &= bits.value - 1
        yield lane


def _recompute(module: Module, name: str, signature: Signature, formula: Formula, everything: bool) -> None:
    with define_task(module, name, signature) as task:
        m, n, k = map(task.extent, (ROWS, COLUMNS, DEPTH))
        lanes = ir.target.get().vector_bytes // task.c.dtype.itemsize

        def compute(row: Value, column: Value) -> None:
            task.c.at(row, column).start.store(_evaluate(formula, task.a.at(row), task.b.T.at(column), k))

        with loop(m) as row:
            task.leave_if_stopped()
            with loop(n, 1 if everything else lanes) as column:
                if everything:
                    compute(row, column)
                else:
                    held = task.c.at(row, column).read(lanes, n - column)
                    with _each_lane(held.differs(held)) as lane:
                        compute(row, column + lane)


Neighbour = tuple[Value, Value]  # a distance and an index


def _ranks_after(first: Neighbour, second: Neighbour) -> Value:
    """Return whether the first is farther. NaN is farthest, and of equals the higher index."""
    (x, i), (y, j) = first, second
    return (x > y) | (x.differs(x) & (y.equals(y) | (i > j))) | (x.equals(y) & (i > j))


class _Heap:
    """A row's nearest columns so far, as a binary heap with the farthest on top."""

    def __init__(self, distances: Pointer, indices: Pointer) -> None:
        self.distances, self.indices = distances, indices

    def __getitem__(self, place: Index) -> Neighbour:
        return self.distances[place], self.indices[place]

    def __setitem__(self, place: Index, neighbour: Neighbour) -> None:
        self.distances[place], self.indices[place] = neighbour

    def clear(self, size: Value) -> None:
        index = self.indices.dtype
        with loop(size) as place:
            self[place] = ir.constant(math.nan, self.distances.dtype), ir.constant(index.limits.max, index)

    def replace_top(self, new: Neighbour, size: Value) -> None:
        hole, child = Variable(0), Variable(1)
        with while_(lambda: child.value < size):
            left, right = child.value, ir.minimum(child.value + 1, size - 1)
            farther = ir.select(_ranks_after(self[right], self[left]), right, left)
            child.value = size
            with when(_ranks_after(self[farther], new)):
                self[hole.value] = self[farther]
                hole.value, child.value = farther, 2 * farther + 1
        self[hole.value] = new

    def sort(self, size: Value) -> None:
        with loop(size, start=1) as done:
            last, top = self[size - done], self[0]
            self[size - done] = top
            self.replace_top(last, size - done)


def _place_of_least(bounds: Pointer, n: Value) -> Value:
    """Return the column of the least bound in the row's whole vectors, or any column if they have none."""
    lanes = 2 * ir.target.get().vector_bytes // bounds.dtype.itemsize
    index = index_type(bounds.dtype)
    least, places = (
        Variable(ir.constant(math.inf, bounds.dtype, lanes)),
        Variable(ir.constant(0, index, lanes)),
    )
    with loop(n & -lanes, lanes) as start:
        scanned = (bounds + start).load(lanes)
        here = ir.constant(range(lanes), index, lanes) + start.cast(index).broadcast(lanes)
        places.value = ir.select(scanned < least.value, here, places.value)
        least.value = ir.minimum(scanned, least.value)
    is_least = least.value.equals(horizontal_sums([least.value], ir.minimum).broadcast(lanes))
    return horizontal_sums([ir.select(is_least, places.value, 0)], ir.maximum).cast(int64)


def _select(module: Module, name: str, signature: Signature, formula: Formula, threshold: Program) -> None:
    with define_task(module, name, signature) as task:
        m, n, depth = map(task.extent, (ROWS, COLUMNS, DEPTH))
        (first, is_last), k, known = task.scalars, task.constants[0], [depth.cast(task.c.dtype)] * 3
        with loop(m) as row:
            task.leave_if_stopped()
            heap, bounds = _Heap(*(extra.at(row).start for extra in task.extras)), task.c.at(row).start
            with when(first.equals(0)):
                heap.clear(k)
            # One neighbour is no farther than the column with the least bound, which rules most others out.
            ceiling = Variable(ir.constant(math.nan, task.c.dtype))
            with when(k.equals(1) & first.equals(0)):
                likely = task.b.T.at(_place_of_least(bounds, n))
                ceiling.value = _run(threshold, _evaluate(formula, task.a.at(row), likely, depth), known)
            limit = Variable(_run(threshold, heap[0][0], known))
            # A row of bounds has room for whole vectors.
            with loop(n, _SCANNED) as start:
                scanned = (bounds + start).load(_SCANNED)
                is_open = ~(scanned >= limit.value.broadcast(_SCANNED)) & ~(
                    scanned > ceiling.value.broadcast(_SCANNED)
                )
                with (
                    _each_lane(is_open) as lane,
                    when((start + lane < n) & ~(bounds[start + lane] >= limit.value)),
                ):
                    distance = _evaluate(formula, task.a.at(row), task.b.T.at(start + lane), depth)
                    new = distance, (first + start + lane).cast(heap.indices.dtype)
                    with when(_ranks_after(heap[0], new)):
                        heap.replace_top(new, k)
                        limit.value = _run(threshold, heap[0][0], known)
            with when(is_last.differs(0)):
                heap.sort(k)
