"""When a Hopper kernel stores C through `programs.sectors`, and what that takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anymul.backends.cuda import records
from anymul.backends.cuda.steps import C
from anymul.backends.cuda.tiled import Layout, Tiling
from anymul.problem import ALIGNMENT, Problem, View

_SECTOR_BYTES = 32
_LEAST_OVERLAP = 8  # so that a tile of a 16-bit B still starts on a vector


def can_store(problem: Problem) -> bool:
    return problem.c.column_stride == 1 and not problem.c.dtype.is_complex


def is_ragged(c: View) -> bool:
    """Whether its runs start in the middle of sectors, which two stores then have to share."""
    return not c.aligned or max(c.strides[-2:]) * c.dtype.itemsize % _SECTOR_BYTES > 0


def staging_bytes(warps: int, columns: int, c: View) -> int:
    return 8 * warps * (columns * c.dtype.itemsize + ALIGNMENT)


def overlapping(layout: Layout) -> Iterator[Tiling]:
    """The layout's config with tiles that overlap, if that would spare C some shared sectors."""
    c, config = layout.problem.c, layout.config
    overlap = max(_LEAST_OVERLAP, _SECTOR_BYTES // c.dtype.itemsize)
    if is_ragged(c) and layout.across > 1 and config.columns >= 4 * overlap:
        yield replace(config, overlap=overlap)


def result(layout: Layout) -> records.Result:
    """The compiler is told nothing of C's alignment, so that one binary serves every size."""
    c = replace(layout.problem.c, aligned=False)
    return layout.result()._replace(c=records.matrix(c, records.pointer_to(c, C), False))
