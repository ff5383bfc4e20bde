"""The tile scheduler's device side: decodes a work item of an `arguments.Schedule` into a tile and a range of
K.
"""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device import groups
from anymul.backends.cuda.common.device.matrices import batch_offset


@triton.jit
def _divide(x, y):
    """Return the quotient and remainder by unsigned division, which takes fewer instructions."""
    UNSIGNED: tl.constexpr = tl.uint32 if y.dtype == tl.int32 else tl.uint64
    quotient = (x.to(UNSIGNED) // y.to(UNSIGNED)).to(y.dtype)
    return quotient, x - quotient * y


@triton.jit
def tile_origin(schedule, tile):
    """Return a tile's matrix, row and column. Tiles go down each raster group, so neighbours share L2."""
    CLUSTER: tl.constexpr = schedule.cluster_rows * schedule.cluster_columns
    matrix, tile, rank = 0, tile // CLUSTER, tile % CLUSTER
    down = schedule.down
    if schedule.ragged_m:
        down = tl.load(schedule.groups.down)
    elif len(schedule.batch) > 0:
        matrix, tile = _divide(tile, schedule.down * schedule.across)
    group, tile = _divide(tile, schedule.group_m * schedule.across)
    j, i = _divide(tile, tl.minimum(down - group * schedule.group_m, schedule.group_m))
    i += group * schedule.group_m
    if schedule.triangular:
        # Row i of the upper triangle and its counterpart from the bottom fill one row of the schedule.
        last = schedule.across - 2
        i, j = tl.where(j > i, i, last - i), tl.where(j > i, j - 1, last - j)
    i = i * schedule.cluster_rows + rank % schedule.cluster_rows
    j = j * schedule.cluster_columns + rank // schedule.cluster_rows
    row, column = i * schedule.rows, j * (schedule.columns - schedule.overlap)
    if schedule.ragged_m:
        matrix, row = tl.load(schedule.groups.origins + 2 * i), tl.load(schedule.groups.origins + 2 * i + 1)
        if schedule.groups.swapped:
            row, column = j * schedule.rows, row
    return matrix, row, column


@triton.jit
def item_count(schedule):
    """Return the number of work items. A grouped product must first wait for the previous launch."""
    items = schedule.items
    if schedule.ragged_m:
        items = tl.load(schedule.groups.down) * schedule.across
    return items


@triton.jit
def locate(schedule, item):
    """Return a work item's matrix, row and column, and the start and end of its range of K."""
    tile = item
    start = 0
    stop = schedule.k
    if schedule.partials is not None:
        split, split_tile = _divide(tl.maximum(item - schedule.whole_tiles, 0), schedule.split_tiles)
        tile = tl.minimum(item, schedule.whole_tiles) + split_tile
        start = split * schedule.k_per_split
        stop = tl.where(item < schedule.whole_tiles, stop, tl.minimum(start + schedule.k_per_split, stop))
    matrix, row, column = tile_origin(schedule, tile)
    if schedule.ragged_k:
        start, stop = groups.run_of_k(schedule.groups, matrix)
    return matrix, row, column, start, stop


@triton.jit
def place(descriptor, schedule, matrix):
    """Return which of an operand's distinct matrices serves this one of the batch."""
    return batch_offset(matrix, schedule.batch, descriptor.places)
