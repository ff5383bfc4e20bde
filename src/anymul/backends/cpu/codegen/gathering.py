"""Matrices whose rows and columns span several axes of a tensor, so that packing gathers and stores scatter.

A task first tabulates the offset of each row and column of its block, and an element lies at the sum of the
two. This is the scatter matrix of Matthews, "High-Performance Tensor Contraction without Transposition"
(2018). A vector of a row is moved in the first of these ways that the innermost axes allow:

    pattern   they divide into whole vectors, so each has its lanes at the same offsets    0 1 . . 2 3 . .
    runs      the innermost is contiguous: one masked access for each run that it meets    . 0 1 2 | 3 4 .
    singly    any other
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import choose, either, loop, when, while_
from anymul.backends.cpu.codegen.ir import Index, Value, constant
from anymul.backends.cpu.codegen.layouts import StaticView
from anymul.backends.cpu.codegen.matrices import Matrix, Reader
from anymul.backends.cpu.codegen.memory import Pointer, Variable
from anymul.core.dtypes import float64, int64
from anymul.core.problem import TensorView, View

TALLEST = 2**14  # the most indices of a task along one side. Its tables must also hold what it prefetches
_ENTRIES = 2**15 + 72  # of a table; the odd lines keep the tables out of each other's cache sets
_AHEAD = 24  # entries past a block's end, for prefetches
_SPARSEST = 8  # a pattern spreads over at most so many vectors
TABLE_BYTES = 8 * 13 * _ENTRIES  # offsets and runs for both sides of A, B and C, and room to look ahead


def lane_pattern(view: TensorView, lanes: int) -> tuple[int, ...]:
    """Return the offset of each lane from the first, if all whole vectors of a row have the same. Else ()."""
    offsets = [0]
    for length, stride in reversed(view.sides[1]):
        if (needed := lanes // len(offsets)) == 1:
            break
        if not 0 < stride < _SPARSEST * lanes or (length % needed and needed % length):
            return ()
        taken = needed if length % needed == 0 else int(length)
        offsets = [step * int(stride) + offset for step in range(taken) for offset in offsets]
    is_whole = len(set(offsets)) == lanes > 1 and max(offsets) < _SPARSEST * lanes
    return tuple(offsets) if is_whole else ()


def with_axes(views: Sequence[View], constants: Sequence[int]) -> list[int]:
    """Return a task's constants, between the places of its tensors' axes and those axes.

    | for each side: where its axes start and end | constants | length, stride, ..., innermost first |
    """
    sides = [axes for view in views if isinstance(view, TensorView) for axes in view.sides]
    places, numbers = [], []  # type: ignore[var-annotated]
    for axes in sides:
        start = 2 * len(sides) + len(constants) + len(numbers) - len(places)
        places += start, start + 2 * len(axes)
        numbers += (number for axis in reversed(axes) for number in axis)
    return [*places, *constants, *numbers]


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a gathered matrix, from one of them on."""

    table: Pointer  # their offsets; with a pattern, only those at which a vector starts
    place: Pointer  # of the side's axes, in the task's constants
    has_runs: bool
    pattern: tuple[int, ...] = ()
    first: Value | None = None  # `table[0]`, once it is loaded

    def _entry(self, index: Index) -> Index:
        return index >> len(self.pattern).bit_length() - 1 if self.pattern else index

    def at(self, index: Index) -> Side:
        if self.first is not None and isinstance(index, int) and index == 0:
            return self
        table = self.table + self._entry(index)
        return replace(self, table=table, first=table.load())

    def run(self, index: Index) -> Value:
        """Return how many elements are left in the innermost axis, from this one on."""
        return (self.table + _ENTRIES)[index]

    def filled(self, start: Value, first: Index, count: Value) -> Side:
        """Tabulate `count` indices from `start + first` on. Doubles divide them exactly, and in vectors."""
        lanes, spacing = ir.target.get().vector_bytes // 8, len(self.pattern) or 1
        inner, outer = self.place + self.place[0], self.place[1] - 2
        rest, offsets = (Variable(constant(0, float64, lanes)) for _ in range(2))

        def spread(number: Value) -> Value:
            return number.cast(float64).broadcast(lanes)

        def take_digit(axis: Pointer) -> Value:
            length, index = spread(axis[0]), rest.value
            rest.value = ir.round_to_even((index + 0.5) / length - 0.5)
            digit = index - rest.value * length
            offsets.value += digit * spread(axis[1])
            return length - digit

        with loop(self._entry(count) + _AHEAD, lanes) as entry:
            steps = constant(range(0, lanes * spacing, spacing), float64, lanes)
            rest.value, offsets.value = spread(start + first + entry * spacing) + steps, steps.match(0)
            if self.has_runs:
                (self.table + _ENTRIES + entry).store(_as_integers(take_digit(inner)))
            with loop(outer, 2, start=self.place[0] + 2 * self.has_runs) as axis:
                take_digit(self.place + axis)
            # If the outermost axis is the innermost too, nothing is left for it.
            offsets.value += rest.value * spread(self.place[outer + 1])
            (self.table + entry).store(_as_integers(offsets.value))
        return replace(self, table=self.table + -ir.lift(self._entry(first)), first=None)


