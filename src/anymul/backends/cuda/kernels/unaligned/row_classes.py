"""Builds the tensor maps and shared-memory layouts of `device.row_classes`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.views import numbers
from anymul.backends.cuda.kernels.unaligned.arguments import RowClassLayout, RowMaps
from anymul.backends.cuda.steps import Number, Pointer, TensorMap
from anymul.core import dtypes
from anymul.core.problem import ALIGNMENT, View

_WORD = dtypes.int64  # the maps' element: a copy takes at most 256 of them from each row


def is_transposed(operand: GemmOperand) -> bool:
    return operand.view.column_stride != 1


def has_even_rows(operand: GemmOperand) -> bool:
    view = _along_rows(operand)
    return (
        view.aligned
        and view.column_stride == 1
        and view.columns <= view.row_stride < 2**27
        and all(stride >= 0 and stride % view.row_stride == 0 for stride in view.batch_strides)
        and _row_count(view) < 2**31
    )


def layout_of(operand: GemmOperand, rows: int, depth: int) -> RowClassLayout:
    return RowClassLayout(*((depth, rows) if is_transposed(operand) else (rows, depth)), operand.view.dtype)


def row_maps(operand: GemmOperand, smem: RowClassLayout) -> RowMaps:
    view = _along_rows(operand)
    longer_classes = Number((_row_count(view) - 1) % smem.period + 1)
    places = numbers(tuple(stride // view.row_stride for stride in view.batch_strides))
    return RowMaps(2 * operand.side, longer_classes, Number(view.row_stride), places, is_transposed(operand))


def maps_of(operand: GemmOperand, smem: RowClassLayout) -> Iterator[TensorMap]:
    view, vector = _along_rows(operand), ALIGNMENT // _WORD.itemsize
    groups, last = divmod(_row_count(view) - 1, smem.period)
    longer = groups + 1, last
    for rows, member in (longer, (groups, smem.period - 1) if groups else longer):
        nbytes = (member * view.row_stride + view.columns) * view.dtype.itemsize
        yield TensorMap(
            Pointer(operand.slot, _WORD),
            shape=(1, rows, ceil_div(nbytes, _WORD.itemsize)),
            strides=(vector, vector * view.row_stride),
            block=(1, vector),
            rows=smem.rows // smem.period,
            columns=smem.pitch // _WORD.itemsize,
        )


def _along_rows(operand: GemmOperand) -> View:
    """Return the operand with its contiguous axis last. An axis of length 1 gets the stride that suits."""
    view = operand.view.T if is_transposed(operand) else operand.view
    pitch, step = view.strides[-2:]
    strides = (pitch if view.rows > 1 else view.columns, step if view.columns > 1 else 1)
    return replace(view, strides=view.batch_strides + strides)


def _row_count(view: View) -> int:
    return 1 + sum((n - 1) * stride for n, stride in view.axes()[:-1]) // view.row_stride
