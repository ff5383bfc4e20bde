"""How a Hopper tile's sums leave for C: through the copy engine, by `programs.sectors`, or cell by cell."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import GROUP_ROWS, Feed, Result
from anymul.backends.cuda.common.costs import Stores, is_ragged
from anymul.backends.cuda.common.operands import is_mappable, mapped
from anymul.backends.cuda.common.tiled import Layout, Tiling
from anymul.backends.cuda.steps import C, Pointer
from anymul.core import dtypes
from anymul.core.problem import ALIGNMENT, Problem, View

_PIECE_BYTES = GROUP_ROWS * 128  # one piece of C on its way to the copy engine
_SPAN_BYTES = 512  # the most of a row that `programs.sectors` holds at a time
_SECTOR_BYTES = 32
_LEAST_OVERLAP = 8  # so that a tile of a 16-bit B still starts on a vector


@dataclass(frozen=True)
class Finishing:
    """The compile-time sizes of `programs.finishing`."""

    piece: int  # columns that are finished at a time
    buffers: int = 0  # for pieces on their way to the copy engine, if it takes them
    span: int = 0  # pieces that `programs.sectors` stores together, if it does
    group_bytes: int = 0  # of shared memory, for each warpgroup
    overread: int = 128  # `programs.sectors` reads past its last row

    def room(self, groups: int) -> int:
        return groups * self.group_bytes + self.overread if self.span else 0


def stores(layout: Layout, may_map: bool = True) -> Stores:
    c, config = _stored(layout.problem), layout.config
    if layout.mirrors or c.dtype.is_complex:
        return "cells"
    if (
        may_map
        and is_mappable_result(c)
        and not config.overlap
        and config.columns * c.dtype.itemsize >= ALIGNMENT
    ):
        return "vectors"
    suits = c.column_stride == 1 and config.columns * c.dtype.itemsize >= _SECTOR_BYTES and not config.turns
    return "sectors" if suits and layout.recipe.primitive is not dtypes.float64 else "cells"


def finishing(layout: Layout, most_bytes: float = math.inf) -> Finishing:
    """A panel may not suit the way that its product's config left room for, and then goes cell by cell."""
    config, c, way = layout.config, _stored(layout.problem), stores(layout)
    if layout.recipe.primitive is dtypes.float64:  # its sums lie in runs of 64 bytes, and take long to make
        return Finishing(config.columns)
    piece = min(config.rim or config.columns, _PIECE_BYTES // config.group_rows // max(2, c.dtype.itemsize))
    count = config.columns // piece
    if way == "sectors":
        span = next(n for n in range(_SPAN_BYTES // (piece * c.dtype.itemsize), 0, -1) if count % n == 0)
        sizes = Finishing(piece, span=span, group_bytes=staging_bytes(4, span * piece, c))
    else:
        # Two buffers must divide the pieces of a tile between them, which a rim can make an odd number.
        buffers = 1 if config.warps == 4 or config.rim else 2
        sizes = Finishing(piece, min(buffers, count) * (way == "vectors"), group_bytes=buffers * _PIECE_BYTES)
    return sizes if sizes.group_bytes <= most_bytes else Finishing(piece)


def tensor_map(layout: Layout, sizes: Finishing) -> Feed | None:
    c, rows = _stored(layout.problem), layout.config.group_rows
    if not (layout.whole and sizes.buffers):
        return None
    if c.row_major:
        return mapped(c, Pointer(C, c.dtype), (rows, sizes.piece))
    return mapped(c.T, Pointer(C, c.dtype), (sizes.piece, rows))._replace(transposed=True)


def staging_bytes(warps: int, columns: int, c: View) -> int:
    """For `programs.sectors`."""
    return 8 * warps * (columns * c.dtype.itemsize + ALIGNMENT)


def overlapping(layout: Layout) -> Iterator[Tiling]:
    """The layout's config with tiles that overlap, if that would spare C some shared sectors."""
    c, config = layout.problem.c, layout.config
    overlap = max(_LEAST_OVERLAP, _SECTOR_BYTES // c.dtype.itemsize)
    suits = 4 * overlap <= config.columns <= _SPAN_BYTES // c.dtype.itemsize and config.columns < layout.n
    if suits and is_ragged(c) and not c.dtype.is_complex and stores(layout, may_map=False) == "sectors":
        yield replace(config, overlap=overlap)


def result(layout: Layout, in_sectors: bool) -> Result | None:
    """Sectors need to know nothing of C's alignment, so one binary serves every size."""
    problem = layout.problem
    if in_sectors:
        problem = replace(problem, c=replace(problem.c, aligned=False))
    return views.result(problem, layout.mirrors) if layout.whole else None


@lru_cache(16)
def is_mappable_result(c: View) -> bool:
    c = c if c.row_major else c.T
    # The copy engine clips a row at the grain of a vector.
    return is_mappable(c) and c.columns * c.dtype.itemsize % ALIGNMENT == 0 and not c.dtype.is_complex


def _stored(problem: Problem) -> View:
    """C as the program sees it."""
    return views.as_reals(problem.c) if problem.dtype.is_complex and problem.c.row_major else problem.c
