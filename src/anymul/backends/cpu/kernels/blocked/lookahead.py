"""Prefetching through a list of addresses, for blocks that no pair of strides describes.

Each row of tiles lists the cache lines of A's next rows, and its share of those of B's next block. Its
microkernels then walk the list at an even pace, since a burst of prefetches would stall the core.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from anymul.backends.base import ceil_div
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import loop, when, while_
from anymul.backends.cpu.codegen.gathering import TALLEST, GatheredMatrix
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Pointer, Variable, stack
from anymul.backends.cpu.codegen.tasks import COLUMNS, Task
from anymul.backends.cpu.kernels.base import less
from anymul.backends.cpu.kernels.blocked.blocking import Blocking
from anymul.backends.cpu.kernels.blocked.loops import Constants, LoopNest, Origin, Variant
from anymul.backends.cpu.machine import L2_BYTES
from anymul.backends.cpu.runtime.jobs import useful_threads
from anymul.core.dtypes import int64, uint8
from anymul.core.symbolic import deferred

_ROW_LINES, _QUEUED_LINES = 512, 2048  # at most; the rest are not prefetched
_RECENT = 64  # lines that are remembered, so as not to list them again
_FRACTION_BITS = 16


class _Lines:
    """The cache lines of a block. Every row along its contiguous side is taken to have the first one's."""

    def __init__(self, matrix: Matrix, rows: Value, columns: Value) -> None:
        self.is_turned = not matrix.row_major
        matrix, length = (matrix.T, rows) if self.is_turned else (matrix, columns)
        self.offsets, self.count = stack(int64, _ROW_LINES + _lanes()), Variable(0)
        self._first, self._recent = matrix.start.address, stack(int64, _RECENT)
        self._recent.store(ir.constant(0, int64, _RECENT))
        per_line, column = CACHE_LINE // matrix.dtype.itemsize, Variable(0)
        length = ir.select((rows > 0) & (columns > 0), length, 0)
        with while_(lambda: (column.value < length) & (self.count.value < _ROW_LINES - 1)):
            start = matrix.at(0, column.value).start
            run, step = _run(matrix, column.value, length)
            self._note(start)
            with when((run > 1) & (run <= per_line)):  # the run's end may reach into another line
                self._note(start + (run - 1))
            column.value += ir.minimum(run, step or per_line)

    def _note(self, element: Pointer) -> None:
        line, count = element.address >> CACHE_LINE.bit_length() - 1, self.count.value
        slot = self._recent + (((line * 0x9E3779B1) >> 26) & (_RECENT - 1))
        self.offsets[count] = element.address - self._first
        self.count.value = count + ir.select(slot[0].equals(line), 0, 1)
        slot[0] = line


def _run(matrix: Matrix, column: Value, length: Value) -> tuple[Value, int]:
    """Return how many contiguous elements start at a column, and the step to the next if it is fixed."""
    if not isinstance(matrix, GatheredMatrix):
        return length - column, 0 if matrix.row_major else 1
    if lanes := len(matrix.columns.pattern):
        return ir.constant(lanes), lanes
    return (matrix.columns.run(column), 0) if matrix.columns.has_runs else (ir.constant(1), 1)


def _lanes() -> int:
    return ir.target.get().vector_bytes // int64.itemsize


def _further_along(matrix: Matrix, start: Value, ahead: Value, count: Value) -> Matrix:
    """Return a task's matrix `ahead` columns on, where another task's begins. Its own begin at `start`."""
    if not isinstance(matrix, GatheredMatrix):
        return matrix.at(0, ahead)
    spare = replace(matrix.columns, table=matrix.columns.table + TALLEST + CACHE_LINE)
    return replace(matrix, columns=spare.filled(start + ahead, 0, count))


def _one_of(condition: Value, yes: Matrix, no: Matrix) -> Matrix:
    """Return one of two blocks of a matrix."""

    def pick(x: Pointer, y: Pointer) -> Pointer:
        return Pointer.at(ir.select(condition, x.address, y.address), x.dtype)

    if not (isinstance(yes, GatheredMatrix) and isinstance(no, GatheredMatrix)):
        return replace(yes, start=pick(yes.start, no.start))
    rows, columns = (
        replace(x, table=pick(x.table, y.table), first=None)
        for x, y in ((yes.rows, no.rows), (yes.columns, no.columns))
    )
    return replace(yes, rows=rows, columns=columns).at()


