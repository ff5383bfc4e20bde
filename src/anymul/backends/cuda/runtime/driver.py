"""The CUDA driver: errors, contexts, loading cubins and encoding tensor maps."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from anymul.backends.cuda.steps import TensorMap
from anymul.backends.cuda.toolchain.cache import Binary

# The copy engine only moves bytes, except that it can round float32 to tf32 on the way in.
_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
_MAP_BYTES = 128
_PLACEHOLDER = 1 << 20  # any aligned address will do: it is replaced before the first launch


class CudaError(RuntimeError):
    """The driver refused a call."""


def fail(status: int) -> Exception:
    name = cu.CUresult(status).name
    return MemoryError("the GPU is out of memory") if name == "CUDA_ERROR_OUT_OF_MEMORY" else CudaError(name)


def check(reply: tuple[Any, ...]) -> Any:
    """The value in a reply from the driver."""
    status, *values = reply
    if status:
        raise fail(status)
    return values[0] if values else None


def attribute(handle: Any, name: str) -> int:
    return check(
        cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
    )


class Context:
    """A device's primary context, which array libraries share. It is retained for the life of the process."""

    def __init__(self, index: int) -> None:
        device = check(cu.cuDeviceGet(index))
        self.handle = check(cu.cuDevicePrimaryCtxRetain(device))
        self._most_shared = attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._functions: dict[bytes, Any] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        check(cu.cuCtxPushCurrent(self.handle))
        try:
            yield
        finally:
            check(cu.cuCtxPopCurrent())

    def function(self, binary: Binary) -> Any:
        if binary.cubin not in self._functions:
            with self.current():
                module = check(cu.cuModuleLoadData(binary.cubin))
                function = check(cu.cuModuleGetFunction(module, binary.name.encode()))
                names = cu.CUfunction_attribute
                static = check(cu.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
                dynamic = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(cu.cuFuncSetAttribute(function, dynamic, self._most_shared - static))
            self._functions[binary.cubin] = function
        return self._functions[binary.cubin]


def encode(tensor_map: TensorMap, expected: dict[str, Any]) -> np.ndarray:
    """The driver's form of a tensor map, with an address still to be filled in."""
    dtype, (one, rows, columns) = tensor_map.pointer.dtype, expected["block_size"]
    kind = "TFLOAT32" if tensor_map.rounds else _MAP_TYPES[dtype.itemsize]
    encoded = check(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
            3,
            _PLACEHOLDER,
            [cu.cuuint64_t(n) for n in reversed(tensor_map.shape)],
            [cu.cuuint64_t(stride * dtype.itemsize) for stride in reversed(tensor_map.strides)],
            [cu.cuuint32_t(n) for n in (tensor_map.columns or columns, tensor_map.rows or rows, one)],
            [cu.cuuint32_t(1)] * 3,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle(expected["swizzle"]),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,  # 256 thrashes L2
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    # The driver asks for more alignment than the bindings give.
    room = np.empty(2 * _MAP_BYTES, np.uint8)
    aligned = room[-room.ctypes.data % _MAP_BYTES :][:_MAP_BYTES]
    ctypes.memmove(aligned.ctypes.data, encoded.getPtr(), _MAP_BYTES)
    return aligned
