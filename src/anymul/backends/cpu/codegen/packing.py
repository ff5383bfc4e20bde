"""Packing: copying a block of an operand, of any type and strides, into a primitive's format."""

from __future__ import annotations

from dataclasses import dataclass

from anymul.backends.base import power_of_two
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import each, loop, when
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.layouts import is_short
from anymul.backends.cpu.codegen.matrices import Matrix, Reader
from anymul.backends.cpu.codegen.memory import Pointer, Variable, prefetch_span
from anymul.backends.cpu.codegen.primitives import Encoder, Primitive
from anymul.backends.cpu.codegen.tasks import Task
from anymul.core.dtypes import uint32

_ROWS_AHEAD = 8  # the hardware's prefetcher does not follow a walk from one short row to the next


@dataclass(frozen=True)
class MicroPanels:
    """A packed block: micro-panels of `width` rows of A (MR) or columns of B (NR), one after another.

    micro-panel 0                          micro-panel 1
    | k=0: width lanes | k=1 | ... | spare | k=0 | k=1 | ... | spare |
    """

    start: Pointer
    width: int
    depth: Index  # KC; each has a spare k-step, for whole-vector stores to run into

    def holding(self, row: Index) -> Matrix:
        """Return the micro-panel that starts at that row of the source, with K down its rows."""
        return Matrix(self.start + row * (self.depth + 1), self.width)


@dataclass(frozen=True)
class Packer:
    """Packs A, or B transposed: a `source` of `extent` by `span` (of K), padded with zeros."""

    task: Task
    primitive: Primitive
    side: int  # 0 for the left operand and 1 for the right
    byte: Index = 0  # which of the primitive's `slices`

    @property
    def _lanes(self) -> int:
        return self.primitive.lanes(ir.target.get())

    def _encoder(self, source: Matrix, lanes: int) -> Encoder:
        return Encoder(self.primitive, self.side, self.task.dtype, source.dtype, lanes, self.byte)

    def _check(self, encode: Encoder) -> None:
        if self.primitive.limits[self.side]:
            self.task.abandon_if(encode.misfit())

    def to_rows(self, source: Matrix, extent: Value, span: Value, target: Matrix, padded_rows: Index) -> None:
        """Pack a source with K along the target's rows."""
        group = self.primitive.group
        elements = min(self._lanes * group, max(group, ir.target.get().vector_bytes))
        encode = self._encoder(source, elements)

        def copy(row: Value, step: Value, length: int, count: Value | None) -> None:
            piece = source.at(row, step * group).run()
            if source.row_major:
                piece.at(_ROWS_AHEAD).prefetch(length)
            for offset in range(0, length, elements):
                words = self.primitive.as_packed(encode(piece.at(0, offset).read(elements, count)))
                target.at(row, step + offset // group).start.store(words)

        steps, run = (span + (group - 1)) // group, source.run_length(elements)
        with loop(padded_rows) as row:
            length = ir.select(row < extent, span, 0)
            whole = length // run * (run // group)
            with loop(whole, run // group) as step:
                copy(row, step, run, None)
            with loop(steps, elements // group, start=whole) as step:
                copy(row, step, elements, length - step * group)
        self._check(encode)

    def to_panels(self, source: Matrix, extent: Value, span: Value, target: MicroPanels) -> None:
        """Pack a source that is contiguous across K into micro-panels, which needs no transpose."""
        group, width, rows = self.primitive.group, target.width, source.T
        lanes = self._lanes if width % self._lanes == 0 else power_of_two(width)
        encode, whole, offsets = self._encoder(source, lanes), extent // width * width, range(0, width, lanes)

        def copy(step: Value, first: Value, offset: Index, height: Index, read: Reader) -> None:
            words = self._words(rows.at(step * group, first + offset), height, read, encode, lanes)
            target.holding(first).at(step, offset).start.store(self.primitive.as_packed(words))

        # Whole groups are unrolled, where that takes little code. One plain loop takes all the rest.
        unrolled = span // group if is_short(source.row_stride) and group <= 4 else 0
        if isinstance(unrolled, Value):
            inner = [rows.reader(lanes, width - offset) for offset in offsets]
            last = [rows.reader(lanes, extent - whole - offset) for offset in offsets]
            with loop(unrolled) as step:
                with loop(whole, width) as first:
                    for offset, read in zip(offsets, inner, strict=True):
                        copy(step, first, offset, group, read)
                with when(whole < extent):
                    for offset, read in zip(offsets, last, strict=True):
                        copy(step, whole, offset, group, read)
        if group > 1 or not isinstance(unrolled, Value):
            steps = loop((span + (group - 1)) // group, start=unrolled)
            with steps as step, loop(extent, width) as first, loop(width, lanes) as lane:
                height = ir.minimum(span - step * group, group)
                copy(step, first, lane, height, rows.reader(lanes, extent - first - lane))
        self._check(encode)

    def _words(self, rows: Matrix, height: Index, read: Reader, encode: Encoder, lanes: int) -> Value:
        """Return a group of rows as one word in each lane, the first row in its lowest bits."""
        group = self.primitive.group

        def member(index: Index) -> Value:
            if rows.row_major:
                prefetch_span(rows.at(index + max(group, _ROWS_AHEAD)).start, lanes)
            return encode(read(rows.at(index)))

        if group == 1:
            return member(0)
        words = Variable(ir.constant(0, uint32, lanes))
        for index in each(height):
            shift = ir.lift(index * (32 // group)).cast(uint32)
            words.value |= member(index).cast(uint32) << shift.broadcast(lanes)
        return words.value

    def transposing(
        self, source: Matrix, extent: Value, span: Value, target: MicroPanels, buffer: Matrix
    ) -> None:
        """Pack a source that is contiguous along K into micro-panels, by way of `buffer`."""
        lanes, group = self._lanes, self.primitive.group
        with loop(extent, target.width) as first, loop(target.width, lanes) as offset:
            self.to_rows(source.at(first + offset), extent - first - offset, span, buffer, lanes)
            with loop((span + (group - 1)) // group, lanes) as step:
                rows, columns = buffer.at(0, step), target.holding(first).at(step, offset)
                for k, vector in enumerate(transpose([rows.at(row).read(lanes) for row in range(lanes)])):
                    columns.at(k).start.store(vector)


def transpose(vectors: list[Value]) -> list[Value]:
    """Return the transpose of a square, or of several that lie one below another.

    Each round exchanges blocks of one size between pairs of rows, so few shuffles cross a 128-bit lane.
    """
    lanes, side = len(vectors), vectors[0].lanes
    vectors = [ir.concatenate(vectors[row::side]) for row in range(side)]
    for size in (1 << bit for bit in range((side - 1).bit_length())):
        vectors = [
            vectors[row & ~size].shuffle(
                ((lane & ~size | row & size) + lanes * bool(lane & size) for lane in range(lanes)),
                vectors[row | size],
            )
            for row in range(side)
        ]
    return vectors
