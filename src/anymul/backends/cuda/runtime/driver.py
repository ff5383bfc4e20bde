"""The CUDA driver: errors, contexts, and loading cubins."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from anymul.backends.cuda.toolchain.binary import Binary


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
def address_of(name: str) -> int:
    """Return the address of one of the driver's functions."""
    return ctypes.cast(ctypes.CDLL("libcuda.so.1")[name], ctypes.c_void_p).value or 0


def attribute(handle: Any, name: str) -> int:
    return check(
        cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
    )


class Context:
    """A device's primary context, which array libraries share. It is retained for the life of the process."""

    def __init__(self, index: int) -> None:
        self.device = check(cu.cuDeviceGet(index))
        self.handle = check(cu.cuDevicePrimaryCtxRetain(self.device))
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
