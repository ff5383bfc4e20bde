"""GEMV and skinny GEMM as dot products: vectors run along K, and the larger operand is read in place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import ceil_div, power_of_two, require, round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import loop, when
from anymul.backends.cpu.codegen.ir import Index, Value, parts_of
from anymul.backends.cpu.codegen.layouts import StaticView, is_short, reading_cycles
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Variable, prefetch_span
from anymul.backends.cpu.codegen.microkernel import MicroTile, horizontal_sums
from anymul.backends.cpu.codegen.primitives import Encoder, Primitive, fallback_order, native
from anymul.backends.cpu.codegen.tasks import Signature, Task, define_task
from anymul.backends.cpu.kernels.base import (
    BATCH,
    COLUMNS,
    DEPTH,
    ROWS,
    CpuConfig,
    CpuKernel,
    grid,
    k_slices,
    splits_near,
)
from anymul.backends.cpu.machine import CORES, L1_BYTES, L2_BYTES, memory_cycles, overlapped
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, task_count, useful_threads
from anymul.backends.cpu.runtime.scheduler import WORKSPACE_BYTES
from anymul.backends.decomposition import oriented
from anymul.core.dtypes import bool_, int32
from anymul.core.problem import Problem

_CHAIN = 32  # products that a lane sums before they join the total, and totals in a split of K
_MOST_ROWS = 64


@dataclass(frozen=True)
class DotConfig(CpuConfig):
    rows: int  # of the tile in registers
    columns: int  # at most; each is a stream from memory


class _Variant(NamedTuple):
    primitive: Primitive
    rows: int
    columns: int  # no more than the product has
    lanes: int
    one_step: bool  # a vector holds all of K
    gathers: bool  # the left operand is copied first, so that K runs along its rows
    prefetch: bool


class Dot(CpuKernel[DotConfig]):
    name = "dot"

    def candidates(self, problem: Problem) -> Iterator[DotConfig]:
        transposed = problem.m > problem.n
        problem = oriented(problem, transposed)
        require(problem.m <= _MOST_ROWS, f"M or N must be at most {_MOST_ROWS}")
        b = problem.b
        require(
            b.column_major or b.columns <= 4 or abs(b.row_stride) <= abs(b.column_stride),
            "the larger operand must run along K",
        )
        longest = 2 * _CHAIN * _CHAIN * self._primitive(problem).lanes(self.isa)
        splits = splits_near(problem, [longest, longest // 4], shortest=1024)
        most_sums = self.isa.registers // 2 // parts_of(problem.dtype)
        widths = (1,) if problem.n == 1 else (4,) if problem.n <= 4 else (4, 8)
        for rows, columns, split in itertools.product((1, 2, 4), widths, splits):
            if rows * columns <= most_sums and rows < 2 * problem.m:
                yield DotConfig(rows, columns, transposed=transposed, split=split)

    def cost(self, problem: Problem, config: DotConfig) -> tuple[float, int]:
        variant, a, b = self._variant(problem, config), problem.a, problem.b
        primitive, rows, columns = variant.primitive, variant.rows, variant.columns
        elements, sums = variant.lanes * primitive.group, rows * parts_of(problem.dtype) * columns
        reused = (problem.m + columns) * (config.split or problem.k) * b.dtype.itemsize
        loaded = (rows * a.dtype.itemsize + columns * b.dtype.itemsize) * elements
        bytes_per_cycle = 41 if reused <= L1_BYTES else 36 if reused <= L2_BYTES // 2 else 24
        bound = max(sums * primitive.cycles, loaded / bytes_per_cycle, 3)

        def step(count: int) -> float:
            left = 1 if variant.gathers else reading_cycles(self.isa, a, elements, count)
            right = reading_cycles(self.isa, b.T, elements, count) + 0.5 * (b.dtype is not primitive.element)
            return max(bound, 0.9 * (rows * left + columns * right))

        (whole, rest), splits = divmod(problem.k, elements), k_slices(problem, config)
        summing = (8 if variant.one_step else 23) + 0.15 * rows * power_of_two(
            columns
        ) * variant.lanes.bit_length()
        storing = 0 if problem.c.row_major else 1.2 * rows * columns
        tile = whole * step(elements) + bool(rest) * step(rest) + splits * (summing + storing)
        tiles = problem.count * ceil_div(problem.n, columns)
        moving = memory_cycles(problem.nbytes, problem.nbytes)
        cycles = 100 + overlapped(tiles * ceil_div(problem.m, rows) * tile, moving)
        sharers = ceil_div(min(CORES, tiles), problem.count * splits)  # each reads the whole left operand
        cycles += (sharers - 1) * memory_cycles(a.nbytes, problem.nbytes)
        return cycles + variant.gathers * sharers * problem.count * problem.m * problem.k, tiles * splits

    def attempts(self, problem: Problem, config: DotConfig) -> Sequence[Job]:
        (cycles, _), variant = self.cost(problem, config), self._variant(problem, config)
        # Each task gathers for itself, so then there is only one for each thread.
        tasks = useful_threads(cycles) if variant.gathers else task_count(cycles)
        products = problem.count * k_slices(problem, config)
        width = round_up(ceil_div(problem.n, ceil_div(tasks, products)), variant.columns)
        axes = grid(problem, config, problem.m, width, ceil_div(products, tasks))
        signature = Signature.of(problem)
        a, _, *results = signature.views
        signature = signature._replace(views=(a, StaticView.of(problem.b.T).T, *results))
        code = Code(self.isa, _generate, (signature, variant))
        return [Job(code, problem.views, axes, cycles, problem.epilogue)]

    def _variant(self, problem: Problem, config: DotConfig) -> _Variant:
        primitive, a = self._primitive(problem), problem.a
        steps, tiles = ceil_div(problem.k, primitive.group), ceil_div(problem.n, config.columns)
        lanes = min(primitive.lanes(self.isa), power_of_two(max(4, problem.k)))
        if config.rows == config.columns == 1 and not primitive.instruction and steps > _CHAIN * lanes:
            lanes *= 2  # a lone sum would wait for itself
        fits = problem.m * (config.split or problem.k) * a.dtype.itemsize <= WORKSPACE_BYTES
        return _Variant(
            primitive,
            config.rows,
            ceil_div(problem.n, tiles),
            lanes,
            one_step=steps <= lanes,
            gathers=fits and not a.row_major and tiles > (4 if is_short(a.column_stride) else 1),
            # The hardware's prefetcher keeps up only where there is little else to do.
            prefetch=problem.m * parts_of(problem.dtype) > 2 and problem.b.nbytes > L2_BYTES,
        )

    def _primitive(self, problem: Problem) -> Primitive:
        """Return the best unguarded primitive. Memory sets the speed, so a range check would gain nothing."""
        counted = replace(problem, dtype=int32) if problem.dtype is bool_ else problem  # bits need packing
        usable = (
            each
            for each in fallback_order(self.isa, counted)
            if not (each.is_guarded or each.offset or each.by_halves)
        )
        general = native(self.isa, problem.dtype)
        return general if problem.k <= general.lanes(self.isa) else next(usable, general)


def _generate(module: Module, name: str, signature: Signature, variant: _Variant) -> None:
    rows, columns = variant.rows, variant.columns
    with define_task(module, name, signature) as task:
        m, n, k = map(task.extent, (ROWS, COLUMNS, DEPTH))
        with loop(task.extent(BATCH)) as batch:
            a, b = task.a.at(batch=batch), task.b.T.at(batch=batch)
            a = _gathered(task, a) if variant.gathers else a
            with loop(n, columns) as next_column, loop(m, rows) as row:
                # The last strip overlaps the one before, and a tile that overhangs repeats the last row.
                column = ir.minimum(next_column, n - columns)
                left = [a.at(ir.minimum(row + index, m - 1)) for index in range(rows)]
                right = list(itertools.accumulate([1] * (columns - 1), Matrix.at, initial=b.at(column)))
                for index, sums in enumerate(_dot_products(task, variant, left, right, k)):
                    with when(row + index < m):
                        task.store(sums, columns, row + index, column, batch)


def _gathered(task: Task, a: Matrix) -> Matrix:
    """Copy A to the workspace with K along its rows, and return the copy."""
    k, lanes = task.extent(DEPTH), max(1, ir.target.get().vector_bytes // 2 // a.dtype.itemsize)
    gathered = Matrix(task.workspace.view(a.dtype), k)
    with loop(task.extent(ROWS)) as row, loop(k, lanes) as start:
        gathered.at(row, start).write(a.at(row, start).read(lanes, k - start), k - start)
    return gathered


def _dot_products(
    task: Task, variant: _Variant, left: list[Matrix], right: list[Matrix], k: Value
) -> list[Value]:
    """Return, for each row of A, a vector of its dot products with the columns of B."""
    primitive, lanes, dtype = variant.primitive, variant.lanes, task.dtype.accumulator
    elements = lanes * primitive.group
    encoders = [
        Encoder(primitive, side, task.dtype, x.dtype, elements) for side, x in enumerate((task.a, task.b))
    ]
    totals = [[Variable(ir.constant(0, dtype, lanes)) for _ in right] for _ in left]

    def step(tile: MicroTile, start: Index, count: Value | None) -> None:
        a, b = (
            [primitive.as_packed(encode(each.at(0, start).read(elements, count))) for each in matrices]
            for encode, matrices in zip(encoders, (left, right), strict=True)
        )
        tile.step(partial(_repeated_part, a), b)

    def keep(tile: MicroTile) -> None:
        for row, sums in zip(totals, tile.sums(), strict=True):
            for total, value in zip(row, sums, strict=True):
                total.value = task.add(total.value, value.cast(dtype))

    if variant.one_step:
        tile = MicroTile(primitive, len(left), len(right), lanes)
        step(tile, 0, k)
        return [horizontal_sums(row, task.add) for row in tile.sums()]
    whole = k & -elements
    with loop(whole, _CHAIN * elements) as begin:
        task.leave_if_stopped()
        tile = MicroTile(primitive, len(left), len(right), lanes)
        with loop(ir.minimum(begin + _CHAIN * elements, whole), elements, start=begin) as start:
            for column in right if variant.prefetch else ():
                prefetch_span(column.at(len(right), start).start, elements, level=2)
            step(tile, start, None)
        keep(tile)
    with when(whole < k):
        tile = MicroTile(primitive, len(left), len(right), lanes)
        step(tile, whole, k - whole)
        keep(tile)
    return [horizontal_sums([total.value for total in row], task.add) for row in totals]


def _repeated_part(vectors: list[Value], row: int, part: int) -> Value:
    reals, parts = vectors[row].view(vectors[row].dtype.real), parts_of(vectors[row].dtype)
    return reals.shuffle(lane - lane % parts + part for lane in range(reals.lanes))
