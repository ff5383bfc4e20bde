"""Jobs: a generated task, the grid of blocks that it runs on, and the launch that runs them."""

from __future__ import annotations

import ctypes
import math
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from types import MethodType
from typing import Any, NamedTuple

from anymul.backends import llvm_jit
from anymul.backends.base import Launch, ceil_div, round_up
from anymul.backends.cpu.codegen import gathering
from anymul.backends.cpu.isa import BASELINE
from anymul.backends.cpu.runtime import cpython, scheduler, threads
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.scheduler import CYCLES_PER_THREAD, Header
from anymul.core.encoding import Encoding
from anymul.core.epilogue.program import Program
from anymul.core.problem import TensorView, View
from anymul.core.symbolic import deferred

_CYCLES_PER_TASK = 150_000


def useful_threads(cycles: float, available: int | None = None) -> int:
    """Return how many of the `available` threads this much work can keep busy.

    By default all that a launch may find are available, so that it suits a later `set_num_threads` too.
    """
    available = available or threads.most_threads()
    wanted = int(cycles / CYCLES_PER_THREAD) or 1
    return wanted if wanted < available else available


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


def linear(view: View) -> View:
    """Return the view as the grid steps over it. A task finds its own block of a `TensorView`."""
    if not isinstance(view, TensorView):
        return view
    return View(view.dtype, view.shape, (*view.batch_strides, 0, 0))


def batch_axes(views: Sequence[View], matrices: int = 1) -> list[Axis]:
    """Return the batch's axes, innermost first and at least one. A task takes `matrices` along that one."""
    lengths = reversed(views[2].shape[:-2] or (1,))
    strides = zip(*(reversed(view.batch_strides or (0,)) for view in views), strict=True)
    return [
        Axis.along(length, 1 if axis else matrices, each)
        for axis, (length, each) in enumerate(zip(lengths, strides, strict=True))
    ]


@deferred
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
        table: list[float] = [views, integers, words, len(self.axes)]  # the header from VIEWS on
        for axis in self.axes:
            jumps = (jump * view.dtype.itemsize for jump, view in zip(axis.jumps, self.views, strict=True))
            table += (axis.steps, axis.step, axis.length, *jumps)
        for view in self.views:
            table += (view.row_stride, view.column_stride, (0, *view.batch_strides)[-1])
        table += [  # a quantised operand's K
            view.rows if side else view.columns
            for side, view in enumerate(self.views)
            if isinstance(view.dtype, Encoding)
        ]
        table += gathering.with_axes(self.views, self.constants)
        table = [threads.pool_address(), math.prod(axis.steps for axis in self.axes), self.cycles, *table]
        pack = _table_layout(len(table)).pack
        if lazy:
            return _lazy_launch(self.code, pack, table)
        address = self.code.address()
        return _bound(_scheduler(), deferred(pack)(address, *table))


_bound = deferred(MethodType)


@cache
def _table_layout(words: int) -> struct.Struct:
    """Return the layout of a task's address and so many more words."""
    return struct.Struct(f"{Header.CYCLES:d}qd{words - Header.CYCLES}q")


@deferred
def _lazy_launch(code: Code, pack: Callable[..., bytes], table: Sequence[float]) -> Launch:
    built: list[Launch] = []

    def launch(*given: Any) -> object:
        if not built:
            built.append(MethodType(_scheduler(), pack(code.address(), *table)))
        return built[0](*given)

    return launch


@cache
def _scheduler() -> Callable[..., object]:
    """Load the scheduler, a function of a job's table and then of a launch's arguments."""
    for name in cpython.FUNCTIONS:
        llvm_jit.define(name, cpython.address_of(name))
    if sys.platform == "win32":
        yielding = ctypes.windll.kernel32.SwitchToThread
    else:
        yielding = ctypes.CDLL(None).sched_yield
    llvm_jit.define(scheduler.YIELD, ctypes.cast(yielding, ctypes.c_void_p).value or 0)
    return cpython.builtin("launch", Code(BASELINE, scheduler.generate).address())
