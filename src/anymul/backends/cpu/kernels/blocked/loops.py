"""The generator of a blocked GEMM's task: the loop nest around the microkernel.

    NC  the scheduler: a task has at most NC columns of C, and some of its rows
      KC  pack a KC x NC block of B, which stays in the L2 cache
        MC  pack MC x KC of A (MC = MR unless A is column-major), or read it in place
          MR  these rows of A stay in the L1 cache
            NR  one micro-panel of B streams past them
              k   the microkernel: MR x NR accumulators in registers

This is the nest of Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008), in the
terms of Van Zee and van de Geijn, "BLIS: A Framework for Rapidly Instantiating BLAS Functionality" (2015).
There A's block is the one in the L2 cache; here A and B change roles, because C is row-major.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import power_of_two
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, loop, when
from anymul.backends.cpu.codegen.conversions import convert_operand
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.layouts import prefers_columns
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Pointer, Variable
from anymul.backends.cpu.codegen.microkernel import MicroTile
from anymul.backends.cpu.codegen.packing import MicroPanels, Packer
from anymul.backends.cpu.codegen.primitives import Primitive
from anymul.backends.cpu.codegen.tasks import Signature, Task, define_task
from anymul.backends.cpu.kernels.base import COLUMNS, DEPTH, ROWS
from anymul.backends.cpu.kernels.blocked import prefetching
from anymul.backends.cpu.runtime.scheduler import WORKSPACE_BYTES
from anymul.core.dtypes import DType, uint8

# A thread's workspace holds the packed blocks of B and A, and C's sums between blocks of K.
B_BLOCK_BYTES, A_BLOCK_BYTES = 2 << 20, 1 << 20
C_BLOCK_BYTES = WORKSPACE_BYTES - B_BLOCK_BYTES - A_BLOCK_BYTES
_BRIEF_STEPS = 8  # enough for a scaled sum, or a bias and a ReLU


class Variant(NamedTuple):
    """What the code is specialised to, beside the problem's `Signature`."""

    primitive: Primitive
    rows: int  # MR
    vectors: int  # NR, in vectors
    pack_left: bool
    pack_right: bool
    ragged: bool  # the right operand is read in place, and its last micro-panel is partial
    cached: bool  # the whole product fits the L2 cache, so nothing is prefetched
    shallow: bool  # K is one short chain, so what a tile does before and after it counts
    fetches_right: bool  # the right operand's next block is prefetched
    triangle: bool  # tiles above the diagonal are skipped, so the longest tasks come first


class Constants(NamedTuple):
    """What the task is given at run time."""

    kc: int  # k-steps in a block
    chain: int  # k-steps that are summed in registers before they are added to the total
    mc: int  # rows of A that are packed at a time
    share: int  # bytes of the next matrix in the stack that each tile prefetches


_Sums = dict[tuple[int, int], Value]  # by the row and column in a tile at which each vector begins


class _Origin(NamedTuple):
    """Where a tile and its block of K begin."""

    row: Value
    column: Value
    k: Value


def generate(module: Module, name: str, signature: Signature, variant: Variant) -> None:
    with define_task(module, name, signature) as task:
        _LoopNest(task, variant).generate()


