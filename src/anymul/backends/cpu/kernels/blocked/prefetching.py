"""Software prefetching in the blocked GEMM: each tile fetches some of what later tiles will read."""

from __future__ import annotations

from collections.abc import Callable

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, loop, when, while_
from anymul.backends.cpu.codegen.gathering import GatheredMatrix
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Pointer, Variable, prefetch_span, stack
from anymul.backends.cpu.codegen.tasks import Task
from anymul.core.dtypes import int64, uint8

_ROTATION = 8  # at least the rows of any tile


def fetch_results(task: Task, row: Value, column: Value, rows: int, width: int) -> None:
    """Prefetch a tile's elements of C and of the epilogue's arrays."""
    with loop(rows) as index:
        for matrix in (each for each in (task.c, *task.extras) if each.row_major):
            prefetch_span(matrix.at(row + index, column).start, width + 1)


class NextMatrix:
    """Prefetches the batch's next matrix, since a small one ends before the hardware's prefetcher starts."""

    def __init__(self, matrix: Matrix, share: Value) -> None:
        self._start, self._share, self._fetched = matrix.at(batch=1).start.view(uint8), share, Variable(0)

    def fetch_share(self) -> None:
        with loop(self._fetched.value + self._share, CACHE_LINE, start=self._fetched.value) as offset:
            (self._start + offset).prefetch(level=2)
        self._fetched.value += self._share


class NextBlock:
    """Hands out B's next block for prefetching, a few rows at a time as they lie in memory."""

    def __init__(self, block: Matrix, depth: Value, width: Value) -> None:
        self._block, self._rows, self._length = block, depth, width
        if not block.row_major:
            self._block, self._rows, self._length = block.T, ir.select(depth > 0, width, 0), depth
        self._row, self._column = Variable(0), Variable(0)

    def take(self, run_bytes: Value, fetch: Callable[[Matrix], None]) -> None:
        row, column = self._row.value, self._column.value
        with when(row < self._rows):
            fetch(self._block.at(row, column))
            column += run_bytes // self._block.dtype.itemsize
            self._row.value = ir.select(column < self._length, row, row + _ROTATION)
            self._column.value = ir.select(column < self._length, column, 0)


def step_fetcher(
    next_rows: Matrix, next_block: NextBlock | None, panel: Value, steps: Value, group: int, idle: Pointer
) -> Callable[[Value], None]:
    """Return a function that prefetches, at each k-step, a piece of one of a few rows taken in rotation.

    Tiles of the first micro-panels fetch A's next rows, and the others B's next block.
    With nothing left to fetch they ask for `idle`, which is in the cache.
    """
    if not (next_rows.row_major or next_block):
        return lambda step: None
    step_bytes = next_rows.dtype.itemsize * group
    steps_per_line = CACHE_LINE // step_bytes
    turn, start, stride = panel * steps_per_line, Variable(idle.address), Variable(0)

    def fetch(rows: Matrix) -> None:
        start.value, stride.value = rows.start.address, ir.lift(rows.row_stride) * rows.dtype.itemsize

    with either((turn < _ROTATION) & next_rows.row_major) as (left, right):
        with left:
            fetch(next_rows)
        with right:
            if next_block:
                next_block.take(steps * step_bytes, fetch)
    rotation = stack(int64, _ROTATION)
    for index in range(_ROTATION):
        # Where a cache line lasts less than a rotation, each panel asks for the lines that others miss.
        slot = (turn + index) & (_ROTATION - 1) if steps_per_line < _ROTATION else index
        rotation[slot] = start.value + stride.value * index
    return lambda step: (
        Pointer.at(rotation[step & (_ROTATION - 1)], next_rows.dtype) + step * group
    ).prefetch(2)


class PacedFetch:
    """Fetches a matrix into the L2 cache, a few lines in each round of a loop, so as to end with the loop.

    A burst of prefetches would stall the core, which can wait for only so many lines at once.
    """

    def __init__(self) -> None:
        self._slack, self._pace = Variable(0), Variable(0)
        self._lines, self._row, self._offset, self._stride, self._row_bytes = (Variable(0) for _ in range(5))

    def aim(self, matrix: Matrix, rows: Index, columns: Index, rounds: Value, least_pace: int = 1) -> None:
        """Start on the matrix's first rows and columns, unless it is contiguous along neither."""
        if isinstance(matrix, GatheredMatrix) or not (matrix.row_major or matrix.T.row_major):
            return
        if not matrix.row_major:
            matrix, rows, columns = matrix.T, columns, rows
        start = matrix.start.address
        row_bytes = matrix.at(0, ir.lift(columns)).start.address - start + (start & (CACHE_LINE - 1))
        lines = ((row_bytes + (CACHE_LINE - 1)) // CACHE_LINE) * rows
        pace = ir.maximum((lines + rounds - 1) // rounds, least_pace)
        self._row.value, self._offset.value, self._row_bytes.value = start, ir.lift(0), row_bytes
        self._stride.value = matrix.at(1).start.address - start
        self._lines.value, self._pace.value, self._slack.value = lines, pace, pace * rounds - lines

    def advance(self) -> None:
        """Fetch this round's lines."""
        self._slack.value -= self._pace.value
        with while_(lambda: (self._slack.value < 0) & (self._lines.value > 0)):
            row, offset = self._row.value, self._offset.value
            Pointer.at(row + offset, uint8).prefetch(level=2)
            goes_on = offset + CACHE_LINE < self._row_bytes.value
            self._row.value = ir.select(goes_on, row, row + self._stride.value)
            self._offset.value = ir.select(goes_on, offset + CACHE_LINE, 0)
            self._slack.value += 1
            self._lines.value -= 1
