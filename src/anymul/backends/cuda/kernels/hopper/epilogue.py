"""Sizes the Hopper kernel's epilogue store: its pieces, their shared memory, and C's tensor map."""

from __future__ import annotations

import math

from anymul.backends.cuda.common import stores
from anymul.backends.cuda.common.arguments import WARPGROUP_ROWS, OperandDescriptor
from anymul.backends.cuda.common.costs import StorePath
from anymul.backends.cuda.common.operands import mapped
from anymul.backends.cuda.common.product import TiledProduct
from anymul.backends.cuda.kernels.hopper.arguments import HopperTiling, StoreSizes
from anymul.backends.cuda.steps import Pointer, TensorMap
from anymul.core import dtypes
from anymul.core.operands import Slot

_PIECE_BYTES = WARPGROUP_ROWS * 128  # one piece of C on its way to TMA


def store_path(product: TiledProduct[HopperTiling]) -> StorePath:
    """Return how C is stored. A lone ping-pong warpgroup is too slow for the path through sectors."""
    path = stores.path(product)
    return "elements" if path == "sectors" and product.config.turns else path


def store_sizes(product: TiledProduct[HopperTiling], most_bytes: float = math.inf) -> StoreSizes:
    """Return the sizes of the fastest store that fits in `most_bytes` for each warpgroup.

    A panel may not suit the path that its product's config left room for, and is then stored element by
    element.
    """
    config, c, way = product.config, stores.stored(product.problem), store_path(product)
    if product.recipe.primitive is dtypes.float64:  # its sums lie in runs of 64 bytes, and take long to make
        return StoreSizes(config.columns)
    piece = min(
        config.n_remainder or config.width,
        _PIECE_BYTES // config.warpgroup_rows // max(2, c.dtype.itemsize),
    )
    count = config.columns // piece
    if way == "sectors":
        span = next(
            n for n in range(stores.SPAN_BYTES // (piece * c.dtype.itemsize), 0, -1) if count % n == 0
        )
        sizes = StoreSizes(piece, span=span, group_bytes=stores.staging_bytes(4, span * piece, c))
    else:
        # Two buffers must divide a tile's pieces between them, which an N remainder can make an odd number.
        buffers = 1 if config.warps == 4 or config.n_remainder else 2
        sizes = StoreSizes(
            piece, min(buffers, count) * (way == "vectors"), group_bytes=buffers * _PIECE_BYTES
        )
    return sizes if sizes.group_bytes <= most_bytes else StoreSizes(piece)


def tensor_map(product: TiledProduct[HopperTiling], sizes: StoreSizes) -> OperandDescriptor | None:
    c, rows = stores.stored(product.problem), product.config.warpgroup_rows
    if not (product.scheduler.whole_tiles and sizes.buffers):
        return None
    if product.problem.ragged == "m":
        # Window w is the rows before row w, and TMA leaves out the part of a box that lies below it.
        start = Pointer(Slot.C, c.dtype, offset=-rows * c.row_stride * c.dtype.itemsize)
        return OperandDescriptor(
            TensorMap(start, (c.rows + 1, rows, c.columns), (c.row_stride,) * 2, (rows, sizes.piece))
        )
    if c.row_major:
        return mapped(c, Pointer(Slot.C, c.dtype), (rows, sizes.piece))
    return mapped(c.T, Pointer(Slot.C, c.dtype), (sizes.piece, rows))._replace(transposed=True)
