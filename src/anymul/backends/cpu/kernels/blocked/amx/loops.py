"""The blocked GEMM's packing and microkernel on AMX, within the loop nest of `blocked.loops`.

A tile of C is 32 x 32, in four registers. Two more hold 16 k-steps of A, and two those of B:

              6   7     A micro-panel of either operand is 32 words wide, so each 16 of its rows are two
           4  0   1     registers side by side. In B a row is a k-step, as in any micro-panel. In A each
           5  2   3     such square is transposed. The slices of a wide integer follow each other along K.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.amx import instructions
from anymul.backends.cpu.codegen.amx.instructions import SIDE
from anymul.backends.cpu.codegen.amx.primitives import AmxPrimitive
from anymul.backends.cpu.codegen.control import each, first_of, loop, when
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.layouts import prefers_columns
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Pointer, aligned_stack
from anymul.backends.cpu.codegen.microkernel import MicroTile
from anymul.backends.cpu.codegen.packing import MicroPanels, Packer, transpose
from anymul.backends.cpu.codegen.tasks import Task
from anymul.backends.cpu.kernels.blocked.loops import LoopNest, Origin, Variant
from anymul.backends.cpu.kernels.blocked.prefetching import PacedFetch
from anymul.core.dtypes import DType, uint8

WIDTH = 2 * SIDE  # MR and NR
_A, _B = 4, 6  # the first register of each operand
_B_PACE = 2  # lines in a round, so that B's next block does not crowd the cache for long


class AmxLoopNest(LoopNest):
    def __init__(self, task: Task, variant: Variant) -> None:
        super().__init__(task, variant)
        self.amx, self.is_brief = cast(AmxPrimitive, variant.primitive), False
        self.blocks = [
            MicroPanels(start, WIDTH, self.kc * slices)
            for start, slices in zip((self.left_rows.start, self.panels.start), self.amx.slices, strict=True)
        ]
        self.chain_sums = _aligned_tile(self.primitive.accumulator)
        self.next_a, self.next_b, self.next_c, self.next_sums = self.fetches = [
            PacedFetch() for _ in range(4)
        ]

    def generate(self) -> None:
        restore = instructions.configure()
        with self.task.finishing_with(restore):
            super().generate()

    def _right(self, block: Matrix, span: Value, steps: Value) -> Callable[[Value], Matrix]:
        self._pack(1, block.T, self.n, span, along_k=prefers_columns(block))
        return self.blocks[1].holding

    def _expect_right(self, block: Matrix, depth: Value, span: Value) -> None:
        self.next_b.aim(block, depth, self.n, self._rounds(self.m, self.n, span), _B_PACE)

    def _left(self, block: Matrix, height: Value, span: Value) -> Callable[[Value], list[Matrix]]:
        self._pack(0, block, height, span, along_k=not prefers_columns(block))
        with when(self.given.steps_prefetch.differs(0)):
            self.next_a.aim(block.at(height), self.mc, span, self._rounds(height, self.n, span))
        return lambda i: [self.blocks[0].holding(i)]

    def _rounds(self, rows: Index, columns: Index, span: Value) -> Value:
        """Return how often the microkernel's loop goes round for so much of C and of K."""
        sizes = (rows, WIDTH), (columns, WIDTH), (span, SIDE * self.group)
        down, across, deep = ((ir.lift(size) + (step - 1)) // step for size, step in sizes)
        return down * across * deep * self.amx.products

    def _pack(self, side: int, source: Matrix, extent: Value, span: Value, along_k: bool) -> None:
        """Pack A, or B transposed, reading it `along_k` or across. K is padded to whole registers."""
        block, steps = self.blocks[side], (span + (self.group - 1)) // self.group

        def squares(first: Value, index: Index) -> Matrix:
            return block.holding(first & -WIDTH).at(self.kc * index, first & SIDE)

        def transpose_squares(column: Matrix) -> None:
            with loop(steps, SIDE) as step:
                _transpose(column.at(step), column.at(step))

        slices = self.amx.slices[side]
        if along_k:
            with loop(extent, SIDE) as first:
                for index in each(slices if slices == 1 else ir.lift(slices)):
                    rows, column = ir.minimum(extent - first, SIDE), squares(first, index)
                    target = replace(column, column_stride=WIDTH)  # whose steps are multiples of SIDE
                    Packer(self.task, self.amx, side, index).to_rows(
                        source.at(first), rows, span, target, rows
                    )
                    if side:
                        transpose_squares(column)
            return
        for index in each(slices if slices == 1 else ir.lift(slices)):
            panels = replace(block, start=block.start + self.kc * index * WIDTH)
            Packer(self.task, self.amx, side, index).to_panels(source, extent, span, panels)
            with loop(extent, SIDE) as first:
                column = squares(first, index)
                with loop((steps + (SIDE - 1)) & -SIDE, start=steps) as step:
                    column.at(step).start.store(ir.constant(0, column.dtype, SIDE))
                if not side:
                    transpose_squares(column)

    def _tile(self, origin: Origin, a_rows: list[Matrix], panel: Matrix, steps: Value, kept: Matrix) -> None:
        (row, column, k), (a,), places = origin, a_rows, self.amx.places
        height, count = ir.minimum(self.m - row, WIDTH), ir.minimum(self.n - column, WIDTH)
        last_block = k + self.span >= self.k
        self._aim_at_sums(origin, kept, last_block, steps)
        with loop(steps, self.chain) as begin:
            length = ir.minimum(steps - begin, self.chain)
            for place in each(places if places == 1 else ir.lift(places)):
                self._place(place, a.at(begin), panel.at(begin), length, height, count)
                self._keep(place, kept, height, is_first=(k + begin + place).equals(0))
        with when(last_block):
            self._store_kept(origin, kept, count)

    def _aim_at_sums(self, origin: Origin, kept: Matrix, last_block: Value, steps: Value) -> None:
        rounds = self._rounds(1, 1, steps * self.group)
        with when(self.k > self.span):
            self.next_sums.aim(kept.at(WIDTH), 1, WIDTH * WIDTH, rounds)
        with when(last_block & self.given.tiles_prefetch.differs(0)):
            self.next_c.aim(self.task.c.at(origin.row, origin.column + WIDTH), WIDTH, WIDTH, rounds)

    def _place(self, place: Index, a: Matrix, b: Matrix, steps: Value, height: Value, count: Value) -> None:
        """Sum in the registers the products of the slices that have this place in the result."""
        for register in range(4):
            instructions.zero(register)
        (left, right), tops = self.amx.slices, self.amx.top_types
        if self.amx.places == 1:
            return self._smallest(a, b, steps, height, count, tops)
        with loop(ir.minimum(place + 1, left), start=ir.maximum(place - (right - 1), 0)) as i:
            j = place - i
            run = partial(self._smallest, a.at(i * self.kc), b.at(j * self.kc), steps, height, count)
            is_top = i.equals(left - 1), j.equals(right - 1)
            signed = [
                (is_top[0] & is_top[1], tops),
                (is_top[0], (tops[0], uint8)),
                (is_top[1], (uint8, tops[1])),
            ]
            cases = [(test, partial(run, types)) for test, types in signed if tops != (uint8, uint8)]
            first_of(cases, partial(run, (uint8, uint8)))

    def _smallest(
        self, a: Matrix, b: Matrix, steps: Value, height: Value, count: Value, types: tuple[DType, DType]
    ) -> None:
        """Run the microkernel with the fewest registers that cover the tile."""
        run = partial(self._registers_loop, a, b, steps, types)
        is_low, is_narrow = height <= SIDE, count <= SIDE
        edges = [(is_low & is_narrow, 1, 1), (is_low, 1, 2), (is_narrow, 2, 1)]
        first_of([(test, partial(run, *shape)) for test, *shape in edges], partial(run, 2, 2))

    def _registers_loop(
        self, a: Matrix, b: Matrix, steps: Value, types: tuple[DType, DType], down: int, across: int
    ) -> None:
        with loop(steps, SIDE) as step:
            for i, j in itertools.product(range(down), range(across)):
                if j == 0:
                    instructions.load(_A + i, a.at(step, i * SIDE))
                if i == 0:
                    instructions.load(_B + j, b.at(step, j * SIDE), streaming=True)
                instructions.multiply_add(2 * i + j, _A + i, _B + j, types)
            for fetch in self.fetches:
                fetch.advance()

    def _keep(self, place: Index, kept: Matrix, height: Value, is_first: Value) -> None:
        """Promote the registers' sums into `kept`, which the first chain overwrites."""
        is_wide = kept.dtype.itemsize > self.chain_sums.dtype.itemsize
        direct = is_first & (not is_wide)
        target = Pointer.at(
            ir.select(direct, kept.start.address, self.chain_sums.start.address), self.primitive.accumulator
        )
        for register in range(4):
            instructions.store(register, Matrix(target, WIDTH).at(register // 2 * SIDE, register % 2 * SIDE))
        with when(~direct), loop(height) as i:
            sums = self.chain_sums.at(i).read(WIDTH).cast(kept.dtype)
            if isinstance(place, Value):
                sums <<= (8 * place).cast(kept.dtype).broadcast(WIDTH)
            earlier = kept.at(i).read(WIDTH)
            kept.at(i).start.store(sums + (ir.select(is_first, 0, earlier) if is_wide else earlier))

    def _store_kept(self, origin: Origin, kept: Matrix, count: Value) -> None:
        if not prefers_columns(self.task.c):
            return super()._store_kept(origin, kept, count)
        square, (row, column, _) = _aligned_tile(kept.dtype), origin
        with loop(ir.minimum(self.m - row, WIDTH), SIDE) as i, loop(count, SIDE) as j:
            _transpose(kept.at(i, j), square)
            with loop(ir.minimum(count - j, SIDE)) as lane:
                self.task.T.store(square.at(lane).read(SIDE), self.m - row - i, column + j + lane, row + i)


def _aligned_tile(dtype: DType) -> Matrix:
    """Return stack memory for a tile of C, whose rows start on cache lines."""
    return Matrix(aligned_stack(dtype, WIDTH * WIDTH), WIDTH)


def _transpose(source: Matrix, target: Matrix) -> None:
    """Transpose a register's worth of elements. The two may be the same."""
    for row, vector in enumerate(transpose([source.at(row).read(SIDE) for row in range(SIDE)])):
        target.at(row).start.store(vector)


class InAmxOrderNest(LoopNest):
    """Float32 sums in TDPBF16PS's order: of each 32 products, the even and the odd are first summed apart."""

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
        with loop(steps, 2 * SIDE) as first:
            even, odd = halves = self._new_tile(panel, first), self._new_tile(panel, first)
            for parity, half in enumerate(halves):
                a_half = [replace(a.at(0, first + parity), column_stride=2 * a.column_stride) for a in a_rows]
                b_half = replace(panel.at(first + parity), row_stride=2 * panel.row_stride)
                length = ir.minimum((steps - first + (1 - parity)) >> 1, SIDE)
                super()._microkernel(half, a_half, b_half, length, width, rows, vectors)
            odd.add(even)
            tile.add(odd)
