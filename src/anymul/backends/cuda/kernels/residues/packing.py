"""An operand of residue arithmetic, as the passes over it read it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import Matrix, Packing
from anymul.backends.cuda.common.views import numbers
from anymul.backends.cuda.steps import A, B, Number, Pointer
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.problem import ALIGNMENT, Problem, View, dense
from anymul.numerics import recipes

_BLOCK = 2048  # real numbers, which is 16 to a thread
_RUN = 8  # residues that a thread writes side by side


def padded(length: int) -> int:
    """A length of bytes in whole vectors, or if it is long, in whole cache lines."""
    grain = 128 if length > 512 else ALIGNMENT
    return round_up(length, grain)


@dataclass(frozen=True)
class Factor:
    """A or B.T, so that its rows are its lines and its columns run along K."""

    problem: Problem
    side: int
    offset: int = 0  # elements, from the address that the launch is given

    @cached_property
    def view(self) -> View:
        return self.problem.b.T if self.side else self.problem.a

    @property
    def read_as(self) -> DType:
        if self.problem.modulus:
            return self.view.dtype
        product = self.problem.dtype
        return recipes.operand_types(self.problem)[self.side] if product.is_exact else product

    @property
    def matrices(self) -> int:
        return math.prod(views.distinct(self.view))

    @property
    def places(self) -> tuple[int, ...]:
        return views.places(views.distinct(self.view))

    @property
    def lines(self) -> int:
        """Many lines are padded with zeros, so that the products' rows are whole vectors."""
        return round_up(self.view.rows, ALIGNMENT) if self.view.rows > 64 else self.view.rows

    def plane(self, depth: int) -> View:
        return dense(dtypes.int8, (self.lines, padded(depth)))

    def _block(self) -> tuple[int, int]:
        """Its lines, and real numbers along K. For floats it is fixed, and so the guard's sums are."""
        if self.read_as.is_exact and self.problem.k <= 32:
            return 16, 32
        narrow = views.is_across_k(self.view) and self.read_as.is_exact
        rows = min(64, 128 // self.view.dtype.itemsize) if narrow else 16
        return rows, _BLOCK // rows

    def source(self, start: int, depth: int) -> Matrix:
        """This stretch of K."""
        view, offset = self.view.resized(-1, depth), self.offset + start * self.view.column_stride
        pointer = views.pointer_to(view, B if self.side else A).advanced(offset * (1 + view.dtype.is_complex))
        return views.matrix(view, pointer, views.needs_wide_indices(self.problem))

    def job(self, start: int, depth: int, target: Pointer, slots: int) -> Packing:
        """Reads that `source` in blocks, for `slots` planes of residues."""
        view, plane = self.view.resized(-1, depth), self.plane(depth)
        wide, parts = views.needs_wide_indices(self.problem), 1 + self.read_as.is_complex
        rows, columns = self._block()
        blocks, chunks = ceil_div(plane.rows, rows), ceil_div(parts * plane.columns, columns)
        return Packing(
            source=self.source(start, depth),
            batch=numbers(views.distinct(self.view), wide),
            target=views.matrix(plane, target, wide),
            plane_stride=Number(plane.rows * plane.columns, True, ALIGNMENT),
            blocks=Number(blocks),
            chunks=Number(chunks),
            total=Number(self.matrices * blocks * chunks, wide),
            rows=rows,
            columns=columns,
            slots=slots,
            dtype=self.read_as,
            side=0,
            across_k=views.is_across_k(self.view),
            vector=1 if view.dtype.is_complex else views.vector_length(view),
            run=min(parts * _RUN, rows * columns // 128),
        )
