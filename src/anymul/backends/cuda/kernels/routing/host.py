"""The launches of `device`'s passes. Rows and results are contiguous and aligned."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anymul.backends.base import Launch, ceil_div
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import WORD, Matrix
from anymul.backends.cuda.steps import Number, Pointer, Step
from anymul.core.dtypes import DType, float32
from anymul.core.operands import Slot
from anymul.core.problem import View, dense

if TYPE_CHECKING:
    from anymul.backends.cuda.device import CudaDevice

MOST_CHOICES = 1024  # the sort compares each with every other
_OWN, _OTHERS = 16, 128
_WIDTH = 1024  # columns to a block: a vector of 16-bit floats for each thread


def _strided(view: View, slot: int) -> Matrix:
    """Describe a small matrix so that one binary serves every size and layout."""
    rows, columns, row_stride, column_stride = map(Number, (*view.shape, *view.strides))
    return Matrix(
        Pointer(slot, view.dtype, aligned=False), rows, columns, row_stride, column_stride, (), view.dtype
    )


def sort(device: CudaDevice, choices: View, experts: int) -> Launch:
    """Return the launch that takes the choices as A, and the table as C."""
    blocks = ceil_div(max(choices.rows * choices.columns, experts), _OWN)
    arguments = _strided(choices, Slot.A), Pointer(Slot.C, WORD), Number(experts), _OWN, _OTHERS
    return _build(device, "sort", arguments, blocks)


def _dense(dtype: DType, rows: int, columns: int, slot: int) -> Matrix:
    return views.matrix(dense(dtype, (rows, columns)), Pointer(slot, dtype), False)


def combine(device: CudaDevice, dtype: DType, places: View, width: int, shares: View | None) -> Launch:
    """Return the launch that takes the rows as A, any shares as B, and the places as its extra."""
    tokens, top_k = places.shape
    rows, result = _dense(dtype, tokens * top_k, width, Slot.A), _dense(dtype, tokens, width, Slot.C)
    where = Pointer(Slot.EXTRAS, places.dtype, aligned=False)
    arguments = rows, shares and _strided(shares, Slot.B), result, where, top_k, _WIDTH
    return _build(device, "combine", arguments, tokens * ceil_div(width, _WIDTH))


def swiglu(device: CudaDevice, dtype: DType, count: int, width: int, has_shares: bool) -> Launch:
    """Return the launch that takes `count` rows of twice the width as A, and any float32 shares as B."""
    rows, result = _dense(dtype, count, 2 * width, Slot.A), _dense(dtype, count, width, Slot.C)
    arguments = rows, Pointer(Slot.B, float32) if has_shares else None, result, _WIDTH
    return _build(device, "swiglu", arguments, count * ceil_div(width, _WIDTH))


def swiglu_gradient(device: CudaDevice, dtype: DType, count: int, width: int) -> Launch:
    """Return the launch with `swiglu`'s A and B, and A's gradient as C.

    Its extras are the result's gradient, and the shares'.
    """
    rows, by_rows = (_dense(dtype, count, 2 * width, slot) for slot in (Slot.A, Slot.C))
    grad, by_shares = _dense(dtype, count, width, Slot.EXTRAS), Pointer(Slot.EXTRAS + 1, float32)
    arguments = rows, Pointer(Slot.B, float32), by_rows, grad, by_shares, _WIDTH
    return _build(device, "swiglu_gradient", arguments, count)


def _build(device: CudaDevice, name: str, arguments: tuple[object, ...], blocks: int) -> Launch:
    return device.build([Step(f"kernels.routing.device.{name}", arguments, blocks)])
