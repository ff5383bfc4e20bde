"""The Hopper kernel's epilogue store: takes a warpgroup's accumulators to C, or to split-K's partial sums."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from anymul.backends.cuda.common.device import epilogue, groups, pools, scheduler, sectors
from anymul.backends.cuda.kernels.hopper.device import edges
from anymul.backends.cuda.kernels.hopper.device.mma import accumulator_layout, as_matrix
from anymul.backends.cuda.toolchain.builtins import given
from anymul.backends.cuda.toolchain.versions import tma_store


@gluon.jit
def _pieces(acc, WIDTH: gl.constexpr, primitive: gl.constexpr):
    """Cut the accumulator into tensors of `WIDTH` columns, which moves no data."""
    if acc.shape[1] == WIDTH:
        pieces = (gl.convert_layout(acc, accumulator_layout(WIDTH, primitive)),)
    else:
        left, right = acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()
        pieces = _pieces(left, WIDTH, primitive) + _pieces(right, WIDTH, primitive)
    return pieces


@gluon.jit
def _indices(tile):
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    return rows[:, None], gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]


@gluon.jit
def _values(piece, matrix, row, column, result):
    rows, columns = _indices(piece)
    others = piece
    if result.product.is_complex:
        others = gl.convert_layout(epilogue.neighbours(piece), piece.type.layout)
    return epilogue.finish(result, matrix, row + rows, column + columns, piece, others)


@gluon.jit
def _by_pieces(pieces, work, row, schedule, result, c_descriptor, staging, sizes: gl.constexpr):
    """Apply the epilogue to each piece, and store it by TMA or else from the registers."""
    matrix, column = work.matrix, work.column
    for i in gl.static_range(len(pieces)):
        left = column + i * sizes.piece
        parts = _values(pieces[i], matrix, row, left, result)
        if given(c_descriptor):
            buffer = staging.index(i % sizes.buffers)
            tma.store_wait(sizes.buffers - 1)
            as_matrix(buffer, c_descriptor.transposed).store(parts[0])
            fence_async_shared()
            if schedule.ragged_m:  # the map is a stack of windows, and this one ends where the group does
                place = gl.minimum(row + pieces[i].shape[0], work.edge)
                corner = row + pieces[i].shape[0] - place, left
            else:
                place = scheduler.place(c_descriptor, result, matrix)
                corner = (left, row) if c_descriptor.transposed else (row, left)
            tma_store(c_descriptor.source, [place, corner[0], corner[1]], buffer)
        else:
            rows, columns = _indices(pieces[i])
            rows, columns = row + rows, left + columns
            if schedule.ragged_m:
                rows, columns = groups.own(schedule.groups, result, rows, columns, work.edge)
            epilogue.put(result, matrix, rows, columns, parts)


@gluon.jit
def _by_spans(pieces, matrix, row, column, overlap, result, staging, sizes: gl.constexpr):
    """Apply the epilogue to `sizes.span` pieces at a time, and store them through `sectors`."""
    for first in gl.static_range(0, len(pieces), sizes.span):
        span = ()
        for i in gl.static_range(first, first + sizes.span):
            span += _values(pieces[i], matrix, row, column + i * sizes.piece, result)
        sectors.store(
            span, result.c, result.batch, matrix, row, column + first * sizes.piece, overlap, staging
        )


@gluon.jit
def pool(acc, row, column, result):
    """Store the two least values of each pool of a warpgroup's accumulator."""
    least, second, other_least, other_second = pools.two_least(acc, _indices(acc)[1], result.pooling)
    LAYOUT: gl.constexpr = least.type.layout
    rows, places = _indices(least)
    others = gl.convert_layout(other_least, LAYOUT), gl.convert_layout(other_second, LAYOUT)
    found = least, second, others[0], others[1]
    pools.store(result.c, row + rows, column // result.pooling + places, found, result.pooling)


@gluon.jit
def carry(acc, schedule, GROUP: gl.constexpr, has_earlier, has_later):
    """Return a span's accumulators plus those of the earlier spans, and keep that for the later ones."""
    HEIGHT: gl.constexpr = acc[0].shape[0]
    start = schedule.carries + (gl.program_id(0) * schedule.rows + GROUP * HEIGHT) * schedule.columns
    sums = ()
    for i in gl.static_range(len(acc)):
        rows, columns = _indices(acc[i])
        # Each thread reads only what it wrote, and a warp's accesses fill whole cache lines.
        pointers = (
            start + i * HEIGHT * acc[0].shape[1] + (columns // 8 * (HEIGHT * 8) + rows * 8 + columns % 8)
        )
        total = acc[i] + gl.load(pointers, has_earlier, other=0)
        gl.store(pointers, total, has_later)
        sums += (total,)
    return sums


@gluon.jit
def finish(
    acc, work, top, schedule, result, c_descriptor, staging, recipe: gl.constexpr, sizes: gl.constexpr
):
    """Store a tuple of accumulators that lie side by side, from row `top` of the tile down."""
    if schedule.partials is not None and (not given(result) or work.item >= schedule.whole_tiles):
        for i in gl.static_range(len(acc)):
            rows, columns = _indices(acc[i])
            columns += i * acc[0].shape[1]
            edges.store_partial(schedule, work, top + rows, columns, acc[i])
    elif given(result):
        pieces = ()
        for i in gl.static_range(len(acc)):
            pieces += _pieces(acc[i], sizes.piece, recipe.primitive)
        if sizes.span > 0:
            _by_spans(
                pieces, work.matrix, work.row + top, work.column, schedule.overlap, result, staging, sizes
            )
        else:
            _by_pieces(pieces, work, work.row + top, schedule, result, c_descriptor, staging, sizes)
