"""Batch-invariant GEMV and skinny GEMM, and short groups, where the larger operand runs along K.

The sums must be taken in the blocked kernel's order, one k after another, so each lane holds another column
of B and squares of B are transposed in registers. A sum waits for its last product, so a few chains of K
run side by side. Each lane walks through columns of its own, which the hardware prefetches as one stream:

    columns of a block  | lane 0: 0, 1, 2, ... | lane 1: share, share + 1, ... | ... | lane 7 |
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
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Variable
from anymul.backends.cpu.codegen.microkernel import MicroTile
from anymul.backends.cpu.codegen.packing import Packer, transpose
from anymul.backends.cpu.codegen.primitives import Primitive, native
from anymul.backends.cpu.codegen.quantized.matrix import QuantizedMatrix, decoding_cycles
from anymul.backends.cpu.codegen.tasks import COLUMNS, DEPTH, ROWS, Signature, Task, define_task
from anymul.backends.cpu.kernels import invariance
from anymul.backends.cpu.kernels.base import (
    TASK_CYCLES,
    CpuConfig,
    CpuKernel,
    grid,
    rough_cycles,
    slice_length,
)
from anymul.backends.cpu.kernels.blocked import groups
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
_BLOCK = 1024  # columns whose sums wait in the workspace, to be stored as vectors
_TASKS_PER_THREAD = 2
_SHARED_GROUPS = 64  # in a task, so that its share of the rows is also its share of the weights
_TRANSPOSED, _ROW, _BUFFERED = 1.9, 0.63, 1  # cycles, for a vector of B


@dataclass(frozen=True)
class OrderedConfig(CpuConfig):
    rows: int  # of the tile in registers
    slice: int  # what `split` is to other kernels. A task takes every slice, so as to read whole columns


class _Variant(NamedTuple):
    primitive: Primitive
    rows: int


class Ordered(CpuKernel[OrderedConfig]):
    name = "ordered"
    features = Feature.EPILOGUE | Feature.BATCH_INVARIANCE | Feature.QUANTIZED | Feature.GROUPS
    runtime_fields = ("rows", "slice")

    def defaults(self, problem: Problem) -> Iterator[OrderedConfig]:
        require(problem.batch_invariant or problem.ragged, "it is only for groups and batch_invariant=True")
        invariance.require_chains(self.isa, problem)
        transposed = problem.m > problem.n and not problem.features & (Feature.QUANTIZED | Feature.GROUPS)
        split = invariance.split(problem)
        if problem.ragged:
            require(problem.ragged == "m", "the offsets must cut M")
            is_other = problem.batch_invariant and groups.chain(problem) != CHAIN
            require(not is_other, "invariant groups with so long a K are summed in longer chains")
            problem, split = groups.typical(problem), 0 if groups.chain(problem) == CHAIN else split
        problem, deepest = oriented(problem, transposed), _ROW_BYTES // problem.dtype.accumulator.itemsize
        require(problem.m <= _MOST_ROWS, f"M or N must be at most {_MOST_ROWS}")
        require(problem.k <= deepest, f"K must be at most {deepest}")
        require(problem.b.column_major, "the larger operand must run along K")
        evened = ceil_div(problem.m, ceil_div(problem.m, _HEIGHTS[-1]))
        rows = next(height for height in _HEIGHTS if height >= evened)
        yield OrderedConfig(rows, split, transposed=transposed)

    def cost(self, problem: Problem, config: OrderedConfig) -> tuple[float, int]:
        problem = groups.typical(problem) if problem.ragged else problem
        step = ceil_div(problem.m, config.rows) * (_TRANSPOSED + _ROW * config.rows)
        step += decoding_cycles(problem) + _BUFFERED * (Feature.QUANTIZED in problem.features)
        panels = problem.count * ceil_div(problem.n, native(self.isa, problem.dtype).lanes(self.isa))
        computing = panels * problem.k * step + problem.count * TASK_CYCLES
        return overlapped(computing, memory_cycles(problem.nbytes, problem.nbytes)), panels

    def attempts(self, problem: Problem, config: OrderedConfig) -> Sequence[Job]:
        primitive = native(self.isa, problem.dtype)
        lanes = primitive.lanes(self.isa)
        typical = groups.typical(problem) if problem.ragged else problem
        cycles = rough_cycles(typical, primitive, (typical.m + 2) * ceil_div(problem.n, lanes) * problem.k)
        team = deferred(useful_threads)(cycles)  # each task packs A for itself
        tasks = team * minimum(team, _TASKS_PER_THREAD)
        # Few groups are cut along N, and many along M.
        down = minimum(tasks, ceil_div(typical.count, _SHARED_GROUPS)) if problem.ragged else problem.count
        width = round_up(ceil_div(problem.n, ceil_div(tasks, down)), lanes)
        if problem.ragged:
            axes = grid(problem, config, ceil_div(problem.m, down), width, problem.count)
        else:
            axes = grid(problem, config, problem.m, width)
        variant = _Variant(primitive, config.rows)
        arguments = Signature.along_k(problem), variant, bool(problem.ragged)
        code, length = (
            Code(self.isa, _generate, arguments),
            slice_length(problem, CpuConfig(split=config.slice)),
        )
        return [Job(code, problem.views, axes, cycles, problem.epilogue, (length,))]


def _generate(module: Module, name: str, signature: Signature, variant: _Variant, has_groups: bool) -> None:
    with define_task(module, name, signature) as task:
        if has_groups:
            groups.each_run(task, _MOST_ROWS, partial(_multiply, variant=variant))
        else:
            _multiply(task, variant)


def _multiply(task: Task, variant: _Variant) -> None:
    primitive, rows = variant
    lanes, packed = primitive.lanes(ir.target.get()), primitive.packed
    m, n, k = map(task.extent, (ROWS, COLUMNS, DEPTH))
    # The odd cache line keeps the rows out of each other's sets.
    decoded = Matrix(task.workspace.view(packed), (_ROW_BYTES + CACHE_LINE) // packed.itemsize)
    left, length = decoded.at(lanes), task.constants[0]
    sums = Matrix(left.at(_MOST_ROWS + rows).start, _BLOCK + lanes)
    Packer(task, primitive, 0).to_rows(task.a, m, k, left, (m + (rows - 1)) // rows * rows)
    block = lanes if isinstance(task.b, QuantizedMatrix) else _BLOCK
    with loop(n, block) as first:
        right, width = task.b.T.at(first), ir.minimum(n - first, block)
        if isinstance(right, QuantizedMatrix):
            Packer(task, primitive, 1).to_rows(right, width, k, decoded, width)
            right = decoded
        share = (width + (lanes - 1)) // lanes
        with loop(share) as step:
            task.leave_if_stopped()
            # Lanes that overhang repeat the last column.
            places = [ir.minimum(share * lane + step, width - 1) for lane in range(lanes)]
            with loop(m, rows) as top:
                tile = _tile(task, variant, left.at(top), [*map(right.at, places)], k, length)
                for index, vector in enumerate(tile):
                    Matrix(sums.at(top + index, step).start, 0, share).write(vector, lanes)
        with loop(m) as row, loop(width, lanes) as column:
            count = ir.minimum(width - column, lanes)
            task.store(sums.at(row, column).read(lanes), count, row, first + column)


def _tile(
    task: Task, variant: _Variant, left: Matrix, columns: list[Matrix], k: Value, length: Value
) -> list[Value]:
    """Return each row's products with the columns, summed in slices of this length."""
    # Minus zero is the one number whose addition changes no bit. Split-K starts from plus zero.
    zero = ir.select(length < k, ir.constant(0.0, float64), -0.0).broadcast(len(columns))
    totals = [Variable(zero) for _ in range(variant.rows)]
    with loop(k, length) as start:
        part = _Slice(task, variant, left, columns).sums(start, ir.minimum(start + length, k))
        for total, sums in zip(totals, part, strict=True):
            total.value += sums.cast(float64)
    return [total.value.cast(variant.primitive.packed) for total in totals]


class _Slice:
    """The products of a tile's rows of A with one vector's columns of B, over one slice of K."""

    def __init__(self, task: Task, variant: _Variant, left: Matrix, columns: list[Matrix]) -> None:
        self.task, self.variant, self.left, self.columns = task, variant, left, columns
        packed, self.stored = variant.primitive.packed, columns[0].dtype
        self.lanes = len(columns)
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
