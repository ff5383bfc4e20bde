"""GEMV and skinny GEMM as AXPYs: a few rows of A times a row-major B, which is read once, in place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import ceil_div, power_of_two, require, round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import each, either, loop
from anymul.backends.cpu.codegen.conversions import convert_operand
from anymul.backends.cpu.codegen.ir import Index, Value, parts_of
from anymul.backends.cpu.codegen.layouts import is_short, reading_cycles, writing_cycles
from anymul.backends.cpu.codegen.matrices import Matrix, Reader
from anymul.backends.cpu.codegen.memory import PAGE, prefetch_span
from anymul.backends.cpu.codegen.microkernel import MicroTile
from anymul.backends.cpu.codegen.packing import Packer
from anymul.backends.cpu.codegen.primitives import Primitive, for_unpacked
from anymul.backends.cpu.codegen.tasks import Signature, Task, define_task
from anymul.backends.cpu.kernels.base import (
    COLUMNS,
    DEPTH,
    ROWS,
    CpuConfig,
    CpuKernel,
    grid,
    k_slices,
    splits_near,
)
from anymul.backends.cpu.machine import L1_BYTES, L2_BYTES, L3_BYTES, memory_cycles, overlapped
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, useful_threads
from anymul.backends.decomposition import oriented
from anymul.core.problem import Problem

_MOST_ROWS = 32
_TILES = {32: ((1, 4), (2, 4), (4, 4), (8, 2), (8, 3)), 16: ((1, 4), (2, 4), (4, 2), (6, 2))}
_PACKED, _PACKED_STRIDE = 256, 272  # elements of each left row that are converted at a time, and their room
_SUMS_START = 2 * _MOST_ROWS * _PACKED_STRIDE
_CHAINS_PER_SPLIT = 128
_SHALLOW = 32  # up to this K, the passes over the sums count for more than the length of the runs
_SUMS_BYTES = min(L2_BYTES // 2, 1 << 20)


@dataclass(frozen=True)
class StreamConfig(CpuConfig):
    rows: int  # of the tile in registers
    vectors: int
    depth: int  # rows of the right operand that are read side by side
    prefetch: bool  # in software, or else by unrolling so that the hardware sees each row as a stream


class _Variant(NamedTuple):
    primitive: Primitive
    rows: int
    vectors: int
    lanes: int
    depth: int
    prefetch: bool


class Stream(CpuKernel[StreamConfig]):
    name = "stream"

    def candidates(self, problem: Problem) -> Iterator[StreamConfig]:
        transposed, parts = problem.m > problem.n, parts_of(problem.dtype)
        problem = oriented(problem, transposed)
        require(problem.m <= _MOST_ROWS, f"M or N must be at most {_MOST_ROWS}")
        require(is_short(problem.b.column_stride), "the larger operand must run across K")
        for (rows, vectors), depth, prefetch in itertools.product(
            _TILES[self.isa.registers], (4, 8, 16), (False, True)
        ):
            if parts <= rows < 2 * problem.m * parts and (prefetch or (rows <= 4 and rows * depth <= 32)):
                for split in splits_near(problem, [_CHAINS_PER_SPLIT * depth], shortest=64):
                    yield StreamConfig(
                        rows // parts, vectors, depth, prefetch, transposed=transposed, split=split
                    )

    def cost(self, problem: Problem, config: StreamConfig) -> tuple[float, int]:
        lanes, splits = for_unpacked(self.isa, problem.dtype).lanes(self.isa), k_slices(problem, config)
        whole = problem.n // (config.vectors * lanes)
        sweeping = ceil_div(problem.m, config.rows) * self._sweeping_cycles(problem, config)
        converting = problem.m * problem.k * (0.2 if problem.a.row_major else 0.75)
        finishing = problem.m * (20 + problem.n / lanes * (7 + writing_cycles(self.isa, problem.c, lanes)))
        computing = problem.count * (sweeping + converting + splits * (150 + finishing))
        moving = _slowness(problem, config, narrow=not whole) * memory_cycles(problem.nbytes, problem.nbytes)
        return overlapped(computing, moving), problem.count * splits * ceil_div(whole + 1, 8)

    def _sweeping_cycles(self, problem: Problem, config: StreamConfig) -> float:
        """Return the cycles for one tile's rows. Past the last whole tile, vectors are taken singly."""
        primitive, vectors, b = for_unpacked(self.isa, problem.dtype), config.vectors, problem.b
        lanes, rows = primitive.lanes(self.isa), config.rows * primitive.parts
        whole, rest = divmod(problem.n, vectors * lanes)
        singles = ceil_div(rest, lanes)
        load = 1.1 * reading_cycles(self.isa, b, lanes, lanes)
        load += 0.3 * (b.dtype is not primitive.packed) + 1.5 * config.prefetch
        step = whole * (max(rows * vectors * primitive.cycles, load * vectors) + 0.1 * (rows + vectors))
        if rest:
            step += (
                singles * max(0.8, 0.6 * rows) + reading_cycles(self.isa, b, lanes, rest % lanes or lanes) - 1
            )
        sweep = 15 + 3 * whole + 8 * singles + 0.9 * config.rows * ceil_div(problem.n, lanes)
        return problem.k * step + ceil_div(problem.k, config.depth) * sweep

    def attempts(self, problem: Problem, config: StreamConfig) -> Sequence[Job]:
        primitive, (cycles, _) = for_unpacked(self.isa, problem.dtype), self.cost(problem, config)
        # The longer the runs of a row the better, as long as the sums stay in the L2 cache.
        sums_bytes = round_up(problem.m, config.rows) * problem.n * primitive.packed.itemsize
        for_threads = ceil_div(useful_threads(cycles), problem.count * k_slices(problem, config))
        room = L1_BYTES // 2 if problem.k <= _SHALLOW else _SUMS_BYTES
        parts = max(for_threads, ceil_div(sums_bytes, room))
        lanes = min(primitive.lanes(self.isa), power_of_two(max(4, problem.n)))
        width = round_up(ceil_div(problem.n, parts), config.vectors * lanes)
        variant = _Variant(primitive, config.rows, config.vectors, lanes, config.depth, config.prefetch)
        code = Code(self.isa, _generate, (Signature.of(problem), variant))
        return [Job(code, problem.views, grid(problem, config, problem.m, width), cycles, problem.epilogue)]


