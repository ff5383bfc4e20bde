"""Chooses the epilogue store on sm_90: through TMA, in whole sectors (`device.sectors`), or element by
element.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import Result
from anymul.backends.cuda.common.costs import StorePath, is_ragged
from anymul.backends.cuda.common.operands import LEAST_WINDOWED_BYTES, is_mappable
from anymul.backends.cuda.common.product import TiledProduct, Tiling
from anymul.core import dtypes
from anymul.core.problem import ALIGNMENT, Problem, TensorView, View, per_problem

SPAN_BYTES = 512  # the most of a row that `device.sectors` holds at a time
_SECTOR_BYTES = 32
_LEAST_OVERLAP = 8  # so that a tile of a 16-bit B still starts on a vector


def path(product: TiledProduct[Tiling], may_map: bool = True) -> StorePath:
    """Return the fastest way to store C. `may_map` says whether the kernel can store through TMA."""
    c, nbytes = stored(product.problem), product.config.columns * product.problem.c.dtype.real.itemsize
    if product.mirrors or c.dtype.is_complex or isinstance(c, TensorView):
        return "elements"
    if product.problem.ragged == "n" or product.problem.pooling > 1:
        return "elements"
    if product.problem.ragged == "m":  # only TMA's path, along the rows, can leave out another group's
        has_windows = c.row_major and c.rows > 1 and c.nbytes >= LEAST_WINDOWED_BYTES
        return (
            "vectors"
            if has_windows and is_mappable_result(product.problem) and nbytes >= ALIGNMENT
            else "elements"
        )
    if (
        may_map
        and is_mappable_result(product.problem)
        and not product.scheduler.order.overlap
        and nbytes >= ALIGNMENT
    ):
        return "vectors"
    suits = c.column_stride == 1 and nbytes >= _SECTOR_BYTES
    return "sectors" if suits and product.recipe.primitive is not dtypes.float64 else "elements"


def staging_bytes(warps: int, columns: int, c: View) -> int:
    """Return the shared memory that `device.sectors` needs."""
    return 8 * warps * (columns * c.dtype.itemsize + ALIGNMENT)


def overlaps(product: TiledProduct[Tiling]) -> Iterator[int]:
    """Yield the columns by which tiles should overlap, if that spares them from sharing sectors of C."""
    c, config = product.problem.c, product.config
    overlap = max(_LEAST_OVERLAP, _SECTOR_BYTES // c.dtype.itemsize)
    suits = 4 * overlap <= config.columns <= SPAN_BYTES // c.dtype.itemsize and config.columns < product.n
    if suits and is_ragged(c) and not c.dtype.is_complex and path(product, may_map=False) == "sectors":
        yield overlap


def result(product: TiledProduct[Tiling], in_sectors: bool) -> Result | None:
    """Return the main loop's `Result`, or None if every tile is split.

    Stores in sectors ignore C's alignment, so one binary serves every size.
    """
    problem = product.problem
    if in_sectors:
        problem = problem.with_views(problem.a, problem.b, lambda view: replace(view, aligned=False))
    return views.result(problem, product.mirrors) if product.scheduler.whole_tiles else None


@per_problem
def is_mappable_result(problem: Problem) -> bool:
    c = stored(problem)
    c = c if c.row_major else c.T
    # TMA clips a row at the grain of a vector.
    return is_mappable(c) and c.columns * c.dtype.itemsize % ALIGNMENT == 0 and not c.dtype.is_complex


def stored(problem: Problem) -> View:
    """Return C as the program sees it, with complex elements as pairs of reals where it can."""
    return (
        views.as_reals(problem.c)
        if problem.dtype.is_complex and views.has_real_rows(problem.c)
        else problem.c
    )
