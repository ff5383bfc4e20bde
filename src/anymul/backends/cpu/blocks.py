"""The blocked product's task: loops around the microkernel that keep each operand in a cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.cpu import ir
from anymul.backends.cpu.control import loop, when
from anymul.backends.cpu.conversions import convert_operand
from anymul.backends.cpu.ir import Value
from anymul.backends.cpu.matrices import Matrix
from anymul.backends.cpu.memory import CACHE_LINE, Pointer, Variable, prefetch_span, stack
from anymul.backends.cpu.microkernel import Tile
from anymul.backends.cpu.packing import Packer, Panels
from anymul.backends.cpu.primitives import Primitive
from anymul.backends.cpu.products import COLUMNS, DEPTH, ROWS
from anymul.backends.cpu.runtime import WORKSPACE_BYTES
from anymul.backends.cpu.tasks import Signature, Task, define_task
from anymul.dtypes import DType, int64, uint8

# A thread's workspace holds the packed right block, the packed left block, and the sums between blocks of K.
RIGHT_BYTES, LEFT_BYTES = 2 << 20, 1 << 20
SUMS_BYTES = WORKSPACE_BYTES - RIGHT_BYTES - LEFT_BYTES
_ROTATION = 8  # at least the rows of any tile


class Shape(NamedTuple):
    """What the code is specialised to, beside the problem's signature."""

    primitive: Primitive
    rows: int
    vectors: int
    pack_left: bool
    pack_right: bool
    ragged: bool  # the right operand is read in place, and its last tile is partial
    streams: bool  # the right operand is read in place, from memory
    triangle: bool  # tiles below the diagonal are skipped


class Blocking(NamedTuple):
    """The task's constants."""

    depth: int  # cells of K in a block
    chain: int  # cells of K that are summed in registers
    height: int  # rows of the left operand that are packed at a time
    share: int = 0  # bytes of the next matrix in the stack that each tile prefetches


def generate(module: Module, name: str, signature: Signature, shape: Shape) -> None:
    with define_task(module, name, signature) as task:
        _Blocks(task, shape, signature.stores_sums).generate()


