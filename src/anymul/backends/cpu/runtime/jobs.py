"""Jobs: a generated task, the grid of blocks that it runs on, and the launch that runs them."""

from __future__ import annotations

import ctypes
import math
import sys
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import binding as llvm

from anymul.backends.base import Launch, ceil_div, round_up
from anymul.backends.cpu.isa import BASELINE
from anymul.backends.cpu.machine import CLOCK
from anymul.backends.cpu.runtime import scheduler, threads
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.scheduler import Header
from anymul.core.epilogue.program import Program
from anymul.core.problem import View

_CYCLES_PER_THREAD = 4_400  # less work than this is done sooner than handed over
_CYCLES_PER_TASK = 150_000
_CYCLES_PER_CLAIM = 20_000  # short tasks are claimed several at a time
_CYCLES_WITH_GIL = 50_000  # getting the GIL back can take far longer than a small product
_CYCLES_UNINTERRUPTED = 0.25 * CLOCK
_METH_FASTCALL = 0x80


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

    def launcher(self) -> Launch:
        """Return the job's launch, whose result is 0 unless a task abandoned the job."""
        new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        launch = new_builtin(("PyCFunction_NewEx", ctypes.pythonapi))(_scheduler(), self._table(), None)
        return partial(_interruptibly, launch) if self.cycles > _CYCLES_UNINTERRUPTED else launch

    def _table(self) -> bytes:
        tasks = math.prod(axis.steps for axis in self.axes)
        team = min(tasks, useful_threads(self.cycles, threads.MAX_THREADS))
        words = len(self.views) + (self.epilogue.scalars if self.epilogue else 0)
        grain = min(int(tasks * _CYCLES_PER_CLAIM / self.cycles), tasks // useful_threads(self.cycles))
        header = {
            Header.TASK: self.code.address(),
            Header.POOL: threads.pool_address(),
            Header.NONE: id(None),
            Header.TASKS: tasks,
            Header.GRAIN: max(1, grain),
            Header.THREADS: team,
            Header.KEEPS_GIL: self.cycles < _CYCLES_WITH_GIL,
            Header.VIEWS: len(self.views),
            Header.INTEGERS: words if self.epilogue and self.epilogue.dtype.is_exact else len(self.views),
            Header.WORDS: words,
            Header.AXES: len(self.axes),
        }
        table = array("q", (header[field] for field in sorted(header)))
        for axis in self.axes:
            jumps = (jump * view.dtype.itemsize for jump, view in zip(axis.jumps, self.views, strict=True))
            table.extend((axis.steps, axis.step, axis.length, *jumps))
        for view in self.views:
            table.extend((view.row_stride, view.column_stride, (0, *view.batch_strides)[-1]))
        table.extend(self.constants)
        return table.tobytes()


@cache
def _scheduler() -> int:
    """The address of a PyMethodDef for the scheduler's entry."""
    for name in scheduler.PYTHON_API:
        llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    if sys.platform == "win32":
        yielding = ctypes.windll.kernel32.SwitchToThread
    else:
        yielding = ctypes.CDLL(None).sched_yield
    llvm.add_symbol(scheduler.YIELD, ctypes.cast(yielding, ctypes.c_void_p).value)
    label = ctypes.create_string_buffer(b"launch")
    entry = Code(BASELINE, scheduler.generate).address()
    definition = (ctypes.c_void_p * 4)(ctypes.addressof(label), entry, _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((label, definition)))  # builtins refer to it to the very end
    return ctypes.addressof(definition)


def _interruptibly(launch: Launch, stream: None, *arguments: Any) -> object:
    """Run a long job beside the main thread, which stays in Python to handle Ctrl-C."""
    main = threading.main_thread()
    if threading.current_thread() is not main or not main.is_alive():  # no thread can start during exit
        return launch(stream, *arguments)
    from concurrent.futures import ThreadPoolExecutor, wait

    status = ctypes.c_int64(0)
    with ThreadPoolExecutor(1) as executor:
        try:
            future = executor.submit(lambda: launch(ctypes.addressof(status), *arguments))
            while not wait([future], timeout=0.1).done:
                pass
            return future.result()
        finally:
            status.value = 1
