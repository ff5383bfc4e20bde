"""Adds the parts of tiles that were split along K, in a fixed order."""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device import epilogue, scheduler
from anymul.backends.cuda.common.device.ptx.pdl import await_inputs


@triton.jit
def _add_in_pairs(parts):
    HALF: tl.constexpr = len(parts) // 2
    return parts[0] if HALF == 0 else _add_in_pairs(parts[:HALF]) + _add_in_pairs(parts[HALF:])


@triton.jit
def add_parts(schedule, result, splits, ROWS: tl.constexpr, COLUMNS: tl.constexpr, AT_ONCE: tl.constexpr):
    ACROSS: tl.constexpr = schedule.columns // COLUMNS
    PIECES: tl.constexpr = schedule.rows // ROWS * ACROSS
    tile, piece = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES
    matrix, row, column = scheduler.tile_origin(schedule, schedule.whole + tile)
    top, left = piece // ACROSS * ROWS, piece % ACROSS * COLUMNS
    rows = top + tl.arange(0, ROWS)[:, None]
    columns = left + tl.arange(0, COLUMNS)[None, :]
    cells, inside = scheduler.partial_cells(schedule, tile, row, column, rows, columns)
    stride = schedule.cut.to(tl.int64) * (schedule.rows * schedule.columns)
    await_inputs()
    if row + top < schedule.m and column + left < schedule.n:
        sums = tl.zeros((ROWS, COLUMNS), schedule.partials.dtype.element_ty)
        for first in range(0, splits, AT_ONCE):
            parts = ()
            for i in tl.static_range(AT_ONCE):
                parts += (tl.load(cells + (first + i) * stride, inside & (first + i < splits), other=0),)
            sums += _add_in_pairs(parts)
        epilogue.store(result, matrix, row + rows, column + columns, sums)
