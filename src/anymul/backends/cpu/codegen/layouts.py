"""Which strides code is specialised to, and what it costs to move a vector along them."""

from __future__ import annotations

from typing import NamedTuple, Protocol, TypeGuard

from anymul.backends.cpu.codegen.ir import Index
from anymul.backends.cpu.isa import InstructionSet
from anymul.core.dtypes import DType
from anymul.core.problem import View

_FARTHEST = 6  # elements up to this far apart are loaded as whole vectors and picked out by shuffles


class Strided(Protocol):
    """A view, or a matrix in generated code."""

    @property
    def row_stride(self) -> Index: ...

    @property
    def column_stride(self) -> Index: ...


def is_short(stride: Index) -> TypeGuard[int]:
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
        return 3
    if count >= lanes and is_short(view.column_stride):
        return 0.8 * max(2, abs(view.column_stride))
    return 0.5 * lanes if lanes <= min(count, 16) else 30 + 1.2 * min(count, lanes)


def writing_cycles(isa: InstructionSet, view: View, lanes: int) -> float:
    """Return the cycles to store a vector in one of its rows."""
    if view.row_major:
        return 1
    return 2 * abs(view.column_stride) if stores_spaced(isa, view.column_stride, lanes) else 2 * lanes


def stores_spaced(isa: InstructionSet, stride: Index, lanes: int) -> bool:
    """Return whether masked stores, each of several elements, write a vector at this stride."""
    return isa.masks_stores and is_short(stride) and 0 < 2 * abs(stride) <= lanes


class StaticView(NamedTuple):
    """The part of a view that code is specialised to. A stride that is None is given at run time."""

    dtype: DType
    conjugate: bool
    row_stride: int | None
    column_stride: int | None

    @staticmethod
    def of(view: View) -> StaticView:
        """Keep only the strides that let vectors be read quickly, so that other sizes share the code."""
        if view.row_major:
            return StaticView(view.dtype, view.conjugate, None, 1)
        strides = (1 if view.column_major else view.row_stride, view.column_stride)
        return StaticView(view.dtype, view.conjugate, *(each if is_short(each) else None for each in strides))

    @staticmethod
    def exactly(view: View) -> StaticView:
        """Keep both strides."""
        return StaticView(
            view.dtype, view.conjugate, view.row_stride, 1 if view.row_major else view.column_stride
        )

    @property
    def T(self) -> StaticView:
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)
