"""The blocked product's task: loops around the microkernel that keep each operand in a cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import power_of_two
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, loop, when
from anymul.backends.cpu.codegen.conversions import convert_operand
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.layouts import runs_down
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Pointer, Variable
from anymul.backends.cpu.codegen.microkernel import Tile
from anymul.backends.cpu.codegen.packing import Packer, Panels
from anymul.backends.cpu.codegen.primitives import Primitive
from anymul.backends.cpu.codegen.tasks import Signature, Task, define_task
from anymul.backends.cpu.kernels.base import COLUMNS, DEPTH, ROWS
from anymul.backends.cpu.kernels.blocked import prefetching
from anymul.backends.cpu.runtime.scheduler import WORKSPACE_BYTES
from anymul.core.dtypes import DType, uint8

# A thread's workspace holds the packed right block, the packed left block, and the sums between blocks of K.
RIGHT_BYTES, LEFT_BYTES = 2 << 20, 1 << 20
SUMS_BYTES = WORKSPACE_BYTES - RIGHT_BYTES - LEFT_BYTES
_BRIEF_STEPS = 8  # enough for a scaled sum, or a bias and a ReLU


class Shape(NamedTuple):
    """What the code is specialised to, beside the problem's signature."""

    primitive: Primitive
    rows: int
    vectors: int
    pack_left: bool
    pack_right: bool
    ragged: bool  # the right operand is read in place, and its last strip is partial
    cached: bool  # the whole product fits the L2 cache, so nothing is prefetched
    shallow: bool  # K is one short chain, so what a tile does before and after it counts
    fetches_right: bool  # the right operand's next block is prefetched
    triangle: bool  # tiles above the diagonal are skipped, so the longest tasks come first


class Constants(NamedTuple):
    """What the task is given at run time."""

    depth: int  # cells of K in a block
    chain: int  # cells of K that are summed in registers
    height: int  # rows of the left operand that are packed at a time
    share: int  # bytes of the next matrix in the stack that each tile prefetches


_Sums = dict[tuple[int, int], Value]  # by the row and column in a tile at which each vector begins


class _Place(NamedTuple):
    """Where a tile and its block of K begin."""

    row: Value
    column: Value
    k: Value


def generate(module: Module, name: str, signature: Signature, shape: Shape) -> None:
    with define_task(module, name, signature) as task:
        _Blocks(task, shape).generate()


