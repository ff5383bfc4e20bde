"""GEMV and skinny GEMM as AXPYs: a few rows of A times a row-major B, which is read once, in place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import ceil_div, require, round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import each, either, loop, when
from anymul.backends.cpu.codegen.conversions import convert_operand
from anymul.backends.cpu.codegen.ir import Index, Value, parts_of
from anymul.backends.cpu.codegen.layouts import SPECIALISED_ELEMENTS, is_short, reading_cycles, writing_cycles
from anymul.backends.cpu.codegen.matrices import Matrix, Reader
from anymul.backends.cpu.codegen.memory import PAGE, prefetch_span
from anymul.backends.cpu.codegen.microkernel import MicroTile
from anymul.backends.cpu.codegen.packing import Packer
from anymul.backends.cpu.codegen.primitives import Primitive, for_unpacked
from anymul.backends.cpu.codegen.tasks import COLUMNS, DEPTH, ROWS, Signature, Task, define_task
from anymul.backends.cpu.kernels import invariance
from anymul.backends.cpu.kernels.base import (
    CpuConfig,
    CpuKernel,
    elements,
    grid,
    k_slices,
    lanes_for,
    less,
    rough_cycles,
    splits_near,
)
from anymul.backends.cpu.machine import L1_BYTES, L2_BYTES, L3_BYTES, memory_cycles, overlapped
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, useful_threads
from anymul.core.problem import Feature, Problem
from anymul.core.symbolic import deferred, maximum

_MOST_ROWS = 32
_TILES = {32: ((1, 4), (2, 4), (4, 4), (8, 2), (8, 3)), 16: ((1, 4), (2, 4), (4, 2), (6, 2))}
_PACKED, _PACKED_STRIDE = 256, 272  # elements of each left row that are converted at a time, and their room
_SUMS_START = 2 * _MOST_ROWS * _PACKED_STRIDE
_CHAINS_PER_SPLIT = 128
_SHALLOW = 32  # up to this K, the passes over the sums count for more than the length of the runs
_SUMS_BYTES = min(L2_BYTES // 2, 1 << 20)
# Cycles.
_CONVERTED_ELEMENT, _GATHERED_ELEMENT = 0.2, 0.75  # of A
_SLICE, _STORED_ROW, _STORED_VECTOR = 150, 20, 7
_LOAD_FACTOR, _CONVERTED_LOAD, _PREFETCH, _FRICTION = 1.1, 0.3, 1.5, 0.1  # in a k-step
_LEAST_SINGLE, _SINGLE_ROW = 0.8, 0.6  # a k-step of one vector
_REREADING = 1.5  # where many tiles each read rows that have left the L1 cache
_SWEEP, _SWEPT_TILE, _SWEPT_SINGLE, _SWEPT_SUM = 15, 3, 8, 0.9
# How many times longer than at best B takes to arrive from memory, which is fastest with about eight streams.
_BEST_STREAMS, _BEST_SLOWNESS, _OTHER_SLOWNESS, _PREFETCH_SLOWNESS, _NARROW_SLOWNESS = (
    8,
    1.05,
    1.17,
    0.16,
    1.3,
)
_SLOWNESS_PER_ROW = 0.25  # the hardware's prefetcher keeps up only where there is little else to do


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
    is_invariant: bool  # a sweep carries on the chain of the one before


class Stream(CpuKernel[StreamConfig]):
    name = "stream"
    features = CpuKernel.features | Feature.BATCH_INVARIANCE
    runtime_fields = ("split", "rows", "vectors", "depth", "prefetch")
    samples = tuple(
        size
        for m in (1, 2, 4, 8, 12, 16)
        for size in ((m, 512, 512), (512, m, 512), (m, 512, 4096), (512, m, 4096))
    )

    def defaults(self, problem: Problem) -> Iterator[StreamConfig]:
        """Yield the tile that wastes least of M, where each sweep costs as much as two more rows."""
        larger = problem.a.T if problem.m > problem.n else problem.b
        if larger.column_major and not larger.row_major:  # only tuning pays for code for so short a K
            return iter(())
        parts = parts_of(problem.dtype)
        tiles = [tile for tile in _TILES[self.isa.registers] if tile[0] >= parts]
        needed = min(problem.m, problem.n) * parts
        rows, vectors = min(reversed(tiles), key=lambda tile: ceil_div(needed, tile[0]) * (tile[0] + 2))
        ways = [(8, False)] * (rows <= 4) + [(8 if needed <= 4 else 16, True)] * (rows > 2)
        return self._configs(problem, [(rows, vectors, *way) for way in ways])

    def tunable(self, problem: Problem) -> Iterator[StreamConfig]:
        parts = parts_of(problem.dtype)
        tiles = [
            x for x in _TILES[self.isa.registers] if parts <= x[0] < 2 * min(problem.m, problem.n) * parts
        ]
        ways = itertools.product(tiles, (4, 8, 16), (False, True))
        return self._configs(
            problem,
            [
                (*tile, depth, prefetch)
                for tile, depth, prefetch in ways
                if prefetch or (tile[0] <= 4 and tile[0] * depth <= 32)
            ],
        )

    def _configs(
        self, problem: Problem, ways: Sequence[tuple[int, int, int, bool]]
    ) -> Iterator[StreamConfig]:
        """Yield each tile, depth and way to prefetch with each way to split K."""
        transposed, parts = problem.m > problem.n, parts_of(problem.dtype)
        require(min(problem.m, problem.n) <= _MOST_ROWS, f"M or N must be at most {_MOST_ROWS}")
        across_k = problem.a.row_stride if transposed else problem.b.column_stride
        require(is_short(across_k), "the larger operand must run across K")
        if problem.batch_invariant:
            invariance.require_chains(self.isa, problem)
        for rows, vectors, depth, prefetch in ways:
            splits = splits_near(problem, [_CHAINS_PER_SPLIT * depth], shortest=64)
            for split in [invariance.split(problem)] if problem.batch_invariant else splits:
                yield StreamConfig(
                    rows // parts, vectors, depth, prefetch, transposed=transposed, split=split
                )

    def cost(self, problem: Problem, config: StreamConfig) -> tuple[float, int]:
        lanes, slices = for_unpacked(self.isa, problem.dtype).lanes(self.isa), k_slices(problem, config)
        whole = problem.n // (config.vectors * lanes)
        sweeping = ceil_div(problem.m, config.rows) * self._sweeping_cycles(problem, config)
        if problem.m > 2 * config.rows:
            sweeping *= _REREADING
        converting = (
            problem.m * problem.k * (_CONVERTED_ELEMENT if problem.a.row_major else _GATHERED_ELEMENT)
        )
        storing = problem.m * (
            _STORED_ROW + problem.n / lanes * (_STORED_VECTOR + writing_cycles(self.isa, problem.c, lanes))
        )
        computing = problem.count * (sweeping + converting + slices * (_SLICE + storing))
        moving = _slowness(problem, config, narrow=not whole) * memory_cycles(problem.nbytes, problem.nbytes)
        return overlapped(computing, moving), problem.count * slices * ceil_div(whole + 1, 8)

    def _sweeping_cycles(self, problem: Problem, config: StreamConfig) -> float:
        """Return the cycles for one tile's rows. Past the last whole tile, vectors are taken singly."""
        primitive, vectors, b = for_unpacked(self.isa, problem.dtype), config.vectors, problem.b
        lanes, rows = primitive.lanes(self.isa), config.rows * primitive.parts
        whole, rest = divmod(problem.n, vectors * lanes)
        singles = ceil_div(rest, lanes)
        load = _LOAD_FACTOR * reading_cycles(self.isa, b, lanes, lanes)
        load += _CONVERTED_LOAD * (b.dtype is not primitive.packed) + _PREFETCH * config.prefetch
        step = whole * (max(rows * vectors * primitive.cycles, load * vectors) + _FRICTION * (rows + vectors))
        if rest:
            step += (
                singles * max(_LEAST_SINGLE, _SINGLE_ROW * rows)
                + reading_cycles(self.isa, b, lanes, rest % lanes or lanes)
                - 1
            )
        sweep = (
            _SWEEP
            + _SWEPT_TILE * whole
            + _SWEPT_SINGLE * singles
            + _SWEPT_SUM * config.rows * ceil_div(problem.n, lanes)
        )
        return problem.k * step + ceil_div(problem.k, config.depth) * sweep

    def attempts(self, problem: Problem, config: StreamConfig) -> Sequence[Job]:
        primitive = for_unpacked(self.isa, problem.dtype)
        lanes, height = primitive.lanes(self.isa), round_up(problem.m, config.rows)
        cycles = rough_cycles(problem, primitive, height * ceil_div(problem.n, lanes) * problem.k)
        # The longer the runs of a row the better, as long as the sums stay in the L2 cache.
        for_threads = ceil_div(deferred(useful_threads)(cycles), problem.count * k_slices(problem, config))
        room = L1_BYTES // 2 + less(_SHALLOW, problem.k) * (_SUMS_BYTES - L1_BYTES // 2)
        parts = maximum(for_threads, ceil_div(height * problem.n * primitive.packed.itemsize, room))
        width = round_up(ceil_div(problem.n, parts), config.vectors * lanes)
        lanes = _lanes(lanes, problem.n, elements(problem))
        variant = _Variant(
            primitive,
            config.rows,
            config.vectors,
            lanes,
            config.depth,
            config.prefetch,
            problem.batch_invariant,
        )
        code = Code(self.isa, _generate, (Signature.of(problem), variant))
        return [Job(code, problem.views, grid(problem, config, problem.m, width), cycles, problem.epilogue)]


