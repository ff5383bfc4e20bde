"""A CUDA GPU, or with no index, an architecture to compile for."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from anymul.backends.base import (
    Arrangement,
    Buffer,
    Device,
    Launch,
    Roundings,
    Scope,
    Stream,
    Unavailable,
    require,
)
from anymul.backends.cuda import shape_classes
from anymul.backends.cuda.kernels.hopper.host import Hopper
from anymul.backends.cuda.kernels.modular.host import Modular
from anymul.backends.cuda.kernels.portable.host import General, Portable
from anymul.backends.cuda.kernels.quantized.hopper import HopperDecoding
from anymul.backends.cuda.kernels.quantized.host import Decoding, Unpacking
from anymul.backends.cuda.kernels.refinement.host import CudaRefiner
from anymul.backends.cuda.kernels.residues.host import Residues
from anymul.backends.cuda.kernels.streaming.host import Streaming
from anymul.backends.cuda.kernels.streaming.tiles import MOST_GATHERED, SHORT
from anymul.backends.cuda.kernels.unaligned.host import Unaligned
from anymul.backends.cuda.runtime import cards, driver
from anymul.backends.cuda.runtime.driver import check
from anymul.backends.cuda.runtime.launcher import launcher
from anymul.backends.cuda.steps import Step
from anymul.backends.cuda.toolchain import cache as cubins
from anymul.backends.cuda.toolchain import installation
from anymul.core.dtypes import DType
from anymul.core.problem import Problem
from anymul.core.symbolic import maximum, minimum

_STREAMED_ELEMENTS = 2**19  # of a state, from which a gate repays a compile of its own
_LEAST_RUN = 16  # of a stack's matrices, from which its kernels keep up with memory
_RESIDUE_SIDE = 1024
_BRIEF_OPERATIONS, _BRIEF_BYTES = 2**32, 2**27  # each takes an H100 about 40 us, in float32
_FAMILIES = (
    Hopper,
    Unaligned,
    Portable,
    Streaming,
    General,
    Residues,
    Modular,
    Decoding,
    Unpacking,
    HopperDecoding,
)


class CudaDevice(Device):
    kind = "cuda"
    stream = 0  # the default stream
    alignments = (128, 16)  # a cache line, and a vector
    hidden_seconds = 8e-6

    def __init__(self, card: cards.Card, name: str, memory: int, index: int | None) -> None:
        self.card, self.name, self.memory = card, name, memory
        self.index, self._is_present = index or 0, index is not None
        self.architecture = f"sm_{card.capability}"
        self.measured = card.capability == 90
        self.kernels = [family(self) for family in _FAMILIES] if card.capability >= cards.OLDEST else []
        self.refiner = CudaRefiner(self)

    def size_classes(self, problem: Problem, scope: Scope) -> Roundings:
        return shape_classes.roundings(problem, scope)

    def is_brief(self, problem: Problem) -> bool:
        return problem.operations < _BRIEF_OPERATIONS and problem.nbytes < _BRIEF_BYTES

    def arrangement(self, dtype: DType, m: int, n: int, k: int, run: int) -> Arrangement:
        """Stack thin products and quantum gates for `streaming`, copy for `residues`, and else gather."""
        thin, wide = minimum(m, n), maximum(m, n)
        if run >= _LEAST_RUN and thin <= 2 * SHORT:
            return Arrangement.STACK
        if maximum(thin, k) <= MOST_GATHERED and wide * maximum(thin, k) >= _STREAMED_ELEMENTS:
            return Arrangement.STACK
        # Along a very long K, two 64-bit operands seldom both run the same way, and gathering one is slow.
        is_large = minimum(thin, k) >= _RESIDUE_SIDE or (thin >= 256 and k >= 16 * _RESIDUE_SIDE)
        repays_copies = dtype.real.itemsize == 8 and is_large
        return Arrangement.COPY if repays_copies else Arrangement.GATHER

    def least_seconds(self, problem: Problem) -> float:
        return problem.nbytes / self.card.bandwidth

    def has_kernels(self) -> bool:
        """Whether its kernels can be built, which takes Triton. This does not import Triton."""
        return bool(self.kernels) and installation.find() is not None

    @cached_property
    def context(self) -> driver.Context:
        if not self._is_present:
            raise Unavailable(f"{self.architecture} is a target to compile for, and runs nothing")
        return driver.Context(self.index)

    def build(self, steps: Sequence[Step]) -> Launch:
        """Compile the steps, or load them from the cache, and return their launch."""
        require(all(step.blocks < 2**31 for step in steps), "the result has too many elements for one launch")
        capability = self.card.capability
        return launcher(self.context, steps, cubins.binaries(steps, capability), pdl=capability >= 90)

    @property
    def bandwidth(self) -> float:
        return self.card.bandwidth

    def peak(self, dtype: DType) -> float:
        return 2 * self.card.sms * self.card.rate(dtype, tensor_cores=dtype.itemsize <= 2)

    def allocate(self, nbytes: int) -> Buffer:
        with self.context.current():
            memory = _Allocation(self.context, int(check(cu.cuMemAlloc(max(nbytes, 1)))))
        return Buffer(memory.address, memory)

    def upload(self, target: int, source: np.ndarray) -> None:
        with self.context.callers():
            check(cu.cuMemcpyHtoD(target, source.ctypes.data, source.nbytes))
            check(cu.cuStreamSynchronize(self.stream))

    def download(self, target: np.ndarray, source: int) -> None:
        with self.context.callers():
            check(cu.cuMemcpyDtoH(target.ctypes.data, source, target.nbytes))

    def seconds(self, work: Callable[[Stream], object]) -> float:
        """Time the work by replaying it as a CUDA graph, so that the host's pace does not count."""
        with self.context.current():
            stream, start, stop = self._timing
            check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                work(int(stream))
            finally:
                graph = check(cu.cuStreamEndCapture(stream))
            executable = check(cu.cuGraphInstantiate(graph, 0))
            try:
                check(cu.cuGraphUpload(executable, stream))
                check(cu.cuEventRecord(start, stream))
                check(cu.cuGraphLaunch(executable, stream))
                check(cu.cuEventRecord(stop, stream))
                check(cu.cuEventSynchronize(stop))
            finally:
                cu.cuGraphExecDestroy(executable)
                cu.cuGraphDestroy(graph)
            return check(cu.cuEventElapsedTime(start, stop)) / 1000

    @cached_property
    def _timing(self) -> tuple[Any, Any, Any]:
        return check(cu.cuStreamCreate(0)), check(cu.cuEventCreate(0)), check(cu.cuEventCreate(0))


class _Allocation:
    def __init__(self, context: driver.Context, address: int) -> None:
        self.address = address
        weakref.finalize(self, _free, context, address).atexit = False


def _free(context: driver.Context, address: int) -> None:
    with context.current():
        cu.cuMemFree(address)
