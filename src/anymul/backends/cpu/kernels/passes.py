"""Elementwise passes over a result: the split-K reduction, and SYRK's mirror."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from llvmlite.ir import Module

from anymul.backends.base import round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, loop
from anymul.backends.cpu.codegen.gathering import TALLEST
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.layouts import StaticView
from anymul.backends.cpu.codegen.memory import Variable
from anymul.backends.cpu.codegen.packing import transpose
from anymul.backends.cpu.codegen.tasks import Signature, Task, define_task
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Axis, Job, batch_axes, linear
from anymul.core.dtypes import complex64, complex128, float32, float64
from anymul.core.problem import Problem, View
from anymul.core.symbolic import maximum, minimum, truncate

_COLUMNS, _ROWS = range(2)
_CYCLES_PER_TASK = 30_000
_SLICES_PER_CHAIN = 32
_SQUARE = 16
_STORED_ELEMENT, _REDUCED_BYTE, _MIRRORED_ELEMENT = 0.5, 1 / 16, 1.0  # cycles


def elementwise_job(
    code: Code, views: tuple[View, ...], cycles_per_element: float, widest: int = 4096, step: int = 1
) -> Job:
    """Return a job over views of one shape, whose tasks take a multiple of `step` rows."""
    c, elements = views[2], maximum(64, truncate(_CYCLES_PER_TASK / cycles_per_element))
    width = minimum(c.columns, minimum(widest, elements // 64 * 64))
    height = minimum(elements // width, TALLEST)
    axes = [
        Axis.along(c.columns, width, [linear(view).column_stride for view in views]),
        Axis.along(c.rows, round_up(height, step), [linear(view).row_stride for view in views]),
    ]
    return Job(code, views, axes + batch_axes(views), math.prod(c.shape) * cycles_per_element)


@contextmanager
def each_vector(task: Task, lanes: int) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over an elementwise task's vectors, giving each one's row, column and elements left in its row."""
    columns = task.extent(_COLUMNS)
    task.c = task.tabulated(task.c, _ROWS, _COLUMNS)
    with loop(task.extent(_ROWS)) as row, loop(columns, lanes) as column:
        yield row, column, columns - column


def reduction_job(isa: InstructionSet, problem: Problem, partial: View, slices: int, jump: int) -> Job:
    """Return the job that adds split-K's slices, `jump` elements apart, in a fixed order and stores them."""
    views = (partial, partial, *problem.views[2:])
    signature = Signature(
        problem.dtype, tuple(map(StaticView.contiguity, views)), problem.epilogue, problem.semiring
    )
    job = elementwise_job(
        Code(isa, _reduce, (signature,)),
        views,
        _STORED_ELEMENT + slices * (partial.dtype.itemsize * _REDUCED_BYTE),
    )
    return replace(job, epilogue=problem.epilogue, constants=(slices, jump))


def _reduce(module: Module, name: str, signature: Signature) -> None:
    with define_task(module, name, signature) as task:
        dtype, slices = task.a.dtype, task.constants[0]
        lanes = ir.target.get().vector_bytes // dtype.itemsize
        identity = task.semiring.identity(task.dtype) if task.semiring else 0
        zero = ir.constant(identity, {float32: float64, complex64: complex128}.get(dtype, dtype), lanes)
        partial = replace(task.a, batch_stride=task.constants[1])
        with each_vector(task, lanes) as (row, column, count):
            total = Variable(zero)
            with loop(slices, _SLICES_PER_CHAIN) as first:
                chain = Variable(zero)
                with loop(ir.minimum(first + _SLICES_PER_CHAIN, slices), start=first) as index:
                    sums = partial.at(row, column, index).read(lanes, count)
                    chain.value = task.add(chain.value, sums.cast(zero.dtype))
                total.value = task.add(total.value, chain.value)
            task.store(total.value.cast(dtype), count, row, column)


def mirror_job(isa: InstructionSet, c: View) -> Job:
    """Return the job that copies the lower triangle to the upper. All three of its views are of `c`."""
    views = (c.T, c.T, c)
    signature = Signature(c.dtype, tuple(map(StaticView.contiguity, views)))
    return elementwise_job(
        Code(isa, _mirror, (signature,)), views, _MIRRORED_ELEMENT, widest=256, step=_SQUARE
    )


def _mirror(module: Module, name: str, signature: Signature) -> None:
    """Generate the mirror: squares above the diagonal are transposed in registers, the rest row by row."""
    with define_task(module, name, signature) as task:
        lanes = min(_SQUARE, ir.target.get().vector_bytes // task.c.dtype.itemsize)
        rows, columns = task.extent(_ROWS), task.extent(_COLUMNS)
        diagonal = task.start(_ROWS) - task.start(_COLUMNS)
        with loop(rows, lanes) as top, loop(columns, lanes) as left:
            bottom, right = ir.minimum(top + lanes, rows), ir.minimum(left + lanes, columns)
            whole = (bottom - top).equals(lanes) & (right - left).equals(lanes) & (left >= diagonal + bottom)
            with either(whole) as (square, ragged):
                with square:
                    vectors = [task.a.T.at(left + i, top).read(lanes) for i in range(lanes)]
                    for i, values in enumerate(transpose(vectors)):
                        task.c.at(top + i, left).write(values, lanes)
                with ragged, loop(ir.minimum(bottom, right - diagonal - 1), start=top) as row:
                    first = ir.maximum(diagonal + row + 1, left)
                    task.c.at(row, first).write(
                        task.a.at(row, first).read(lanes, right - first), right - first
                    )
