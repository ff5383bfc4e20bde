"""The tuner's test harness."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anymul import accuracy
from anymul.accuracy import Checksum, Poisoned, Reference
from anymul.accuracy.distances import SemiringReference
from anymul.accuracy.grouped import GroupedReference, uneven_offsets
from anymul.backends.base import Device, Stream
from anymul.core import dtypes
from anymul.core.encoding import Encoding
from anymul.core.operands import arguments
from anymul.core.problem import Feature, Problem, View
from anymul.dispatch.panels import Schedule
from anymul.numerics.quantized import rows
from anymul.timing import Stopwatch

_PERIOD = 524_287  # of the random values in an operand: a prime, so that no two rows or tiles repeat
_PAST_THE_CACHE = 150 * 2**20  # bytes that push an operand out of a GPU's L2 before it is read again
_MOST_COPIES = 32
_MOST_LAUNCHES = 500  # in one timing: queueing more of a tiny kernel costs time and tells nothing new


class Harness:
    """Holds a problem's operands on a device, and checks and times launches on them.

    `family` is one whose values are independent of each other, since they are tiled over the operands.
    """

    def __init__(self, device: Device, problem: Problem, family: str = "normal") -> None:
        self.device, self.problem = device, problem
        if isinstance(problem.a.dtype, Encoding):
            left, a = _quantized(problem.a.T, problem.a.dtype)
            a = a.mT
        else:
            left = _filled(problem.a, family, seed=0)
            a = _values(left.array, problem.a)
        if isinstance(problem.b.dtype, Encoding):
            right, b = _quantized(problem.b, problem.b.dtype)
        else:
            right = left if problem.symmetric else _filled(problem.b, family, seed=1)
            b = a.mT if problem.symmetric else _values(right.array, problem.b)
        is_small = math.prod(problem.c.shape) <= 2**17 and problem.operations <= 2**26
        lines = None if is_small else 64  # a sample can miss one wrong row
        self._buffers: list[Any] = []
        self._extras: list[object] = []
        self._reference: Reference | GroupedReference | SemiringReference
        if problem.ragged:
            self._reference = self._grouped(a, b, lines)
        elif problem.semiring:
            self._reference = SemiringReference(a, b, problem.semiring, problem.dtype)
        else:
            self._reference = Reference(a, b, problem.dtype, modulus=problem.modulus, lines=lines)
        is_linear = problem.dtype is not dtypes.bool_ and not (
            problem.modulus or problem.ragged or problem.semiring
        )
        # A few rows give no measure of a sum's usual size, and the sample holds them all anyway.
        summed = is_linear and family == "normal" and not is_small and problem.count * problem.m > 64
        self._checksum = Checksum(a, b, problem.dtype) if summed else None
        self._out = Poisoned(
            problem.c.with_axes(problem.c.axes()[1:]) if problem.ragged == "m" else problem.c
        )

        copies = (
            min(math.ceil(_PAST_THE_CACHE / problem.nbytes), _MOST_COPIES) if device.kind == "cuda" else 1
        )
        self._operands = []
        for _ in range(copies):
            address = self._place(left)
            self._operands.append((address, address if problem.symmetric else self._place(right)))
        self._c = self._place(self._out)
        self._allocate_scratch(1)

    def _grouped(self, a: np.ndarray, b: np.ndarray, lines: int | None) -> GroupedReference:
        """Put uneven offsets on the device, and return the reference for them."""
        problem, is_along_m = self.problem, self.problem.ragged == "m"
        offsets = Poisoned(problem.extras[-1].with_axes(problem.extras[-1].axes()[:1]))
        offsets.array[:] = uneven_offsets(problem.count, problem.m if is_along_m else problem.k)
        self._extras.append(self._place(offsets))
        b = np.broadcast_to(b, (problem.count, *b.shape[1:])) if is_along_m else b[0]
        return GroupedReference(str(problem.ragged), a[0], b, offsets.array, problem.dtype, lines)

    def _allocate_scratch(self, nbytes: int) -> None:
        """Replace the scratch, and list each copy's launch arguments without it and with it."""
        self._scratch, self._scratch_bytes = self.device.allocate(nbytes), nbytes
        self._arguments = [
            [arguments((a, b, self._c, *self._extras), scratch) for a, b in self._operands]
            for scratch in (None, self._scratch.address)
        ]

    def _place(self, array: Poisoned) -> object:
        self._buffers.append(buffer := self.device.allocate(array.memory.nbytes))
        self.device.upload(buffer.address, array.memory)
        return buffer.address + array.offset

    def _passes(self, schedule: Schedule) -> Callable[[Stream, int], None]:
        if schedule.scratch > self._scratch_bytes:
            self._allocate_scratch(schedule.scratch)
        launch = schedule.launch

        def run(stream: Stream, count: int) -> None:
            rotation = self._arguments[bool(schedule.scratch)]
            for i in range(count):
                launch(stream, *rotation[i % len(rotation)])

        return run

    def check(self, schedule: Schedule) -> tuple[float, str | None]:
        """Return the score of one launch on a poisoned result, and what is wrong with it, if anything."""
        device, out, memory = self.device, self._out, self._buffers[-1].address
        run = self._passes(schedule)
        out.reset()
        device.upload(memory, out.memory)
        # What an earlier config left in the scratch must not help this one.
        device.upload(self._scratch.address, np.full(schedule.scratch, 255, np.uint8))
        run(device.stream, 1)
        device.download(out.memory, memory)
        verdict = self._reference.judge(out.array)
        if fault := out.fault():
            return verdict.score, fault
        if verdict.score > max(verdict.bound, self._allowance()):
            return verdict.score, str(verdict)
        if self._checksum and (fault := self._checksum.fault(out.array)):
            return verdict.score, fault
        if self.problem.symmetric and not np.array_equal(out.array, out.array.mT, equal_nan=True):
            return verdict.score, "a @ a.T is not symmetric"
        return verdict.score, None

    def _allowance(self) -> float:
        """Return the score allowed to arithmetic that is by design less accurate than NumPy's."""
        problem = self.problem
        is_pair = Feature.FP8_PAIR in problem.features
        operands = {dtypes.float8_e4m3fn} if is_pair else {problem.a.dtype, problem.b.dtype.decoded}
        if problem.dtype.accumulator.real is not dtypes.float32:
            return 0
        if problem.precision == "tf32" or (self.device.kind == "cuda" and operands <= set(dtypes.FP8)):
            return 2**15 + problem.k / 4
        # Tensor cores truncate each time that they add 16 products to an accumulator, in cuBLAS too.
        narrow = problem.dtype in dtypes.HALVES or all(dtype.itemsize <= 2 for dtype in operands)
        return 16 + problem.k / 4 if self.device.kind == "cuda" and narrow else 0

    def stopwatch(self, schedule: Schedule) -> Stopwatch:
        run = self._passes(schedule)

        def seconds(count: int) -> float:
            count = min(count, _MOST_LAUNCHES)
            return self.device.seconds(lambda stream: run(stream, count)) / count

        def stopwatch(untimed: int, timed: int) -> float:
            if untimed:
                seconds(untimed)
            return seconds(timed)

        return stopwatch


