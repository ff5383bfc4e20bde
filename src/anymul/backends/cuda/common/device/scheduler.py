"""What the tiled main loops share: which tile comes next, which planes it needs, and how sums are drained."""

import triton
import triton.language as tl

from anymul.backends.cuda.common import arguments
from anymul.backends.cuda.common.device.matrices import batch_offset

DIGIT_CELL = tl.constexpr(arguments.DIGIT_CELL)


@triton.jit
def _divide(x, y):
    """Quotient and remainder of numbers that are not negative, which takes fewer instructions."""
    UNSIGNED: tl.constexpr = tl.uint32 if y.dtype == tl.int32 else tl.uint64
    quotient = (x.to(UNSIGNED) // y.to(UNSIGNED)).to(y.dtype)
    return quotient, x - quotient * y


@triton.jit
def tile_origin(schedule, tile):
    """The matrix, row and column of a tile. Tiles go down bands of rows, so that neighbours share L2."""
    CLUSTER: tl.constexpr = schedule.cluster_rows * schedule.cluster_columns
    matrix, tile, rank = 0, tile // CLUSTER, tile % CLUSTER
    if len(schedule.batch) > 0:
        matrix, tile = _divide(tile, schedule.down * schedule.across)
    band, tile = _divide(tile, schedule.band * schedule.across)
    j, i = _divide(tile, tl.minimum(schedule.down - band * schedule.band, schedule.band))
    i += band * schedule.band
    if schedule.triangular:
        # Row i of the upper triangle and its counterpart from the bottom fill one row of the schedule.
        last = schedule.across - 2
        i, j = tl.where(j > i, i, last - i), tl.where(j > i, j - 1, last - j)
    i = i * schedule.cluster_rows + rank % schedule.cluster_rows
    j = j * schedule.cluster_columns + rank // schedule.cluster_rows
    return matrix, i * schedule.rows, j * (schedule.columns - schedule.overlap)


@triton.jit
def locate(schedule, item):
    """An item's matrix, row and column, and its stretch of K. Items past `whole` are parts of tiles."""
    tile = item
    start = 0
    stop = schedule.k
    if schedule.partials is not None:
        split, cut_tile = _divide(tl.maximum(item - schedule.whole, 0), schedule.cut)
        tile = tl.minimum(item, schedule.whole) + cut_tile
        start = split * schedule.stretch
        stop = tl.where(item < schedule.whole, stop, tl.minimum(start + schedule.stretch, stop))
    matrix, row, column = tile_origin(schedule, tile)
    return matrix, row, column, start, stop


@triton.jit
def partial_cells(schedule, part, row, column, rows, columns):
    """Pointers into one part of a split tile, and which are inside C. The indices count from its corner.

    Columns lie in runs of eight, row after row, so that a warp stores its tensor-core sums in whole lines.
    """
    start = schedule.partials + part.to(tl.int64) * (schedule.rows * schedule.columns)
    inside = (row + rows < schedule.m) & (column + columns // 8 * 8 < schedule.n)
    return start + (columns // 8 * (schedule.rows * 8) + rows * 8 + columns % 8), inside


@triton.jit
def store_partial(schedule, item, row, column, rows, columns, sums):
    pointers, inside = partial_cells(schedule, item - schedule.whole, row, column, rows, columns)
    tl.store(pointers, sums, inside)


@triton.jit
def place(feed, schedule, matrix):
    """Which of an operand's distinct matrices serves this one of the batch."""
    return batch_offset(matrix, schedule.batch, feed.places)


@triton.jit
def planes_at(feed, schedule, matrix, line):
    """The `place` of an operand, and how many digits these of its lines have."""
    at = place(feed, schedule, matrix)
    count = 1
    if feed.counts is not None:
        count = tl.load(feed.counts + at * feed.pitch + line // DIGIT_CELL)
    return at, count


@triton.jit
def digit_orders(a_digits, b_digits, recipe: tl.constexpr):
    return tl.minimum(a_digits + b_digits - 1, recipe.orders)


@triton.jit
def digit_pairs(order, a_digits, b_digits):
    """The range of A's digits i for which B has a digit `order - i`."""
    return tl.maximum(order - b_digits + 1, 0), tl.minimum(order + 1, a_digits)


@triton.jit
def load_scales(feed, schedule, place, lines, k, recipe: tl.constexpr):
    chunk = place * tl.cdiv(schedule.k, recipe.chunk) + k // recipe.chunk
    return tl.load(feed.scales + chunk.to(tl.int64) * feed.pitch + lines)


@triton.jit
def drain(total, high, low, row_scales, column_scales, recipe: tl.constexpr):
    if recipe.planes > 1:
        high += low * recipe.low_weight
    if recipe.scaled:
        high = high * column_scales.to(tl.float32)[None, :] * row_scales.to(tl.float32)[:, None]
    return total + high.to(total.dtype)
