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
from anymul.backends.cpu.memory import CACHE_LINE, Pointer, Variable
from anymul.backends.cpu.microkernel import Tile
from anymul.backends.cpu.packing import Packer, Panels
from anymul.backends.cpu.primitives import Primitive
from anymul.backends.cpu.runtime import WORKSPACE_BYTES
from anymul.backends.cpu.tasks import Signature, Task, define_task
from anymul.dtypes import DType, uint8

# A thread's workspace holds the packed right block, the packed left block, and the sums between blocks of K.
RIGHT_BYTES, LEFT_BYTES = 2 << 20, 1 << 20
SUMS_BYTES = WORKSPACE_BYTES - RIGHT_BYTES - LEFT_BYTES
ROWS, COLUMNS, DEPTH = range(3)  # the job's first axes


class Shape(NamedTuple):
    """What the code is specialised to, beside the problem's signature."""

    primitive: Primitive
    rows: int
    vectors: int
    pack_left: bool
    pack_right: bool
    ragged: bool  # the right operand is read in place, and its last tile is partial
    triangle: bool  # tiles below the diagonal are skipped


class Blocking(NamedTuple):
    """The task's constants."""

    depth: int  # cells of K in a block
    chain: int  # cells of K that are summed in registers
    height: int  # rows of the left operand that are packed at a time


def generate(module: Module, name: str, signature: Signature, shape: Shape) -> None:
    with define_task(module, name, signature) as task:
        _Blocks(task, shape, signature.stores_sums).generate()


class _Blocks:
    def __init__(self, task: Task, shape: Shape, stores_sums: bool) -> None:
        self.task, self.shape, self.primitive, self.stores_sums = task, shape, shape.primitive, stores_sums
        self.lanes = self.primitive.lanes(ir.target.get())
        self.width = shape.vectors * self.lanes
        self.m, self.n, self.k = map(task.extent, (ROWS, COLUMNS, DEPTH))
        self.depth, self.chain, self.height = (
            task.constants[index] for index in range(len(Blocking._fields))
        )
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
                        self._tile(
                            lines, right(column), steps, kept, row, column, k.equals(0), k + span >= self.k
                        )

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

    def _vectors(self, row: Matrix, count: Value | None = None) -> list[Value]:
        starts = range(0, self.width, self.lanes)
        return [
            row.at(0, start).read(self.lanes, None if count is None else count - start) for start in starts
        ]

    def _tile(
        self,
        lines: list[Matrix],
        strip: Matrix,
        steps: Value,
        kept: Matrix,
        row: Value,
        column: Value,
        first_block: Value,
        last_block: Value,
    ) -> None:
        task, shape = self.task, self.shape
        result = task.c.at(row, column)
        # A whole tile of plain sums goes from the registers to the result.
        direct = (
            last_block & (row + shape.rows <= self.m) & (column + self.width <= self.n) & self.stores_sums
        )
        with loop(steps, self.chain) as begin:
            end = ir.minimum(begin + self.chain, steps)
            tile = self._multiply(lines, strip, begin, end, self.n - column)
            sums = [[Variable(value.cast(kept.dtype)) for value in line] for line in tile.sums()]
            with when(~first_block | (begin > 0)):
                for index, line in enumerate(sums):
                    for total, earlier in zip(line, self._vectors(kept.at(index)), strict=True):
                        total.value = task.add(total.value, earlier)
            target = kept
            if self.stores_sums:
                done = direct & end.equals(steps)
                target = Matrix(
                    kept.start.unless(done, result.start), ir.select(done, result.row_stride, self.width)
                )
            for index, line in enumerate(sums):
                for vector, total in enumerate(line):
                    target.at(index, vector * self.lanes).start.store(total.value)
        with when(last_block & ~direct), loop(ir.minimum(self.m - row, shape.rows)) as index:
            count = ir.minimum(self.n - column, self.width)
            with loop(count, self.lanes) as lane:
                task.finish(kept.at(index, lane).read(self.lanes), count - lane, row + index, column + lane)

    def _multiply(self, lines: list[Matrix], strip: Matrix, begin: Value, end: Value, count: Value) -> Tile:
        shape = self.shape
        start = self._vectors(strip.at(self.depth)) if self.primitive.offset else ()
        tile = Tile(self.primitive, shape.rows, shape.vectors, self.lanes, start)
        with loop(end, start=begin) as step:
            right = self._vectors(strip.at(step), count if shape.ragged else None)
            if not shape.pack_right:
                right = [convert_operand(vector, self.task.dtype, self.primitive.cell) for vector in right]
            tile.step(lambda row, part: lines[row].at(0, step).part(part), right)
        return tile
