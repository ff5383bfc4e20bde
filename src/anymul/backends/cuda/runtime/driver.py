"""The CUDA driver: errors, contexts, loading cubins and encoding tensor maps."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from anymul.backends.cuda.steps import TensorMap
from anymul.backends.cuda.toolchain.binary import Binary

# TMA only moves bytes, except that it can round float32 to tf32 on the way in.
_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}


class CudaError(RuntimeError):
    """The driver refused a call."""


def fail(status: int) -> Exception:
    """Return the exception for a status of the driver."""
    name = cu.CUresult(status).name
    if name == "CUDA_ERROR_OUT_OF_MEMORY":
        return MemoryError("the GPU is out of memory")
    if name in ("CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_NO_BINARY_FOR_GPU"):
        advice = "update it (CUDA 13 needs release 580), or install an older Triton"
        return CudaError(
            f"{name}: the driver cannot load the kernel. If it is older than the compiler, {advice}"
        )
    return CudaError(name)


def check(reply: tuple[Any, ...]) -> Any:
    """Return the value in a reply from the driver, or raise its error."""
    status, *values = reply
    if status:
        raise fail(status)
    return values[0] if values else None


@cache
def library() -> ctypes.CDLL:
    """Return the driver. A call through ctypes costs a microsecond less than through the bindings."""
    return ctypes.CDLL("libcuda.so.1")


def call_each(function: Callable[..., int], calls: Iterable[tuple[Any, ...]]) -> None:
    for arguments in calls:
        if status := function(*arguments):
            raise fail(status)


def attribute(handle: Any, name: str) -> int:
    return check(
        cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
    )


class Context:
    """A device's primary context, which array libraries share. It is retained for the life of the process."""

    def __init__(self, index: int) -> None:
        self.device = check(cu.cuDeviceGet(index))
        self.handle = check(cu.cuDevicePrimaryCtxRetain(self.device))
        self.is_only_device = check(cu.cuDeviceGetCount()) == 1
        self._most_shared = attribute(self.device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._kernels: dict[bytes, Any] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the primary context current."""
        check(cu.cuCtxPushCurrent(self.handle))
        try:
            yield
        finally:
            check(cu.cuCtxPopCurrent())

    def callers(self) -> contextlib.AbstractContextManager[None]:
        """Keep the thread's context if it is on this device, or else make the primary one current.

        Each context, green ones included, has its own default stream, and the caller's work is on its own.
        """
        status, device = cu.cuCtxGetDevice()
        return contextlib.nullcontext() if not status and int(device) == int(self.device) else self.current()

    def current_test(self) -> Callable[[], bool]:
        """Return a quick test of whether the thread's context is on this device, for one thread at a time."""
        get_device, found, own = library().cuCtxGetDevice, ctypes.c_int(), int(self.device)
        reference = ctypes.byref(found)
        return lambda: not get_device(reference) and found.value == own

    def kernel(self, binary: Binary) -> Any:
        """Load a cubin as a `CUkernel`, which runs in the context of whatever stream it is launched on."""
        if binary.cubin not in self._kernels:
            with self.current():
                library = check(cu.cuLibraryLoadData(binary.cubin, [], [], 0, [], [], 0))
                kernel = check(cu.cuLibraryGetKernel(library, binary.name.encode()))
                names = cu.CUfunction_attribute
                function = check(cu.cuKernelGetFunction(kernel))  # loads it now, and not at the first launch
                static = check(cu.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
                dynamic = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(cu.cuKernelSetAttribute(dynamic, self._most_shared - static, kernel, self.device))
            self._kernels[binary.cubin] = kernel
        return self._kernels[binary.cubin]

    def function(self, binary: Binary) -> Any:
        """Return the cubin's `CUfunction` in the primary context."""
        with self.current():
            return check(cu.cuKernelGetFunction(self.kernel(binary)))


def map_sizes(tensor_map: TensorMap) -> list[int]:
    """Return a tensor map's lengths and then its byte strides, innermost first as the driver takes them."""
    itemsize = tensor_map.pointer.dtype.itemsize
    return [*reversed(tensor_map.shape), *(stride * itemsize for stride in reversed(tensor_map.strides))]


def encoding(
    target: ctypes.c_void_p,
    source: ctypes.c_void_p,
    sizes: int,
    tensor_map: TensorMap,
    expected: dict[str, Any],
) -> tuple[Any, ...]:
    """Return the arguments of `cuTensorMapEncodeTiled`. The `map_sizes` lie at address `sizes`."""
    one, rows, columns = expected["block_size"]
    kind = "TFLOAT32" if tensor_map.rounds else _MAP_TYPES[tensor_map.pointer.dtype.itemsize]
    rank, triple = len(tensor_map.shape), ctypes.c_uint32 * 3
    return (
        target,
        int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")),
        rank,
        source,
        ctypes.c_void_p(sizes),
        ctypes.c_void_p(sizes + 8 * rank),
        triple(tensor_map.columns or columns, tensor_map.rows or rows, one),
        triple(1, 1, 1),
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(expected["swizzle"]),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),  # 256 thrashes L2
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
