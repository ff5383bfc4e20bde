"""Compiles OpenCL C through the shared cache, and enqueues it in order with its arrays' events."""

from __future__ import annotations

import contextlib
import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pyopencl as cl

from anymul import cache

_pack_long = struct.Struct("q").pack


class BuildError(RuntimeError):
    """The driver's compiler refused a program. The message holds its log."""


@dataclass(slots=True)
class Location:
    """An address: OpenCL has buffers where others have pointers. `events` write to the array there."""

    buffer: Any
    offset: int = 0
    events: list[cl.Event] = field(default_factory=list, compare=False)

    def __add__(self, nbytes: int) -> Location:
        return Location(self.buffer, self.offset + nbytes, self.events)


@contextlib.contextmanager
def out_of_memory() -> Iterator[None]:
    """Raise the driver's refusal as Python's `MemoryError`. It may come only at a buffer's first use."""
    try:
        yield
    except cl.MemoryError as error:
        raise MemoryError(f"the OpenCL device is out of memory: {error}") from error


def compile_source(device: cl.Device, source: str, options: Sequence[str] = ()) -> bytes:
    """The device's binary for a program."""
    # Without this option, a float32 quotient or root may be three units off in the last place.
    if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options = [*options, "-cl-fp32-correctly-rounded-divide-sqrt"]
    program = _built(cl._Program(_compiling_context(device), source), device, options)
    return bytes(cl.Program(program).binaries[0])


def cached_binary(device: cl.Device, source: str) -> bytes:
    key = ("opencl", device.platform.version, device.name, device.driver_version, source)
    return cache.fetch(key, lambda: compile_source(device, source, ["-w"]))


@lru_cache(maxsize=256)
def load(context: cl.Context, device: cl.Device, binary: bytes) -> cl.Program:
    return cl.Program(_built(cl._Program(context, [device], [binary]), device, ()))


@lru_cache
def _compiling_context(device: cl.Device) -> cl.Context:
    return cl.Context([device])


def _built(program: cl._Program, device: cl.Device, options: Sequence[str]) -> cl._Program:
    """`cl.Program.build` would add a cache of its own, and options from the environment."""
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return program.build(" ".join(options).encode(), [device])
    except cl.Error as error:
        log = program.get_build_info(device, cl.program_build_info.LOG)
        raise BuildError(f"{device.name} could not build a kernel:\n{log or error}") from error


class Pass(NamedTuple):
    """A kernel of a program, and its one-dimensional grid."""

    name: str
    groups: int
    group_size: int


class Launcher:
    """Runs a program's passes, one after another, on any queue of a device.

    Every pass takes `sizes`, then a buffer and an offset for each array, then the scalars.
    """

    def __init__(
        self, binary: bytes, passes: Sequence[Pass], sizes: Sequence[int], scalar_type: Any, swap: bool
    ) -> None:
        self._grids = [((step.groups * step.group_size,), (step.group_size,)) for step in passes]
        self._first_array, self._swap = len(sizes), swap
        self._kernels = lru_cache(maxsize=4)(partial(_kernels, binary, passes, sizes))
        self._scalar_type = scalar_type
        self._lock = threading.Lock()  # a kernel object holds its arguments until it is enqueued

    def __call__(self, queue: cl.CommandQueue, a: Location, b: Location, c: Location, *rest: Any) -> None:
        buffers: list[tuple[int, Any]] = []
        numbers: list[tuple[int, Any]] = []
        waits: list[cl.Event] = []
        position, superseded = self._first_array, len(c.events)
        for item in (b, a, c, *rest) if self._swap else (a, b, c, *rest):
            if isinstance(item, Location):
                buffers.append((position, item.buffer))
                numbers.append((position + 1, _pack_long(item.offset)))
                waits += item.events
                position += 2
            elif item is not None:
                numbers.append((position, self._scalar_type(item)))
                position += 1
        with self._lock, out_of_memory():
            for kernel, grid in zip(self._kernels(queue.context, queue.device), self._grids, strict=True):
                for position, buffer in buffers:
                    kernel.set_arg(position, buffer)
                for position, number in numbers:
                    kernel._set_arg_buf(position, number)  # `set_arg` takes 6 us to rule out the other kinds
                waits = [cl.enqueue_nd_range_kernel(queue, kernel, *grid, None, waits)]
        # The new event follows the old, so it replaces them. `Array.add_event` would wait for them.
        c.events[:superseded] = waits


def _kernels(
    binary: bytes, passes: Sequence[Pass], sizes: Sequence[int], context: cl.Context, device: cl.Device
) -> list[Any]:
    kernels = [cl.Kernel(load(context, device, binary), step.name) for step in passes]
    for kernel in kernels:
        for position, size in enumerate(sizes):
            kernel.set_arg(position, _pack_long(size))
    return kernels
