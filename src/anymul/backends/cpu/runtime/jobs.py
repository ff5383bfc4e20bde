"""Jobs: a generated task, the grid of blocks that it runs on, and the launch that runs them."""

from __future__ import annotations

import ctypes
import math
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from anymul.backends.base import Launch, ceil_div, round_up
from anymul.backends.cpu import toolchain
from anymul.backends.cpu.isa import BASELINE
from anymul.backends.cpu.machine import CLOCK
from anymul.backends.cpu.runtime import cpython, scheduler, threads
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.scheduler import Header
from anymul.core.epilogue.program import Program
from anymul.core.problem import View
from anymul.core.symbolic import deferred

_CYCLES_PER_THREAD = 4_400  # less work than this is done sooner than handed over
_CYCLES_PER_TASK = 150_000
_CYCLES_PER_CLAIM = 20_000  # short tasks are claimed several at a time
_CYCLES_WITH_GIL = 50_000  # getting the GIL back can take far longer than a small product
_CYCLES_UNINTERRUPTED = 0.25 * CLOCK


def useful_threads(cycles: float, available: int | None = None) -> int:
    """Return how many of the `available` threads this much work can keep busy.

    By default all that a launch may find are available, so that it suits a later `set_num_threads` too.
    """
    available = available or max(threads.get_num_threads(), threads.default_threads())
    return max(1, min(available, int(cycles / _CYCLES_PER_THREAD)))


class Axis(NamedTuple):
    """An axis of the grid, of which each task takes `step`."""

    length: int
    step: int
    jumps: tuple[int, ...]  # in elements of each view, from one task to the next

    @staticmethod
    def along(length: int, step: int, strides: Sequence[int]) -> Axis:
        return Axis(length, step, tuple(step * stride for stride in strides))

    @property
    def steps(self) -> int:
        return ceil_div(self.length, self.step)


def batch_axes(views: Sequence[View], matrices: int = 1) -> list[Axis]:
    """Return the batch's axes, innermost first and at least one. A task takes `matrices` along that one."""
    lengths = reversed(views[2].shape[:-2] or (1,))
    strides = zip(*(reversed(view.batch_strides or (0,)) for view in views), strict=True)
    return [
        Axis.along(length, 1 if axis else matrices, each)
        for axis, (length, each) in enumerate(zip(lengths, strides, strict=True))
    ]


def task_count(cycles: float) -> int:
    """Return into how many equal tasks to cut work that loses nothing by being cut."""
    return round_up(int(cycles / _CYCLES_PER_TASK) + 1, useful_threads(cycles))


@dataclass(frozen=True)
class Job:
    code: Code
    views: tuple[View, ...]  # a, b, c and the epilogue's arrays
    axes: Sequence[Axis]  # the first changes fastest
    cycles: float
    epilogue: Program | None = None
    constants: tuple[int, ...] = ()

    def precompile(self) -> None:
        self.code.binary()
        Code(BASELINE, scheduler.generate).binary()

    def launcher(self, lazy: bool = False) -> Launch:
        """Return the job's launch, whose result is 0 unless a task abandoned the job.

        The job's numbers may be symbolic. If it is `lazy`, its code is compiled when it is first launched.
        """
        views = len(self.views)
        words = views + (self.epilogue.scalars if self.epilogue else 0)
        integers = words if self.epilogue and self.epilogue.dtype.is_exact else views
        table = [views, integers, words, len(self.axes)]  # the header from VIEWS on
        for axis in self.axes:
            jumps = (jump * view.dtype.itemsize for jump, view in zip(axis.jumps, self.views, strict=True))
            table += (axis.steps, axis.step, axis.length, *jumps)
        for view in self.views:
            table += (view.row_stride, view.column_stride, (0, *view.batch_strides)[-1])
        table += self.constants
        layout, tasks = _table_layout(len(table)), math.prod(axis.steps for axis in self.axes)
        return deferred(_lazy_launch if lazy else _launch)(
            self.code, tasks, self.cycles, layout, tuple(table)
        )


@cache
def _table_layout(words: int) -> struct.Struct:
    return struct.Struct(f"{Header.VIEWS + words}q")


def _launch(code: Code, tasks: int, cycles: float, layout: struct.Struct, table: Sequence[int]) -> Launch:
    """Bind the scheduler to a job's table. This runs for each new shape, so it is kept short."""
    team = min(tasks, int(cycles / _CYCLES_PER_THREAD) or 1)
    grain = 1 if tasks == 1 else min(int(tasks * _CYCLES_PER_CLAIM / cycles), tasks // useful_threads(cycles))
    task, pool, keeps_gil = code.address(), threads.pool_address(), cycles < _CYCLES_WITH_GIL
    launch = _scheduler()(layout.pack(task, pool, cpython.NONE, tasks, grain or 1, team, keeps_gil, *table))
    return partial(_interruptibly, launch) if cycles > _CYCLES_UNINTERRUPTED else launch


def _lazy_launch(*job: Any) -> Launch:
    built: list[Launch] = []

    def launch(*given: Any) -> object:
        if not built:
            built.append(_launch(*job))
        return built[0](*given)

    return launch


@cache
def _scheduler() -> Callable[[bytes], Launch]:
    """Load the scheduler, and return the function that binds it to a table."""
    for name in cpython.FUNCTIONS:
        toolchain.define(name, cpython.address_of(name))
    if sys.platform == "win32":
        yielding = ctypes.windll.kernel32.SwitchToThread
    else:
        yielding = ctypes.CDLL(None).sched_yield
    toolchain.define(scheduler.YIELD, ctypes.cast(yielding, ctypes.c_void_p).value or 0)
    return cpython.builtin_factory("launch", Code(BASELINE, scheduler.generate).address())


def _interruptibly(launch: Launch, stream: None, *arguments: Any) -> object:
    """Run a long job so that Ctrl-C stops it. Only the main thread handles signals."""
    return launch(threading.current_thread() is threading.main_thread() or None, *arguments)
