"""Skinny products whose larger operand has K contiguous: vectors run along K, and it is read in place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from llvmlite.ir import Module

from anymul.backends.base import require
from anymul.backends.cpu import ir
from anymul.backends.cpu.compiler import Code
from anymul.backends.cpu.control import loop, when
from anymul.backends.cpu.ir import Value, parts_of
from anymul.backends.cpu.jobs import Job, ceil_div, round_up, task_count, useful_threads
from anymul.backends.cpu.machine import CORES, L1_BYTES, memory_cycles, overlapped
from anymul.backends.cpu.matrices import Layout, Matrix
from anymul.backends.cpu.memory import Variable, prefetch_span
from anymul.backends.cpu.microkernel import Tile, sum_each
from anymul.backends.cpu.primitives import Encoder, Primitive, ladder, plain
from anymul.backends.cpu.products import (
    COLUMNS,
    DEPTH,
    LAYERS,
    ROWS,
    ProductConfig,
    ProductKernel,
    grid,
    split_near,
    splits_of,
)
from anymul.backends.cpu.runtime import WORKSPACE_BYTES
from anymul.backends.cpu.tasks import Signature, Task, define_task
from anymul.dtypes import bool_, int32
from anymul.problem import Problem

_CHAIN = 32  # products that a lane sums before they join the total, and totals in a split of K
_MOST_ROWS = 64


@dataclass(frozen=True)
class DotConfig(ProductConfig):
    rows: int  # of the tile in registers
    columns: int  # each is a stream from memory


class Dot(ProductKernel[DotConfig]):
    name = "dot"

    def configs(self, problem: Problem) -> Iterator[DotConfig]:
        transposed = problem.m > problem.n
        problem = problem.transposed() if transposed else problem
        require(problem.m <= _MOST_ROWS, f"M or N must be at most {_MOST_ROWS}")
        require(problem.b.column_major, "the larger operand must be contiguous along K")
        longest = 2 * _CHAIN * _CHAIN * self._primitive(problem).lanes(self.isa)
        splits = [split_near(problem, length) for length in (longest, longest // 4)]
        gathered = problem.m * (splits[0] or problem.k) * problem.a.dtype.itemsize
        require(
            problem.a.row_major or gathered <= WORKSPACE_BYTES, "the smaller operand is too large to gather"
        )
        tallest, columns = self.isa.registers // 8 // parts_of(problem.dtype), 4 if problem.n > 1 else 1
        for rows, split in itertools.product((1, 2, 4), dict.fromkeys(splits)):
            if rows <= tallest and rows < 2 * problem.m:
                yield DotConfig(rows, columns, transposed=transposed, split=split)

    def cost(self, problem: Problem, config: DotConfig) -> tuple[float, int]:
        primitive, a, b = self._primitive(problem), problem.a, problem.b
        elements = primitive.lanes(self.isa) * primitive.group
        sums = config.rows * parts_of(problem.dtype) * config.columns
        reused = (problem.m + config.columns) * (config.split or problem.k) * b.dtype.itemsize
        loaded = (config.rows * a.dtype.itemsize + config.columns * b.dtype.itemsize) * elements
        step = max(sums * primitive.cycles, 4, loaded / (64 if reused <= L1_BYTES else 36))
        tile = ceil_div(problem.k, elements) * step + splits_of(problem, config) * (20 + 5 * sums)
        strips = problem.count * ceil_div(problem.n, config.columns)
        cycles = overlapped(
            strips * ceil_div(problem.m, config.rows) * tile, memory_cycles(problem.nbytes, problem.nbytes)
        )
        return 100 + cycles + CORES * _gathering_cycles(problem), strips * splits_of(problem, config)

    def attempts(self, problem: Problem, config: DotConfig) -> Sequence[Job]:
        cycles, _ = self.cost(problem, config)
        # Each task gathers for itself, so then there is only one for each thread.
        tasks = task_count(cycles) if problem.a.row_major else useful_threads(cycles)
        products = problem.count * splits_of(problem, config)
        width = round_up(ceil_div(problem.n, ceil_div(tasks, products)), config.columns)
        axes = grid(problem, config, problem.m, width, ceil_div(products, tasks))
        signature = Signature.of(problem)
        a, _, *results = signature.layouts
        signature = signature._replace(layouts=(a, Layout.of(problem.b.T).T, *results))
        code = Code(self.isa, _generate, (signature, self._primitive(problem), config.rows, config.columns))
        return [Job(code, problem.views, axes, cycles, problem.epilogue)]

    def _primitive(self, problem: Problem) -> Primitive:
        """Memory sets the speed here, so a check of the values' range would gain nothing."""
        counted = replace(problem, dtype=int32) if problem.dtype is bool_ else problem  # bits need packing
        usable = (each for each in ladder(self.isa, counted) if not (each.is_guarded or each.offset or each.by_halves))
        return next(usable, plain(self.isa, problem.dtype))


