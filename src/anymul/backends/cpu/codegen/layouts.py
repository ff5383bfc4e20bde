"""Which strides code is specialised to, and what it costs to move a vector along them."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol, TypeGuard

from anymul.backends.cpu.codegen.ir import Index
from anymul.backends.cpu.isa import InstructionSet
from anymul.core.dtypes import DType
from anymul.core.problem import TensorView, View
from anymul.core.symbolic import deferred, pin

_FARTHEST = 6  # elements up to this far apart are loaded as whole vectors and picked out by shuffles
SPECIALISED_ELEMENTS = 2**18  # a product of fewer would need hundreds of calls to repay a compile of its own
# Cycles.
_UNMASKED_LOAD, _SPACED_LOAD, _INSERTED_ELEMENT = 7, 0.8, 0.5
_GATHERING_LOOP, _GATHERED_ELEMENT, _SCATTERED_STORE = 30, 1.2, 2


class Strided(Protocol):
    """A `StaticView`, or a matrix in generated code."""

    @property
    def row_stride(self) -> Index | None: ...

    @property
    def column_stride(self) -> Index | None: ...


def is_short(stride: Index | None) -> TypeGuard[int]:
    """Return whether elements this far apart are loaded as whole vectors."""
    return isinstance(stride, int) and abs(stride) <= _FARTHEST


def prefers_columns(matrix: Strided) -> bool:
    """Return whether vectors are quick to read down its columns, and not along its rows."""
    return is_short(matrix.row_stride) and not is_short(matrix.column_stride)


def reading_cycles(isa: InstructionSet, view: View, lanes: int, count: int) -> float:
    """Return the cycles to read a vector with `count` elements of one of its rows from the L1 cache."""
    if view.row_major and (count >= lanes or isa.masks(view.dtype.itemsize)):
        return 1
    if view.row_major and isa.is_x86:
        return _UNMASKED_LOAD
    if count >= lanes and is_short(StaticView.of(view).column_stride):
        return _SPACED_LOAD * max(2, abs(view.column_stride))
    if lanes <= min(count, 16):
        return _INSERTED_ELEMENT * lanes
    return _GATHERING_LOOP + _GATHERED_ELEMENT * min(count, lanes)


def writing_cycles(isa: InstructionSet, view: View, lanes: int) -> float:
    """Return the cycles to store a vector in one of its rows."""
    if view.row_major:
        return 1
    stride = StaticView.of(view).column_stride
    return _SCATTERED_STORE * (abs(view.column_stride) if stores_spaced(isa, stride, lanes) else lanes)


def stores_spaced(isa: InstructionSet, stride: Index | None, lanes: int) -> bool:
    """Return whether masked stores, each of several elements, write a vector at this stride."""
    return isa.masks_stores and is_short(stride) and 0 < 2 * abs(stride) <= lanes


@deferred
def _if_short(stride: int, elements: int = SPECIALISED_ELEMENTS) -> int | None:
    return stride if stride == 0 or (abs(stride) <= _FARTHEST and elements >= SPECIALISED_ELEMENTS) else None


class StaticView(NamedTuple):
    """The part of a view that code is specialised to. A stride that is None is given at run time."""

    dtype: DType
    conjugate: bool
    row_stride: int | None
    column_stride: int | None
    is_gathered: bool = False  # it is a `TensorView`
    has_runs: bool = False  # and the innermost axis of its side with a stride of 1 is the contiguous one
    pattern: tuple[int, ...] = ()  # see `gathering.lane_pattern`

    @staticmethod
    def of(view: View) -> StaticView:
        """Keep only the strides that let vectors be read quickly, so that other sizes share the code."""
        if view.row_major or isinstance(view, TensorView):
            return StaticView.contiguity(view)
        if not view.column_major:
            down, across = (pin(_if_short(stride)) for stride in (view.row_stride, view.column_stride))
            return StaticView(view.dtype, view.conjugate, down, across)
        # A short column is a tiny side, to which only a large product is specialised.
        stride = pin(_if_short(view.column_stride, math.prod(view.shape)))
        return StaticView(view.dtype, view.conjugate, 1, stride)

    @staticmethod
    def contiguity(view: View) -> StaticView:
        """Keep only a stride of 1."""
        down, across = (None, 1) if view.row_major else (1 if view.column_major else None, None)
        if not isinstance(view, TensorView):
            return StaticView(view.dtype, view.conjugate, down, across)
        _, innermost = view.sides[view.row_major][-1]
        return StaticView(view.dtype, view.conjugate, down, across, is_gathered=True, has_runs=innermost == 1)

    @staticmethod
    def exactly(view: View) -> StaticView:
        """Keep both strides."""
        return StaticView(
            view.dtype, view.conjugate, view.row_stride, 1 if view.row_major else view.column_stride
        )

    @property
    def T(self) -> StaticView:
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)
