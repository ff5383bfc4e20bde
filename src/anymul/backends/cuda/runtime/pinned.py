"""Copies between host arrays and the GPU through pinned memory, which the bus moves seven times as fast."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from anymul.backends.cuda.runtime.driver import Context, check


class _Lane(NamedTuple):
    stream: Any
    address: int
    memory: np.ndarray

    def shaped_as(self, array: np.ndarray) -> np.ndarray:
        return np.ndarray(array.shape, array.dtype, self.memory)


def _independent_stream() -> Any:
    return check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


class PinnedTransfers:
    """Blocking copies of up to `nbytes`, which overlap each other and the kernels on `stream`.

    Each copy in progress has a stream and a pinned buffer of its own, kept for the life of the process.
    """

    def __init__(self, context: Context, nbytes: int) -> None:
        self._context, self._nbytes = context, nbytes
        self._idle: list[_Lane] = []
        with context.current():
            self.stream = int(_independent_stream())

    def upload(self, target: int, source: np.ndarray) -> None:
        with self._lane() as lane:
            lane.shaped_as(source)[...] = source
            check(cu.cuMemcpyHtoDAsync(target, lane.address, source.nbytes, lane.stream))
            check(cu.cuStreamSynchronize(lane.stream))

    def download(self, source: int, target: np.ndarray) -> None:
        with self._lane() as lane:
            check(cu.cuMemcpyDtoHAsync(lane.address, source, target.nbytes, lane.stream))
            check(cu.cuStreamSynchronize(lane.stream))
            target[...] = lane.shaped_as(target)

    def wait(self) -> None:
        """Return once the kernels on `stream` are done."""
        with self._context.current():
            check(cu.cuStreamSynchronize(self.stream))

    @contextlib.contextmanager
    def _lane(self) -> Iterator[_Lane]:
        with self._context.current():
            try:
                lane = self._idle.pop()
            except IndexError:
                address = int(check(cu.cuMemHostAlloc(self._nbytes, 0)))
                memory = np.ctypeslib.as_array((ctypes.c_uint8 * self._nbytes).from_address(address))
                lane = _Lane(_independent_stream(), address, memory)
            yield lane
            self._idle.append(lane)  # not after an interrupt, when its copy may still be running