def _filled(view: View, family: str, seed: int) -> Poisoned:
    """Return memory with random values from the array's first byte to its last, between guards."""
    memory, (start, end), dtype = Poisoned(view), view.span, view.dtype
    span = memory.memory[memory.offset + start : memory.offset + end].view(dtype.numpy)
    family = family if family in accuracy.families(dtype) else "normal"
    k = max(view.shape[-2:])
    values, _ = accuracy.operands(family, dtype, math.ceil(min(len(span), _PERIOD) / k), 1, k, seed=seed)
    span[:] = np.resize(values.ravel()[:_PERIOD], len(span))
    return memory


def _quantized(view: View, encoding: Encoding) -> tuple[Poisoned, np.ndarray]:
    """Return the memory of a quantised B with random rows, and its values."""
    *outer, (k, _) = view.T.axes()
    stored = View(dtypes.uint8, (), (), aligned=True).with_axes([*outer, (encoding.row_bytes(k), 1)])
    memory = Poisoned(stored)
    memory.array[...] = np.resize(rows.random(encoding, min(view.columns, 251), k), stored.shape)
    return memory, rows.dequantize(rows.Header("", encoding, k), _values(memory.array, stored)).mT


def _values(array: np.ndarray, view: View) -> np.ndarray:
    """Return the operand as NumPy sees it, with one matrix for each broadcast axis."""
    array = array[tuple(slice(None if stride else 1) for stride in view.batch_strides)]
    return array.conj() if view.conjugate else array
