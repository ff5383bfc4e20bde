"""Batched GEMM in the interleaved layout, where the batch is contiguous: each lane holds another matrix.

Contractions with little or no matrix product in them come to this, such as `ij,ij->j` and `ij,j->ij`.

    outer     the batch's second axis
      tile    a few elements of C
        chain     a few k-steps, each a stream from memory
          lanes       along the batch; the sums of earlier chains wait in the workspace
            k             the microkernel
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import ceil_div, require, round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import each, either, loop, when
from anymul.backends.cpu.codegen.conversions import convert_operand
from anymul.backends.cpu.codegen.ir import Index, Value, parts_of
from anymul.backends.cpu.codegen.layouts import StaticView
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Variable
from anymul.backends.cpu.codegen.microkernel import MicroTile, repeated_part
from anymul.backends.cpu.codegen.primitives import Primitive, for_unpacked
from anymul.backends.cpu.codegen.tasks import BATCH, COLUMNS, DEPTH, ROWS, Signature, Task, define_task
from anymul.backends.cpu.kernels.base import (
    TASK_CYCLES,
    CpuConfig,
    CpuKernel,
    grid,
    k_slices,
    less,
    rough_cycles,
    slice_length,
    splits_near,
)
from anymul.backends.cpu.machine import L1_BYTES, L2_BYTES, memory_cycles, overlapped
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Axis, Job, task_count, useful_threads
from anymul.core.dtypes import DType
from anymul.core.problem import Problem, View
from anymul.core.symbolic import deferred, maximum, minimum

_OUTER = BATCH + 1
_LEAST_BATCH = 8
_STREAMED_CHAIN, _LONGEST_CHAIN, _CHAINS_PER_SPLIT = 8, 32, 64
_LEAST_RUN_BYTES = 8 * CACHE_LINE  # of a task along the batch
# Cycles.
_L1_LOAD, _L2_LOAD, _L3_LOAD = 0.5, 1.5, 4  # for a vector, by where a tile finds what others have read
_STORED_VECTOR, _CHAIN = 1, 6
# Other kernels are costed on the class's representative, whose strides are far shorter than a member's.
_DENSE_SHARE = 0.5


@dataclass(frozen=True)
class InterleavedConfig(CpuConfig):
    chain: int  # k-steps that are summed in registers


class _Variant(NamedTuple):
    primitive: Primitive
    rows: int  # of the tile
    columns: int
    vectors: int  # along the batch
    strides: tuple[int | None, ...]  # of each array along the batch; None if given at run time
    one_step: bool  # K is 1


class Interleaved(CpuKernel[InterleavedConfig]):
    name = "interleaved"
    runs_along_batch = True
    runtime_fields = ("split", "chain")

    def defaults(self, problem: Problem) -> Iterator[InterleavedConfig]:
        """Yield configs for a class whose members may be interleaved. Only `accepts` knows which are."""
        require(problem.batch and problem.batch[-1] >= _LEAST_BATCH, f"it needs a batch of {_LEAST_BATCH}")
        require(all(map(_may_be_interleaved, problem.views[:3])), "the batch must be contiguous")
        chain = _LONGEST_CHAIN if min(problem.m, problem.n) > 1 else _STREAMED_CHAIN
        for split in splits_near(problem, [_CHAINS_PER_SPLIT * chain], shortest=64):
            yield InterleavedConfig(chain, split=split)

    def candidates(self, problem: Problem) -> Iterable[InterleavedConfig]:
        require(_is_interleaved(problem), "the batch must be contiguous")
        return self.defaults(problem)

    def accepts(self, problem: Problem, config: InterleavedConfig) -> bool:
        return _is_interleaved(problem)

    def default_builds(self, dtype: DType) -> Iterator[tuple[Problem, InterleavedConfig]]:
        """Yield elementwise products and their sums, with either operand broadcast or neither."""
        for k, steps in itertools.product((1, 2), ((1, 1), (0, 1), (1, 0))):
            a, b = (View(dtype, (64, 1, k), (step, 0, 64 * (k > 1))) for step in steps)
            problem = Problem(a, b.T, View(dtype, (64, 1, 1), (1, 0, 0)), dtype)
            yield problem, InterleavedConfig(_STREAMED_CHAIN)

    def reduction_order(self, problem: Problem) -> tuple[int, ...]:
        *outer, lanes, rows, columns = range(len(problem.c.shape))
        return (*outer, rows, columns, lanes)

    def cost(self, problem: Problem, config: InterleavedConfig) -> tuple[float, int]:
        primitive, rows, columns, *_ = self._variant(problem)
        width, slices = problem.batch[-1], k_slices(problem, config)
        is_cached = (problem.m + problem.n) * problem.k * _LEAST_RUN_BYTES <= L2_BYTES
        load = _L1_LOAD if min(problem.m, problem.n) == 1 else _L2_LOAD if is_cached else _L3_LOAD
        step = max(rows * columns * primitive.parts * primitive.cycles, (rows + columns) * load)
        tile = problem.k * step + ceil_div(problem.k, config.chain) * rows * columns * _STORED_VECTOR
        tiles = problem.count // width * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
        computing = tiles * ceil_div(width, primitive.lanes(self.isa)) * tile
        computing += tiles * ceil_div(problem.k, config.chain) * _CHAIN + slices * TASK_CYCLES
        cycles = overlapped(computing, memory_cycles(problem.nbytes, problem.nbytes))
        is_streamed = min(problem.m, problem.n) == 1 and width >= primitive.lanes(self.isa)
        return cycles * (_DENSE_SHARE if is_streamed else 1), slices * tiles * width

    def attempts(self, problem: Problem, config: InterleavedConfig) -> Sequence[Job]:
        variant, m, n = self._variant(problem), problem.m, problem.n
        size, lanes = variant.primitive.packed.itemsize, variant.primitive.lanes(self.isa)
        cycles = rough_cycles(problem, variant.primitive, m * n * problem.k) / lanes
        cycles += problem.nbytes / 16
        *_, outer, width = (1, *problem.batch)
        others = problem.count // (outer * width) * k_slices(problem, config)

        # The kept sums stay in the L1 cache, and what several tiles read in the L2 cache.
        kept = variant.rows * variant.columns * size
        reused = (less(variant.rows, m) * n + less(variant.columns, n) * m) * slice_length(problem, config)
        room = minimum(L1_BYTES // 2 // kept, L2_BYTES // 2 // size // maximum(reused, 1))
        runs = ceil_div(width, maximum(room, _LEAST_RUN_BYTES // size))
        pieces = ceil_div(task_count(cycles), others * runs)
        depth, height = ceil_div(outer, pieces), round_up(ceil_div(m, ceil_div(pieces, outer)), variant.rows)
        # Long runs are read fastest, so they are cut no further than to give each thread one.
        wanted = ceil_div(deferred(useful_threads)(cycles), others * outer * ceil_div(m, height))
        run = round_up(ceil_div(width, maximum(runs, wanted)), variant.vectors * lanes)

        axes = grid(problem, config, height, n, run)
        strides = [(0, *view.batch_strides)[-2] for view in problem.views]
        axes[_OUTER : _OUTER + 1] = [Axis.along(outer, depth, strides)]
        code = Code(self.isa, _generate, (Signature.of(problem, _with_any_strides), variant))
        return [Job(code, problem.views, axes, cycles, problem.epilogue, (config.chain, *strides))]

    def _variant(self, problem: Problem) -> _Variant:
        parts, steps = parts_of(problem.dtype), [view.batch_strides[-1] for view in problem.views]
        # With one k-step nothing is gained by a tile, and memory takes a single stream of stores fastest.
        rows, columns = (1, 1) if problem.k == 1 else (_side(problem.m, parts), _side(problem.n, parts))
        vectors = max(1, 4 // (rows * columns * parts))
        strides = tuple(0 if step == 0 else 1 if step == 1 else None for step in steps)
        primitive = for_unpacked(self.isa, problem.dtype)
        return _Variant(primitive, rows, columns, vectors, strides, problem.k == 1)


def _side(length: int, parts: int) -> int:
    """Return a side of the tile. Three by three accumulators leave room for the operands in 16 registers."""
    return 1 if length == 1 else 2 if parts == 2 or length == 2 or length == 4 else 3


def _may_be_interleaved(view: View) -> bool:
    return view.batch_strides[-1] == 0 or 1 not in view.strides[-2:]


def _is_interleaved(problem: Problem) -> bool:
    return bool(problem.batch) and all(view.batch_strides[-1] in (0, 1) for view in problem.views[:3])


def _with_any_strides(view: View) -> StaticView:
    return StaticView(view.dtype, view.conjugate, None, None)


def _generate(module: Module, name: str, signature: Signature, variant: _Variant) -> None:
    with define_task(module, name, signature) as task:
        m, n, arrays = task.extent(ROWS), task.extent(COLUMNS), (task.a, task.b, task.c, *task.extras)
        jumps = [task.constants[1 + index] for index in range(len(arrays))]
        with loop(task.extent(_OUTER)) as outer:
            moved = [replace(x, start=x.start + outer * jump) for x, jump in zip(arrays, jumps, strict=True)]
            with loop(m, variant.rows) as top, loop(n, variant.columns) as left:
                # A tile that overhangs repeats the last row or column.
                rows = [ir.minimum(top + index, m - 1) for index in range(variant.rows)]
                columns = [ir.minimum(left + index, n - 1) for index in range(variant.columns)]
                _Tile(task, variant, moved, rows, columns).generate()


class _Tile:
    """A few elements of C, in all of a task's matrices. Each array is seen with the batch along its rows."""

    def __init__(
        self, task: Task, variant: _Variant, arrays: list[Matrix], rows: list[Value], columns: list[Value]
    ) -> None:
        self.task, self.variant, self.lanes = task, variant, variant.primitive.lanes(ir.target.get())

        def across_batch(index: int, matrix: Matrix) -> Matrix:
            stride = variant.strides[index]
            return replace(matrix, column_stride=matrix.batch_stride if stride is None else stride)

        a, b, *results = arrays
        self.left = [across_batch(0, a.at(row).T) for row in rows]
        self.right = [across_batch(1, b.at(0, column)) for column in columns]
        self.results = []
        for row, column in itertools.product(rows, columns):
            moved = [across_batch(index, x.at(row, column)) for index, x in enumerate(results, 2)]
            self.results.append(task.part(ROWS, ir.constant(1), [a, b, *moved]))

    def generate(self) -> None:
        k, chain = self.task.extent(DEPTH), self.task.constants[0]
        if self.variant.one_step:
            return self._sweep(0, 1)
        with loop(k, chain) as begin:
            self.task.leave_if_stopped()
            self._sweep(begin, ir.minimum(k - begin, chain))

    def _sweep(self, begin: Index, steps: Index) -> None:
        """Add a chain's products, from one end of the batch to the other."""
        width, lanes, vectors = self.task.extent(BATCH), self.lanes, self.variant.vectors
        whole = width & -(vectors * lanes)
        with loop(whole, vectors * lanes) as first:
            self._chain([first + index * lanes for index in range(vectors)], None, begin, steps)
        with loop(width, lanes, start=whole) as first:
            self._chain([first], width - first, begin, steps)

    def _chain(self, firsts: list[Value], count: Value | None, begin: Index, steps: Index) -> None:
        task, primitive, lanes = self.task, self.variant.primitive, self.lanes
        tiles = [MicroTile(primitive, len(self.left), len(self.right), lanes) for _ in firsts]
        sides = zip((self.left, self.right), self.variant.strides, strict=False)
        readers = [side[0].reader(lanes, None if stride == 0 else count) for side, stride in sides]
        for step in each(steps):
            for tile, first in zip(tiles, firsts, strict=True):
                a, b = (
                    [
                        convert_operand(read(x.at(begin + step, first)), task.dtype, primitive.packed)
                        for x in side
                    ]
                    for read, side in zip(readers, (self.left, self.right), strict=True)
                )
                tile.step(partial(repeated_part, a), b)
        for tile, first in zip(tiles, firsts, strict=True):
            self._finish([*itertools.chain(*tile.sums())], first, count, begin, steps)

    def _finish(
        self, sums: list[Value], first: Value, count: Value | None, begin: Index, steps: Index
    ) -> None:
        """Add the kept sums to a chain's, and store them or keep them for the next."""
        task, lanes, totals = self.task, self.lanes, [Variable(value) for value in sums]

        def store() -> None:
            for result, total in zip(self.results, totals, strict=True):
                result.store(total.value, lanes if count is None else count, 0, first)

        if isinstance(begin, int):
            return store()
        kept = [
            task.workspace.view(sums[0].dtype) + (first * len(sums) + i * lanes) for i in range(len(sums))
        ]
        with when(begin > 0):
            for total, place in zip(totals, kept, strict=True):
                total.value = task.add(total.value, place.load(lanes))
        with either(begin + steps < task.extent(DEPTH)) as (keeping, storing):
            with keeping:
                for total, place in zip(totals, kept, strict=True):
                    place.store(total.value)
            with storing:
                store()
