"""CuPy arrays."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable
from typing import Any

import cupy
from cupy._core import _routines_linalg  # the one private use: nothing public reports the compute type

from anymul import backends
from anymul.arrays.base import Array, ForeignDevice, Library
from anymul.backends.base import Device
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.problem import ALIGNMENT, View
from anymul.core.symbolic import deferred

_current_device = cupy.cuda.runtime.getDevice


@deferred
def _allocator(shape: tuple[int, ...], dtype: Any, strides: Any, index: int) -> Callable[[Array], Array]:
    def allocate(like: Array) -> Array:
        if _current_device() != index:
            with like.device:
                return allocate(like)
        if strides is None:
            return cupy.ndarray(shape, dtype)
        return cupy.ndarray(shape, dtype, cupy.cuda.alloc(math.prod(shape) * dtype.itemsize), strides)

    return allocate


class CuPy(Library):
    name = "CuPy"
    byte_strides = True
    out_of_memory = cupy.cuda.memory.OutOfMemoryError

    @staticmethod
    def signature(array: Array) -> Hashable:
        data = array.data
        return array.dtype, data.ptr % ALIGNMENT, data.device_id, array.shape, array.strides

    @staticmethod
    def address(array: Array) -> int:
        return array.data.ptr

    def owns(self, array: object) -> bool:
        return isinstance(array, cupy.ndarray)

    def device(self, array: Array) -> Device:
        index = array.device.id
        return ForeignDevice("rocm", index) if cupy.cuda.runtime.is_hip else backends.find(f"cuda:{index}")

    def view(self, array: Array) -> View:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(dtypes.named(array.dtype.name), array.shape, strides, array.data.ptr % ALIGNMENT == 0)

    def addressable(self, array: Array) -> bool:
        strides = (stride for n, stride in zip(array.shape, array.strides, strict=True) if n > 1)
        return all(offset % array.itemsize == 0 for offset in (array.data.ptr, *strides))

    def adopt(self, array: object) -> Array:
        return array.copy() if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)

    def allocator(self, view: View, device: Device) -> Callable[[Array], Array]:
        strides = None if view.is_in_c_order or 0 in view.shape else view.byte_strides
        return _allocator(view.shape, view.dtype.numpy, strides, device.index)

    def stream(self, device: Device) -> Callable[[Array], int]:
        current, index = cupy.cuda.get_current_stream, device.index
        return lambda array: current(index).ptr

    def cast(self, array: Array, dtype: DType) -> Array:
        with array.device:
            return array.astype(dtype.numpy, copy=False)

    def assign(self, out: Array, values: Array) -> None:
        with out.device:
            out[...] = values

    def multiplies(self, dtype: DType, device: Device) -> bool:
        return not device.kernels or not (dtype.is_exact or dtype in dtypes.EXTENDED)

    def lowers_precision(self, dtype: DType, device: Device) -> bool:
        return _lowers_precision(dtype)

    def matmul(self, a: Array, b: Array) -> Array:
        dtype = dtypes.parse(a.dtype)
        with a.device:
            if _lowers_precision(dtype):
                wider = "complex128" if dtype.is_complex else "float64"
                return cupy.matmul(a.astype(wider), b.astype(wider)).astype(a.dtype)
            return cupy.matmul(a, b)


def _lowers_precision(dtype: DType) -> bool:
    """Whether `CUPY_TF32`, or a compute type that was set by hand, narrows cuBLAS's arithmetic."""
    if dtype not in (dtypes.float16, dtypes.float32, dtypes.complex64):
        return False
    if dtype is not dtypes.float16 and os.environ.get("NVIDIA_TF32_OVERRIDE") == "1":
        return True
    linalg = _routines_linalg
    full = (linalg.COMPUTE_TYPE_DEFAULT, linalg.COMPUTE_TYPE_PEDANTIC, linalg.COMPUTE_TYPE_FP32)
    return linalg.get_compute_type(dtype.numpy) not in full


LIBRARY = CuPy()
