"""Times launches. It runs in a child process, which a faulty config may bring down."""

from __future__ import annotations

from functools import cache

import numpy as np

from anymul import backends
from anymul.backends.base import Address, Buffer, Device, Stream, round_up
from anymul.compile.workers import CompileJob
from anymul.core.dtypes import DType, bfloat16
from anymul.core.encoding import Encoding
from anymul.core.operands import arguments
from anymul.core.problem import View

_BLOCK_BYTES = 8 << 20  # of random values, which a pool repeats
_ALIGNMENT = 512  # as PyTorch's allocator has it
_TIMING_SECONDS = 1e-3  # a graph's own launch is then under 1%
_MOST_LAUNCHES = 96
_TIMINGS = 2


def pool_bytes(device: Device) -> int:
    """Return the size of the buffers that arrays are carved from. On CUDA it is many times that of L2."""
    return (512 if device.kind == "cuda" else 64) << 20


class Pool:
    """A large buffer of random values, since filling each product's operands would outlast timing it."""

    def __init__(self, device: Device, dtype: DType) -> None:
        self._size, self._next = pool_bytes(device), 0
        self._buffer = device.allocate(self._size)
        values = np.random.default_rng(0).standard_normal(_BLOCK_BYTES // dtype.itemsize, np.float32)
        block = (np.clip(40 * values, -127, 127) if dtype.is_exact else values).astype(dtype.numpy)
        for offset in range(0, self._size, _BLOCK_BYTES):
            device.upload(self._buffer.address + offset, block.view(np.uint8))

    def take(self, view: View) -> Address:
        """Return the address of the part that has gone unused the longest, and so is in no cache."""
        nbytes = round_up(view.span[1], _ALIGNMENT)
        start = self._next if self._next + nbytes <= self._size else 0
        self._next = start + nbytes
        return self._buffer.address + start


_pool = cache(Pool)


def _filling(view: View) -> DType:
    return bfloat16 if isinstance(view.dtype, Encoding) else view.dtype.real


@cache
def _memory(device: Device, purpose: str, nbytes: int) -> Buffer:
    return device.allocate(nbytes)


def probe(device_name: str) -> None:
    """Raise an error if the device is unusable, as a GPU is after a bad access."""
    device = backends.find(device_name)
    device.upload(_memory(device, "result", pool_bytes(device)).address, np.zeros(8, np.uint8))


def measure(device_name: str, job: CompileJob) -> float:
    """Return the seconds of one launch in a queue of them. As in the tuner, a GPU's operands are cold."""
    device, problem = backends.find(device_name), job.problem
    kernel = job.kernel_on(device)
    launch, nbytes = kernel.build(problem, job.config), kernel.scratch(problem, job.config)
    result = _memory(device, "result", pool_bytes(device)).address
    scratch = _memory(device, "scratch", 2 * pool_bytes(device)).address if nbytes else None

    def placed() -> tuple[Address, ...]:
        inputs = (problem.a, problem.b, *problem.extras)
        a, b, *extras = (_pool(device, _filling(view)).take(view) for view in inputs)
        return arguments((a, b, result, *extras), scratch)

    warm = placed()

    def seconds(count: int) -> float:
        calls = [placed() if device.kind == "cuda" else warm for _ in range(count)]

        def work(stream: Stream) -> None:
            for call in calls:
                launch(stream, *call)

        return device.seconds(work) / count

    seconds(1)  # a first launch may load code
    count = min(max(round(_TIMING_SECONDS / kernel.estimate(problem, job.config)), 3), _MOST_LAUNCHES)
    return min(seconds(count) for _ in range(_TIMINGS))
