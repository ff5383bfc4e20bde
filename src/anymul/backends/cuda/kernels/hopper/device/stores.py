"""Takes a warpgroup's sums in the Hopper program to C, or to the parts of a split tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from anymul.backends.cuda.common.device import epilogue, scheduler, sectors
from anymul.backends.cuda.kernels.hopper.device.mma import as_matrix, sums_layout
from anymul.backends.cuda.toolchain.builtins import given
from anymul.backends.cuda.toolchain.versions import tma_store


@gluon.jit
def _pieces(sums, WIDTH: gl.constexpr, primitive: gl.constexpr):
    """The sums cut into runs of `WIDTH` columns, which costs no data movement."""
    if sums.shape[1] == WIDTH:
        pieces = (gl.convert_layout(sums, sums_layout(WIDTH, primitive)),)
    else:
        left, right = sums.reshape(sums.shape[0], 2, sums.shape[1] // 2).permute(0, 2, 1).split()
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
def _by_pieces(pieces, matrix, row, column, result, outlet, staging, sizes: gl.constexpr):
    for i in gl.static_range(len(pieces)):
        left = column + i * sizes.piece
        parts = _values(pieces[i], matrix, row, left, result)
        if given(outlet):
            buffer = staging.index(i % sizes.buffers)
            tma.store_wait(sizes.buffers - 1)
            as_matrix(buffer, outlet.transposed).store(parts[0])
            fence_async_shared()
            corner = (left, row) if outlet.transposed else (row, left)
            tma_store(outlet.source, [scheduler.place(outlet, result, matrix), corner[0], corner[1]], buffer)
        else:
            rows, columns = _indices(pieces[i])
            epilogue.put(result, matrix, row + rows, left + columns, parts)


@gluon.jit
def _by_spans(pieces, matrix, row, column, overlap, result, staging, sizes: gl.constexpr):
    for first in gl.static_range(0, len(pieces), sizes.span):
        span = ()
        for i in gl.static_range(first, first + sizes.span):
            span += _values(pieces[i], matrix, row, column + i * sizes.piece, result)
        sectors.store(
            span, result.c, result.batch, matrix, row, column + first * sizes.piece, overlap, staging
        )


@gluon.jit
def finish(sums, work, top, schedule, result, outlet, staging, recipe: gl.constexpr, sizes: gl.constexpr):
    """`sums` are tensors that lie side by side, from row `top` of the tile down."""
    if schedule.partials is not None and (not given(result) or work.item >= schedule.whole):
        for i in gl.static_range(len(sums)):
            rows, columns = _indices(sums[i])
            columns += i * sums[0].shape[1]
            scheduler.store_partial(schedule, work.item, work.row, work.column, top + rows, columns, sums[i])
    elif given(result):
        pieces = ()
        for i in gl.static_range(len(sums)):
            pieces += _pieces(sums[i], sizes.piece, recipe.primitive)
        if sizes.span > 0:
            _by_spans(
                pieces, work.matrix, work.row + top, work.column, schedule.overlap, result, staging, sizes
            )
        else:
            _by_pieces(pieces, work.matrix, work.row + top, work.column, result, outlet, staging, sizes)
