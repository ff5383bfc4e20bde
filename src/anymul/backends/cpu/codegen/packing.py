"""Copying a block of an operand, of any type and strides, into the cells that a primitive multiplies."""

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
class Panels:
    """Strips of `width` lines, one after another. In a strip, the cells of one k lie side by side."""

    start: Pointer
    width: int
    depth: Index  # each has one more row of cells, for whole-vector stores to run into

    def holding(self, line: Index) -> Matrix:
        """The strip that starts at `line`, with K down its rows."""
        return Matrix(self.start + line * (self.depth + 1), self.width)


@dataclass(frozen=True)
class Packer:
    """Each method takes a `source` of `lines` rows and `span` columns of K, and pads it with zeros."""

    task: Task
    primitive: Primitive
    side: int  # 0 for the left operand and 1 for the right

    @property
    def _lanes(self) -> int:
        return self.primitive.lanes(ir.target.get())

    def _encoder(self, source: Matrix, lanes: int) -> Encoder:
        return Encoder(self.primitive, self.side, self.task.dtype, source.dtype, lanes)

    def _check(self, encode: Encoder) -> None:
        if self.primitive.limits[self.side]:
            self.task.abandon_if(encode.misfit())

    def to_rows(self, source: Matrix, lines: Value, span: Value, target: Matrix, padded_lines: Index) -> None:
        """Convert, and keep K along the rows."""
        group = self.primitive.group
        elements = min(self._lanes * group, max(group, ir.target.get().vector_bytes))
        encode = self._encoder(source, elements)

        def copy(line: Value, step: Value, count: Value | None) -> None:
            piece = source.at(line, step * group)
            if source.row_major:
                prefetch_span(piece.at(_ROWS_AHEAD).start, elements)
            target.at(line, step).start.store(self.primitive.cells(encode(piece.read(elements, count))))

        steps, stride = (span + (group - 1)) // group, elements // group
        with loop(padded_lines) as line:
            length = ir.select(line < lines, span, 0)
            whole = length // elements * stride
            with loop(whole, stride) as step:
                copy(line, step, None)
            with loop(steps, stride, start=whole) as step:
                copy(line, step, length - step * group)
        self._check(encode)

    def to_panels(self, source: Matrix, lines: Value, span: Value, target: Panels) -> None:
        """For a source whose lines lie side by side, as the panels' do."""
        group, width, rows = self.primitive.group, target.width, source.T
        lanes = self._lanes if width % self._lanes == 0 else power_of_two(width)
        encode, whole, offsets = self._encoder(source, lanes), lines // width * width, range(0, width, lanes)

        def copy(step: Value, first: Value, offset: Index, height: Index, read: Reader) -> None:
            words = self._words(rows.at(step * group, first + offset), height, read, encode, lanes)
            target.holding(first).at(step, offset).start.store(self.primitive.cells(words))

        # Whole groups are unrolled, where that takes little code. One plain loop takes all the rest.
        unrolled = span // group if is_short(source.row_stride) and group <= 4 else 0
        if isinstance(unrolled, Value):
            inner = [rows.reader(lanes, width - offset) for offset in offsets]
            last = [rows.reader(lanes, lines - whole - offset) for offset in offsets]
            with loop(unrolled) as step:
                with loop(whole, width) as first:
                    for offset, read in zip(offsets, inner, strict=True):
                        copy(step, first, offset, group, read)
                with when(whole < lines):
                    for offset, read in zip(offsets, last, strict=True):
                        copy(step, whole, offset, group, read)
        if group > 1 or not isinstance(unrolled, Value):
            steps = loop((span + (group - 1)) // group, start=unrolled)
            with steps as step, loop(lines, width) as first, loop(width, lanes) as lane:
                height = ir.minimum(span - step * group, group)
                copy(step, first, lane, height, rows.reader(lanes, lines - first - lane))
        self._check(encode)

    def _words(self, rows: Matrix, height: Index, read: Reader, encode: Encoder, lanes: int) -> Value:
        """Lane by lane, a group of the rows as one word, the first in its lowest bits."""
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

    def transposing(self, source: Matrix, lines: Value, span: Value, target: Panels, buffer: Matrix) -> None:
        """For a source with K along its rows. They pass through `buffer`, a vector's worth at a time."""
        lanes, group = self._lanes, self.primitive.group
        with loop(lines, target.width) as first, loop(target.width, lanes) as offset:
            self.to_rows(source.at(first + offset), lines - first - offset, span, buffer, lanes)
            with loop((span + (group - 1)) // group, lanes) as step:
                rows, columns = buffer.at(0, step), target.holding(first).at(step, offset)
                for k, vector in enumerate(transpose([rows.at(line).read(lanes) for line in range(lanes)])):
                    columns.at(k).start.store(vector)


def transpose(vectors: list[Value]) -> list[Value]:
    """Of a square. Every round uses the same two shuffles, which interleave halves."""
    lanes, half = len(vectors), len(vectors) // 2
    for _ in range(half.bit_length()):
        vectors = [
            vectors[index].shuffle(
                (start + lane // 2 + lane % 2 * lanes for lane in range(lanes)), vectors[index + half]
            )
            for index in range(half)
            for start in (0, half)
        ]
    return vectors
