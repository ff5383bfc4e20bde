"""What the gates assume of PyTorch's C++ dispatcher, beyond its stable C shim.

The shim's own kernels cannot take a `Scalar`, nor pass an exception on. So a gate is one of the dispatcher's
boxed functions, `void(OperatorKernel* functor, const OperatorHandle&, DispatchKeySet, Stack*)`:

    KernelFunction       functor, boxed function, and then fields that may all be null
    SafeKernelFunction   starts with a KernelFunction
    Stack                a `std::vector<IValue>`: begin, end. A call's arguments are its last elements
    IValue               two words. A tensor is the first, so its address is the shim's AtenTensorHandle

A wrong layout would crash, so only releases that were tested get gates. `tests/frameworks/test_gates.py`
pins each assumption.
"""

from __future__ import annotations

import ctypes
import platform
import sys
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

from anymul.backends.base import Unavailable

RELEASES = ("2.11", "2.12", "2.13", "2.14")
STACK_END, IVALUE_WORDS = 1, 2

_ROOM = c_size_t * 64  # more than a KernelFunction or a CppFunction takes
_REGISTER = 0  # of the enum _RegisterOrVerify
# CppFunction(KernelFunction, optional<CppSignature>, unique_ptr<FunctionSchema>). The optional travels in two
# registers, and the others by their addresses.
_NEW_FUNCTION = (
    "_ZN5torch11CppFunctionC1EN3c1014KernelFunctionESt8optionalINS1_4impl12CppSignatureEE"
    "St10unique_ptrINS1_14FunctionSchemaESt14default_deleteIS8_EE"
)
_DELETE_FUNCTION = "_ZN5torch11CppFunctionD1Ev"
_IMPL = "_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE"  # on the shim's handle
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    _NEW_FUNCTION: (c_void_p, c_void_p, c_size_t, c_size_t, c_void_p),
    _DELETE_FUNCTION: (c_void_p,),
    _IMPL: (c_void_p, c_char_p, c_void_p, c_int),
    "aoti_torch_library_init_impl": (c_char_p, c_char_p, c_char_p, ctypes.c_uint32, c_void_p),
    "aoti_torch_delete_library_object": (c_void_p,),
}


def is_pinned() -> bool:
    """Return whether this platform and release are among those whose layout is known."""
    release = ".".join(torch.__version__.split(".")[:2])
    return (sys.platform, platform.machine()) == ("linux", "x86_64") and release in RELEASES


@cache
def _libtorch() -> ctypes.PyDLL:
    """Load libtorch so that its calls keep the GIL, as PyTorch's own registrations do."""
    return ctypes.PyDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))


def address_of(name: str) -> int:
    """Return the address of one of libtorch's functions."""
    try:
        return ctypes.cast(_libtorch()[name], c_void_p).value or 0
    except (OSError, AttributeError) as error:
        raise Unavailable(f"this build of PyTorch does not export {name}") from error


def dtype_code(name: str) -> int:
    """Return the shim's number for a dtype."""
    return ctypes.PYFUNCTYPE(c_int)(address_of(f"aoti_torch_dtype_{name}"))()


def boxed(kernel: object) -> tuple[int, int]:
    """Return the functor and the function of what `torch.library.get_kernel` gave, valid while that lives."""
    # pybind11 keeps the C++ object's address straight after the Python object's header.
    address = c_size_t.from_address(id(kernel) + sys.getsizeof(object())).value
    functor, function = (c_size_t * 2).from_address(address)
    return functor, function


class Library:
    """Like `torch.library.Library("aten", "IMPL", key)`, for native boxed functions."""

    def __init__(self, key: str) -> None:
        self._call = {
            name: ctypes.PYFUNCTYPE(c_int, *parameters)(address_of(name))
            for name, parameters in _PARAMETERS.items()
        }
        self._handle = c_void_p()
        if self._call["aoti_torch_library_init_impl"](
            b"aten", key.encode(), b"anymul", 0, ctypes.byref(self._handle)
        ):
            raise Unavailable(f"PyTorch takes no kernels for {key}")

    def impl(self, operator: str, function: int) -> None:
        """Put the function before the operator's present kernel."""
        wrapped, no_schema = _ROOM(), c_void_p()
        self._call[_NEW_FUNCTION](wrapped, _ROOM(0, function), 0, 0, ctypes.byref(no_schema))
        self._call[_IMPL](self._handle, operator.encode(), wrapped, _REGISTER)
        self._call[_DELETE_FUNCTION](wrapped)

    def close(self) -> None:
        """Remove the library's kernels. It cannot be used again."""
        self._call["aoti_torch_delete_library_object"](self._handle)
