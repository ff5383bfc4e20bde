"""Reads and writes tiles of a `records.Matrix`."""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device.elements import convert


@triton.jit
def batch_offset(index, sizes, strides):
    """Where matrix number `index` of a batch starts."""
    offset = 0
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += index % sizes[axis] * strides[axis]
        index = index // sizes[axis]
    if len(sizes) > 0:
        offset += index * strides[0]
    return offset


@triton.constexpr_function
def cells_in(length, axis, dtype, side):
    """The rows (`axis` 0) or columns of an operand that make up this length of a real tile.

    A complex product is the real one of twice the K and twice the N, in which the left `side` (0) has cells
    [re, im] and the right side (1) has [[re, -im], [im, re]]. Its result is interleaved as C is.
    """
    return length // 2 if dtype.is_complex and (axis or side) else length


@triton.jit
def load_tile(matrix, offset, line, k, rows, columns, dtype: tl.constexpr, side: tl.constexpr):
    """A real tile of an operand whose rows are its lines and whose columns run along K; zero past the edges.

    `rows` and `columns` are a column and a row of indices from 0, as many as `cells_in` says.
    """
    if dtype.is_complex:
        line, k = line // (1 + side), k // 2
    inside = (line + rows < matrix.rows) & (columns < matrix.columns - k)
    # K goes into the scalar offset, so that a loop over it computes the rest only once.
    pointers = matrix.pointer + (line + rows) * matrix.row_stride + columns * matrix.column_stride
    pointers += offset + k * matrix.column_stride
    tile = convert(tl.load(pointers, inside, other=0), matrix.dtype, dtype)
    if dtype.is_complex:
        if matrix.dtype.is_complex:
            imaginary = convert(tl.load(pointers + 1, inside, other=0), matrix.dtype, dtype)
        else:
            imaginary = (inside & False).to(tile.dtype)
        if matrix.conjugate:
            imaginary = -imaginary
        if side == 0:
            tile = tl.interleave(tile, imaginary)
        else:
            both = tl.join(tl.interleave(tile, -imaginary), tl.interleave(imaginary, tile))
            tile = both.permute(0, 2, 1).reshape(2 * tile.shape[0], 2 * tile.shape[1])
    return tile