def _as_integers(whole: Value) -> Value:
    """Convert whole numbers below 2**51 by their bits, since only AVX-512 has an instruction for it."""
    bias = whole.match(3 << 51)
    return (whole + bias).view(int64) - bias.view(int64)


@dataclass(frozen=True)
class GatheredMatrix(Matrix):
    """A matrix that is addressed through tables. Its strides only tell which way to read, and to prefetch."""

    origin: Pointer = field(kw_only=True)
    rows: Side = field(kw_only=True)
    columns: Side = field(kw_only=True)

    @staticmethod
    def of(plain: Matrix, view: StaticView, index: int, tables: Pointer, places: Pointer) -> GatheredMatrix:
        """Return a task's matrix, whose tables are still to be filled."""
        down, across = (tables + (4 * index + 2 * side) * _ENTRIES for side in range(2))
        rows = Side(down, places, view.has_runs and view.row_stride == 1)
        columns = Side(across, places + 2, view.has_runs and view.column_stride == 1, view.pattern)
        return GatheredMatrix(**vars(plain), origin=plain.start, rows=rows, columns=columns)

    @property
    def lookahead(self) -> int:
        return _AHEAD * len(self.columns.pattern)

    @property
    def T(self) -> GatheredMatrix:
        return replace(super().T, rows=self.columns, columns=self.rows)  # type: ignore[call-arg,return-value]

    def at(self, row: Index = 0, column: Index = 0, batch: Index = 0) -> Matrix:
        rows, columns = self.rows.at(row), self.columns.at(column)
        origin = self.origin + batch * self.batch_stride if isinstance(batch, Value) or batch else self.origin
        assert rows.first is not None and columns.first is not None
        start = origin + rows.first + columns.first
        return replace(self, start=start, origin=origin, rows=rows, columns=columns)

    def tabulated(self, start: Value, first: Index, count: Value) -> Matrix:
        return replace(self, rows=self.rows.filled(start, first, count))

    def _contiguous(self) -> Matrix:
        return Matrix(self.start, self.row_stride, conjugate=self.conjugate)

    def _is_contiguous(self, lanes: int) -> bool:
        assert len(self.columns.pattern) in (0, lanes), "a pattern's table has no entry for a single lane"
        return lanes == 1 or self.columns.pattern == tuple(range(lanes))

    def reader(self, lanes: int, count: Index | None) -> Reader:
        return lambda matrix: matrix.read(lanes, count)

    def read(self, lanes: int, count: Index | None = None) -> Value:
        if self._is_contiguous(lanes):
            return self._contiguous().read(lanes, count)
        wanted, zeros = ir.minimum(lanes if count is None else count, lanes), constant(0, self.dtype, lanes)
        if self.columns.pattern:
            return self._conjugated(choose(wanted > 0, self._read_pieces, lambda: zeros))

        def singly() -> Value:
            return Matrix.read(replace(self, column_stride=ir.lift(self.column_stride)), lanes, count)

        def in_runs() -> Value:
            values = Variable(zeros)

            def merge(start: Pointer, mask: Value) -> None:
                values.value = ir.select(mask, start.load_masked(mask), values.value)

            self._each_run(wanted, lanes, merge)
            return self._conjugated(values.value)

        if not self.columns.has_runs:
            return singly()
        broken = in_runs if self._is_masked(lanes) else singly
        return choose(self.columns.run(0) >= wanted, lambda: self._contiguous().read(lanes, count), broken)

    def write(self, values: Value, count: Index) -> None:
        lanes, pattern = values.lanes, self.columns.pattern
        if self._is_contiguous(lanes):
            return self._contiguous().write(values, count)
        wanted, stored = ir.minimum(count, lanes), self._conjugated(values)
        if pattern:
            with when(wanted > 0):
                for start, piece in self._pieces():
                    start.store(stored.shuffle(piece))
        elif not self.columns.has_runs:
            self._write_singly(stored, wanted)
        elif ir.target.get().masks_stores:
            self._each_run(wanted, lanes, lambda start, mask: start.store_masked(mask, stored))
        else:
            with either(self.columns.run(0) >= wanted) as (contiguous, scattered):
                with contiguous:
                    self._contiguous().write(values, count)
                with scattered:
                    self._write_singly(stored, wanted)

    def _each_run(self, count: Value, lanes: int, access: Callable[[Pointer, Value], None]) -> None:
        """Call `access(start, mask)` for each run of a vector: where its lane 0 would lie, and its lanes."""
        lane = Variable(0)
        with while_(lambda: lane.value < count):
            first = lane.value
            lane.value = end = ir.minimum(first + self.columns.run(first), count)
            start = self.at(0, first).start + -first
            access(start, start.mask(end, lanes) & ~start.mask(first, lanes))

    def _pieces(self) -> list[tuple[Pointer, range]]:
        """Return the contiguous pieces of a vector with a pattern: where each lies, and its lanes."""
        pattern, size = self.columns.pattern, 1
        while pattern[: 2 * size] == tuple(range(2 * size)):
            size *= 2
        return [(self.start + pattern[x], range(x, x + size)) for x in range(0, len(pattern), size)]

    def _read_pieces(self) -> Value:
        return ir.concatenate([start.load(len(piece)) for start, piece in self._pieces()])
