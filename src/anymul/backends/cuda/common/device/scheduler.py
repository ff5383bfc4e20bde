"""The tile scheduler: decodes a work item of an `arguments.Schedule` into a tile and a range of K."""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device import groups
from anymul.backends.cuda.common.device.matrices import batch_offset

_GRAIN = tl.constexpr(64)  # a group's split-K slices are multiples of this long


@triton.jit
def _divide(x, y):
    """Return the quotient and remainder by unsigned division, which takes fewer instructions."""
    UNSIGNED: tl.constexpr = tl.uint32 if y.dtype == tl.int32 else tl.uint64
    quotient = (tl.cast(x, UNSIGNED) // y.to(UNSIGNED)).to(y.dtype)
    return quotient, x - quotient * y


@triton.jit
def _raster(schedule, tile, down):
    """Return a tile's row and column among `down` rows. Tiles go down each raster group, to share L2."""
    group, tile = _divide(tile, schedule.group_m * schedule.across)
    j, i = _divide(tile, tl.minimum(down - group * schedule.group_m, schedule.group_m))
    return i + group * schedule.group_m, j


@triton.jit
def tile_origin(schedule, tile):
    """Return a tile's matrix, row and column."""
    CLUSTER: tl.constexpr = schedule.cluster_rows * schedule.cluster_columns
    matrix, tile, rank = 0, tile // CLUSTER, tile % CLUSTER
    if len(schedule.batch) > 0:
        matrix, tile = _divide(tile, schedule.down * schedule.across)
    i, j = _raster(schedule, tile, schedule.down)
    if schedule.triangular:
        # Row i of the upper triangle and its counterpart from the bottom fill one row of the schedule.
        last = schedule.across - 2
        i, j = tl.where(j > i, i, last - i), tl.where(j > i, j - 1, last - j)
    i = i * schedule.cluster_rows + rank % schedule.cluster_rows
    j = j * schedule.cluster_columns + rank // schedule.cluster_rows
    return matrix, i * schedule.rows, j * (schedule.columns - schedule.overlap)


@triton.jit
def locate_in_groups(schedule, cursor, item):
    """Return what `locate` does, for an item within the cursor's reach, and then its group's end."""
    HEIGHT: tl.constexpr = schedule.columns if schedule.groups.swapped else schedule.rows
    group, start, end, before = groups.find(schedule, cursor, _divide(item, schedule.across)[0])
    i, j = _raster(
        schedule, item - before * schedule.across, tl.maximum((end - start + (HEIGHT - 1)) // HEIGHT, 1)
    )
    if schedule.groups.swapped:
        row, column = j * schedule.rows, start + i * HEIGHT
    else:
        row, column = start + i * HEIGHT, j * schedule.columns
    return group, row, column, 0, schedule.k, end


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
        if schedule.partials is not None:  # each run is cut into equal slices, of which the last may be empty
            length = tl.cdiv(stop - start, schedule.items // schedule.split_tiles * _GRAIN) * _GRAIN
            start = tl.minimum(start + split * length, stop)
            stop = tl.minimum(start + length, stop)
    return matrix, row, column, start, stop


@triton.jit
def place(descriptor, schedule, matrix):
    """Return which of an operand's distinct matrices serves this one of the batch."""
    return batch_offset(matrix, schedule.batch, descriptor.places)
