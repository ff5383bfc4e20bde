"""Batch-invariant GEMV and skinny GEMM, where the larger operand runs along K.

The sums must be taken in the blocked kernel's order, one k after another, so each lane holds another column
of B and squares of B are transposed in registers. A sum waits for its last product, so a few chains of K
run side by side.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import ceil_div, require, round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import loop, when
from anymul.backends.cpu.codegen.conversions import convert_operand
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.layouts import StaticView
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Variable
from anymul.backends.cpu.codegen.microkernel import MicroTile
from anymul.backends.cpu.codegen.packing import Packer, transpose
from anymul.backends.cpu.codegen.primitives import Primitive, native
from anymul.backends.cpu.codegen.quantized.matrix import QuantizedMatrix, decoding_cycles
from anymul.backends.cpu.codegen.tasks import Signature, Task, define_task
from anymul.backends.cpu.kernels import invariance
from anymul.backends.cpu.kernels.base import (
    COLUMNS,
    DEPTH,
    ROWS,
    TASK_CYCLES,
    CpuConfig,
    CpuKernel,
    grid,
    rough_cycles,
    slice_length,
)
from anymul.backends.cpu.kernels.invariance import CHAIN
from anymul.backends.cpu.machine import memory_cycles, overlapped
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, useful_threads
from anymul.backends.decomposition import oriented
from anymul.core.dtypes import bfloat16, float32, float64, uint32
from anymul.core.problem import Feature, Problem
from anymul.core.symbolic import deferred, minimum

_MOST_ROWS = 32
# Of K, in the workspace. The reduction of split-K adds as few slices as that in one float64 chain.
_ROW_BYTES = 1 << 17
_HEIGHTS = (1, 2, 3, 4, 6, 8)
_SUMS = 8  # so many hide the latency of two multiply-add units
_SPAN_BYTES = 512  # of a column in the chains that run together; memory gives more than that out of order
_STAGGER_BYTES = 3 * CACHE_LINE  # columns whole pages apart would queue for one bank of memory
_TASKS_PER_THREAD = 2
_TRANSPOSED, _ROW, _BUFFERED = 1.5, 0.5, 1  # cycles, for a vector of B


@dataclass(frozen=True)
class OrderedConfig(CpuConfig):
    rows: int  # of the tile in registers
    slice: int  # what `split` is to other kernels. A task takes every slice, so as to read whole columns


class _Variant(NamedTuple):
    primitive: Primitive
    rows: int


class Ordered(CpuKernel[OrderedConfig]):
    name = "ordered"
    features = Feature.EPILOGUE | Feature.BATCH_INVARIANCE | Feature.QUANTIZED
    runtime_fields = ("rows", "slice")

    def defaults(self, problem: Problem) -> Iterator[OrderedConfig]:
        require(problem.batch_invariant, "it is only for batch_invariant=True")
        invariance.require_chains(self.isa, problem)
        transposed = problem.m > problem.n and Feature.QUANTIZED not in problem.features
        problem, deepest = oriented(problem, transposed), _ROW_BYTES // problem.dtype.accumulator.itemsize
        require(problem.m <= _MOST_ROWS, f"M or N must be at most {_MOST_ROWS}")
        require(problem.k <= deepest, f"K must be at most {deepest}")
        require(problem.b.column_major, "the larger operand must run along K")
        evened = ceil_div(problem.m, ceil_div(problem.m, _HEIGHTS[-1]))
        rows = next(height for height in _HEIGHTS if height >= evened)
        yield OrderedConfig(rows, invariance.split(problem), transposed=transposed)

    def cost(self, problem: Problem, config: OrderedConfig) -> tuple[float, int]:
        step = ceil_div(problem.m, config.rows) * (_TRANSPOSED + _ROW * config.rows)
        step += decoding_cycles(problem) + _BUFFERED * (Feature.QUANTIZED in problem.features)
        panels = problem.count * ceil_div(problem.n, native(self.isa, problem.dtype).lanes(self.isa))
        computing = panels * problem.k * step + problem.count * TASK_CYCLES
        return overlapped(computing, memory_cycles(problem.nbytes, problem.nbytes)), panels

    def attempts(self, problem: Problem, config: OrderedConfig) -> Sequence[Job]:
        primitive = native(self.isa, problem.dtype)
        lanes = primitive.lanes(self.isa)
        cycles = rough_cycles(problem, primitive, (problem.m + 2) * ceil_div(problem.n, lanes) * problem.k)
        team = deferred(useful_threads)(cycles)  # each task packs A for itself
        pieces = ceil_div(team * minimum(team, _TASKS_PER_THREAD), problem.count)
        axes = grid(problem, config, problem.m, round_up(ceil_div(problem.n, pieces), lanes))
        views = StaticView.of(problem.a), StaticView.of(problem.b.T).T, *map(StaticView.of, problem.views[2:])
        arguments = Signature(problem.dtype, views, problem.epilogue), _Variant(primitive, config.rows)
        code, length = (
            Code(self.isa, _generate, arguments),
            slice_length(problem, CpuConfig(split=config.slice)),
        )
        return [Job(code, problem.views, axes, cycles, problem.epilogue, (length,))]


def _generate(module: Module, name: str, signature: Signature, variant: _Variant) -> None:
    primitive, rows = variant
    lanes, packed = primitive.lanes(ir.target.get()), primitive.packed
    with define_task(module, name, signature) as task:
        m, n, k = map(task.extent, (ROWS, COLUMNS, DEPTH))
        # The odd cache line keeps the rows out of each other's sets.
        decoded = Matrix(task.workspace.view(packed), (_ROW_BYTES + CACHE_LINE) // packed.itemsize)
        left, length = decoded.at(lanes), task.constants[0]
        Packer(task, primitive, 0).to_rows(task.a, m, k, left, (m + (rows - 1)) // rows * rows)
        with loop(n, lanes) as column:
            task.leave_if_stopped()
            right, width = task.b.T.at(column), ir.minimum(n - column, lanes)
            if is_decoded := isinstance(right, QuantizedMatrix):
                Packer(task, primitive, 1).to_rows(right, width, k, decoded, width)
            # A vector that overhangs repeats the last column.
            columns = [(decoded if is_decoded else right).at(ir.minimum(i, width - 1)) for i in range(lanes)]
            with loop(m, rows) as top:
                # Minus zero is the one number whose addition changes no bit. Split-K starts from plus zero.
                zero = ir.select(length < k, ir.constant(0.0, float64), -0.0).broadcast(lanes)
                totals = [Variable(zero) for _ in range(rows)]
                with loop(k, length) as start:
                    part = _Slice(task, variant, left.at(top), columns, prefetches=not is_decoded)
                    for total, sums in zip(
                        totals, part.sums(start, ir.minimum(start + length, k)), strict=True
                    ):
                        total.value += sums.cast(float64)
                for index, total in enumerate(totals):
                    with when(top + index < m):
                        task.store(total.value.cast(packed), width, top + index, column)


class _Slice:
    """The products of a tile's rows of A with one vector's columns of B, over one slice of K."""

    def __init__(
        self, task: Task, variant: _Variant, left: Matrix, columns: list[Matrix], prefetches: bool
    ) -> None:
        self.task, self.variant, self.left, self.columns = task, variant, left, columns
        packed, self.stored = variant.primitive.packed, columns[0].dtype
        self.lanes, self.prefetched = len(columns), columns * prefetches
        # Pairs of bfloat16 are transposed as words, and widened afterwards.
        self.pairs = self.stored is bfloat16 and task.dtype.holds(bfloat16) and packed is float32
        # AVX2 inserts half a vector as it loads, which spares the shuffles between halves.
        is_halved = ir.target.get().vector_bytes == 32 and (self.pairs or self.stored is packed)
        self.depth = self.lanes // (1 + is_halved) * (1 + self.pairs)  # of K in a square
        self.totals = [Variable(ir.constant(-0.0, packed, self.lanes)) for _ in range(variant.rows)]

    def sums(self, start: Value, stop: Value) -> list[Value]:
        chains = max(1, min(_SPAN_BYTES // CHAIN // max(2, self.stored.itemsize), _SUMS // self.variant.rows))
        for count in dict.fromkeys((chains, 1)):
            whole = stop - (stop - start) % (count * CHAIN)
            with loop(whole, count * CHAIN, start=start) as begin:
                self._chains(begin, count, None)
            start = whole
        with when(start < stop):
            self._chains(start, 1, stop - start)
        return [total.value for total in self.totals]

    def _chains(self, begin: Value, count: int, length: Value | None) -> None:
        """Add `count` whole chains to the totals, or one of this `length`."""
        tiles = [MicroTile(self.variant.primitive, self.variant.rows, 1, self.lanes) for _ in range(count)]
        with loop(CHAIN if length is None else length, self.depth) as offset:
            for index, column in enumerate(self.prefetched if length is None else (), 1):
                place = begin + offset * count - index * _STAGGER_BYTES // self.stored.itemsize
                column.at(self.lanes, place).prefetch(self.depth * count, level=2)
            for index, tile in enumerate(tiles):
                first, rest = begin + offset + index * CHAIN, None if length is None else length - offset
                for step, vector in enumerate(self._square(first, rest)):
                    with nullcontext() if rest is None else when(rest > step):
                        tile.step(self.left.at(0, first).at(0, step).part_of_row, [vector])
        for tile in tiles:
            for total, (sums,) in zip(self.totals, tile.sums(), strict=True):
                total.value += sums

    def _square(self, first: Value, count: Index | None) -> Iterator[Value]:
        """Yield B's vector for each k of a square."""
        pieces = [column.at(0, first).read(self.depth, count) for column in self.columns]
        if not self.pairs:
            convert = partial(convert_operand, dtype=self.task.dtype, wanted=self.variant.primitive.packed)
            yield from transpose([*map(convert, pieces)])
            return
        for words in transpose([piece.view(float32) for piece in pieces]):
            yield (words.view(uint32) << 16).view(float32)
            yield (words.view(uint32) & 0xFFFF0000).view(float32)
