"""Enqueues compiled programs, in order with their arrays' events."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pyopencl as cl

from anymul.backends.base import ceil_div
from anymul.backends.opencl.codegen.program import Pass
from anymul.backends.opencl.runtime.compiler import load

_launching = threading.Lock()  # a kernel object holds its arguments until it is enqueued
_UNORDERED = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
_in_use: deque[tuple[cl.Event, object]] = deque()


@dataclass(slots=True)
class Location:
    """An address on the device: a buffer and an offset, with the `events` that write to the array there."""

    buffer: Any
    offset: int = 0
    events: list[cl.Event] = field(default_factory=list, compare=False)

    def __add__(self, nbytes: int) -> Location:
        return Location(self.buffer, self.offset + nbytes, self.events)


class out_of_memory:
    """Raises the driver's refusal as Python's `MemoryError`. It may come only at a buffer's first use."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, cl.MemoryError):
            raise MemoryError(f"the OpenCL device is out of memory: {error}") from error


class Launcher:
    """Runs a program's passes, one after another, on any queue of a device.

    Every pass takes `sizes`, then a buffer and an offset for each array, then the scalars.
    """

    def __init__(
        self, binary: bytes, passes: Sequence[Pass], sizes: Sequence[int], scalar_type: Any, swap: bool
    ) -> None:
        self._binary, self._names = binary, [step.name for step in passes]
        self._grids = [((ceil_div(step.items, step.group_size),), (step.group_size,)) for step in passes]
        self._sizes, self._scalar_type, self._swap = sizes, scalar_type, swap
        self._kernels = lru_cache(maxsize=8)(self._find_kernels)

    def __call__(self, queue: cl.CommandQueue, a: Location, b: Location, c: Location, *rest: Any) -> None:
        arguments: list[Any] = [*self._sizes]
        kinds: list[type | None] = []
        waits: list[cl.Event] = []
        superseded = len(c.events)
        for item in (b, a, c, *rest) if self._swap else (a, b, c, *rest):
            if isinstance(item, Location):
                arguments += item.buffer, item.offset
                kinds.append(type(item.buffer))
                waits += item.events
            elif item is not None:
                arguments.append(item)
                kinds.append(None)
        kernels = self._kernels(queue.context, queue.device, *kinds)
        with _launching, out_of_memory():
            for kernel, grid in zip(kernels, self._grids, strict=True):
                waits = [kernel(queue, *grid, *arguments, g_times_l=True, wait_for=waits)]
            if queue.properties & _UNORDERED and not {*kinds} <= {cl.Buffer, None}:
                _hold(arguments, until=waits[0])
        # The new event follows the old, so it replaces them. `Array.add_event` would wait for them.
        c.events[:superseded] = waits

    def _find_kernels(self, context: cl.Context, device: cl.Device, *kinds: type | None) -> list[cl.Kernel]:
        """Return each pass's kernel. `kinds` has each array's class of memory, and None for a scalar."""
        types: list[Any] = [np.int64] * len(self._sizes)
        for kind in kinds:
            types += [None, np.int64] if kind else [self._scalar_type]
        program = load(context, device, self._binary)
        return [_kernel(program, name, tuple(types), kinds) for name in self._names]


def _hold(memory: object, until: cl.Event) -> None:
    """Keep memory alive until an event completes.

    A pool reuses a block as soon as its array is dropped, which is safe only on an in-order queue.
    """
    while _in_use and _in_use[0][0].command_execution_status <= cl.command_execution_status.COMPLETE:
        _in_use.popleft()
    _in_use.append((until, memory))


@lru_cache(maxsize=512)
def _kernel(program: cl.Program, name: str, types: tuple[Any, ...], kinds: Hashable) -> cl.Kernel:
    """Return a kernel object, a separate one for each mix of `kinds`.

    Once an argument has held shared virtual memory, NVIDIA's driver refuses a buffer in its place.
    """
    kernel = cl.Kernel(program, name)
    kernel.set_scalar_arg_dtypes(types)
    return kernel
