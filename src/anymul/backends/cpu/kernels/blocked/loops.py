"""The generator of a blocked GEMM's task: the loop nest around the microkernel.

    NC  the scheduler: a task has at most NC columns of C, and some of its rows
      KC  pack a KC x NC block of B, which stays in the L2 cache
        MC  pack MC x KC of A (MC = MR unless A is column-major), or read it in place
          MR  these rows of A stay in the L1 cache
            NR  one micro-panel of B streams past them
              k   the microkernel: MR x NR accumulators in registers

A tile at the edge of C runs a lower or narrower microkernel, so one binary suits every M and N.

This is the nest of Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008), in the
terms of Van Zee and van de Geijn, "BLIS: A Framework for Rapidly Instantiating BLAS Functionality" (2015).
There A's block is the one in the L2 cache; here A and B change roles, because C is row-major.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from anymul.backends.base import ceil_div, power_of_two
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, first_of, loop, when
from anymul.backends.cpu.codegen.conversions import convert_operand
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.layouts import prefers_columns
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Pointer, Variable
from anymul.backends.cpu.codegen.microkernel import MicroTile
from anymul.backends.cpu.codegen.packing import MicroPanels, Packer
from anymul.backends.cpu.codegen.primitives import Primitive
from anymul.backends.cpu.codegen.tasks import COLUMNS, DEPTH, ROWS, Task
from anymul.backends.cpu.kernels.blocked import prefetching
from anymul.backends.cpu.runtime.scheduler import WORKSPACE_BYTES
from anymul.core.dtypes import DType, uint8

# A thread's workspace holds the packed blocks of B and A, and C's sums between blocks of K.
B_BLOCK_BYTES, A_BLOCK_BYTES = 2 << 20, 1 << 20
C_BLOCK_BYTES = WORKSPACE_BYTES - B_BLOCK_BYTES - A_BLOCK_BYTES
_BUSY_ACCUMULATORS = 8  # so many hide the latency of two multiply-add units
_BRIEF_STEPS = 8  # enough for a scaled sum, or a bias and a ReLU


class Variant(NamedTuple):
    """What the code is specialised to, beside the problem's `Signature`."""

    primitive: Primitive
    rows: int  # MR
    vectors: int  # NR, in vectors
    # None leaves it to `Constants`, where the operand looks the same in place and packed but for strides.
    pack_left: bool | None
    pack_right: bool | None


class Constants(NamedTuple):
    """What the task is given at run time."""

    kc: int  # k-steps in a block
    chain: int  # k-steps that are summed in registers before they are added to the total
    mc: int  # rows of A that are packed at a time
    pack_left: bool
    pack_right: bool
    triangle: bool  # tiles above the diagonal are skipped, so the longest tasks come first
    tiles_prefetch: bool  # each tile prefetches its part of C, and its share of the batch's next matrix
    steps_prefetch: bool  # the microkernel prefetches A's next rows
    fetches_b: bool  # and B's next block
    next_matrix_bytes: int  # each tile's share


def edge_rows(primitive: Primitive, rows: int, vectors: int) -> list[int]:
    """Return the heights of the lower microkernels, for M's remainder. Lower ones would gain nothing."""
    heights = sorted({ceil_div(rows, 3), ceil_div(2 * rows, 3)} - {rows})
    return [height for height in heights if height * primitive.parts * vectors >= _BUSY_ACCUMULATORS]


Sums = dict[tuple[int, int], Value]  # by the row and column in a tile at which each vector begins


class Origin(NamedTuple):
    """Where a tile and its block of K begin."""

    row: Value
    column: Value
    k: Value


