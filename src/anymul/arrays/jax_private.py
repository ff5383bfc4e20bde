"""Every use of JAX's experimental and unstable API. `tests/frameworks/test_jax.py` pins what is assumed."""

from __future__ import annotations

import ctypes
from typing import Any

import jax

from anymul.backends.base import Unavailable

try:
    from jax.experimental.buffer_callback import buffer_callback
    from jax.experimental.layout import Format  # noqa: F401 (`Array.format` came with it)
except ImportError as error:
    raise Unavailable(
        f"anymul needs JAX 0.7 or newer, for buffer_callback, and this is {jax.__version__}: "
        "pip install --upgrade jax"
    ) from error

__all__ = ["Tracer", "address", "axis_order", "buffer_address", "buffer_callback", "outside_any_trace"]

Tracer = jax.core.Tracer
outside_any_trace = jax.core.eval_context  # a context in which operations run at once, even inside `jit`

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLTensor = ctypes.c_uint64 * 6  # the first word is the data pointer, and the last an offset in bytes


def address(array: jax.Array) -> int:
    """Wait for the array, since JAX computes ahead of the caller even on the CPU, and return its address."""
    return array.block_until_ready().unsafe_buffer_pointer()


def axis_order(array: Any) -> tuple[int, ...]:
    """Return the array's axes in memory, outermost first."""
    return array.format.layout.major_to_minor


def buffer_address(buffer: Any) -> int:
    """Return the address of a callback's buffer, by DLPack: the CUDA array interface has no name for fp8."""
    capsule = buffer.__dlpack__()
    words = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    return words[0] + words[5]