class _Blocks:
    def __init__(self, task: Task, shape: Shape, stores_sums: bool) -> None:
        self.task, self.shape, self.primitive, self.stores_sums = task, shape, shape.primitive, stores_sums
        self.lanes = self.primitive.lanes(ir.target.get())
        self.width = shape.vectors * self.lanes
        self.m, self.n, self.k = map(task.extent, (ROWS, COLUMNS, DEPTH))
        self.depth, self.chain, self.height, self.share = (
            task.constants[index] for index in range(len(Blocking._fields))
        )
        self.fetched = Variable(0)
        cell = self.primitive.cell
        self.panels = Panels(self._region(0, cell), self.width, self.depth)
        # The odd cache line keeps the rows out of each other's sets.
        self.left_rows = Matrix(self._region(RIGHT_BYTES, cell), self.depth + CACHE_LINE // cell.itemsize)
        self.kept_sums = self._region(RIGHT_BYTES + LEFT_BYTES, task.dtype.accumulator)

    def _region(self, offset: int, dtype: DType) -> Pointer:
        return (self.task.workspace.view(uint8) + offset).view(dtype)

    def generate(self) -> None:
        task, rows, group = self.task, self.shape.rows, self.primitive.group
        diagonal = task.start(COLUMNS) - task.start(ROWS)
        m = ir.minimum(self.m, diagonal + self.n) if self.shape.triangle else self.m
        # With one block of K no sums are kept, so every tile can use the same few cache lines.
        tile_stride = ir.select(self.k > self.depth * group, rows * self.width, 0)
        with when(m > 0), loop(self.k, self.depth * group) as k:
            task.leave_if_stopped()
            span = ir.minimum(self.k - k, self.depth * group)
            steps = (span + (group - 1)) // group
            right = self._right(task.b.at(k), span, steps)
            offset = Variable(0)
            with loop(m, self.height) as top:
                height = ir.minimum(m - top, self.height)
                left = self._left(task.a.at(top, k), height, span)
                with loop(height, rows) as line:
                    row, lines = top + line, left(line)
                    skipped = (
                        ir.maximum(row - diagonal, 0) // self.width * self.width if self.shape.triangle else 0
                    )
                    with loop(self.n, self.width, start=skipped) as column:
                        kept = Matrix(self.kept_sums + offset.value, self.width)
                        offset.value += tile_stride
                        self._tile(lines, right(column), steps, kept, row, column, k)

    def _right(self, block: Matrix, span: Value, steps: Value) -> Callable[[Value], Matrix]:
        """Make a block ready, and return the way from a column to its strip."""
        if not self.shape.pack_right:
            return lambda column: block.at(0, column)
        packer = Packer(self.task, self.primitive, 1)
        if block.T.row_major:
            packer.transposing(block.T, self.n, span, self.panels, self.left_rows)
        else:
            packer.to_panels(block.T, self.n, span, self.panels)
        if self.primitive.offset:
            self._cancel_offset(steps)
        return self.panels.holding

    def _cancel_offset(self, steps: Value) -> None:
        """Put in each strip's spare row the negative of what the left operand's offset adds to its sums."""
        offsets = ir.constant(self.primitive.offset, uint8, self.primitive.group).view(self.primitive.cell)
        with loop(self.n, self.width) as column:
            strip, tile = self.panels.holding(column), Tile(self.primitive, 1, self.shape.vectors, self.lanes)
            with loop(steps) as step:
                tile.step(lambda row, part: offsets, self._vectors(strip.at(step)))
            for index, sums in enumerate(tile.sums()[0]):
                strip.at(self.depth, index * self.lanes).start.store(-sums)

    def _left(self, block: Matrix, height: Value, span: Value) -> Callable[[Value], list[Matrix]]:
        """Make a block ready, and return the way from a line to the rows of its tile."""
        rows, packer = self.shape.rows, Packer(self.task, self.primitive, 0)
        if self.shape.pack_left and block.T.row_major:
            panels = Panels(self.left_rows.start, rows, self.depth)
            packer.to_panels(block, height, span, panels)
            return lambda line: [panels.holding(line).T.at(index) for index in range(rows)]
        if self.shape.pack_left:
            packer.to_rows(block, height, span, self.left_rows, height)
            block = self.left_rows
        # A tile that overhangs the block repeats the last row.
        return lambda line: [block.at(ir.minimum(line + index, height - 1)) for index in range(rows)]

    def _rows_ahead(self, block: Matrix, turn: Value, at_hand: Pointer) -> Pointer:
        """A table of the left operand's next rows, which a tile prefetches in rotation as it multiplies.

        The first tiles of a row of tiles are enough to touch every cache line. The rest get `at_hand`.
        """
        table, steps_per_line = (
            stack(int64, _ROTATION),
            CACHE_LINE // (block.dtype.itemsize * self.primitive.group),
        )
        wanted = turn * steps_per_line < _ROTATION
        rows = Matrix(
            at_hand.view(block.dtype).unless(wanted, block.start), ir.select(wanted, block.row_stride, 0)
        )
        for index in range(_ROTATION):
            table[
                index if steps_per_line >= _ROTATION else (turn * steps_per_line + index) & (_ROTATION - 1)
            ] = rows.at(index).start.address
        return table

    def _vectors(self, row: Matrix) -> list[Value]:
        return [row.at(0, start).read(self.lanes) for start in range(0, self.width, self.lanes)]

    def _tile(
        self,
        lines: list[Matrix],
        strip: Matrix,
        steps: Value,
        kept: Matrix,
        row: Value,
        column: Value,
        k: Value,
    ) -> None:
        task, shape = self.task, self.shape
        result = task.c.at(row, column)
        first_block, last_block = k.equals(0), k + self.depth * self.primitive.group >= self.k
        # A whole tile of plain sums goes from the registers to the result.
        direct = (
            last_block & (row + shape.rows <= self.m) & (column + self.width <= self.n) & self.stores_sums
        )
        self._prefetch(result, last_block)
        with loop(steps, self.chain) as begin:
            end = ir.minimum(begin + self.chain, steps)
            tile = self._multiply(
                [line.at(0, begin) for line in lines], strip, begin, end - begin, row, column, k
            )
            sums = [[Variable(value.cast(kept.dtype)) for value in line] for line in tile.sums()]
            with when(~first_block | (begin > 0)):
                for index, totals in enumerate(sums):
                    for total, earlier in zip(totals, self._vectors(kept.at(index)), strict=True):
                        total.value = task.add(total.value, earlier)
            target = kept
            if self.stores_sums:
                done = direct & end.equals(steps)
                target = Matrix(
                    kept.start.unless(done, result.start), ir.select(done, result.row_stride, self.width)
                )
            for index, totals in enumerate(sums):
                for vector, total in enumerate(totals):
                    target.at(index, vector * self.lanes).start.store(total.value)
        with when(last_block & ~direct), loop(ir.minimum(self.m - row, shape.rows)) as line:
            count = ir.minimum(self.n - column, self.width)
            with loop(count, self.lanes) as lane:
                task.finish(kept.at(line, lane).read(self.lanes), count - lane, row + line, column + lane)

    def _prefetch(self, result: Matrix, last_block: Value) -> None:
        """The tile's cells of the result, and its share of the right operand that is next in the stack."""
        if result.row_major:
            with when(last_block), loop(self.shape.rows) as index:
                prefetch_span(result.at(index).start, self.width + 1)
        following = self.task.b.at(layer=1).start.view(uint8)
        with loop(self.fetched.value + self.share, CACHE_LINE, start=self.fetched.value) as offset:
            (following + offset).prefetch(level=2)
        self.fetched.value += self.share

    def _multiply(
        self,
        lines: list[Matrix],
        strip: Matrix,
        begin: Value,
        steps: Value,
        row: Value,
        column: Value,
        k: Value,
    ) -> Tile:
        task, shape, group = self.task, self.shape, self.primitive.group
        start = self._vectors(strip.at(self.depth)) if self.primitive.offset else ()
        tile = Tile(self.primitive, shape.rows, shape.vectors, self.lanes, start)
        # Masked loads also keep AMD's stride prefetcher from running down the columns of a stream.
        readers = {
            lane: strip.reader(self.lanes, self.n - column - lane if shape.ragged or shape.streams else None)
            for lane in range(0, self.width, self.lanes)
        }
        if fetches_left := task.a.row_major and not shape.streams:
            ahead = self._rows_ahead(
                task.a.at(row + self.height, k + begin * group), column // self.width, lines[0].start
            )
        # Rows a power of two apart queue for one bank of memory, unless each is fetched at its own column.
        strip, stagger = strip.at(begin), -3 * self.lanes * (shape.rows <= 2)
        with loop(steps) as step:
            right = [read(strip.at(step, lane)) for lane, read in readers.items()]
            if not shape.pack_right:
                right = [convert_operand(vector, task.dtype, self.primitive.cell) for vector in right]
            if shape.streams:
                prefetch_span(strip.at(step + self.depth, step * stagger).start, self.width)
            if fetches_left:
                (Pointer.at(ahead[step & (_ROTATION - 1)], task.a.dtype) + step * group).prefetch(level=2)
            tile.step(lambda row, part: lines[row].at(0, step).part(part), right)
        return tile