def _gathering_cycles(problem: Problem) -> float:
    return 0 if problem.a.row_major else 2 * problem.count * problem.m * problem.k


def _generate(
    module: Module, name: str, signature: Signature, primitive: Primitive, rows: int, columns: int
) -> None:
    with define_task(module, name, signature) as task:
        m, n = task.extent(ROWS), task.extent(COLUMNS)
        with loop(task.extent(LAYERS)) as layer:
            a, b = _contiguous(task, task.a.at(layer=layer)), task.b.at(layer=layer)
            with loop(n, columns) as column, loop(m, rows) as row:
                # A tile that overhangs the block repeats the last line.
                left = [a.at(ir.minimum(row + index, m - 1)) for index in range(rows)]
                right = [b.T.at(ir.minimum(column + index, n - 1)) for index in range(columns)]
                for index, sums in enumerate(_dot_products(task, primitive, left, right)):
                    with when(row + index < m):
                        task.finish(sums, n - column, row + index, column, layer)


def _contiguous(task: Task, a: Matrix) -> Matrix:
    """The left operand, gathered into the workspace unless K already runs along its rows."""
    if a.row_major:
        return a
    gathered = Matrix(task.workspace.view(a.dtype), task.extent(DEPTH), conjugate=a.conjugate)
    with loop(task.extent(ROWS)) as row, loop(task.extent(DEPTH)) as k:
        gathered.at(row, k).start.store(a.at(row, k).start.load())
    return gathered


def _dot_products(task: Task, primitive: Primitive, left: list[Matrix], right: list[Matrix]) -> list[Value]:
    """For each line on the left, a vector of its products with those on the right."""
    lanes, dtype, k = primitive.lanes(ir.target.get()), task.dtype.accumulator, task.extent(DEPTH)
    elements = lanes * primitive.group
    encoders = [
        Encoder(primitive, side, task.dtype, x.dtype, elements) for side, x in enumerate((task.a, task.b))
    ]
    totals = [[Variable(ir.constant(0, dtype, lanes)) for _ in right] for _ in left]

    def step(tile: Tile, start: Value, count: Value | None) -> None:
        a, b = (
            [primitive.cells(encode(line.at(0, start).read(elements, count))) for line in lines]
            for encode, lines in zip(encoders, (left, right), strict=True)
        )
        tile.step(partial(_repeated_part, a), b)

    def keep(tile: Tile) -> None:
        for line, sums in zip(totals, tile.sums(), strict=True):
            for total, value in zip(line, sums, strict=True):
                total.value = task.add(total.value, value.cast(dtype))

    whole = k // elements * elements
    with loop(whole, _CHAIN * elements) as begin:
        task.leave_if_stopped()
        tile = Tile(primitive, len(left), len(right), lanes)
        with loop(ir.minimum(begin + _CHAIN * elements, whole), elements, start=begin) as start:
            for line in right:
                prefetch_span(line.at(len(right), start).start, elements, level=2)
            step(tile, start, None)
        keep(tile)
    with when(whole < k):
        tile = Tile(primitive, len(left), len(right), lanes)
        step(tile, whole, k - whole)
        keep(tile)
    return [sum_each([total.value for total in line], task.add) for line in totals]


def _repeated_part(vectors: list[Value], row: int, part: int) -> Value:
    reals, parts = vectors[row].view(vectors[row].dtype.real), parts_of(vectors[row].dtype)
    return reals.shuffle(lane - lane % parts + part for lane in range(reals.lanes))
