"""Grouped products: tasks that run the blocked loop nest on each run that the offsets give them.

Along M a task takes a block of rows, whichever groups they are in, so uneven groups still share out evenly.
Along K it takes a block of one group's result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from llvmlite.ir import Module

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import either, loop, while_
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Variable
from anymul.backends.cpu.codegen.tasks import BATCH, COLUMNS, DEPTH, ROWS, Signature, Task, define_task
from anymul.backends.cpu.kernels.base import grid
from anymul.backends.cpu.kernels.blocked import loops
from anymul.backends.cpu.kernels.blocked.blocking import BlockedConfig, Blocking
from anymul.backends.cpu.kernels.blocked.nests import nest_for
from anymul.backends.cpu.runtime.jobs import Axis, useful_threads
from anymul.core.dtypes import int64
from anymul.core.problem import Problem, View
from anymul.core.symbolic import deferred, maximum, minimum

_TASKS_PER_THREAD = 4  # each cut through a group packs its matrix once more
_WIDE_TILES = 4  # a task that is at least so many tiles wide loses little by reading A again


def typical(problem: Problem) -> Problem:
    """Return the stack of equal matrices that stands for a grouped product where costs are weighed."""
    length = problem.m if problem.ragged == "m" else problem.k
    # An axis of length 1 would lose its stride, and with it the layout.
    count = minimum(maximum(length, 2), problem.count)
    run = minimum(maximum(ceil_div(length, count), 2), length)

    def cut(view: View, axis: int | None) -> View:
        return (view.resized(axis, run) if axis else view).resized(0, count)

    problem, along_m = replace(problem, ragged=None), problem.ragged == "m"
    if along_m:
        return problem.with_views(cut(problem.a, -2), cut(problem.b, None), lambda view: cut(view, -2))
    return problem.with_views(cut(problem.a, -1), cut(problem.b, -2), lambda view: cut(view, None))


def chain(problem: Problem) -> int:
    """Return the interval of accumulator promotion. It grows with K alone, so that few chains are added."""
    return 64 if problem.k <= 2**12 else 128 if problem.k <= 2**14 else 256


def unsplit(problem: Problem, config: BlockedConfig) -> BlockedConfig:
    """Return the config with K in one slice."""
    if config.on_amx:
        return replace(config, split=0)
    # Shallow blocks are wide, and then threads do not wait for each other at the same new pages of C.
    depth = min(config.depth, typical(problem).k) if problem.ragged == "k" else config.depth
    return replace(config, split=0, chain=chain(problem), depth=round_up(depth, chain(problem)))


def axes(problem: Problem, blocking: Blocking, cycles: float) -> list[Axis]:
    """Return the job's grid."""
    if problem.ragged == "k":
        return grid(problem, blocking.config, *blocking.task_size(cycles))
    team, nr = deferred(useful_threads)(cycles), blocking.nr
    across = maximum(ceil_div(problem.n, blocking.nc), minimum(team, problem.n // (_WIDE_TILES * nr)))
    width = round_up(ceil_div(problem.n, across), nr)
    down = ceil_div(1 + minimum(team - 1, 1) * (team * _TASKS_PER_THREAD - 1), ceil_div(problem.n, width))
    height = minimum(ceil_div(problem.m, down), blocking.room // width - blocking.mr)
    return grid(problem, blocking.config, height, width, matrices=problem.count)


def generate(module: Module, name: str, signature: Signature, variant: loops.Variant, ragged: str) -> None:
    """Generate the task of a product whose offsets cut M, or K."""
    with define_task(module, name, signature) as task:
        task.decode_for(variant.primitive)
        if ragged == "m":
            each_run(task, task.extent(ROWS), lambda part: nest_for(part, variant).generate())
        else:
            _run_of_k(task, variant)


def _offset(task: Task, group: Index, low: Index, high: Value) -> Value:
    """Load an offset, and clamp it: another thread may have changed it since it was checked."""
    offset = task.extras[-1].at(batch=group).start.load().cast(int64)
    return ir.minimum(ir.maximum(offset, low), high)


def each_run(task: Task, tallest: Index, multiply: Callable[[Task], None]) -> None:
    """Multiply each group's part of the task's rows, `tallest` at a time, and clear the rows of no group."""
    top, count = task.start(ROWS), task.extent(BATCH)
    bottom, group, beyond = top + task.extent(ROWS), Variable(0), Variable(count)
    with while_(lambda: group.value < beyond.value):  # find the first group that ends below the top
        middle = (group.value + beyond.value) >> 1
        is_above = _offset(task, middle, top, bottom).equals(top)
        group.value = ir.select(is_above, middle + 1, group.value)
        beyond.value = ir.select(is_above, beyond.value, middle)
    start = Variable(top)
    with while_(lambda: (group.value < count) & (start.value < bottom)):
        end, index = _offset(task, group.value, start.value, bottom), group.value
        with loop(end, tallest, start=start.value) as row:
            a, *results = (matrix.at(row - top, 0, index) for matrix in (task.a, task.c, *task.extras))
            multiply(task.part(ROWS, ir.minimum(end - row, tallest), (a, task.b.at(batch=index), *results)))
        start.value, group.value = end, index + 1
    _clear(task.c.at(start.value - top), bottom - start.value, task.extent(COLUMNS))


def _run_of_k(task: Task, variant: loops.Variant) -> None:
    length, is_first = task.extent(DEPTH), task.start(BATCH).equals(0)
    start = ir.select(is_first, 0, _offset(task, ir.select(is_first, 0, -1), 0, length))
    end = _offset(task, 0, start, length)
    with either(end > start) as (summing, empty):
        with summing:
            matrices = task.a.at(0, start), task.b.at(start), task.c, *task.extras
            nest_for(task.part(DEPTH, end - start, matrices), variant).generate()
        with empty:
            _clear(task.c, task.extent(ROWS), task.extent(COLUMNS))


def _clear(c: Matrix, rows: Value, columns: Value) -> None:
    lanes = ir.target.get().vector_bytes // max(c.dtype.itemsize, 4)
    with loop(rows) as row, loop(columns, lanes) as column:
        c.at(row, column).write(ir.constant(0, c.dtype, lanes), columns - column)
