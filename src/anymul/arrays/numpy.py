"""NumPy arrays, and whatever converts to one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from anymul import backends
from anymul.arrays import numpy_private
from anymul.arrays.base import Array, Library
from anymul.arrays.numpy_private import ALIGNED_AND_WRITEABLE
from anymul.backends.base import Device, Unsupported
from anymul.core import dtypes, front_ends
from anymul.core.dtypes import DType
from anymul.core.problem import View
from anymul.core.symbolic import deferred

_PLAIN = (np.ndarray, np.memmap)
# Where a long double is a double, NumPy calls it float64, and kernels take it.
_ONLY_IN_NUMPY = {
    t for t in (np.object_, np.longdouble, np.clongdouble) if np.dtype(t).name not in dtypes.BY_NAME
}
_BLAS_TYPES = (dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)
_ignoring_labels = ContextVar("ignoring_labels", default=False)
thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)  # for this thread's launches


class NumPy(Library):
    name = "NumPy"
    keeps_order = True
    byte_strides = True

    @staticmethod
    def signature(array: Array) -> Hashable:
        dtype = array.dtype
        if array.__class__ not in _PLAIN or dtype.type in _ONLY_IN_NUMPY:
            return NumPy.name
        return dtype, array.flags.num & ALIGNED_AND_WRITEABLE, array.shape, array.strides

    address = staticmethod(numpy_private.address)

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

    def stream(self, device: Device) -> Callable[[Array], int | None]:
        """On the CPU, a launch takes a limit on its threads in the place of a stream."""
        return _current_limit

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
        others = [*filter(_only_numpy_understands, arrays)]
        if labelled := [x for x in others if _is_from(x, "xarray")]:
            raise TypeError(
                "matmul: xarray multiplies by the names of dimensions, and anymul by their positions. In "
                f"place of a {type(labelled[0]).__name__} x, pass x.transpose(..., rows, columns).data"
            )
        if any(map(_is_pandas, others)):
            return None if _ignoring_labels.get() else front_ends.load("pandas").matmul
        return _leave_to_numpy if others else None

    @contextlib.contextmanager
    def describing(self) -> Iterator[None]:
        token = _ignoring_labels.set(True)
        try:
            yield
        finally:
            _ignoring_labels.reset(token)

    def front_end_for(self, dtype: Any) -> Callable[..., Array] | None:
        with contextlib.suppress(TypeError):
            return _leave_to_numpy if np.dtype(dtype).char in "OgG" else None
        return None

    def multiplies(self, dtype: DType, device: Device) -> bool:
        return dtype in _BLAS_TYPES

    def matmul(self, a: Array, b: Array) -> Array:
        with np.errstate(all="ignore"):
            return dtypes.numpy_matmul(a, b)


def _current_limit(array: Array) -> int | None:
    return thread_limit.get()


@deferred
def _in_c_order(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[Array], Array]:
    empty = np.empty
    return lambda like: empty(shape, dtype)


@deferred
def _strided(
    shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
) -> Callable[[Array], Array]:
    return lambda like: np.ndarray(shape, dtype, strides=strides)


def _is_from(array: object, package: str) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(array).__mro__)


def _is_pandas(array: object) -> bool:
    """Whether it is a DataFrame or a Series, and not one of pandas' arrays without labels."""
    return _is_from(array, "pandas") and hasattr(type(array), "axes")


def _only_numpy_understands(array: object) -> bool:
    if type(array) in _PLAIN:
        return array.dtype.name not in dtypes.BY_NAME  # type: ignore[attr-defined]
    return hasattr(array, "__array_ufunc__")


def _leave_to_numpy(a: Array, b: Array, out: Array = None, **options: Any) -> Array:
    """Call `numpy.matmul`, for object and long double arrays and for types that override it."""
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
