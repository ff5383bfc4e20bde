"""Launches from inside an XLA program, the one place where JAX lends out its stream and fresh memory."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

from anymul.arrays.base import Array, Hosted
from anymul.backends.base import Launch

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLTensor = ctypes.c_uint64 * 6  # the first word is the data pointer, and the last an offset in bytes


def _address(buffer: Any) -> int:
    """By way of DLPack, since the CUDA array interface has no name for fp8."""
    capsule = buffer.__dlpack__()
    words = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    return words[0] + words[5]


def hosted(launch: Launch, result: jax.ShapeDtypeStruct, scratch: int) -> Hosted:
    """XLA hands every array over in C order and aligned."""
    outputs = [result, jax.ShapeDtypeStruct((scratch,), "uint8")] if scratch else [result]
    # Numbers cannot be the program's arguments, which would put them on the device.
    waiting: list[Sequence[float]] = []
    one_at_a_time = threading.Lock()

    def callback(context: Any, written: list[Any], a: Any, b: Any, *extras: Any) -> None:
        places = _address(a), _address(b), _address(written[0]), _address(written[1]) if scratch else None
        launch(context.stream, *places, *map(_address, extras), *(waiting.pop() if waiting else ()))

    @cache
    def program(sharding: Any) -> Any:
        return jax.jit(lambda *arrays: buffer_callback(callback, outputs)(*arrays)[0], out_shardings=sharding)

    def run(arrays: Sequence[Array], scalars: Sequence[float]) -> Array:
        if not scalars:
            return program(arrays[0].sharding)(*arrays)
        with one_at_a_time:
            waiting[:] = [scalars]
            product = program(arrays[0].sharding)(*arrays)
            # XLA usually calls back before it returns. If not, these numbers must stay until it has.
            return product.block_until_ready() if waiting else product

    return run
