"""Stores the partial sums of split-K, and adds them in a fixed order."""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device import epilogue, scheduler
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.toolchain.builtins import given


@triton.jit
def partial_pointers(schedule, part, row, column, rows, columns):
    """Return pointers into one split-K slice of a tile, and which are inside C.

    The indices count from the tile's corner. Columns lie in runs of eight, row after row, so that a warp
    stores its accumulators in whole cache lines.
    """
    start = schedule.partials + part.to(tl.int64) * (schedule.rows * schedule.columns)
    inside = (row + rows < schedule.m) & (column + columns // 8 * 8 < schedule.n)
    return start + (columns // 8 * (schedule.rows * 8) + rows * 8 + columns % 8), inside


@triton.jit
def store_partial(schedule, item, row, column, rows, columns, acc):
    pointers, inside = partial_pointers(schedule, item - schedule.whole_tiles, row, column, rows, columns)
    tl.store(pointers, acc, inside)


@triton.jit
def _add_residues(x, modulus, y, _):
    total = x.to(tl.uint64) + y.to(tl.uint64)
    return tl.minimum(total, total - modulus.to(tl.uint64)).to(tl.int64), modulus


@triton.jit
def _add(x, y, modulus):
    if modulus is None:
        total = x + y
    else:
        total, _ = _add_residues(x, modulus, y, modulus)
    return total


@triton.jit
def _add_in_pairs(parts, modulus):
    HALF: tl.constexpr = len(parts) // 2
    if HALF == 0:
        total = parts[0]
    else:
        total = _add(_add_in_pairs(parts[:HALF], modulus), _add_in_pairs(parts[HALF:], modulus), modulus)
    return total


@triton.jit
def _add_splits(pointers, stride, inside, splits, modulus, sizes: tl.constexpr):
    """Return the sum over the splits, which lie `stride` apart, of the elements at `pointers`."""
    lanes = 0 if sizes.lanes == 1 else tl.arange(0, sizes.lanes)[:, None]
    acc = tl.zeros((sizes.rows * sizes.lanes, sizes.columns), pointers.dtype.element_ty)
    for first in range(0, splits, sizes.at_once * sizes.lanes):
        parts = ()
        for i in tl.static_range(sizes.at_once):
            split = first + i * sizes.lanes + lanes
            parts += (tl.load(pointers + split * stride, inside & (split < splits), other=0),)
        if sizes.in_order:
            for i in tl.static_range(sizes.at_once):
                acc += parts[i]
        else:
            acc = _add(acc, _add_in_pairs(parts, modulus), modulus)
    if sizes.lanes > 1 and modulus is None:
        acc = tl.sum(acc, 0)[None, :]
    elif sizes.lanes > 1:
        acc = tl.reduce((acc, tl.zeros_like(acc) + modulus), 0, _add_residues)[0][None, :]
    return acc


@triton.jit
def reduce(schedule, dense, result, splits, modulus, sizes: tl.constexpr):
    """Add the partial sums, modulo `modulus` if given, then apply the epilogue and store.

    They lie in the split tiles of a `Schedule`, or else are `DensePartials`.
    """
    if given(schedule):
        ACROSS: tl.constexpr = schedule.columns // sizes.columns
        PIECES: tl.constexpr = schedule.rows // sizes.rows * ACROSS
        tile, piece = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES
        matrix, row, column = scheduler.tile_origin(schedule, schedule.whole_tiles + tile)
        top, left = piece // ACROSS * sizes.rows, piece % ACROSS * sizes.columns
        rows = top + tl.arange(0, sizes.rows)[:, None]
        columns = left + tl.arange(0, sizes.columns)[None, :]
        pointers, inside = partial_pointers(schedule, tile, row, column, rows, columns)
        stride = schedule.split_tiles.to(tl.int64) * (schedule.rows * schedule.columns)
        grid_dependency_wait()
        if row + top < schedule.m and column + left < schedule.n:
            acc = _add_splits(pointers, stride, inside, splits, modulus, sizes)
            epilogue.store(result, matrix, row + rows, column + columns, acc)
    else:
        index = tl.program_id(0) * sizes.columns + tl.arange(0, sizes.columns)[None, :]
        inside = index < dense.elements
        grid_dependency_wait()
        acc = _add_splits(dense.pointer + index, dense.elements, inside, splits, modulus, sizes)
        row = index // result.c.columns
        matrix = tl.where(inside, row // result.c.rows, 0)
        rows = tl.where(inside, row % result.c.rows, result.c.rows)
        epilogue.store(result, matrix, rows, index % result.c.columns, acc)
