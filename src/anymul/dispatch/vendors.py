"""When `accelerate()` leaves a product to the vendor's library, for every array library that calls one."""

from __future__ import annotations

from anymul.arrays.base import Array
from anymul.backends.base import Device
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.epilogue.tracing import Epilogue
from anymul.core.problem import ALIGNMENT, View
from anymul.core.symbolic import gcd, minimum
from anymul.dispatch.execution import Run

_TILE = 128  # with every size at least this, a vendor's tiled kernel runs near its peak


def _left(a: Array, b: Array, out: Array, epilogue: Epilogue | None) -> Array:
    raise AssertionError("this call is for the array library's own kernel")


LEFT: Run = _left  # stands for a call that is left, with its errors, to the array library


def columns_of(b: View) -> int:
    """Return N, which is 1 for a vector."""
    return b.shape[-1] if len(b.shape) > 1 else 1


def fills_tiles(a: View, b: View) -> bool:
    """Return whether M, N and K, which may be symbolic, are all long enough for a vendor's tiled kernel."""
    return len(a.shape) > 1 and minimum(minimum(a.rows, a.columns), columns_of(b)) >= _TILE


def cublas_reaches_the_peak(device: Device, dtype: DType, is_lowered: bool = False) -> bool:
    """Return whether anymul has no faster arithmetic for the dtype. `is_lowered` allows TF32."""
    is_plain = is_lowered or dtype in (*dtypes.HALVES, dtypes.float64) or not device.measured
    return is_plain and not dtype.is_exact


def cublas_is_as_fast(device: Device, a: View, b: View, is_lowered: bool = False) -> bool:
    """Return whether to leave the product to cuBLAS for the sake of speed. The sizes may be symbolic."""
    if not (cublas_reaches_the_peak(device, a.dtype, is_lowered) and fills_tiles(a, b)):
        return False
    return a.dtype is dtypes.float64 or _are_aligned(a, b)


def _are_aligned(a: View, b: View) -> bool:
    """Return whether cuBLAS can use its widest loads and stores: on every row or column, from end to end."""
    if not all(view.aligned and 1 in view.strides[-2:] for view in (a, b)):
        return False
    steps = [n if stride == 1 else stride for view in (a, b) for n, stride in view.axes()]
    return gcd(columns_of(b), *steps) * a.dtype.itemsize % ALIGNMENT == 0
