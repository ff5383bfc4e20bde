"""The processor, as a device."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable

import numpy as np

from anymul.backends import llvm_jit
from anymul.backends.base import Arrangement, Buffer, Device
from anymul.backends.cpu import isa
from anymul.backends.cpu.codegen.amx.primitives import amx_order
from anymul.backends.cpu.codegen.memory import CACHE_LINE
from anymul.backends.cpu.codegen.primitives import fallback_order
from anymul.backends.cpu.kernels.blocked.kernel import Blocked
from anymul.backends.cpu.kernels.dot import Dot
from anymul.backends.cpu.kernels.gate import Gate
from anymul.backends.cpu.kernels.interleaved import Interleaved
from anymul.backends.cpu.kernels.modular.crt import Modular
from anymul.backends.cpu.kernels.modular.direct import ModularDirect
from anymul.backends.cpu.kernels.ordered import Ordered
from anymul.backends.cpu.kernels.outer import Outer
from anymul.backends.cpu.kernels.refinement import CpuRefiner
from anymul.backends.cpu.kernels.small import Small
from anymul.backends.cpu.kernels.stream import Stream
from anymul.backends.cpu.kernels.tiny import Tiny
from anymul.backends.cpu.machine import CLOCK, MEMORY_BYTES_PER_CYCLE, size_class
from anymul.backends.cpu.runtime.threads import get_num_threads
from anymul.core.dtypes import DType, bfloat16
from anymul.core.problem import Problem, dense
from anymul.core.symbolic import minimum

_STREAMED_RUN_BYTES = 512


class CpuDevice(Device):
    """The processor as one instruction set sees it. One that it does not run can still be compiled for."""

    kind = "cpu"
    large_side = 32
    long_axis = 1024  # below that, gathering is faster than a batch
    round_size = staticmethod(size_class)

    def __init__(self, instruction_set: str | None = None) -> None:
        self.isa = isa.named(instruction_set) if instruction_set else isa.default()
        self.name = llvm_jit.host().name
        self.architecture = self.isa.name
        self.measured = self.isa.has("avx2")
        if self.isa.has("amx-tile"):
            self.tuned_as = "avx512_vnni"  # which the same processor runs where Linux refuses it AMX
        elif self.isa.has("avx512f") and isa.host_has("amx-bf16"):
            self.unused_units = (bfloat16,)
        self.memory = (
            os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 0
        )
        self.refiner = CpuRefiner(self.isa)
        self.kernels = [
            family(self.isa)
            for family in (
                Blocked,
                Dot,
                Stream,
                Small,
                Outer,
                Tiny,
                Interleaved,
                Gate,
                Ordered,
                Modular,
                ModularDirect,
            )
        ]

    @property
    def bandwidth(self) -> float:
        return MEMORY_BYTES_PER_CYCLE * CLOCK * get_num_threads()

    def peak(self, dtype: DType) -> float:
        view = dense(dtype, (1, 1))
        problem = Problem(view, view, view, dtype)
        primitive = (amx_order(self.isa, problem) or fallback_order(self.isa, problem))[0]
        products = self.isa.vector_bytes // primitive.packed.real.itemsize * primitive.group
        return 2 * products / primitive.cycles * CLOCK * get_num_threads()

    def arrangement(self, dtype: DType, m: int, n: int, k: int, run: int) -> Arrangement:
        # A stack of GEMVs streams from memory, which the blocked kernel's gathering does not.
        is_thin = minimum(m, n) == 1 and run * dtype.itemsize >= _STREAMED_RUN_BYTES
        return Arrangement.STACK if is_thin else Arrangement.GATHER

    def allocate(self, nbytes: int) -> Buffer:
        memory = np.empty(nbytes + CACHE_LINE, np.uint8)
        return Buffer(memory.ctypes.data + -memory.ctypes.data % CACHE_LINE, memory)

    def upload(self, target: int, source: np.ndarray) -> None:
        ctypes.memmove(target, source.ctypes.data, source.nbytes)

    def download(self, target: np.ndarray, source: int) -> None:
        ctypes.memmove(target.ctypes.data, source, target.nbytes)

    def seconds(self, work: Callable[[None], object]) -> float:
        start = time.perf_counter()
        work(None)
        return time.perf_counter() - start
