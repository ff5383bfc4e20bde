"""The launches of `device.sort` and `device.combine`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anymul.backends.base import Launch, ceil_div, power_of_two
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import WORD, Matrix
from anymul.backends.cuda.steps import Number, Pointer, Step
from anymul.core.operands import Slot
from anymul.core.problem import View

if TYPE_CHECKING:
    from anymul.backends.cuda.device import CudaDevice

MOST_CHOICES = 1024  # the sort compares each with every other
_OWN, _OTHERS = 16, 128
_WIDTH = 256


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
    return device.refiner.build(Step("kernels.routing.device.sort", arguments, blocks))


def combine(device: CudaDevice, rows: View, shares: View, result: View) -> Launch:
    """Return the launch that takes the dense rows as A, the shares as B, and the places as its extra."""
    a, c = (views.matrix(x, Pointer(slot, x.dtype), False) for x, slot in ((rows, Slot.A), (result, Slot.C)))
    places = Pointer(Slot.EXTRAS, WORD, aligned=False)
    arguments = a, _strided(shares, Slot.B), c, places, power_of_two(shares.columns), _WIDTH
    blocks = result.rows * ceil_div(result.columns, _WIDTH)
    return device.refiner.build(Step("kernels.routing.device.combine", arguments, blocks))
