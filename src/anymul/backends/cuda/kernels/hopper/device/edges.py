"""Shifts a tile that overhangs C back inside it, since TMA takes several times as long over a row of zeros.

    rows of C      |0         |64        |128  150|
    as scheduled   [ group 0  ][ group 1 ][ group 2 ]      42 rows of zeros
    shifted                          [ group 2 ]           10, and 32 rows are computed twice

An element's bits do not depend on its place in a tile, so both tiles store the same. Under split-K, a shifted
tile leaves its neighbour's partial sums alone, and the reduction overwrites what whole tiles stored there.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device import scheduler, split_k
from anymul.backends.cuda.kernels.hopper.arguments import SHIFT_GRAIN

_GRAIN = gl.constexpr(SHIFT_GRAIN)


@gluon.jit
def shifted(start, length, BOX: gl.constexpr, SHIFTS: gl.constexpr):
    """Return where a box of rows or columns that is scheduled at `start` begins."""
    if SHIFTS:
        gl.static_assert(BOX % _GRAIN == 0)
        start = gl.minimum(start // _GRAIN, (gl.maximum(length - BOX, 0) + (_GRAIN - 1)) // _GRAIN) * _GRAIN
    return start


@gluon.jit
def store_partial(schedule, work, rows, columns, acc):
    """Store the part of a split-K slice that lies in its tile as that was scheduled."""
    _, row, column, _, _ = scheduler.locate(schedule, work.item)
    up, left, part = row - work.row, column - work.column, work.item - schedule.whole_tiles
    pointers, inside = split_k.partial_pointers(schedule, part, work.row, work.column, rows, columns)
    gl.store(
        pointers - (left * schedule.rows + up * 8), acc, inside & (rows >= up) & (columns // 8 * 8 >= left)
    )
