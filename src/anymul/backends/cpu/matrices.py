"""Matrices in generated code: a pointer and strides, read and written a vector of one row at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from anymul.backends.cpu import ir
from anymul.backends.cpu.control import either, loop
from anymul.backends.cpu.ir import Index, Value, constant
from anymul.backends.cpu.memory import Pointer, Variable, stack
from anymul.dtypes import DType, float32, float64
from anymul.problem import View


class Layout(NamedTuple):
    """What code is specialised to, of a view. A stride that is None is given at run time."""

    dtype: DType
    conjugate: bool
    row_stride: int | None
    column_stride: int | None

    @staticmethod
    def of(view: View) -> Layout:
        """Only which axis is contiguous, so that other sizes share the code."""
        if view.row_major:
            return Layout(view.dtype, view.conjugate, None, 1)
        repeats = view.column_stride == 0
        return Layout(view.dtype, view.conjugate, 1 if view.column_major else None, 0 if repeats else None)

    @staticmethod
    def exactly(view: View) -> Layout:
        return Layout(
            view.dtype, view.conjugate, view.row_stride, 1 if view.row_major else view.column_stride
        )

    @property
    def T(self) -> Layout:
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)


def _is(number: Index, known: int) -> bool:
    return isinstance(number, int) and number == known


@dataclass(frozen=True)
class Matrix:
    """A `count` is how many of a vector's lanes lie inside the matrix. It may be negative or too large."""

    start: Pointer
    row_stride: Index
    column_stride: Index = 1
    layer_stride: Index = 0  # along the innermost axis of the batch
    conjugate: bool = False

    @property
    def dtype(self) -> DType:
        return self.start.dtype

    @property
    def row_major(self) -> bool:
        return _is(self.column_stride, 1)

    @property
    def T(self) -> Matrix:
        return replace(self, row_stride=self.column_stride, column_stride=self.row_stride)

    def at(self, row: Index = 0, column: Index = 0, layer: Index = 0) -> Matrix:
        """The matrix that starts at that cell."""
        start = self.start
        for index, stride in (
            (layer, self.layer_stride),
            (row, self.row_stride),
            (column, self.column_stride),
        ):
            if not _is(index, 0) and not _is(stride, 0):
                start += index * stride
        return replace(self, start=start)

    def part(self, part: int) -> Value:
        """The real or the imaginary part of the first cell."""
        if part and not self.dtype.is_complex:
            return constant(0, self.dtype)
        value = self.start.view(self.dtype.real)[part]
        return -value if part and self.conjugate else value

    def part_of_row(self, row: int, part: int) -> Value:
        return self.at(row).part(part)

    def read(self, lanes: int, count: Index | None = None) -> Value:
        """The start of the first row, padded with zeros."""
        if isinstance(count, int | None):
            values = self._read_known(lanes, lanes if count is None else min(count, lanes))
        elif self._is_masked(lanes):
            return self.reader(lanes, count)(self)
        else:
            result = Variable(constant(0, self.dtype, lanes))
            with either(count >= lanes) as (whole, partial):
                with whole:
                    result.value = self._read_known(lanes, lanes)
                with partial:
                    result.value = self._read_singly(lanes, count)
            values = result.value
        return self._conjugated(values)

    def reader(self, lanes: int, count: Value | None, first: int = 0) -> Callable[[Matrix], Value]:
        """`read` from column `first` of matrices like this one, with the mask made ahead of a loop."""
        if count is None or not self._is_masked(lanes):
            rest = None if count is None else count - first
            return lambda matrix: matrix.at(0, first).read(lanes, rest)
        mask = self.start.mask(count, lanes, first)
        return lambda matrix: self._conjugated(matrix.at(0, first).start.load_masked(mask))

    def write(self, values: Value, count: Index) -> None:
        values, lanes = self._conjugated(values), values.lanes
        # AVX2's masked stores take dozens of cycles on AMD processors.
        masked = self._is_masked(lanes) and ir.target.get().has("avx512f")
        # Given a constant mask of one lane, LLVM 22 forgets to narrow an integer and stores too many bytes.
        narrows = self.dtype.real not in (float32, float64)
        if isinstance(count, int) and (count >= lanes or narrows or not masked):
            self._write_known(values, min(count, lanes))
        elif masked:
            self.start.store_masked(self.start.mask(count, lanes), values)
        else:
            with either(ir.lift(count) >= lanes) as (whole, partial):
                with whole:
                    self._write_known(values, lanes)
                with partial:
                    self._write_singly(values, count)

    def _is_masked(self, lanes: int) -> bool:
        return self.row_major and lanes > 1 and ir.target.get().masks(self.dtype.itemsize)

    def _conjugated(self, values: Value) -> Value:
        if not (self.conjugate and self.dtype.is_complex):
            return values
        return values * constant([1, -1] * values.lanes, self.dtype, values.lanes)

    def _read_known(self, lanes: int, count: int) -> Value:
        if count < lanes and self._is_masked(lanes):
            return self.start.load_masked(self.start.mask(count, lanes))
        if self.row_major:
            return self.start.load(count).resized(lanes)
        if _is(self.column_stride, 0):
            return self.start.load().broadcast(count).resized(lanes)
        if lanes > 16:
            return self._read_singly(lanes, count)
        zero = constant(0, self.dtype)
        return ir.concatenate(
            [self.at(0, lane).start.load() if lane < count else zero for lane in range(lanes)]
        )

    def _read_singly(self, lanes: int, count: Index) -> Value:
        gathered = stack(self.dtype, lanes)
        gathered.store(constant(0, self.dtype, lanes))
        with loop(count) as lane:
            gathered[lane] = self.at(0, lane).start.load()
        return gathered.load(lanes)

    def _write_known(self, values: Value, count: int) -> None:
        if self.row_major:
            self.start.store(values.resized(count))
        else:
            self._write_singly(values, count)

    def _write_singly(self, values: Value, count: Index) -> None:
        spilled = stack(self.dtype, values.lanes)
        spilled.store(values)
        with loop(count) as lane:
            self.at(0, lane).start.store(spilled[lane])
