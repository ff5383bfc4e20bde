"""Enqueues compiled programs, in order with their arrays' events."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyopencl as cl

from anymul.backends.base import Launch
from anymul.backends.opencl.runtime.compiler import load
from anymul.backends.opencl.runtime.pyopencl_internals import replace_events
from anymul.core.operands import Slot
from anymul.core.symbolic import deferred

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


class Executable:
    """A compiled program, which serves every shape, and any queue of its device.

    Every pass takes the sizes, then a buffer and an offset for each array, then the scalars.
    """

    def __init__(
        self, binary: bytes, passes: Sequence[tuple[str, int]], sizes: int, scalar_type: Any
    ) -> None:
        """`passes` holds each one's name and work-group size, and `sizes` counts the leading arguments."""
        self._binary, self._passes, self._sizes, self._scalar_type = binary, passes, sizes, scalar_type
        self._kernels = lru_cache(maxsize=32)(self._make_kernels)

    @deferred
    def bind(self, sizes: tuple[int, ...], groups: tuple[int, ...]) -> Launch:
        """Return the launch for these sizes, with this many work-groups in each pass."""
        return partial(self._launch, sizes, groups)

    def _launch(
        self, sizes: Sequence[int], groups: Sequence[int], queue: cl.CommandQueue, *slots: Any
    ) -> None:
        arguments: list[Any] = [*sizes]
        kinds: list[type | None] = []
        waits: list[cl.Event] = []
        written = slots[Slot.C].events
        superseded = len(written)
        for item in slots:
            if isinstance(item, Location):
                arguments += item.buffer, item.offset
                kinds.append(type(item.buffer))
                waits += item.events
            elif item is not None:
                arguments.append(item)
                kinds.append(None)
        with _launching, out_of_memory():
            kernels = self._kernels(queue.context, queue.device, *kinds)
            for (kernel, group_size), count in zip(kernels, groups, strict=True):
                waits = [kernel(queue, (count,), group_size, *arguments, g_times_l=True, wait_for=waits)]
            if queue.properties & _UNORDERED and not {*kinds} <= {cl.Buffer, None}:
                _hold(arguments, until=waits[0])
        replace_events(written, superseded, waits[0])

    def _make_kernels(
        self, context: cl.Context, device: cl.Device, *kinds: type | None
    ) -> list[tuple[cl.Kernel, tuple[int]]]:
        """Return each pass's kernel object and work-group size.

        `kinds` has each array's class of memory, and None for a scalar. Each mix gets objects of its own:
        once an argument has held shared virtual memory, NVIDIA's driver refuses a buffer in its place.
        """
        types: list[Any] = [np.int64] * self._sizes
        for kind in kinds:
            types += [None, np.int64] if kind else [self._scalar_type]
        program = load(context, device, self._binary)
        kernels = [(cl.Kernel(program, name), (group_size,)) for name, group_size in self._passes]
        for kernel, _ in kernels:
            kernel.set_scalar_arg_dtypes(types)
        return kernels


# Each path of each kind of call builds its own launch, and making kernel objects takes milliseconds.
executable = lru_cache(maxsize=512)(Executable)


def _hold(memory: object, until: cl.Event) -> None:
    """Keep memory alive until an event completes.

    A pool reuses a block as soon as its array is dropped, which is safe only on an in-order queue.
    """
    while _in_use and _in_use[0][0].command_execution_status <= cl.command_execution_status.COMPLETE:
        _in_use.popleft()
    _in_use.append((until, memory))
