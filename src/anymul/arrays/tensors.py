"""What a contraction needs from each library beside products: reshaping, and `einsum` of one operand."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from anymul.arrays.base import Array, Library
from anymul.core import dtypes
from anymul.core.contractions.equations import Equation
from anymul.core.dtypes import DType

numpy_einsum, numpy_tensordot = np.einsum, np.tensordot  # kept, because callers may replace NumPy's
_parse = cache(dtypes.parse)


class Tensors:
    """The operations, for a library that follows NumPy."""

    has_sums = True  # whether `unary` can sum, beside permuting and taking diagonals
    fuses = False  # whether an elementwise product is compiled together with its neighbours
    has_ones = False  # whether `ones` works, by which a product can sum

    def __init__(self, library: Library) -> None:
        self.library = library

    def einsum(self, subscripts: str, array: Array) -> Array:
        return importlib.import_module(_MODULES[self.library.name]).einsum(subscripts, array)

    def adopt(self, value: Any) -> Array:
        return self.library.adopt(value)

    def cast(self, array: Array, dtype: DType) -> Array:
        return self.library.cast(array, dtype)

    def transpose(self, array: Array, axes: Sequence[int]) -> Array:
        return array.transpose(tuple(axes))

    def reshape(self, array: Array, shape: tuple[int, ...]) -> Array:
        return array.reshape(shape)

    def is_fortran(self, array: Array) -> bool:
        return hasattr(array, "flags") and array.flags.f_contiguous

    def copy(self, array: Array, order: str) -> Array:
        """Return the array in C or Fortran order, which may be the array itself."""
        return array.astype(array.dtype, order=order, copy=False) if self.library.has_layouts else array

    def unshared(self, view: Array) -> Array:
        """Return a view's values so that `assign` can store them over it. NumPy's allows that anyway."""
        return view

    def assign(self, out: Array, values: Array) -> None:
        self.library.check_writable(out)
        self.library.assign(out, self.cast(values, _parse(out.dtype)))

    def ones(self, like: Array, shape: tuple[int, ...]) -> Array:
        """Return ones in this shape, broadcast from one element."""
        raise NotImplementedError

    def unary(self, equation: Equation, dtype: DType | None) -> Callable[[Array], Array]:
        """Return `einsum` of one operand in `dtype`, or in its own. It gives a view if nothing is summed."""
        sums = set(equation.output) != set(equation.inputs[0])
        einsum = partial(self._summed, str(equation)) if sums else self._diagonal(equation)
        return einsum if dtype is None else lambda array: einsum(self.cast(array, dtype))

    def _diagonal(self, equation: Equation) -> Callable[[Array], Array]:
        return partial(self.einsum, str(equation))

    def _summed(self, subscripts: str, array: Array) -> Array:
        dtype = _parse(array.dtype)
        if dtype.accumulator is dtype and not dtype.is_exact:
            return self.einsum(subscripts, array)
        wide = array if dtype.is_exact else self.cast(array, dtype.accumulator)
        return self.cast(self.einsum(subscripts, wide), dtype)


class _NumPy(Tensors):
    has_ones = True

    def ones(self, like: Array, shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, like.dtype, np.ones(1, like.dtype), strides=(0,) * len(shape))

    def einsum(self, subscripts: str, array: Array) -> Array:
        return numpy_einsum(subscripts, array)

    def adopt(self, value: Any) -> Array:
        return super().adopt(value) if self.library.owns(value) else np.asarray(value)

    def cast(self, array: Array, dtype: DType) -> Array:
        if array.dtype.kind == "c" and dtype.kind not in "cb":
            array = array.real  # which `astype` would take with a warning
        return array if array.dtype == dtype.numpy else super().cast(array, dtype)


class _PyTorch(Tensors):
    has_ones = True

    def ones(self, like: Array, shape: tuple[int, ...]) -> Array:
        return like.new_ones(()).expand(shape)

    def transpose(self, array: Array, axes: Sequence[int]) -> Array:
        return array.permute(tuple(axes))

    def is_fortran(self, array: Array) -> bool:
        return self.transpose(array, range(array.ndim)[::-1]).is_contiguous()

    def copy(self, array: Array, order: str) -> Array:
        axes = range(array.ndim)[:: 1 if order == "C" else -1]
        return self.transpose(self.transpose(array, axes).contiguous(), axes)

    def unshared(self, view: Array) -> Array:
        return view.clone()

    def assign(self, out: Array, values: Array) -> None:
        if values.requires_grad or (out.requires_grad and importlib.import_module("torch").is_grad_enabled()):
            raise RuntimeError(
                "einsum: out= does not support automatic differentiation, but a tensor requires grad"
            )
        super().assign(out, values)


class _JAX(Tensors):
    fuses = True


class _Dask(Tensors):
    fuses = True

    def adopt(self, value: Any) -> Array:
        return importlib.import_module("dask.array").asanyarray(value)

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.astype(dtype.numpy)

    def reshape(self, array: Array, shape: tuple[int, ...]) -> Array:
        """Dask's own cannot merge or split the axes of an empty array."""
        return array.reshape(shape) if array.size else self.adopt(np.empty(shape, array.dtype))

    def copy(self, array: Array, order: str) -> Array:
        return array

    def assign(self, out: Array, values: Array) -> None:
        raise TypeError("einsum: a result of Dask arrays is lazy and takes no out=; use dask.array.store")


class _PyOpenCL(Tensors):
    has_sums, has_ones = False, True

    def _diagonal(self, equation: Equation) -> Callable[[Array], Array]:
        (term,), output = equation

        def view(array: Array) -> Array:
            shape, axes = (
                tuple(array.shape[term.index(x)] for x in output),
                [*zip(term, array.strides, strict=True)],
            )
            strides = tuple(sum(stride for x, stride in axes if x == label) for label in output)
            layout = {"data": array.base_data, "offset": array.offset, "strides": strides}
            return type(array)(array.queue, shape, array.dtype, events=array.events, **layout)

        return view

    def ones(self, like: Array, shape: tuple[int, ...]) -> Array:
        """Return true in this shape, broadcast from one byte."""
        one = importlib.import_module("pyopencl.array").to_device(like.queue, np.ones(1, bool))
        layout = {"data": one.base_data, "strides": (0,) * len(shape)} if math.prod(shape) else {}
        return type(like)(like.queue, shape, bool, **layout)

    def copy(self, array: Array, order: str) -> Array:
        result = type(array)(array.queue, array.shape, array.dtype, order, array.allocator)
        self.library.assign(result, array)
        return result

    def unshared(self, view: Array) -> Array:
        return self.copy(view, "C")

    def assign(self, out: Array, values: Array) -> None:
        if out.shape != values.shape:
            raise ValueError(f"einsum: a PyOpenCL out must have the result's shape, {values.shape}")
        self.library.assign(out, values)


_MODULES = {"PyTorch": "torch", "CuPy": "cupy", "JAX": "jax.numpy", "Dask": "dask.array"}
_SPECIAL = {"NumPy": _NumPy, "PyTorch": _PyTorch, "JAX": _JAX, "Dask": _Dask, "PyOpenCL": _PyOpenCL}


def of(library: Library) -> Tensors:
    return _SPECIAL.get(library.name, Tensors)(library)
