"""An OpenCL device: its kernels, its memory, and a queue of its own for products of host arrays."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pyopencl as cl

from anymul.backends.base import Buffer, Device, round_bits
from anymul.backends.opencl.hardware import Hardware
from anymul.backends.opencl.kernels.direct import Direct
from anymul.backends.opencl.kernels.dots import Dots
from anymul.backends.opencl.kernels.packed import Packed
from anymul.backends.opencl.kernels.refinement import OpenCLRefiner
from anymul.backends.opencl.kernels.tiled import Tiled
from anymul.backends.opencl.kernels.tiny import LARGEST_TINY, Tiny
from anymul.backends.opencl.runtime.launcher import Location, out_of_memory
from anymul.core.dtypes import DType
from anymul.core.problem import ALIGNMENT


class OpenCLDevice(Device):
    kind = "opencl"
    measured = True  # PyOpenCL has no product of its own to defer to

    def __init__(self, index: int, handle: cl.Device, hardware: Hardware | None = None) -> None:
        """Wrap a PyOpenCL device. `hardware` overrides what the driver reports, to run another's kernels."""
        self.index, self.handle = index, handle
        self.hardware = hardware or Hardware.of(handle)
        self.name = handle.name.strip()
        self.architecture = f"{handle.platform.name} {self.name}"
        self.memory = handle.global_mem_size
        self.borrow_limit = self.hardware.allocation_limit if self.hardware.is_cpu else 0
        self.alignments = () if self.hardware.is_cpu else (ALIGNMENT,)
        large = Packed if self.hardware.is_cpu else Tiled
        self.refiner = OpenCLRefiner(handle, self.hardware)
        self.kernels = [kernel(handle, self.hardware) for kernel in (Direct, large, Dots, Tiny)]

    @cached_property
    def stream(self) -> cl.CommandQueue:
        # Threads that come at once each get here, and buffers of two contexts could not meet in a kernel.
        return vars(self).setdefault("stream", cl.CommandQueue(cl.Context([self.handle])))

    def round_size(self, size: int) -> int:
        """Return a size up to 32 as it is, since `tiny` compiles it in. A doubling above has four classes."""
        return size if size <= LARGEST_TINY else round_bits(size, 3)

    @property
    def bandwidth(self) -> float:
        return self.hardware.bandwidth

    def peak(self, dtype: DType) -> float:
        return self.hardware.peak(dtype)

    def check_allocation(self, nbytes: int) -> None:
        if nbytes > self.hardware.allocation_limit:
            raise MemoryError(
                f"{self} ({self.name}) allows {self.hardware.allocation_limit:,} bytes in one buffer, "
                f"and {nbytes:,} are needed"
            )

    def allocate(self, nbytes: int) -> Buffer:
        self.check_allocation(nbytes)
        with out_of_memory():
            buffer = cl.Buffer(self.stream.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
            # Drivers find room for a buffer at its first use, which is too late to try a smaller one.
            cl.enqueue_migrate_mem_objects(
                self.stream, [buffer], cl.mem_migration_flags.CONTENT_UNDEFINED
            ).wait()
        return Buffer(Location(buffer), buffer)

    def borrow(self, memory: np.ndarray, writable: bool) -> Location:
        access = cl.mem_flags.READ_WRITE if writable else cl.mem_flags.READ_ONLY
        return Location(cl.Buffer(self.stream.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=memory))

    def upload(self, target: Location, source: np.ndarray) -> None:
        if source.size:
            cl.enqueue_copy(self.stream, target.buffer, _bytes_of(source), dst_offset=target.offset)

    def download(self, target: np.ndarray, source: Location) -> None:
        if target.size:
            cl.enqueue_copy(self.stream, _bytes_of(target), source.buffer, src_offset=source.offset)

    def seconds(self, work: Callable[[cl.CommandQueue], object]) -> float:
        self.stream.finish()
        start = time.perf_counter()
        work(self.stream)
        self.stream.finish()
        return time.perf_counter() - start


def _bytes_of(array: np.ndarray) -> np.ndarray:
    """View an array as bytes, since the buffer protocol that PyOpenCL uses lacks bfloat16 and fp8."""
    return array.ravel("K").view(np.uint8)
