"""The rig for PyOpenCL arrays, with CLBlast as a peer."""

from __future__ import annotations

import ctypes
import ctypes.util
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_void_p
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pyopencl
import pyopencl.array
import pyopencl.tools

from anymul.backends.base import Device, require
from anymul.bench.cases import Case
from anymul.bench.rigs.base import Peer
from anymul.bench.rigs.host import NUMPY, HostRig
from anymul.core import dtypes
from anymul.timing import Call, Stopwatch, wall_clock

ROW_MAJOR = 101
TRANSPOSE = {"n": 111, "t": 112}
ROUTINES = {
    dtypes.float32: ("CLBlastSgemm", ctypes.c_float),
    dtypes.float64: ("CLBlastDgemm", ctypes.c_double),
}


@cache
def _clblast() -> ctypes.CDLL:
    return ctypes.CDLL(ctypes.util.find_library("clblast") or "libclblast.so.1")


class OpenCLRig(HostRig):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.queue = device.stream
        # CLBlast is handed its result. From a pool, anymul's costs as little as in other array libraries.
        self.pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(self.queue))
        self.peers = {"clblast": Peer(self._clblast_gemm), "numpy": NUMPY}
        self.libraries = {}

    @cached_property
    def copy_bandwidth(self) -> float:
        words = min(2**26, self.queue.device.max_mem_alloc_size // 4)
        source = pyopencl.array.arange(self.queue, words, dtype=np.int32)
        copy = partial(pyopencl.enqueue_copy, self.queue, pyopencl.array.empty_like(source).data, source.data)
        return 2 * source.nbytes / wall_clock(copy, self.queue.finish)(1, 4)

    def place(self, case: Case, array: np.ndarray) -> Any:
        if array.flags.c_contiguous:
            return pyopencl.array.to_device(self.queue, array, allocator=self.pool)
        return self.place(case, array.mT).transpose((*range(array.ndim - 2), array.ndim - 1, array.ndim - 2))

    def options(self, case: Case) -> dict[str, Any]:
        return case.options

    def readable(self, array: Any) -> np.ndarray:
        return array if isinstance(array, np.ndarray) else array.get()

    def stopwatch(self, case: Case, name: str, calls: Sequence[Call]) -> Stopwatch:
        return wall_clock(calls[0], self.queue.finish)

    def pause(self) -> None:
        self.queue.finish()
        super().pause()

    def _clblast_gemm(self, case: Case, a: np.ndarray, b: np.ndarray) -> Call:
        require(case.dtype in ROUTINES and not case.into, "CLBlast is the peer for float32 and float64")
        name, scalar = ROUTINES[case.dtype]
        routine = getattr(_clblast(), name + "StridedBatched" * bool(case.stack))
        left, right = self.place(case, a), self.place(case, b)
        result = pyopencl.array.zeros(self.queue, (*case.stack, case.m, case.n), case.dtype.numpy)

        def matrix(array: Any, letter: str) -> list[Any]:
            rows, columns = array.shape[-2:]
            sizes = [0, rows if letter == "t" else columns] + [rows * columns] * len(case.stack)
            return [c_void_p(array.data.int_ptr), *map(c_size_t, sizes)]

        arguments = [
            *(ROW_MAJOR, *(TRANSPOSE[letter] for letter in case.layout)),
            *map(c_size_t, (case.m, case.n, case.k)),
            *(scalar(1), *matrix(left, case.layout[0]), *matrix(right, case.layout[1])),
            *(scalar(0), *matrix(result, "n"), *map(c_size_t, case.stack)),
            *(byref(c_void_p(self.queue.int_ptr)), None),
        ]

        def gemm(*alive: Any) -> Any:
            if status := routine(*arguments):
                raise RuntimeError(f"{name} failed with status {status}")
            return result

        return partial(gemm, left, right)
