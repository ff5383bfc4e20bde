"""Skinny products whose operands both have K contiguous: vectors run along K, and nothing is packed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from llvmlite.ir import Module

from anymul.backends.base import require
from anymul.backends.cpu import ir
from anymul.backends.cpu.compiler import Code
from anymul.backends.cpu.control import loop, when
from anymul.backends.cpu.ir import Value, parts_of
from anymul.backends.cpu.jobs import Job, ceil_div, round_up, task_count
from anymul.backends.cpu.machine import L1_BYTES, memory_cycles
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
        require(problem.a.row_major and problem.b.column_major, "both operands must be contiguous along K")
        require(min(problem.m, problem.n) <= _MOST_ROWS, f"M or N must be at most {_MOST_ROWS}")
        fewer, tallest = min(problem.m, problem.n), self.isa.registers // 8 // parts_of(problem.dtype)
        longest = 2 * _CHAIN * _CHAIN * self._primitive(problem).lanes(self.isa)
        for rows in (1, 2, 4):
            for split in dict.fromkeys(split_near(problem, length) for length in (longest, longest // 4)):
                if rows <= tallest and rows < 2 * fewer:
                    yield DotConfig(
                        rows,
                        1 if problem.m == problem.n == 1 else 4,
                        transposed=problem.m > problem.n,
                        split=split,
                    )

    def cost(self, problem: Problem, config: DotConfig) -> tuple[float, int]:
        primitive, rows = self._primitive(problem), config.rows * parts_of(problem.dtype)
        elements = primitive.lanes(self.isa) * primitive.group
        loaded = (
            config.rows * problem.a.dtype.itemsize + config.columns * problem.b.dtype.itemsize
        ) * elements
        cached = (
            (problem.m + config.columns)
            * min(problem.k, config.split or problem.k)
            * problem.b.dtype.itemsize
        )
        step = max(rows * config.columns * primitive.cycles, 4, loaded / (64 if cached <= L1_BYTES else 36))
        tasks = problem.count * splits_of(problem, config)
        tiles = ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.columns)
        computing = tiles * (
            problem.count * ceil_div(problem.k, elements) * step + tasks * (20 + 5 * rows * config.columns)
        )
        moving = memory_cycles(problem.nbytes, problem.nbytes)
        return 100 + max(computing, moving) + 0.2 * min(computing, moving), tasks * ceil_div(
            problem.n, config.columns
        )

    def attempts(self, problem: Problem, config: DotConfig) -> Sequence[Job]:
        cycles, _ = self.cost(problem, config)
        tasks, products = task_count(cycles), problem.count * splits_of(problem, config)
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
        usable = (each for each in ladder(self.isa, counted) if not each.is_guarded and not each.offset)
        return next(usable, plain(self.isa, problem.dtype))


def _generate(
    module: Module, name: str, signature: Signature, primitive: Primitive, rows: int, columns: int
) -> None:
    with define_task(module, name, signature) as task:
        m, n = task.extent(ROWS), task.extent(COLUMNS)
        with loop(task.extent(LAYERS)) as layer, loop(n, columns) as column, loop(m, rows) as row:
            # A tile that overhangs the block repeats the last line.
            left = [task.a.at(ir.minimum(row + index, m - 1), 0, layer) for index in range(rows)]
            right = [task.b.T.at(ir.minimum(column + index, n - 1), 0, layer) for index in range(columns)]
            for index, sums in enumerate(_dot_products(task, primitive, left, right)):
                with when(row + index < m):
                    task.finish(sums, n - column, row + index, column, layer)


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
