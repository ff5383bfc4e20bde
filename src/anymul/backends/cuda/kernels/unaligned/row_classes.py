"""An operand whose lines start anywhere, as `programs.images` fetches it and lays it out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cuda.common.operands import Operand
from anymul.backends.cuda.common.views import numbers
from anymul.backends.cuda.steps import Number, Pointer, TensorMap
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.problem import ALIGNMENT, View

GRANULE = 128  # the copy engine writes to multiples of this many bytes
_WORD = dtypes.int64  # the maps' element: a copy takes at most 256 of them from each line


class Lines(NamedTuple):
    """An operand's runs of neighbouring cells, behind two tensor maps with a row for each period of them.

    The first classes of line have one line more than the rest. A map for each keeps copies inside the array.
    """

    first_map: int  # of the program's four
    longer_classes: Number
    pitch: Number
    places: tuple[Number, ...]  # batch strides, counted in lines
    transposed: bool  # the lines run across K


@dataclass(frozen=True)
class Image:
    """A tile in shared memory."""

    lines: int
    cells: int  # in a line
    dtype: DType

    @property
    def period(self) -> int:
        return ALIGNMENT // self.dtype.itemsize

    @property
    def pitch(self) -> int:
        return self.cells * self.dtype.itemsize + ALIGNMENT

    @property
    def copied_bytes(self) -> int:
        """For each class."""
        return self.lines // self.period * self.pitch

    @property
    def class_bytes(self) -> int:
        return round_up(self.copied_bytes, GRANULE)

    @property
    def nbytes(self) -> int:
        return self.period * self.class_bytes


def is_transposed(operand: Operand) -> bool:
    return operand.view.column_stride != 1


def has_lines(operand: Operand) -> bool:
    view = _along_lines(operand)
    return (
        view.aligned
        and view.column_stride == 1
        and view.columns <= view.row_stride < 2**27
        and all(stride >= 0 and stride % view.row_stride == 0 for stride in view.batch_strides)
        and _line_count(view) < 2**31
    )


def image_of(operand: Operand, lines: int, depth: int) -> Image:
    return Image(*((depth, lines) if is_transposed(operand) else (lines, depth)), operand.view.dtype)


def lines_of(operand: Operand, image: Image) -> Lines:
    view = _along_lines(operand)
    longer_classes = Number((_line_count(view) - 1) % image.period + 1)
    places = numbers(tuple(stride // view.row_stride for stride in view.batch_strides))
    return Lines(2 * operand.side, longer_classes, Number(view.row_stride), places, is_transposed(operand))


def maps_of(operand: Operand, image: Image) -> Iterator[TensorMap]:
    view, vector = _along_lines(operand), ALIGNMENT // _WORD.itemsize
    groups, last = divmod(_line_count(view) - 1, image.period)
    longer = groups + 1, last
    for rows, member in (longer, (groups, image.period - 1) if groups else longer):
        nbytes = (member * view.row_stride + view.columns) * view.dtype.itemsize
        yield TensorMap(
            Pointer(operand.slot, _WORD),
            shape=(1, rows, ceil_div(nbytes, _WORD.itemsize)),
            strides=(vector, vector * view.row_stride),
            block=(1, vector),
            rows=image.lines // image.period,
            columns=image.pitch // _WORD.itemsize,
        )


def _along_lines(operand: Operand) -> View:
    """An axis of length 1 is given the stride that suits."""
    view = operand.view.T if is_transposed(operand) else operand.view
    pitch, step = view.strides[-2:]
    strides = (pitch if view.rows > 1 else view.columns, step if view.columns > 1 else 1)
    return replace(view, strides=view.batch_strides + strides)


def _line_count(view: View) -> int:
    return 1 + sum((n - 1) * stride for n, stride in view.axes()[:-1]) // view.row_stride