class LoopNest:
    def __init__(self, task: Task, variant: Variant) -> None:
        self.task, self.variant, self.primitive = task, variant, variant.primitive
        self.lanes = self.primitive.lanes(ir.target.get())
        self.group, packed = self.primitive.group, self.primitive.packed
        self.nr = variant.vectors * self.lanes
        self.vector_starts = range(0, self.nr, self.lanes)
        self.m, self.n, self.k = map(task.extent, (ROWS, COLUMNS, DEPTH))
        self.given = SimpleNamespace(**{name: task.constants[i] for i, name in enumerate(Constants._fields)})
        self.kc, self.chain, self.mc = self.given.kc, self.given.chain, self.given.mc
        self.span = self.kc * self.group  # elements of K in a block
        self.next_matrix = prefetching.NextMatrix(task.b, self.given.next_matrix_bytes)
        # Where that takes little code, a tile goes from the registers to C, and else through `kept`.
        self.is_brief = task.c.row_major and task.epilogue_steps <= _BRIEF_STEPS
        self.next_block: prefetching.NextBlock | None = None
        self.row_of_tiles = self._row_of_tiles  # which a task that selects from C's rows replaces
        # Sees the first column and the sums of each tile that is one chain. Those are a row's first tiles.
        self.on_shallow_tile: Callable[[Value, Sums], None] | None = None
        self.panels = MicroPanels(self._region(0, packed), self.nr, self.kc + self._chain_at(self.kc))
        # The odd cache line keeps the rows out of each other's sets.
        self.left_rows = Matrix(self._region(B_BLOCK_BYTES, packed), self.kc + CACHE_LINE // packed.itemsize)
        self.kept_sums = self._region(B_BLOCK_BYTES + A_BLOCK_BYTES, task.dtype.accumulator)

    def _region(self, offset: int, dtype: DType) -> Pointer:
        return (self.task.workspace.view(uint8) + offset).view(dtype)

    def _chain_at(self, step: Index) -> Index:
        """Return which of a micro-panel's spare rows cancels A's offset in the chain that has this k-step."""
        return step // self.primitive.longest_chain if self.primitive.offset else 0

    def generate(self) -> None:
        task, rows, triangle = self.task, self.variant.rows, self.given.triangle.differs(0)
        diagonal = ir.select(triangle, task.start(COLUMNS) - task.start(ROWS), -self.n)
        first_row = ir.maximum(diagonal, 0)
        # With one block of K no sums are kept, so every tile can use the same few cache lines.
        tile_stride = ir.select(self.k > self.span, rows * self.nr, 0)
        a, b = task.tabulated(task.a, ROWS, None), task.tabulated(task.b, None, COLUMNS)
        task.c = task.tabulated(task.c, ROWS, COLUMNS)
        with when(self.m > first_row), loop(self.k, self.span) as k:  # KC
            task.leave_if_stopped()
            span = ir.minimum(self.k - k, self.span)
            # A gathered operand's tables cover the next block too, since that is prefetched.
            window = (
                task.start(DEPTH),
                k,
                ir.minimum(self.k - k, 2 * self.span),
            )
            task.a, task.b = a.T.tabulated(*window).T, b.tabulated(*window)
            steps = (span + (self.group - 1)) // self.group
            right = self._right(task.b.at(k), span, steps)
            following = ir.minimum(self.k - k - span, self.span) * self.given.fetches_b
            self._expect_right(task.b.at(k + span), following, span)
            offset = Variable(0)
            with loop(self.m, self.mc, start=first_row) as top:  # MC
                height = ir.minimum(self.m - top, self.mc)
                left = self._left(task.a.at(top, k), height, span)
                with loop(height, rows) as i:  # MR
                    row, a_rows = top + i, left(i)
                    end = ir.minimum(self.n, row + rows - diagonal)
                    with self.row_of_tiles(row, k + self.span >= self.k):
                        done = self._shallow_tiles(row, a_rows, right, end, steps)
                        with loop(end, self.nr, start=done) as column:  # NR
                            kept = Matrix(self.kept_sums + offset.value, self.nr)
                            offset.value += tile_stride
                            self._tile(Origin(row, column, k), a_rows, right(column), steps, kept)

    def _row_of_tiles(self, row: Value, last_block: Value) -> AbstractContextManager[None]:
        """Return the context in which MR rows of C are multiplied over a block of K."""
        return nullcontext()

    def _right(self, block: Matrix, span: Value, steps: Value) -> Callable[[Value], Matrix]:
        """Pack a block of B if need be, and return a function from a column to its micro-panel."""
        if self.variant.pack_right is False:
            return lambda column: block.at(0, column)
        packer = Packer(self.task, self.primitive, 1)
        if self.variant.pack_right is None:
            # A partial micro-panel is always packed, so that the microkernel needs no mask.
            first = ir.select(self.given.pack_right.differs(0), 0, self.n // self.nr * self.nr)
            with when(first < self.n):
                panels = MicroPanels(self.panels.holding(first).start, self.nr, self.kc)
                packer.to_panels(block.T.at(first), self.n - first, span, panels)
            return lambda column: _either(column < first, block.at(0, column), self.panels.holding(column))
        if prefers_columns(block):
            packer.transposing(block.T, self.n, span, self.panels, self.left_rows)
        else:
            packer.to_panels(block.T, self.n, span, self.panels)
        if self.primitive.offset:
            self._cancel_offset(steps)
        return self.panels.holding

    def _expect_right(self, block: Matrix, depth: Value, span: Value) -> None:
        """Have B's next block prefetched while this one, of that `span`, is multiplied."""
        if block.row_major or block.T.row_major:
            self.next_block = prefetching.NextBlock(block, depth, self.n)

    def _cancel_offset(self, steps: Value) -> None:
        """Put in each micro-panel's spare rows the negative of what A's offset adds to each chain."""
        primitive, chain = self.primitive, self.primitive.longest_chain
        offsets = ir.constant(primitive.offset, uint8, primitive.group).view(primitive.packed)
        with loop(self.n, self.nr) as column, loop(steps, chain) as begin:
            panel = self.panels.holding(column)
            sums = [Variable(ir.constant(0, primitive.packed, self.lanes)) for _ in self.vector_starts]
            with loop(ir.minimum(begin + chain, steps), start=begin) as step:
                for total, b in zip(sums, self._vectors(panel.at(step)), strict=True):
                    total.value = primitive.multiply_add(total.value, offsets.broadcast(self.lanes), b, 0)
            for lane, total in zip(self.vector_starts, sums, strict=True):
                negative = -total.value.view(primitive.narrow_sums or primitive.packed)
                panel.at(self.kc + self._chain_at(begin), lane).start.store(negative)

    def _left(self, block: Matrix, height: Value, span: Value) -> Callable[[Value], list[Matrix]]:
        """Pack a block of A if need be, and return a function from a row to the MR rows that start there."""
        rows, packer = self.variant.rows, Packer(self.task, self.primitive, 0)
        panels, is_packed = MicroPanels(self.left_rows.start, rows, self.kc), self.given.pack_left.differs(0)

        def rows_from(first: Matrix, i: Value) -> list[Matrix]:
            """Return a tile's MR rows. One that overhangs the block repeats the last row."""
            return [first.at(ir.minimum(index, height - 1 - i)) for index in range(rows)]

        if self.variant.pack_left is None:
            with when(is_packed):
                packer.to_panels(block, height, span, panels)
            return lambda i: rows_from(_either(is_packed, panels.holding(i).T, block.at(i)), i)
        if self.variant.pack_left and prefers_columns(block):
            packer.to_panels(block, height, span, panels)
            return lambda i: [panels.holding(i).T.at(index) for index in range(rows)]
        if self.variant.pack_left:
            packer.to_rows(block, height, span, self.left_rows, height)
            block = self.left_rows
        return lambda i: rows_from(block.at(i), i)

    def _vectors(self, row: Matrix) -> list[Value]:
        return [row.at(0, start).read(self.lanes) for start in self.vector_starts]

    def _shallow_tiles(
        self, row: Value, a_rows: list[Matrix], right: Callable[[Value], Matrix], end: Value, steps: Value
    ) -> Index:
        """Multiply a row's whole tiles if K is one short chain, and return the column where they end.

        A tile's overhead then counts, so these skip all the branches of `_tile`.
        """
        if not self.is_brief:
            return 0
        is_whole = (self.k <= self.span) & self.given.steps_prefetch.equals(0)
        whole = ir.select(is_whole & (row + self.variant.rows <= self.m), end // self.nr * self.nr, 0)
        done, size = ir.select(steps <= self.chain, whole, 0), (self.variant.rows, self.variant.vectors)

        def chain(panel: Matrix, begin: Index, length: Value) -> Sums:
            tile, a_chain = self._new_tile(panel, begin), [a_row.at(0, begin) for a_row in a_rows]
            self._microkernel(tile, a_chain, panel.at(begin), length, None, *size)
            return self._sums(tile)

        with loop(done, self.nr) as column:
            self._prefetch_for_tile(row, column, ir.constant(1, ir.MASK))
            for (i, lane), total in (sums := chain(right(column), 0, steps)).items():
                self.task.store(total, self.lanes, row + i, column + lane)
            if self.on_shallow_tile:
                self.on_shallow_tile(column, sums)
        if not self.primitive.narrow_sums:
            return done
        kept = Matrix(self.kept_sums, self.nr)
        with loop(whole, self.nr, start=done) as column:  # narrow sums have only short chains, however deep K
            self._prefetch_for_tile(row, column, ir.constant(1, ir.MASK))
            panel = right(column)
            with loop(steps, self.chain) as begin:
                sums_of_chain = chain(panel, begin, ir.minimum(steps - begin, self.chain))
                for position, total in self._with_kept(sums_of_chain, kept, begin > 0).items():
                    kept.at(*position).start.store(total)
            for i, lane in itertools.product(range(self.variant.rows), self.vector_starts):
                self.task.store(kept.at(i, lane).read(self.lanes), self.lanes, row + i, column + lane)
        return whole

    def _prefetch_for_tile(self, row: Value, column: Value, last_block: Value) -> None:
        with when(self.given.tiles_prefetch.differs(0)):
            with when(last_block):
                prefetching.fetch_results(
                    self.task, row, column + self.task.c.lookahead, self.variant.rows, self.nr
                )
            self.next_matrix.fetch_share()

    def _tile(self, origin: Origin, a_rows: list[Matrix], panel: Matrix, steps: Value, kept: Matrix) -> None:
        """Multiply one MR x NR tile over a block of K, and store it or keep its sums for the next block."""
        task, variant, (row, column, k) = self.task, self.variant, origin
        count = ir.minimum(self.n - column, self.nr)
        last_block = k + self.span >= self.k
        brief, masked = self.is_brief, ir.target.get().masks_stores
        direct = last_block & (row + variant.rows <= self.m) & (count.equals(self.nr) | masked) & brief
        self._prefetch_for_tile(row, column, last_block)

        def put(sums: Sums, finished: Value) -> None:
            with either(finished) as (finishing, keeping):
                with finishing:
                    for (i, lane), total in sums.items() if brief else ():
                        task.store(total, count - lane if masked else self.lanes, row + i, column + lane)
                with keeping:
                    for position, total in sums.items():
                        kept.at(*position).start.store(total)

        with loop(steps, self.chain) as begin:
            start, length = k + begin * self.group, ir.minimum(steps - begin, self.chain)
            a_chain = [a_row.at(0, begin) for a_row in a_rows]
            tile = self._new_tile(panel, begin)
            sums = self._multiply(tile, Origin(row, column, start), a_chain, panel.at(begin), length)
            put(self._with_kept(sums, kept, start > 0), direct & (begin + length >= steps))
        with when(last_block & ~direct):
            self._store_kept(origin, kept, count)

    def _with_kept(self, chain: Sums, kept: Matrix, any_kept: Value) -> Sums:
        """Return a chain's sums plus those kept from earlier chains, if there are any."""
        totals = {position: Variable(value) for position, value in chain.items()}
        with when(any_kept):
            for position, total in totals.items():
                total.value = self.task.add(total.value, kept.at(*position).read(self.lanes))
        return {position: total.value for position, total in totals.items()}

    def _store_kept(self, origin: Origin, kept: Matrix, count: Value) -> None:
        """Store a tile from `kept`, in a loop that takes any edge, stride and epilogue."""
        task, rows, (row, column, _) = self.task, self.variant.rows, origin
        height = ir.minimum(self.m - row, rows)
        if prefers_columns(task.c) and rows >= 4:
            with loop(count) as lane:
                task.T.store(kept.T.at(lane).read(power_of_two(rows), rows), height, column + lane, row)
            return
        # A long epilogue is one chain of dependent instructions, so two vectors go through it side by side.
        is_paired = (
            not self.is_brief
            and self.variant.vectors % 2 == 0
            and type(task.c) is Matrix
            and task.c.row_major
        )
        lanes = self.lanes * (1 + is_paired)
        with loop(height) as i, loop(count, lanes) as lane:
            task.store(kept.at(i, lane).read(lanes), count - lane, row + i, column + lane)

    def _multiply(
        self, tile: MicroTile, origin: Origin, a_rows: list[Matrix], panel: Matrix, steps: Value
    ) -> Sums:
        """Run the smallest microkernel that covers the tile for `steps` k-steps, and return its sums."""
        rows, vectors = self.variant.rows, self.variant.vectors
        height, width = self.m - origin.row, self.n - origin.column

        def run_smallest(prefetch: Callable[[Value], None] | None) -> None:
            run = partial(self._microkernel, tile, a_rows, panel, steps, width, prefetch=prefetch)
            narrower = [(width <= x * self.lanes, partial(run, rows, x)) for x in range(1, vectors)]
            lower = [
                (height <= x, partial(run, x, vectors)) for x in edge_rows(self.primitive, rows, vectors)
            ]
            first_of([*narrower, *lower], partial(run, rows, vectors))

        with either(self.given.steps_prefetch.differs(0)) as (fetching, cached):
            with fetching:
                run_smallest(self._step_fetcher(origin, a_rows[0].start, steps))
            with cached:
                run_smallest(None)
        return self._sums(tile)

    def _new_tile(self, panel: Matrix, step: Index) -> MicroTile:
        start = self._vectors(panel.at(self.kc + self._chain_at(step))) if self.primitive.offset else ()
        return MicroTile(self.primitive, self.variant.rows, self.variant.vectors, self.lanes, start)

    def _microkernel(
        self,
        tile: MicroTile,
        a_rows: list[Matrix],
        panel: Matrix,
        steps: Value,
        width: Value | None,
        rows: int,
        vectors: int,
        prefetch: Callable[[Value], None] | None = None,
    ) -> None:
        """Add `steps` k-steps to a tile's first rows and vectors. `width` is the rest of N, if needed."""
        starts, in_place = self.vector_starts[:vectors], self.variant.pack_right is False
        counts = [width - lane if in_place and width is not None else None for lane in starts]
        readers = [panel.reader(self.lanes, count) for count in counts]
        with loop(steps) as step:
            right = [read(panel.at(step, lane)) for lane, read in zip(starts, readers, strict=True)]
            if in_place:
                right = [convert_operand(vector, self.task.dtype, self.primitive.packed) for vector in right]
            if panel.lookahead:
                panel.at(step, panel.lookahead).start.prefetch()
            if prefetch:
                prefetch(step)
            tile.step(lambda row, part: a_rows[row].at(0, step).part(part), right, rows)

    def _sums(self, tile: MicroTile) -> Sums:
        return {
            (i, lane): value.cast(self.task.dtype.accumulator)
            for i, values in enumerate(tile.sums())
            for lane, value in zip(self.vector_starts, values, strict=True)
        }

    def _step_fetcher(self, origin: Origin, at_hand: Pointer, steps: Value) -> Callable[[Value], None]:
        next_rows, panel = self.task.a.at(origin.row + self.mc, origin.k), origin.column // self.nr
        return prefetching.step_fetcher(next_rows, self.next_block, panel, steps, self.group, at_hand)


def _either(condition: Value, yes: Matrix, no: Matrix) -> Matrix:
    """Return one of two matrices of one type. A stride that they share stays a constant."""
    start = Pointer.at(ir.select(condition, yes.start.address, no.start.address), yes.dtype)
    pairs = (yes.row_stride, no.row_stride), (yes.column_stride, no.column_stride)
    strides = [x if isinstance(x, int) and x == y else ir.select(condition, x, y) for x, y in pairs]
    return Matrix(start, strides[0], strides[1])
