"""Stores a warpgroup's sums in aligned vectors, although the rows of C start anywhere.

Stores of partial words reach a third of memory's bandwidth. So where tiles overlap, they divide each row at
a sector boundary, and only the ends of C's rows are stored an element at a time:

    sectors of a row   |       |       |       |       |       |
    tile 0                [====================---]                 = stored, - only computed
    tile 1                                [----=============]

A warp passes its rows through shared memory eight at a time, each at its own shift from a boundary.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device import layouts
from anymul.backends.cuda.common.device.matrices import batch_offset
from anymul.backends.cuda.common.device.ptx import threads, warps


@gluon.jit
def _move(staged, start, offset, wanted, TYPE: gl.constexpr, NBYTES: gl.constexpr):
    threads.store(start + offset, threads.load(staged + offset, TYPE, NBYTES), wanted)


@gluon.jit
def _copy_row(staged, start, low, high, lane, WIDTH: gl.constexpr, dtype: gl.constexpr):
    """Copy bytes `low` to `high` of a staged row to C, where it begins at `start`. Four lanes share a row."""
    phase = start.to(gl.int32)
    first = 16 * lane - (phase & 63)  # so that no store of the four straddles a sector
    from_vector, to_vector = staged + first, start + first
    for at in gl.static_range(0, WIDTH + 64, 64):
        _move(from_vector, to_vector, at, (first + at >= low) & (first + at + 16 <= high), gl.uint32, 16)

    if ((phase + low) | (phase + high)) & 15 != 0:
        head = gl.minimum(low + (-(phase + low) & 15), high)
        tail, element = head + (high - head & -16), lane * dtype.itemsize
        for at in gl.static_range(0, 16, 4 * dtype.itemsize):
            _move(staged, start, low + element + at, low + element + at < head, dtype.triton, dtype.itemsize)
            _move(
                staged, start, tail + element + at, tail + element + at < high, dtype.triton, dtype.itemsize
            )


@gluon.jit
def _stage(values, address, FIRST: gl.constexpr, SIZE: gl.constexpr):
    """Write each thread's row number `FIRST` to its address."""
    LAYOUT: gl.constexpr = values.type.layout
    rows, columns = (
        layouts.split_indices(values.shape[0], 0, LAYOUT),
        layouts.split_indices(values.shape[1], 1, LAYOUT),
    )
    places = layouts.settled(address + columns.own * SIZE) + columns.fixed * SIZE
    threads.store(places, (values,), rows.fixed == FIRST)


@gluon.jit
def store(pieces, c, batch, matrix, row, column, overlap, memory, PERIOD: gl.constexpr = 1):
    """Store equal tensors that lie side by side into a row-major `c`. Their rows go `by_class`."""
    ROWS: gl.constexpr = pieces[0].shape[0]
    PIECE: gl.constexpr = pieces[0].shape[1] * c.dtype.itemsize
    WIDTH: gl.constexpr = len(pieces) * PIECE
    thread = warps.thread_in(gl.num_warps())
    corner = c.pointer + batch_offset(matrix, batch, c.batch_strides) + column
    length = gl.minimum(gl.maximum(c.columns - column, 0), WIDTH + 1) * c.dtype.itemsize
    grain = gl.where(overlap > 0, overlap, 1) * c.dtype.itemsize
    for first in gl.static_range(0, 16, 8):
        own_row = row + layouts.by_class(thread // 32 * 16 + first + thread // 4 % 8, ROWS, PERIOD)
        start = (corner + own_row * c.row_stride).to(gl.int64)
        staged = memory + thread // 4 * (WIDTH + 16) + (start.to(gl.int32) & 15)
        warps.meet()
        for i in gl.static_range(len(pieces)):
            _stage(pieces[i], staged + i * PIECE, first, c.dtype.itemsize)
        warps.meet()
        skip = -start.to(gl.int32) & grain - 1
        low = gl.where(column == 0, 0, skip)
        high = gl.where(length <= WIDTH, length, WIDTH - overlap * c.dtype.itemsize + skip)
        _copy_row(staged, start, low, gl.where(own_row < c.rows, high, low), thread % 4, WIDTH, c.dtype)
