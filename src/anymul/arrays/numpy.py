"""NumPy arrays, and whatever converts to one."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from anymul import backends
from anymul.arrays.base import Array, Library
from anymul.backends.base import Device, Unsupported
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.problem import View
from anymul.core.symbolic import deferred

_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts the data pointer first after the object header
_ALIGNED_AND_WRITEABLE = 0x100 | 0x400
_PLAIN = (np.ndarray, np.memmap)
_BLAS_TYPES = (dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)


class NumPy(Library):
    name = "NumPy"
    keeps_order = True
    byte_strides = True

    @staticmethod
    def signature(array: Array) -> Hashable:
        flags = array.flags.num & _ALIGNED_AND_WRITEABLE
        return array.__class__, array.dtype, flags, array.shape, array.strides

    @staticmethod
    def address(array: Array) -> int:
        # `array.ctypes.data` would cost as much as a whole small product.
        return _pointer_at(id(array) + _DATA_FIELD).value

    def owns(self, array: object) -> bool:
        return isinstance(array, np.ndarray)

    def device(self, array: Array) -> Device:
        return backends.find("cpu")

    def view(self, array: Array) -> View:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        # Alignment is left out of the signature, so it is only assumed: no CPU kernel relies on it.
        return View(dtypes.named(array.dtype.name), array.shape, strides, aligned=True)

    def addressable(self, array: Array) -> bool:
        whole = all(
            n < 2 or stride % array.itemsize == 0
            for n, stride in zip(array.shape, array.strides, strict=True)
        )
        return whole and array.flags.aligned and array.dtype.isnative

    def adopt(self, array: object) -> Array:
        values = np.asanyarray(array)
        if values.dtype == object and not values.ndim:  # how NumPy wraps what it cannot read
            raise ValueError(f"matmul: a {type(array).__name__} is not a dense array or a number")
        return values if self.addressable(values) else values.astype(values.dtype.newbyteorder("="))

    def allocator(self, view: View, device: Device) -> Callable[[Array], Array]:
        if view.is_in_c_order:
            return _in_c_order(view.shape, view.dtype.numpy)
        return _strided(view.shape, view.dtype.numpy, view.byte_strides)

    def cast(self, array: Array, dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            return array.astype(dtype.numpy, copy=False)

    def assign(self, out: Array, values: Array) -> None:
        with np.errstate(all="ignore"):
            out[...] = values

    def check_writable(self, out: Array) -> None:
        if not out.flags.writeable:
            raise ValueError("matmul: output array is read-only")

    def scalar(self, result: Array, like: Array) -> Array:
        # C's long and long long may be equal as dtypes, yet each has a scalar type of its own.
        return (result.view(like.dtype) if like.dtype == result.dtype else result)[()]

    def front_end(self, arrays: Sequence[Array]) -> Callable[..., Array] | None:
        return _leave_to_numpy if any(map(_only_numpy_understands, arrays)) else None

    def front_end_for(self, dtype: Any) -> Callable[..., Array] | None:
        with contextlib.suppress(TypeError):
            return _leave_to_numpy if np.dtype(dtype).char in "OgG" else None
        return None

    def multiplies(self, dtype: DType, device: Device) -> bool:
        return dtype in _BLAS_TYPES

    def matmul(self, a: Array, b: Array) -> Array:
        with np.errstate(all="ignore"):
            return dtypes.numpy_matmul(a, b)


@deferred
def _in_c_order(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[Array], Array]:
    empty = np.empty
    return lambda like: empty(shape, dtype)


@deferred
def _strided(
    shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
) -> Callable[[Array], Array]:
    return lambda like: np.ndarray(shape, dtype, strides=strides)


def _only_numpy_understands(array: object) -> bool:
    if type(array) in _PLAIN:
        return array.dtype.name not in dtypes.BY_NAME  # type: ignore[attr-defined]
    return hasattr(array, "__array_ufunc__")


def _leave_to_numpy(a: Array, b: Array, out: Array = None, **options: Any) -> Array:
    """Object and long double arrays, and types that give `numpy.matmul` a meaning of their own."""
    if ours := sorted(set(options) - {"dtype", "casting", "order", "axes", "precision"}):
        given = (a, b, out, *(options["epilogue"].arrays if "epilogue" in options else ()))
        kinds = (
            f"{type(x).__name__} of {getattr(x, 'dtype', '?')}"
            for x in filter(_only_numpy_understands, given)
        )
        raise Unsupported(
            f"{ours[0]}= needs plain arrays of anymul's dtypes, not {next(kinds, options.get('dtype'))}"
        )
    options.pop("precision", None)
    if out is not None:
        options["out"] = out
    return dtypes.numpy_matmul(a, b, **options)


LIBRARY = NumPy()
