"""Adds the parts of tiles that were split along K, in a fixed order."""

import triton
import triton.language as tl

from anymul.backends.cuda.programs import results, tiles
from anymul.backends.cuda.programs.ordering import await_inputs


@triton.jit
def add_parts(schedule, result, splits, ROWS: tl.constexpr, COLUMNS: tl.constexpr, AT_ONCE: tl.constexpr):
    ACROSS: tl.constexpr = schedule.columns // COLUMNS
    PIECES: tl.constexpr = schedule.rows // ROWS * ACROSS
    tile, piece = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES
    matrix, row, column = tiles.tile_origin(schedule, schedule.whole + tile)
    top, left = piece // ACROSS * ROWS, piece % ACROSS * COLUMNS
    rows = top + tl.arange(0, ROWS)[:, None]
    columns = left + tl.arange(0, COLUMNS)[None, :]
    inside = (row + rows < schedule.m) & (column + columns // 4 * 4 < schedule.n)
    await_inputs()
    if row + top < schedule.m and column + left < schedule.n:
        sums = tl.zeros((AT_ONCE, ROWS, COLUMNS), schedule.partials.dtype.element_ty)
        for first in range(0, splits, AT_ONCE):
            split = first + tl.arange(0, AT_ONCE)[:, None, None]
            start = (split * schedule.cut + tile).to(tl.int64) * (schedule.rows * schedule.columns)
            cells = schedule.partials + start + (rows * schedule.columns + columns)[None, :, :]
            sums += tl.load(cells, inside[None, :, :] & (split < splits), other=0)
        results.store(result, matrix, row + rows, column + columns, tl.sum(sums, 0))
