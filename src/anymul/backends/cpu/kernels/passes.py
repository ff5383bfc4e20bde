"""Passes over the cells of a result: joining the splits of K, and mirroring a triangle."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from llvmlite.ir import Module

from anymul.backends.base import round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, loop
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.layouts import Layout
from anymul.backends.cpu.codegen.memory import Variable
from anymul.backends.cpu.codegen.packing import transpose
from anymul.backends.cpu.codegen.tasks import Signature, Task, define_task
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Axis, Job, batch_axes
from anymul.core.dtypes import complex64, complex128, float32, float64
from anymul.core.problem import Problem, View

_COLUMNS, _ROWS = range(2)
_CYCLES_PER_TASK = 30_000
_SPLITS_PER_CHAIN = 32
_SQUARE = 16


def cell_job(
    code: Code, views: tuple[View, ...], cycles_per_cell: float, widest: int = 4096, step: int = 1
) -> Job:
    """A job over views of one shape, whose tasks take a multiple of `step` rows."""
    c, cells = views[2], max(64, int(_CYCLES_PER_TASK / cycles_per_cell))
    width = min(c.columns, widest, cells // 64 * 64)
    axes = [
        Axis.along(c.columns, width, [view.column_stride for view in views]),
        Axis.along(c.rows, round_up(cells // width, step), [view.row_stride for view in views]),
    ]
    return Job(code, views, axes + batch_axes(views), math.prod(c.shape) * cycles_per_cell)


@contextmanager
def each_vector(task: Task, lanes: int) -> Iterator[tuple[Value, Value, Value]]:
    """The row, the column and the count of cells left in the row, for each vector of a cell job's block."""
    columns = task.extent(_COLUMNS)
    with loop(task.extent(_ROWS)) as row, loop(columns, lanes) as column:
        yield row, column, columns - column


def join_job(isa: InstructionSet, problem: Problem, partial: View, splits: int, jump: int) -> Job:
    """Add the partial sums, which lie `jump` elements apart, in a fixed order, and finish them."""
    views = (partial, partial, *problem.views[2:])
    signature = Signature(problem.dtype, tuple(map(Layout.of, views)), problem.epilogue)
    job = cell_job(Code(isa, _join, (signature,)), views, 0.5 + splits * partial.dtype.itemsize / 16)
    return replace(job, epilogue=problem.epilogue, constants=(splits, jump))


def _join(module: Module, name: str, signature: Signature) -> None:
    with define_task(module, name, signature) as task:
        dtype, splits = task.a.dtype, task.constants[0]
        lanes = ir.target.get().vector_bytes // dtype.itemsize
        zero = ir.constant(0, {float32: float64, complex64: complex128}.get(dtype, dtype), lanes)
        partial = replace(task.a, layer_stride=task.constants[1])
        with each_vector(task, lanes) as (row, column, count):
            total = Variable(zero)
            with loop(splits, _SPLITS_PER_CHAIN) as first:
                chain = Variable(zero)
                with loop(ir.minimum(first + _SPLITS_PER_CHAIN, splits), start=first) as split:
                    sums = partial.at(row, column, split).read(lanes, count)
                    chain.value = task.add(chain.value, sums.cast(zero.dtype))
                total.value = task.add(total.value, chain.value)
            task.finish(total.value.cast(dtype), count, row, column)


def mirror_job(isa: InstructionSet, c: View) -> Job:
    """Copy the lower triangle to the upper. Launch it with the address of `c` for all three views."""
    views = (c.T, c.T, c)
    signature = Signature(c.dtype, tuple(map(Layout.of, views)))
    return cell_job(Code(isa, _mirror, (signature,)), views, 1.0, widest=256, step=_SQUARE)


def _mirror(module: Module, name: str, signature: Signature) -> None:
    """Whole squares above the diagonal are transposed in registers, and the rest is copied row by row."""
    with define_task(module, name, signature) as task:
        lanes = min(_SQUARE, ir.target.get().vector_bytes // task.c.dtype.itemsize)
        rows, columns = task.extent(_ROWS), task.extent(_COLUMNS)
        diagonal = task.start(_ROWS) - task.start(_COLUMNS)
        with loop(rows, lanes) as top, loop(columns, lanes) as left:
            bottom, right = ir.minimum(top + lanes, rows), ir.minimum(left + lanes, columns)
            whole = (bottom - top).equals(lanes) & (right - left).equals(lanes) & (left >= diagonal + bottom)
            with either(whole) as (square, ragged):
                with square:
                    lines = [task.a.T.at(left + line, top).read(lanes) for line in range(lanes)]
                    for line, values in enumerate(transpose(lines)):
                        task.c.at(top + line, left).write(values, lanes)
                with ragged, loop(ir.minimum(bottom, right - diagonal - 1), start=top) as row:
                    first = ir.maximum(diagonal + row + 1, left)
                    task.c.at(row, first).write(
                        task.a.at(row, first).read(lanes, right - first), right - first
                    )
