"""Matrices in generated code: a pointer and strides, read and written a vector of one row at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import choose, either, loop, when
from anymul.backends.cpu.codegen.ir import Index, Value, constant
from anymul.backends.cpu.codegen.layouts import is_short, stores_spaced
from anymul.backends.cpu.codegen.memory import PAGE, Pointer, prefetch_span, stack
from anymul.core.dtypes import DType, float32, float64


def _is(number: Index, known: int) -> bool:
    return isinstance(number, int) and number == known


@dataclass(frozen=True)
class Matrix:
    """A strided matrix in generated code.

    A `count` is how many of a vector's lanes lie inside the matrix. It may be negative or too large.
    """

    start: Pointer
    row_stride: Index
    column_stride: Index = 1
    batch_stride: Index = 0  # along the innermost axis of the batch
    conjugate: bool = False

    @property
    def dtype(self) -> DType:
        return self.start.dtype

    @property
    def row_major(self) -> bool:
        return _is(self.column_stride, 1)

    @property
    def lookahead(self) -> int:
        """Columns ahead at which to prefetch, where the hardware cannot foresee them."""
        return 0

    @property
    def T(self) -> Matrix:
        return replace(self, row_stride=self.column_stride, column_stride=self.row_stride)

    def at(self, row: Index = 0, column: Index = 0, batch: Index = 0) -> Matrix:
        """Return the matrix that starts at that element."""
        start = self.start
        for index, stride in (
            (batch, self.batch_stride),
            (row, self.row_stride),
            (column, self.column_stride),
        ):
            if not _is(index, 0) and not _is(stride, 0):
                start += index * stride
        return replace(self, start=start)

    def tabulated(self, start: Value, first: Index, count: Value) -> Matrix:
        """Return the matrix with `count` rows from `first` on ready for use. The task's begin at `start`."""
        return self

    def run_length(self, lanes: int) -> int:
        """Return how many elements of a row are best read as one `run`, in vectors of this length."""
        return lanes

    def run(self) -> Matrix:
        """Return the matrix for reads at constant offsets, in straight-line code, from a run's start."""
        return self

    def prefetch(self, elements: int, level: int = 1) -> None:
        """Start to fetch this many contiguous elements."""
        prefetch_span(self.start, elements, level)

    def part(self, part: int) -> Value:
        """Load the real or the imaginary part of the first element."""
        if part and not self.dtype.is_complex:
            return constant(0, self.dtype)
        value = self.start.view(self.dtype.real)[part]
        return -value if part and self.conjugate else value

    def part_of_row(self, row: int, part: int) -> Value:
        return self.at(row).part(part)

    def read(self, lanes: int, count: Index | None = None) -> Value:
        """Load the start of the first row, padded with zeros."""
        if isinstance(count, int | None):
            values = self._read_known(lanes, lanes if count is None else min(count, lanes))
        elif self._is_masked(lanes):
            return self.reader(lanes, count)(self)
        else:
            values = choose(
                count >= lanes, lambda: self._read_known(lanes, lanes), lambda: self._read_part(lanes, count)
            )
        return self._conjugated(values)

    def reader(self, lanes: int, count: Index | None) -> Reader:
        """Return a `read` for matrices like this one, whose mask is made once, ahead of a loop."""
        if not (isinstance(count, Value) and self._is_masked(lanes)):
            return lambda matrix: matrix.read(lanes, count)
        mask = self.start.mask(count, lanes)
        return lambda matrix: self._conjugated(matrix.start.load_masked(mask))

    def write(self, values: Value, count: Index) -> None:
        """Store the first `count` lanes at the start of the first row."""
        values, lanes = self._conjugated(values), values.lanes
        masked = self._is_masked(lanes) and ir.target.get().masks_stores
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
                    (self._write_in_pieces if self.row_major else self._write_singly)(values, count)

    def _is_masked(self, lanes: int) -> bool:
        return self.row_major and lanes > 1 and ir.target.get().masks(self.dtype.itemsize)

    def _conjugated(self, values: Value) -> Value:
        if not (self.conjugate and self.dtype.is_complex):
            return values
        return values * constant([1, -1] * values.lanes, self.dtype, values.lanes)

    def _read_known(self, lanes: int, count: int) -> Value:
        if count < lanes and self._is_masked(lanes):
            return self.start.load_masked(self.start.mask(count, lanes))
        if self.row_major or lanes == 1:
            return self.start.load(count).resized(lanes)
        if _is(self.column_stride, 0):
            return self.start.load().broadcast(count).resized(lanes)
        if is_short(self.column_stride) and count == lanes:
            return self._read_spaced(lanes)
        if lanes > 16:
            return self._read_singly(lanes, count)
        zero = constant(0, self.dtype)
        return ir.concatenate(
            [self.at(0, lane).start.load() if lane < count else zero for lane in range(lanes)]
        )

    def _windows(self, lanes: int) -> Iterator[tuple[Pointer, dict[int, int]]]:
        """Yield the contiguous vectors that just cover `lanes` spaced elements, with each lane's place."""
        assert isinstance(self.column_stride, int)
        offsets = range(0, lanes * self.column_stride, self.column_stride)
        end = max(offsets) + 1
        for start in (min(each, end - lanes) for each in range(min(offsets), end, lanes)):
            places = {lane: at - start for lane, at in enumerate(offsets) if 0 <= at - start < lanes}
            yield self.start + start, places

    def _read_spaced(self, lanes: int) -> Value:
        values = constant(0, self.dtype, lanes)
        for window, places in self._windows(lanes):
            picks = (lanes + places[lane] if lane in places else lane for lane in range(lanes))
            values = values.shuffle(picks, window.load(lanes))
        return values

    def _write_spaced(self, values: Value) -> None:
        lanes = range(values.lanes)
        for window, places in self._windows(values.lanes):
            sources = {place: lane for lane, place in places.items()}
            mask = [place in sources for place in lanes for _ in range(ir.parts_of(self.dtype))]
            window.store_masked(
                constant(mask, ir.MASK, len(mask)), values.shuffle(sources.get(place, 0) for place in lanes)
            )

    def _read_part(self, lanes: int, count: Value) -> Value:
        """Load part of a vector without a mask. On x86 the rest of the page can be read, and then dropped."""
        if not (self.row_major and ir.target.get().is_x86) or lanes == 1:
            return self._read_singly(lanes, count)
        in_page = (self.start.address & (PAGE - 1)) <= PAGE - lanes * self.dtype.itemsize
        bits = ir.unsigned(self.dtype.real.itemsize)
        positions = [lane for lane in range(lanes) for _ in range(ir.parts_of(self.dtype))]

        def dropping() -> Value:
            wanted = constant(positions, bits, len(positions)) < count.cast(bits).broadcast(len(positions))
            return ir.select(wanted, self.start.load(lanes), 0)

        return choose(in_page & (count > 0), dropping, lambda: self._read_singly(lanes, count))

    def _read_singly(self, lanes: int, count: Index) -> Value:
        gathered = stack(self.dtype, lanes)
        gathered.store(constant(0, self.dtype, lanes))
        with loop(count) as lane:
            gathered[lane] = self.at(0, lane).start.load()
        return gathered.load(lanes)

    def _write_known(self, values: Value, count: int) -> None:
        if self.row_major:
            self.start.store(values.resized(count))
        elif count == values.lanes and stores_spaced(ir.target.get(), self.column_stride, count):
            self._write_spaced(values)
        else:
            self._write_singly(values, count)

    def _write_in_pieces(self, values: Value, count: Index) -> None:
        """Store fewer than all the lanes, with one plain store for each bit of their count."""
        spilled, count = stack(self.dtype, values.lanes), ir.maximum(count, 0)
        spilled.store(values)
        for size in (1 << bit for bit in range((values.lanes - 1).bit_length())):
            with when((count & size).differs(0)):
                offset = count & -(2 * size)
                (self.start + offset).store((spilled + offset).load(size))

    def _write_singly(self, values: Value, count: Index) -> None:
        spilled = stack(self.dtype, values.lanes)
        spilled.store(values)
        with loop(count) as lane:
            self.at(0, lane).start.store(spilled[lane])


Reader = Callable[[Matrix], Value]