@deferred
def _lanes(lanes: int, n: int, size: int) -> int:
    """Return the lanes of a vector, which are fewer for a large product with a tiny N."""
    if n >= lanes or size < SPECIALISED_ELEMENTS:
        return lanes
    return lanes_for(n, lanes)


def _slowness(problem: Problem, config: StreamConfig, narrow: bool) -> float:
    """Return how many times longer than at best B takes to arrive."""
    if problem.nbytes <= L2_BYTES:
        return 1
    if narrow:
        slowness = 1 if config.prefetch else _NARROW_SLOWNESS
    else:
        is_best = min(config.depth, problem.k) == min(_BEST_STREAMS, problem.k)
        slowness = (_BEST_SLOWNESS if is_best else _OTHER_SLOWNESS) + _PREFETCH_SLOWNESS * config.prefetch
    if problem.nbytes > L3_BYTES and not config.prefetch:
        slowness *= 1 + (problem.m - 1) * parts_of(problem.dtype) * _SLOWNESS_PER_ROW
    return slowness


def _generate(module: Module, name: str, signature: Signature, variant: _Variant) -> None:
    lanes, packed = variant.lanes, variant.primitive.packed
    with define_task(module, name, signature) as task:
        m, n, k = map(task.extent, (ROWS, COLUMNS, DEPTH))
        height = (m + (variant.rows - 1)) // variant.rows * variant.rows
        left = Matrix(task.workspace.view(packed), _PACKED_STRIDE)
        # An odd number of vectors keeps the rows out of each other's cache sets.
        sums = Matrix(left.start + _SUMS_START, ((n + (lanes - 1)) // lanes | 1) * lanes)
        size, zeros = height * sums.row_stride, ir.constant(0, packed, lanes)
        totals = sums.at(height) if variant.is_invariant else sums
        with loop(size, lanes) as index:
            (sums.start + index).store(zeros)
            if variant.is_invariant:  # minus zero is the one number whose addition changes no bit
                (totals.start + index).store(-zeros)
        with loop(k, _PACKED) as begin:
            task.leave_if_stopped()
            span = ir.minimum(k - begin, _PACKED)
            Packer(task, variant.primitive, 0).to_rows(task.a.at(0, begin), m, span, left, height)
            with loop(span, variant.depth) as step:
                steps = ir.minimum(span - step, variant.depth)
                with loop(height, variant.rows) as row:
                    _sweep(task, variant, left.at(row, step), task.b.at(begin + step), sums.at(row), steps)
                if variant.is_invariant:
                    ends_chain = ((step + steps) % invariance.CHAIN).equals(0) | (step + steps).equals(span)
                    with when(ends_chain), loop(size, lanes) as index:
                        total, chain = totals.start + index, sums.start + index
                        total.store(total.load(lanes) + chain.load(lanes))
                        chain.store(zeros)
        with loop(m) as row, loop(n, lanes) as column:
            task.store(totals.at(row, column).read(lanes), n - column, row, column)


def _sweep(task: Task, variant: _Variant, left: Matrix, right: Matrix, sums: Matrix, steps: Value) -> None:
    """Add the product of a tile's rows of A with `steps` rows of B, from one end of them to the other."""
    primitive, lanes, n = variant.primitive, variant.lanes, task.extent(COLUMNS)
    width = variant.vectors * lanes

    # Rows whole pages apart queue for one bank of memory, unless each is fetched at a column of its own.
    stagger = ir.select((ir.lift(right.row_stride) * right.dtype.itemsize % PAGE).equals(0), -3 * lanes, 0)

    def multiply(column: Value, readers: list[Reader], steps: Index) -> None:
        tile, rows_of_b = MicroTile(primitive, variant.rows, len(readers), lanes), right.at(0, column)
        places = [
            [sums.at(row, column + i * lanes).start for i in range(len(readers))]
            for row in range(variant.rows)
        ]
        if variant.is_invariant:
            tile.resume([[place.load(lanes) for place in row] for row in places])
        for k in each(steps):
            if variant.prefetch:
                prefetch_span(rows_of_b.at(k + variant.depth, k * stagger).start, len(readers) * lanes)
            values = [read(rows_of_b.at(k, index * lanes)) for index, read in enumerate(readers)]
            values = [convert_operand(vector, task.dtype, primitive.packed) for vector in values]
            tile.step(left.at(0, k).part_of_row, values)
        for place, value in zip(itertools.chain(*places), itertools.chain(*tile.sums()), strict=True):
            place.store(value if variant.is_invariant else task.add(place.load(lanes), value))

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