class _LoopNest:
    def __init__(self, task: Task, variant: Variant) -> None:
        self.task, self.variant, self.primitive = task, variant, variant.primitive
        self.lanes = self.primitive.lanes(ir.target.get())
        self.group, packed = self.primitive.group, self.primitive.packed
        self.nr = variant.vectors * self.lanes
        self.vector_starts = range(0, self.nr, self.lanes)
        self.m, self.n, self.k = map(task.extent, (ROWS, COLUMNS, DEPTH))
        self.kc, self.chain, self.mc, share = map(task.constants.__getitem__, range(4))
        self.span = self.kc * self.group  # elements of K in a block
        self.next_matrix = prefetching.NextMatrix(task.b, share)
        self.next_block: prefetching.NextBlock | None = None
        self.panels = MicroPanels(self._region(0, packed), self.nr, self.kc)
        # The odd cache line keeps the rows out of each other's sets.
        self.left_rows = Matrix(self._region(B_BLOCK_BYTES, packed), self.kc + CACHE_LINE // packed.itemsize)
        self.kept_sums = self._region(B_BLOCK_BYTES + A_BLOCK_BYTES, task.dtype.accumulator)

    def _region(self, offset: int, dtype: DType) -> Pointer:
        return (self.task.workspace.view(uint8) + offset).view(dtype)

    def generate(self) -> None:
        task, rows, triangle = self.task, self.variant.rows, self.variant.triangle
        diagonal = task.start(COLUMNS) - task.start(ROWS)
        first_row = ir.maximum(diagonal, 0) if triangle else 0
        # With one block of K no sums are kept, so every tile can use the same few cache lines.
        tile_stride = ir.select(self.k > self.span, rows * self.nr, 0)
        with when(self.m > first_row), loop(self.k, self.span) as k:  # KC
            task.leave_if_stopped()
            span = ir.minimum(self.k - k, self.span)
            steps = (span + (self.group - 1)) // self.group
            right = self._right(task.b.at(k), span, steps)
            if self.variant.fetches_right:
                following = ir.minimum(self.k - k - span, self.span)
                self.next_block = prefetching.NextBlock(task.b.at(k + span), following, self.n)
            offset = Variable(0)
            with loop(self.m, self.mc, start=first_row) as top:  # MC
                height = ir.minimum(self.m - top, self.mc)
                left = self._left(task.a.at(top, k), height, span)
                with loop(height, rows) as i:  # MR
                    row, a_rows = top + i, left(i)
                    end = ir.minimum(self.n, row + rows - diagonal) if triangle else self.n
                    with loop(end, self.nr) as column:  # NR
                        kept = Matrix(self.kept_sums + offset.value, self.nr)
                        offset.value += tile_stride
                        self._tile(_Origin(row, column, k), a_rows, right(column), steps, kept)

    def _right(self, block: Matrix, span: Value, steps: Value) -> Callable[[Value], Matrix]:
        """Pack a block of B if need be, and return a function from a column to its micro-panel."""
        if not self.variant.pack_right:
            return lambda column: block.at(0, column)
        packer = Packer(self.task, self.primitive, 1)
        if prefers_columns(block):
            packer.transposing(block.T, self.n, span, self.panels, self.left_rows)
        else:
            packer.to_panels(block.T, self.n, span, self.panels)
        if self.primitive.offset:
            self._cancel_offset(steps)
        return self.panels.holding

    def _cancel_offset(self, steps: Value) -> None:
        """Put in each micro-panel's spare row the negative of what A's offset adds to its sums."""
        offsets = ir.constant(self.primitive.offset, uint8, self.primitive.group).view(self.primitive.packed)
        with loop(self.n, self.nr) as column:
            panel, tile = (
                self.panels.holding(column),
                MicroTile(self.primitive, 1, self.variant.vectors, self.lanes),
            )
            with loop(steps) as step:
                tile.step(lambda row, part: offsets, self._vectors(panel.at(step)))
            for index, sums in enumerate(tile.sums()[0]):
                panel.at(self.kc, index * self.lanes).start.store(-sums)

    def _left(self, block: Matrix, height: Value, span: Value) -> Callable[[Value], list[Matrix]]:
        """Pack a block of A if need be, and return a function from a row to the MR rows that start there."""
        rows, packer = self.variant.rows, Packer(self.task, self.primitive, 0)
        if self.variant.pack_left and prefers_columns(block):
            panels = MicroPanels(self.left_rows.start, rows, self.kc)
            packer.to_panels(block, height, span, panels)
            return lambda i: [panels.holding(i).T.at(index) for index in range(rows)]
        if self.variant.pack_left:
            packer.to_rows(block, height, span, self.left_rows, height)
            block = self.left_rows
        # A tile that overhangs the block repeats the last row.
        return lambda i: [block.at(ir.minimum(i + index, height - 1)) for index in range(rows)]

    def _vectors(self, row: Matrix) -> list[Value]:
        return [row.at(0, start).read(self.lanes) for start in self.vector_starts]

    def _tile(self, origin: _Origin, a_rows: list[Matrix], panel: Matrix, steps: Value, kept: Matrix) -> None:
        """Multiply one MR x NR tile over a block of K, and store it or keep its sums for the next block."""
        task, variant, (row, column, k) = self.task, self.variant, origin
        count = ir.minimum(self.n - column, self.nr)
        last_block = ir.constant(1, ir.MASK) if variant.shallow else k + self.span >= self.k
        # Where that takes little code, a tile goes from the registers to the result, and else through `kept`.
        brief = task.c.row_major and task.epilogue_steps <= _BRIEF_STEPS
        masked = ir.target.get().masks_stores
        direct = last_block & (row + variant.rows <= self.m) & (count.equals(self.nr) | masked) & brief
        if not variant.cached:
            with when(last_block):
                prefetching.fetch_results(task, row, column, variant.rows, self.nr)
            self.next_matrix.fetch_share()

        def put(sums: _Sums, finished: Value) -> None:
            with either(finished) as (finishing, keeping):
                with finishing:
                    for (i, lane), total in sums.items() if brief else ():
                        task.store(total, count - lane if masked else self.lanes, row + i, column + lane)
                with keeping:
                    for position, total in sums.items():
                        kept.at(*position).start.store(total)

        if variant.shallow:
            put(self._multiply(origin, a_rows, panel, steps), direct)
        else:
            with loop(steps, self.chain) as begin:
                start, length = k + begin * self.group, ir.minimum(steps - begin, self.chain)
                chain = self._multiply(
                    _Origin(row, column, start), [i.at(0, begin) for i in a_rows], panel.at(begin), length
                )
                put(self._with_kept(chain, kept, start > 0), direct & (begin + length >= steps))
        with when(last_block & ~direct):
            self._store_kept(origin, kept, count)

    def _with_kept(self, chain: _Sums, kept: Matrix, any_kept: Value) -> _Sums:
        """Return a chain's sums plus those kept from earlier chains, if there are any."""
        totals = {position: Variable(value) for position, value in chain.items()}
        with when(any_kept):
            for position, total in totals.items():
                total.value = self.task.add(total.value, kept.at(*position).read(self.lanes))
        return {position: total.value for position, total in totals.items()}

    def _store_kept(self, origin: _Origin, kept: Matrix, count: Value) -> None:
        """Store a tile from `kept`, in a loop that takes any edge, stride and epilogue."""
        task, rows, (row, column, _) = self.task, self.variant.rows, origin
        height = ir.minimum(self.m - row, rows)
        if prefers_columns(task.c) and rows >= 4:
            with loop(count) as lane:
                task.T.store(kept.T.at(lane).read(power_of_two(rows), rows), height, column + lane, row)
            return
        with loop(height) as i, loop(count, self.lanes) as lane:
            task.store(kept.at(i, lane).read(self.lanes), count - lane, row + i, column + lane)

    def _multiply(self, origin: _Origin, a_rows: list[Matrix], panel: Matrix, steps: Value) -> _Sums:
        """Run the microkernel for `steps` k-steps, and return its accumulators."""
        task, variant = self.task, self.variant
        start = self._vectors(panel.at(self.kc)) if self.primitive.offset else ()
        tile = MicroTile(self.primitive, variant.rows, variant.vectors, self.lanes, start)
        readers = {
            lane: panel.reader(self.lanes, self.n - origin.column - lane if variant.ragged else None)
            for lane in self.vector_starts
        }
        prefetch = self._step_fetcher(origin, a_rows[0].start, steps)
        with loop(steps) as step:  # the microkernel
            right = [read(panel.at(step, lane)) for lane, read in readers.items()]
            if not variant.pack_right:
                right = [convert_operand(vector, task.dtype, self.primitive.packed) for vector in right]
            prefetch(step)
            tile.step(lambda row, part: a_rows[row].at(0, step).part(part), right)
        return {
            (i, lane): value.cast(task.dtype.accumulator)
            for i, values in enumerate(tile.sums())
            for lane, value in zip(self.vector_starts, values, strict=True)
        }

    def _step_fetcher(self, origin: _Origin, at_hand: Pointer, steps: Value) -> Callable[[Value], None]:
        if self.variant.cached or self.variant.shallow:
            return lambda step: None
        next_rows, panel = self.task.a.at(origin.row + self.mc, origin.k), origin.column // self.nr
        return prefetching.step_fetcher(next_rows, self.next_block, panel, steps, self.group, at_hand)
