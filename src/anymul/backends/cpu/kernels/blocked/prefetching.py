"""Software prefetching in the blocked GEMM: each tile fetches some of what later tiles will read."""

from __future__ import annotations

from collections.abc import Callable

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, loop, when
from anymul.backends.cpu.codegen.ir import Value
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
