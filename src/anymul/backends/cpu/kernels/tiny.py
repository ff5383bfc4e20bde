"""Batched GEMM of tiny matrices, in code that is specialised to their shape and strides."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import ceil_div, power_of_two, require
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import each, loop
from anymul.backends.cpu.codegen.conversions import convert_operand
from anymul.backends.cpu.codegen.ir import Index, Value, parts_of
from anymul.backends.cpu.codegen.layouts import SPECIALISED_ELEMENTS, StaticView
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.microkernel import MicroTile
from anymul.backends.cpu.codegen.primitives import Primitive, native
from anymul.backends.cpu.codegen.tasks import Signature, Task, define_task
from anymul.backends.cpu.kernels.base import TASK_CYCLES, CpuConfig, CpuKernel, elements, less, rough_cycles
from anymul.backends.cpu.machine import memory_cycles, overlapped
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, batch_axes, task_count
from anymul.core.dtypes import FP8
from anymul.core.problem import Problem, View
from anymul.core.symbolic import minimum

_LARGEST, _DEEPEST, _MOST_VECTORS = 32, 64, 4
_UNROLLED = 128  # multiplications
_LEAST_ELEMENTS = 2 * SPECIALISED_ELEMENTS  # since all three sizes are compiled in
# Cycles.
_LOAD, _CONVERTED_ELEMENT = 0.5, 1.6
_NARROW_ROW, _DECODED_FP8 = 8, 4  # more for a row of B that is read in pieces, and for an element of A
_STORED_VECTOR, _SCATTERED_ROW = 0.6, 4


@dataclass(frozen=True)
class TinyConfig(CpuConfig):
    rows: int  # of the tile in registers
    stacked_rows: bool  # each row of a tall left operand counts as a matrix of the stack


class _Variant(NamedTuple):
    m: int
    n: int
    k: int
    rows: int
    lanes: int
    keeps_right: bool  # the whole stack has one right operand, which stays in registers


def _rows_as_stack(problem: Problem) -> Problem:
    """Return the problem with each row of A as a matrix of the batch."""

    def lifted(view: View) -> View:
        return view.with_axes([*view.axes()[:-1], (1, 0), view.axes()[-1]])

    b = problem.b.with_axes([*problem.b.axes()[:-2], (problem.m, 0), *problem.b.axes()[-2:]])
    return problem.with_views(lifted(problem.a), b, lifted)


class Tiny(CpuKernel[TinyConfig]):
    name = "tiny"
    runtime_fields = ("rows",)

    def specialisations(self, problem: Problem) -> Iterable[TinyConfig]:
        """Yield the highest tile that fits, if the product is large. Each shape evens it out over its M."""
        return self._configs(problem, evened=False) if elements(problem) >= _LEAST_ELEMENTS else ()

    def accepts(self, problem: Problem, config: TinyConfig) -> bool:
        return elements(problem) >= _LEAST_ELEMENTS  # the class's representative may be much larger

    def tunable(self, problem: Problem) -> Iterable[TinyConfig]:
        return self._configs(problem, evened=True)

    def _configs(self, problem: Problem, evened: bool) -> Iterator[TinyConfig]:
        lanes = native(self.isa, problem.dtype).lanes(self.isa)
        widest = min(_LARGEST, _MOST_VECTORS * lanes)
        require(problem.k <= _DEEPEST, f"K must be at most {_DEEPEST}")
        require(min(problem.m, problem.n) <= widest, f"M or N must be at most {widest}")
        for transposed, m, n in ((False, problem.m, problem.n), (True, problem.n, problem.m)):
            if n <= widest and (m > _LARGEST or not problem.batch):
                yield TinyConfig(1, stacked_rows=True, transposed=transposed)
            elif n <= widest:
                vectors = ceil_div(n, lanes)
                most = min(m, (self.isa.registers - 3 - vectors) // (vectors * parts_of(problem.dtype)))
                heights = {ceil_div(m, ceil_div(m, most) + more) for more in (0, 1)} if evened else {most}
                for rows in sorted(heights):
                    yield TinyConfig(rows, stacked_rows=False, transposed=transposed)

    def cost(self, problem: Problem, config: TinyConfig) -> tuple[float, int]:
        problem = _rows_as_stack(problem) if config.stacked_rows else problem
        primitive, variant = native(self.isa, problem.dtype), self._variant(problem, config)
        rows, vectors = variant.rows * parts_of(problem.dtype), ceil_div(variant.n, variant.lanes)
        left = rows * (_CONVERTED_ELEMENT if problem.a.dtype.itemsize < 4 else _LOAD)
        right = (
            (not variant.keeps_right)
            * vectors
            * (1 if problem.b.row_major else min(variant.n, variant.lanes) * _LOAD)
        )
        if problem.b.dtype.itemsize < 4 and problem.b.row_major and not variant.keeps_right:
            is_ragged = variant.n % 2 == 1 or variant.n > 8  # as are most members of a wider class
            right += _NARROW_ROW * (is_ragged and not self.isa.masks(problem.b.dtype.itemsize))
        left += rows * _DECODED_FP8 * (problem.a.dtype in FP8)
        storing = variant.rows * (
            _STORED_VECTOR * vectors if problem.c.row_major else _SCATTERED_ROW + variant.n
        )
        tile = 1 + variant.k * max(rows * vectors * primitive.cycles, left + right, _LOAD) + storing
        stacks = math.prod(problem.batch[:-1])
        computing = problem.count * ceil_div(variant.m, variant.rows) * tile + TASK_CYCLES * stacks
        moving = memory_cycles(problem.nbytes, problem.nbytes)
        return overlapped(computing, moving), problem.count

    def attempts(self, problem: Problem, config: TinyConfig) -> Sequence[Job]:
        primitive = native(self.isa, problem.dtype)
        vectors = ceil_div(problem.n, primitive.lanes(self.isa))
        cycles = rough_cycles(problem, primitive, problem.m * vectors * (problem.k + 1))
        problem = _rows_as_stack(problem) if config.stacked_rows else problem
        stack = problem.batch[-1]
        axes = batch_axes(
            problem.views, ceil_div(stack, ceil_div(task_count(cycles), problem.count // stack))
        )
        arguments = (
            Signature.of(problem, StaticView.exactly),
            primitive,
            self._variant(problem, config),
        )
        return [Job(Code(self.isa, _generate, arguments), problem.views, axes, cycles, problem.epilogue)]

    def _variant(self, problem: Problem, config: TinyConfig) -> _Variant:
        lanes = minimum(power_of_two(problem.n), native(self.isa, problem.dtype).lanes(self.isa))
        fits = less(problem.k * ceil_div(problem.n, lanes), self.isa.registers - 5)
        keeps_right = config.stacked_rows and fits
        rows = ceil_div(problem.m, ceil_div(problem.m, config.rows))  # evened out over the tiles
        return _Variant(problem.m, problem.n, problem.k, rows, lanes, keeps_right)


def _generate(
    module: Module, name: str, signature: Signature, primitive: Primitive, variant: _Variant
) -> None:
    m, n, depth, rows, lanes, keeps_right = variant
    columns = range(0, n, lanes)
    with define_task(module, name, signature) as task:

        def right(k: Index, batch: Index = 0) -> list[Value]:
            vectors = (task.b.at(k, column, batch).read(lanes, n - column) for column in columns)
            return [convert_operand(vector, task.dtype, primitive.packed) for vector in vectors]

        kept = [right(k) for k in range(depth * keeps_right)]
        with loop(task.extent(0)) as batch, loop(m, rows) as next_row:
            top = ir.minimum(next_row, m - rows) if m > rows else 0  # the last tile overlaps the one before
            tile = MicroTile(primitive, rows, len(columns), lanes)
            unrolled = kept or rows * len(columns) * depth <= _UNROLLED
            for k in each(depth if unrolled else ir.constant(depth)):
                vectors = kept[k] if kept and isinstance(k, int) else right(k, batch)
                tile.step(partial(_left, task, task.a.at(top, k, batch)), vectors)
            for row, row_sums in enumerate(tile.sums()):
                for column, sums in zip(columns, row_sums, strict=True):
                    task.store(sums, n - column, top + row, column, batch)


def _left(task: Task, column: Matrix, row: int, part: int) -> Value:
    return convert_operand(column.at(row).part(part), task.dtype.real, task.dtype.accumulator.real)