def _slowness(problem: Problem, config: StreamConfig, narrow: bool) -> float:
    """Return how many times longer than at best B takes to arrive."""
    if problem.nbytes <= L2_BYTES:
        return 1
    if narrow:
        slowness = 1 if config.prefetch else 1.3
    else:  # memory is fastest with about eight streams
        eight = min(config.depth, problem.k) == min(8, problem.k)
        slowness = (1.05 if eight else 1.17) + 0.16 * config.prefetch
    if problem.nbytes > L3_BYTES and not config.prefetch:
        # The hardware's prefetcher keeps up only where there is little else to do.
        slowness *= 1 + (problem.m - 1) * parts_of(problem.dtype) / 4
    return slowness


def _generate(module: Module, name: str, signature: Signature, variant: _Variant) -> None:
    lanes, packed = variant.lanes, variant.primitive.packed
    with define_task(module, name, signature) as task:
        m, n, k = map(task.extent, (ROWS, COLUMNS, DEPTH))
        height = (m + (variant.rows - 1)) // variant.rows * variant.rows
        left = Matrix(task.workspace.view(packed), _PACKED_STRIDE)
        # An odd number of vectors keeps the rows out of each other's cache sets.
        sums = Matrix(left.start + _SUMS_START, ((n + (lanes - 1)) // lanes | 1) * lanes)
        with loop(height * sums.row_stride, lanes) as index:
            (sums.start + index).store(ir.constant(0, packed, lanes))
        with loop(k, _PACKED) as begin:
            task.leave_if_stopped()
            span = ir.minimum(k - begin, _PACKED)
            Packer(task, variant.primitive, 0).to_rows(task.a.at(0, begin), m, span, left, height)
            with loop(span, variant.depth) as step, loop(height, variant.rows) as row:
                steps = ir.minimum(span - step, variant.depth)
                _sweep(task, variant, left.at(row, step), task.b.at(begin + step), sums.at(row), steps)
        with loop(m) as row, loop(n, lanes) as column:
            task.store(sums.at(row, column).read(lanes), n - column, row, column)


def _sweep(task: Task, variant: _Variant, left: Matrix, right: Matrix, sums: Matrix, steps: Value) -> None:
    """Add the product of a tile's rows of A with `steps` rows of B, from one end of them to the other."""
    primitive, lanes, n = variant.primitive, variant.lanes, task.extent(COLUMNS)
    width = variant.vectors * lanes

    # Rows whole pages apart queue for one bank of memory, unless each is fetched at a column of its own.
    stagger = ir.select((ir.lift(right.row_stride) * right.dtype.itemsize % PAGE).equals(0), -3 * lanes, 0)

    def multiply(column: Value, readers: list[Reader], steps: Index) -> None:
        tile, strip = MicroTile(primitive, variant.rows, len(readers), lanes), right.at(0, column)
        for k in each(steps):
            if variant.prefetch:
                prefetch_span(strip.at(k + variant.depth, k * stagger).start, len(readers) * lanes)
            values = [read(strip.at(k, index * lanes)) for index, read in enumerate(readers)]
            values = [convert_operand(vector, task.dtype, primitive.packed) for vector in values]
            tile.step(left.at(0, k).part_of_row, values)
        for row, values in enumerate(tile.sums()):
            for vector, value in enumerate(values):
                total = sums.at(row, column + vector * lanes).start
                total.store(task.add(total.load(lanes), value))

    # AMD's stride prefetcher would run down the columns, but it ignores masked loads.
    count = n if variant.prefetch and ir.target.get().has("avx512f") else None
    readers = [right.reader(lanes, count)] * variant.vectors
    whole = n // width * width

    def across(steps: Index) -> None:
        with loop(whole, width) as column:
            multiply(column, readers, steps)
        with loop(n, lanes, start=whole) as column:
            multiply(column, [right.reader(lanes, n - column)], steps)

    if variant.prefetch:
        across(steps)
        return
    with either(steps.equals(variant.depth)) as (unrolled, rolled):
        with unrolled:
            across(variant.depth)
        with rolled:
            across(steps)
