"""Reads a grouped product's offsets. Each is clamped, so no value leads outside an array."""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device import epilogue
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait

# No split-K shortens a group's sum, which may be of any length. So it is added up in spans.
SPAN = tl.constexpr(2048)


@triton.jit
def _offset(groups, index, wanted):
    """Return the offsets at these indices, within the axis. One before the first, or unwanted, is 0."""
    offset = tl.load(groups.offsets + index * groups.stride, wanted & (index >= 0), other=0)
    return tl.minimum(tl.maximum(offset, 0), groups.length).to(tl.int32)


@triton.jit
def run_of_k(groups, group):
    """Return the start and end of a group's run of K."""
    start = _offset(groups, group - 1, group >= 0)
    return start * groups.parts, tl.maximum(_offset(groups, group, group >= 0), start) * groups.parts


@triton.jit
def _larger(x, y):
    return tl.maximum(x, y)


@triton.jit
def _before(groups, group, ROWS: tl.constexpr):
    """Return the rows, and the rows of tiles, that earlier groups take. A falling offset is raised."""
    CHUNK: tl.constexpr = 256
    rows, tiles = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for first in range(0, group, CHUNK):
        index = first + tl.arange(0, CHUNK)
        starts = tl.maximum(tl.associative_scan(_offset(groups, index - 1, index < group), 0, _larger), rows)
        ends = tl.maximum(_offset(groups, index, index < group), starts)
        tiles += tl.sum((ends - starts + (ROWS - 1)) // ROWS, 0)
        rows = tl.max(ends, 0)
    return rows, tiles


@triton.jit
def _clear(result, start, block, blocks, OUTPUTS: tl.constexpr):
    """Store this block's share of the zeros in C's rows from `start` on."""
    ROWS: tl.constexpr = 8
    COLUMNS: tl.constexpr = 128
    zeros = ()
    for _ in tl.static_range(OUTPUTS):
        zeros += (tl.zeros((ROWS, COLUMNS), result.c.pointer.dtype.element_ty),)
    for row in range(start + block * ROWS, result.c.rows, blocks * ROWS):
        for column in range(0, result.c.columns, COLUMNS):
            rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
            epilogue.put(result, 0, row + rows, column + columns, zeros)


@triton.jit
def list_tiles(groups, result, ROWS: tl.constexpr, OUTPUTS: tl.constexpr):
    """List each group's rows of tiles, with a block for each group. The other blocks clear the rest of C."""
    group = tl.minimum(tl.program_id(0), groups.size)
    grid_dependency_wait()
    start, first = _before(groups, group, ROWS)
    if group < groups.size:
        end = tl.maximum(_offset(groups, group, group >= 0), start)
        tl.store(groups.ends + group, end)
        for top in range(start, end, 128 * ROWS):
            rows = top + tl.arange(0, 128) * ROWS
            origins = groups.origins + 2 * (first + (rows - start) // ROWS)
            tl.store(origins, group, rows < end)
            tl.store(origins + 1, rows, rows < end)
    else:
        if tl.program_id(0) == groups.size:
            tl.store(groups.down, first)
        _clear(result, start, tl.program_id(0) - groups.size, tl.num_programs(0) - groups.size, OUTPUTS)


@triton.jit
def own(groups, result, rows, columns, end):
    """Return a tile's indices, with those from the group's `end` on moved past C, where nothing is stored."""
    if groups.swapped:
        columns = tl.where(columns < end, columns, result.c.columns)
    else:
        rows = tl.where(rows < end, rows, result.c.rows)
    return rows, columns
