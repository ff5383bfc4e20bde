"""The epilogue of a neighbour search, which keeps the two least values of each pool of a row.

A value is its column's term minus the product. A pool is the columns that one thread holds of a tensor core's
tile: pairs that lie POOL_STRIDE apart. It becomes one 64-bit word:

    | the second least value | the least value, with its place in the pool as the low bits |

Tracking a place and a runner-up costs four instructions for each element. So a pool is seen as a grid, and
only the minima of its rows and of its columns are tracked. Any other element than the least differs from it
in row or in column. NaN is ignored.
"""

import triton
import triton.language as tl

from anymul.core import problem

POOL_STRIDE = tl.constexpr(problem.POOL_STRIDE)


@triton.jit
def load_terms(result, columns):
    """Return these columns' terms, which are padded to whole tiles."""
    return tl.load(result.extras[0].pointer + columns)


@triton.jit
def _as_grids(tile, POOLING: tl.constexpr):
    """Return a tile as [row, pool, row of the pool's grid, column of it], which moves no data."""
    ROWS: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = 8 if POOLING > 16 else 4
    pairs = tile.reshape(
        ROWS, tile.shape[1] // (POOLING * POOL_STRIDE // 2), POOLING // 2, POOL_STRIDE // 2, 2
    )
    return pairs.permute(0, 1, 3, 2, 4).reshape(ROWS, tile.shape[1] // POOLING, POOLING // WIDTH, WIDTH)


@triton.jit
def _halves(values):
    return values.reshape(values.shape[0], values.shape[1], values.shape[2] // 2, 2).split()


@triton.jit
def _two_least(grids, places, AXIS: tl.constexpr, POOLING: tl.constexpr):
    """Return the two least of each grid's minima along an axis, with their places in the low bits."""
    bits = tl.min(grids, AXIS).to(tl.int32, bitcast=True) & -POOLING | tl.min(places, AXIS)
    left, right = _halves(bits.to(tl.float32, bitcast=True))
    least, second = tl.minimum(left, right), tl.maximum(left, right)
    for _ in tl.static_range(2):
        if least.shape[2] > 1:
            left, right = _halves(least)
            left_second, right_second = _halves(second)
            least = tl.minimum(left, right)
            second = tl.minimum(tl.maximum(left, right), tl.minimum(left_second, right_second))
    return least.reshape(grids.shape[0], grids.shape[1]), second.reshape(grids.shape[0], grids.shape[1])


@triton.jit
def two_least(values, columns, POOLING: tl.constexpr):
    """Return the two least values of a tile's pools: by the rows of their grids, and then by the columns."""
    places, _ = tl.broadcast((columns // POOL_STRIDE * 2 + (columns & 1)) & POOLING - 1, values)
    grids, places = _as_grids(values, POOLING), _as_grids(places, POOLING)
    return _two_least(grids, places, 3, POOLING) + _two_least(grids, places, 2, POOLING)


@triton.jit
def store(c, rows, pools, found, POOLING: tl.constexpr):
    """Store what `two_least` found."""
    least, second, other_least, other_second = found
    low = least.to(tl.uint32, bitcast=True) | other_least.to(tl.uint32, bitcast=True) & POOLING - 1
    high = tl.minimum(second, other_second).to(tl.uint32, bitcast=True)
    words = high.to(tl.uint64) << 32 | low.to(tl.uint64)
    tl.store(c.pointer + rows * c.row_stride + pools * c.column_stride, words, rows < c.rows)


@triton.jit
def store_tile(c, rows, column, values, POOLING: tl.constexpr):
    """Pool and store the tile that starts at `column`, in plain Triton."""
    found = two_least(values, tl.arange(0, values.shape[1])[None, :], POOLING)
    store(c, rows, column // POOLING + tl.arange(0, values.shape[1] // POOLING)[None, :], found, POOLING)