class _Queue:
    """The addresses that one row of tiles prefetches."""

    def __init__(self, idle: Pointer) -> None:
        """`idle` is in the cache, and is asked for if there is nothing else."""
        self._addresses, self._count = stack(int64, _QUEUED_LINES + _lanes()), Variable(0)
        self._addresses[0] = idle.address

    def add(
        self,
        block: _Lines,
        matrix: Matrix,
        rows: Value,
        columns: Value,
        part: Value,
        parts: Value,
        taken: int,
    ) -> None:
        """List `taken` of the equal parts, from `part` on, of a matrix whose lines lie as the block's do."""
        matrix, total = (matrix.T, columns) if block.is_turned else (matrix, rows)
        lines = block.count.value
        with when(lines > 0), loop(total * (part + taken) // parts, start=total * part // parts) as row:
            start, count = matrix.at(row).start.address.broadcast(_lanes()), self._count.value
            fitting = ir.minimum(lines, _QUEUED_LINES - count)
            with loop(fitting, _lanes()) as line:
                (self._addresses + count + line).store(start + (block.offsets + line).load(_lanes()))
            self._count.value = count + fitting

    def fetcher(self, steps: Value) -> Callable[[Value, Value], None]:
        """Return a function that prefetches at k-step `first + step`, with the list spread over `steps`."""
        pace = (self._count.value << _FRACTION_BITS) // steps

        def fetch(first: Value, step: Value) -> None:
            Pointer.at(self._addresses[(first + step) * pace >> _FRACTION_BITS], uint8).prefetch(level=2)

        return fetch


class GatheringNest(LoopNest):
    """The loop nest for an operand that is gathered."""

    def __init__(self, task: Task, variant: Variant) -> None:
        super().__init__(task, variant)
        self.fetches_a, self.columns_ahead = (task.constants[len(Constants._fields) + i] for i in range(2))

    def _expect_right(self, block: Matrix, depth: Value, span: Value) -> None:
        """Take B's next block of K, or if there is only one, that of this thread's next task."""
        has_next_task = self.columns_ahead > 0
        count, start = ir.select(has_next_task, self.n, 0), self.task.start(COLUMNS)
        next_task = _further_along(self.task.b, start, self.columns_ahead, count)
        self.next_b, self.next_depth = (
            _one_of(has_next_task, next_task, block),
            ir.select(has_next_task, span, depth),
        )
        self.b_lines, self.this_span = _Lines(self.next_b, self.next_depth, self.n), span
        self.has_a_lines = Variable(0)

    def _left(self, block: Matrix, height: Value, span: Value) -> Callable[[Value], list[Matrix]]:
        self.a_block = block
        return super()._left(block, height, span)

    @contextmanager
    def _row_of_tiles(self, row: Value, last_block: Value) -> Iterator[None]:
        mr, span, queue = self.variant.rows, self.this_span, _Queue(self.panels.start)
        if self.a_block.row_major:  # else long runs of its columns are packed at a time
            following = ir.minimum(self.m - row - mr, mr) * self.fetches_a
            with when(self.has_a_lines.value.equals(0)):  # once for each block of K
                self.has_a_lines.value = ir.constant(1)
                lines = _Lines(self.a_block, self.fetches_a, span)
            with when(following > 0):
                queue.add(lines, self.a_block.at(mr), following, span, ir.constant(0), ir.constant(1), 1)
        queue.add(self.b_lines, self.next_b, self.next_depth, self.n, row, (self.m + (mr - 1)) // mr * mr, mr)
        self.steps = (span + (self.group - 1)) // self.group
        self.fetch = queue.fetcher((self.n + (self.nr - 1)) // self.nr * self.steps)
        yield

    def _step_fetcher(self, origin: Origin, at_hand: Pointer, steps: Value) -> Callable[[Value], None]:
        return partial(self.fetch, origin.column // self.nr * self.steps + origin.k % self.span // self.group)


def constants(blocking: Blocking, rows: int, columns: int, cycles: float) -> tuple[int, ...]:
    """Return the nest's constants, for tasks of this size.

    The scheduler deals tasks out in turn, down the columns, which tells where a thread's next one lies.
    """
    problem, usual = blocking.problem, blocking.constants()
    ahead = deferred(useful_threads)(cycles) // ceil_div(problem.m, rows) * columns
    is_wide = less(columns, problem.n) & less(L2_BYTES, problem.b.nbytes) & blocking.config.pack_right
    ahead *= is_wide * (1 - blocking.has_blocks_of_k)
    fetches_a = less(L2_BYTES, problem.a.nbytes) & problem.a.row_major
    return (*usual._replace(steps_prefetch=less(0, ahead) | fetches_a | usual.fetches_b), fetches_a, ahead)