class _Blocks:
    def __init__(self, task: Task, shape: Shape) -> None:
        self.task, self.shape, self.primitive = task, shape, shape.primitive
        self.lanes = self.primitive.lanes(ir.target.get())
        self.group, cell = self.primitive.group, self.primitive.cell
        self.width = shape.vectors * self.lanes
        self.vector_starts = range(0, self.width, self.lanes)
        self.m, self.n, self.k = map(task.extent, (ROWS, COLUMNS, DEPTH))
        self.depth, self.chain, self.height, share = map(task.constants.__getitem__, range(4))
        self.span = self.depth * self.group  # elements of K in a block
        self.next_in_stack = prefetching.NextInStack(task.b, share)
        self.next_block: prefetching.NextBlock | None = None
        self.panels = Panels(self._region(0, cell), self.width, self.depth)
        # The odd cache line keeps the rows out of each other's sets.
        self.left_rows = Matrix(self._region(RIGHT_BYTES, cell), self.depth + CACHE_LINE // cell.itemsize)
        self.kept_sums = self._region(RIGHT_BYTES + LEFT_BYTES, task.dtype.accumulator)

    def _region(self, offset: int, dtype: DType) -> Pointer:
        return (self.task.workspace.view(uint8) + offset).view(dtype)

    def generate(self) -> None:
        task, rows, triangle = self.task, self.shape.rows, self.shape.triangle
        diagonal = task.start(COLUMNS) - task.start(ROWS)
        first_row = ir.maximum(diagonal, 0) if triangle else 0
        # With one block of K no sums are kept, so every tile can use the same few cache lines.
        tile_stride = ir.select(self.k > self.span, rows * self.width, 0)
        with when(self.m > first_row), loop(self.k, self.span) as k:
            task.leave_if_stopped()
            span = ir.minimum(self.k - k, self.span)
            steps = (span + (self.group - 1)) // self.group
            right = self._right(task.b.at(k), span, steps)
            if self.shape.fetches_right:
                following = ir.minimum(self.k - k - span, self.span)
                self.next_block = prefetching.NextBlock(task.b.at(k + span), following, self.n)
            offset = Variable(0)
            with loop(self.m, self.height, start=first_row) as top:
                height = ir.minimum(self.m - top, self.height)
                left = self._left(task.a.at(top, k), height, span)
                with loop(height, rows) as line:
                    row, lines = top + line, left(line)
                    end = ir.minimum(self.n, row + rows - diagonal) if triangle else self.n
                    with loop(end, self.width) as column:
                        kept = Matrix(self.kept_sums + offset.value, self.width)
                        offset.value += tile_stride
                        self._tile(_Place(row, column, k), lines, right(column), steps, kept)

    def _right(self, block: Matrix, span: Value, steps: Value) -> Callable[[Value], Matrix]:
        """Make a block ready, and return the way from a column to its strip."""
        if not self.shape.pack_right:
            return lambda column: block.at(0, column)
        packer = Packer(self.task, self.primitive, 1)
        if runs_down(block):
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
        if self.shape.pack_left and runs_down(block):
            panels = Panels(self.left_rows.start, rows, self.depth)
            packer.to_panels(block, height, span, panels)
            return lambda line: [panels.holding(line).T.at(index) for index in range(rows)]
        if self.shape.pack_left:
            packer.to_rows(block, height, span, self.left_rows, height)
            block = self.left_rows
        # A tile that overhangs the block repeats the last row.
        return lambda line: [block.at(ir.minimum(line + index, height - 1)) for index in range(rows)]

    def _vectors(self, row: Matrix) -> list[Value]:
        return [row.at(0, start).read(self.lanes) for start in self.vector_starts]

    def _tile(self, place: _Place, lines: list[Matrix], strip: Matrix, steps: Value, kept: Matrix) -> None:
        task, shape, (row, column, k) = self.task, self.shape, place
        count = ir.minimum(self.n - column, self.width)
        last_block = ir.constant(1, ir.MASK) if shape.shallow else k + self.span >= self.k
        # Where that takes little code, a tile goes from the registers to the result, and else through `kept`.
        brief = task.c.row_major and task.epilogue_steps <= _BRIEF_STEPS
        masked = ir.target.get().masks_stores
        direct = last_block & (row + shape.rows <= self.m) & (count.equals(self.width) | masked) & brief
        if not shape.cached:
            with when(last_block):
                prefetching.fetch_results(task, row, column, shape.rows, self.width)
            self.next_in_stack.fetch_share()

        def put(sums: _Sums, finished: Value) -> None:
            with either(finished) as (finishing, keeping):
                with finishing:
                    for (line, lane), total in sums.items() if brief else ():
                        task.finish(total, count - lane if masked else self.lanes, row + line, column + lane)
                with keeping:
                    for cell, total in sums.items():
                        kept.at(*cell).start.store(total)

        if shape.shallow:
            put(self._multiply(place, lines, strip, steps), direct)
        else:
            with loop(steps, self.chain) as begin:
                start, length = k + begin * self.group, ir.minimum(steps - begin, self.chain)
                chain = self._multiply(
                    _Place(row, column, start), [line.at(0, begin) for line in lines], strip.at(begin), length
                )
                put(self._with_kept(chain, kept, start > 0), direct & (begin + length >= steps))
        with when(last_block & ~direct):
            self._finish(place, kept, count)

    def _with_kept(self, chain: _Sums, kept: Matrix, any_kept: Value) -> _Sums:
        totals = {cell: Variable(value) for cell, value in chain.items()}
        with when(any_kept):
            for cell, total in totals.items():
                total.value = self.task.add(total.value, kept.at(*cell).read(self.lanes))
        return {cell: total.value for cell, total in totals.items()}

    def _finish(self, place: _Place, kept: Matrix, count: Value) -> None:
        task, rows, (row, column, _) = self.task, self.shape.rows, place
        height = ir.minimum(self.m - row, rows)
        if runs_down(task.c) and rows >= 4:
            with loop(count) as lane:
                task.T.finish(kept.T.at(lane).read(power_of_two(rows), rows), height, column + lane, row)
            return
        with loop(height) as line, loop(count, self.lanes) as lane:
            task.finish(kept.at(line, lane).read(self.lanes), count - lane, row + line, column + lane)

    def _multiply(self, place: _Place, lines: list[Matrix], strip: Matrix, steps: Value) -> _Sums:
        task, shape = self.task, self.shape
        start = self._vectors(strip.at(self.depth)) if self.primitive.offset else ()
        tile = Tile(self.primitive, shape.rows, shape.vectors, self.lanes, start)
        readers = {
            lane: strip.reader(self.lanes, self.n - place.column - lane if shape.ragged else None)
            for lane in self.vector_starts
        }
        prefetch = self._step_fetcher(place, lines[0].start, steps)
        with loop(steps) as step:
            right = [read(strip.at(step, lane)) for lane, read in readers.items()]
            if not shape.pack_right:
                right = [convert_operand(vector, task.dtype, self.primitive.cell) for vector in right]
            prefetch(step)
            tile.step(lambda row, part: lines[row].at(0, step).part(part), right)
        return {
            (line, lane): value.cast(task.dtype.accumulator)
            for line, values in enumerate(tile.sums())
            for lane, value in zip(self.vector_starts, values, strict=True)
        }

    def _step_fetcher(self, place: _Place, at_hand: Pointer, steps: Value) -> Callable[[Value], None]:
        if self.shape.cached or self.shape.shallow:
            return lambda step: None
        next_rows, strip = self.task.a.at(place.row + self.height, place.k), place.column // self.width
        return prefetching.step_fetcher(next_rows, self.next_block, strip, steps, self.group, at_hand)
