"""PyOpenCL arrays. Work goes on the first operand's queue, after every array's events."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import cast

import numpy as np
import pyopencl as cl
import pyopencl.array

from anymul import backends
from anymul.arrays.base import Array, Library
from anymul.backends.base import Device, Launch
from anymul.backends.opencl.device import OpenCLDevice
from anymul.backends.opencl.kernels import copying
from anymul.backends.opencl.runtime import pyopencl_internals
from anymul.backends.opencl.runtime.launcher import Location, out_of_memory
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.problem import ALIGNMENT, View, dense
from anymul.core.symbolic import deferred


class PyOpenCL(Library):
    name = "PyOpenCL"
    byte_strides = True

    @staticmethod
    def signature(array: Array) -> Hashable:
        queue = array.queue
        return (
            array.dtype,
            array.offset % ALIGNMENT,
            array.context.int_ptr,
            queue and queue.device,
            array.shape,
            array.strides,
        )

    @staticmethod
    def address(array: Array) -> Location:
        return Location(array.base_data, array.offset, array.events)

    def owns(self, array: object) -> bool:
        return isinstance(array, cl.array.Array)

    def front_end(self, arrays: Sequence[Array]) -> None:
        """Check that the arrays can meet in one kernel. PyOpenCL has no front end to take the call."""
        ours = list(filter(self.owns, arrays))
        if ours[0].queue is None:
            raise ValueError("matmul: the first operand has no queue; give it one with with_queue()")
        if len(set(map(self.device, ours))) == 1 and len({array.context for array in ours}) > 1:
            raise ValueError(f"matmul: the arrays are in two OpenCL contexts on {self.device(ours[0])}")

    def device(self, array: Array) -> Device:
        handle = array.queue.device if array.queue else array.context.devices[0]
        devices = cast(Sequence[OpenCLDevice], backends.devices_of("opencl"))
        return next(device for device in devices if device.handle == _whole_device(handle))

    def view(self, array: Array) -> View:
        size = array.dtype.itemsize
        if not array.dtype.isnative or any(n % size for n in (array.offset, *array.strides)):
            raise TypeError(
                f"matmul: OpenCL cannot read {array.dtype.str} at offset {array.offset} with strides "
                f"{array.strides}; it needs native byte order and whole elements"
            )
        strides = tuple(stride // size for stride in array.strides)
        return View(dtypes.named(array.dtype.name), array.shape, strides, array.offset % ALIGNMENT == 0)

    def adopt(self, array: object) -> Array:
        raise TypeError(f"matmul: PyOpenCL arrays cannot be mixed with a {type(array).__name__}")

    def allocator(self, view: View, device: Device) -> Callable[[Array], Array]:
        strides = tuple(stride * view.dtype.itemsize for stride in view.strides)
        return _allocator(cast(OpenCLDevice, device), view.shape, view.dtype.numpy, strides)

    def stream(self, device: Device) -> Callable[[Array], cl.CommandQueue]:
        return attrgetter("queue")

    def cast(self, array: Array, dtype: DType) -> Array:
        if array.dtype == dtype.numpy:
            return array
        result = self.allocator(dense(dtype, array.shape), self.device(array))(array)
        self.assign(result, array)
        return result

    def assign(self, out: Array, values: Array) -> None:
        """Copy with a kernel of ours, since PyOpenCL's take neither strided arrays nor 16-bit floats."""
        if not self.owns(values):
            assert values == 0, "the only number that anymul assigns"
            out.add_event(cl.enqueue_fill(out.queue, out.data, b"\0", out.nbytes))
        elif out.size:
            launch = _copier(self.device(values), self.view(values), self.view(out))
            launch(values.queue or out.queue, self.address(values), self.address(out))

    def overlap(self, first: View, second: View) -> Callable[[Array, Array], bool]:
        (first_start, first_end), (second_start, second_end) = first.span, second.span
        return _overlap_test(second_start - first_end, second_end - first_start)


@deferred
def _allocator(
    device: OpenCLDevice, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]
) -> Callable[[Array], Array]:
    nbytes = math.prod(shape) * dtype.itemsize

    def allocate(like: Array) -> Array:
        device.check_allocation(nbytes)
        with out_of_memory():
            return pyopencl_internals.empty(shape, dtype, strides, like)

    return allocate


@deferred
def _overlap_test(low: int, high: int) -> Callable[[Array, Array], bool]:
    """Return a test of whether two arrays share a buffer, and start between `low` and `high` bytes apart."""

    def overlaps(x: Array, y: Array) -> bool:
        (x_memory, x_start), (y_memory, y_start) = _place(x), _place(y)
        return x_memory == y_memory and low < x_start - y_start < high

    return overlaps


@lru_cache(maxsize=64)
def _copier(device: Device, source: View, target: View) -> Launch:
    return copying.build(device.kernels[0], source, target)


def _whole_device(handle: cl.Device) -> cl.Device:
    return _whole_device(handle.parent_device) if handle.parent_device else handle


def _place(array: Array) -> tuple[int, int]:
    """Return what identifies an array's memory, and its offset there. Sub-buffers share their parent's."""
    memory = array.base_data
    if memory is None or hasattr(memory, "svm_ptr"):
        return 0, getattr(memory, "svm_ptr", 0) + array.offset
    if parent := memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT):
        return parent.int_ptr, memory.offset + array.offset
    return memory.int_ptr, array.offset


LIBRARY = PyOpenCL()
