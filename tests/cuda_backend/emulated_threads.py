"""What the assembly in `ptx.threads` does, for Triton's interpreter, which runs none."""

import ctypes

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from anymul.backends.cuda.common.device.ptx import threads
from anymul.backends.cuda.toolchain import builtins


def _tensor(data, dtype):
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _side_by_side(values):
    data = np.stack([value.handle.data for value in values], 1)
    return data.view(ml_dtypes.bfloat16) if values[0].dtype == tl.bfloat16 else data


class SharedMemory:
    """It starts as NaNs, and a copy lands only once it is awaited. No access may stray or be misaligned."""

    def reserve(self, nbytes):
        self.memory, self.groups = np.full(nbytes, 255, np.uint8), [[]]
        return 0

    def _bytes(self, addresses, nbytes):
        assert (addresses >= 0).all() and (addresses % nbytes == 0).all()
        return addresses[:, None] + np.arange(nbytes)

    def start_copy(self, target, source, nbytes, wanted, cached):
        target, source, nbytes, wanted = (x.handle.data for x in (target, source, nbytes, wanted))
        assert (source[wanted] % 16 == 0).all()
        chunks = (
            ctypes.string_at(int(at), int(n)) for at, n in zip(source[wanted], nbytes[wanted], strict=True)
        )
        data = np.frombuffer(b"".join(chunk.ljust(16, b"\0") for chunk in chunks), np.uint8)
        self.memory[places := self._bytes(target[wanted], 16)] = 255
        self.groups[-1].append((places, data.reshape(-1, 16)))

    def close_group(self):
        self.groups.append([])

    def await_groups(self, pending):
        while len(self.groups) > pending + 1:
            for places, data in self.groups.pop(0):
                self.memory[places] = data

    def load(self, address, dtype, nbytes):
        data = self.memory[self._bytes(address.handle.data, nbytes)].view(interpreter._get_np_dtype(dtype))
        return tuple(_tensor(column.copy(), dtype) for column in data.T)

    def store(self, address, values, wanted):
        data, wanted = _side_by_side(values).view(np.uint8), wanted.handle.data
        self.memory[self._bytes(address.handle.data[wanted], data.shape[1])] = data[wanted]


def _multiply_add(sums, *lines):
    wide = np.int64 if sums[0].dtype.is_int() else np.float64
    upper, lower, columns = (_side_by_side(line).astype(wide).reshape(-1, 8, 4 * len(line)) for line in lines)
    products = np.concatenate([(rows @ columns.mT).reshape(-1, 2) for rows in (upper, lower)], 1)
    added = (products + _side_by_side(sums)).astype(sums[0].handle.data.dtype)
    return tuple(_tensor(column.copy(), sums[0].dtype) for column in added.T)


def emulate_threads():
    shared = SharedMemory()
    for name in ("reserve", "start_copy", "close_group", "await_groups", "load", "store"):
        setattr(threads, name, getattr(shared, name))
    threads.multiply_add, builtins.keep_warp_together = _multiply_add, lambda: None
