"""Reads a grouped product's offsets. Each is clamped, so no value leads outside an array."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from anymul.backends.cuda.common.device import epilogue

CHUNK = tl.constexpr(128)  # groups that a cursor holds at a time


class Cursor(NamedTuple):
    """A chunk of groups, in registers. A block's work items only rise, so its cursor only moves on."""

    first: Any  # the number of the chunk's first group
    rows: Any  # that earlier chunks take
    down: Any  # and their rows of tiles
    ends: Any  # for each group, the rows up to its end
    downs: Any  # and the rows of tiles
    reach: Any  # the last of `downs`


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
def _add(x, y):
    return x + y


@triton.jit
def _chunk(schedule, first, rows, down, lanes):
    """Return the cursor on the groups from `first` on. An offset that falls is raised."""
    HEIGHT: tl.constexpr = schedule.columns if schedule.groups.swapped else schedule.rows
    index = first + lanes
    before = _offset(schedule.groups, index - 1, index <= schedule.groups.size)
    own = _offset(schedule.groups, index, index < schedule.groups.size)
    starts = tl.maximum(tl.associative_scan(before, 0, _larger), rows)
    ends = tl.maximum(own, starts)
    downs = down + tl.associative_scan((ends - starts + (HEIGHT - 1)) // HEIGHT, 0, _add)
    return Cursor(first, rows, down, ends, downs, tl.max(downs, 0))


@triton.jit
def first_cursor(schedule, lanes):
    """Return the cursor on the first chunk. `lanes` counts up to `CHUNK`."""
    zero = schedule.groups.size * 0
    return _chunk(schedule, zero, zero, zero, lanes)


@triton.jit
def advance(schedule, cursor, item, lanes):
    """Return the cursor on the chunk that holds a work item, or else on the last."""
    while (item >= cursor.reach * schedule.across) & (cursor.first + CHUNK < schedule.groups.size):
        cursor = _chunk(schedule, cursor.first + CHUNK, tl.max(cursor.ends, 0), cursor.reach, lanes)
    return cursor


@triton.jit
def find(schedule, cursor, row_of_tiles):
    """Return the group of a row of tiles, its first row and its end, and the rows of tiles before it."""
    is_past = cursor.downs <= row_of_tiles
    return (
        cursor.first + tl.sum(is_past.to(tl.int32), 0),
        tl.max(tl.where(is_past, cursor.ends, cursor.rows), 0),
        tl.min(tl.where(is_past, schedule.groups.length, cursor.ends), 0),
        tl.max(tl.where(is_past, cursor.downs, cursor.down), 0),
    )


@triton.jit
def clear(schedule, cursor, result, lanes, rows, columns):
    """Store this block's share of the zeros past the last offset, in pieces with these indices."""
    start = tl.max(advance(schedule, cursor, schedule.items, lanes).ends, 0)
    zeros = ((rows * columns * 0).to(result.c.pointer.dtype.element_ty),)
    if result.c.dtype.is_complex and not result.product.is_complex:
        zeros += zeros
    HEIGHT: tl.constexpr = rows.shape[0]
    for row in range(start + tl.program_id(0) * HEIGHT, schedule.groups.length, tl.num_programs(0) * HEIGHT):
        for column in range(0, schedule.m if schedule.groups.swapped else schedule.n, columns.shape[1]):
            if schedule.groups.swapped:
                epilogue.put(result, 0, column + columns, row + rows, zeros)
            else:
                epilogue.put(result, 0, row + rows, column + columns, zeros)


@triton.jit
def own(groups, result, rows, columns, end):
    """Return a tile's indices, with those from the group's `end` on moved past C, where nothing is stored."""
    if groups.swapped:
        columns = tl.where(columns < end, columns, result.c.columns)
    else:
        rows = tl.where(rows < end, rows, result.c.rows)
    return rows, columns
