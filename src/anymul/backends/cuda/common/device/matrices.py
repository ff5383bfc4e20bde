"""Converts elements, and loads tiles of an `arguments.Matrix`."""

import triton
import triton.language as tl

from anymul.backends.cuda.toolchain.builtins import given


@triton.jit
def convert(x, source: tl.constexpr, target: tl.constexpr):
    """Convert stored elements of `source` to `target`, rounding or wrapping as NumPy would."""
    if source.kind == "b" or target.kind == "b":
        x = x != 0
    elif source.name == "float8_e5m2" and target.itemsize > 1:
        x = (x.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif source.name == "float8_e4m3fn" and target.itemsize > 1:
        bits = x.to(tl.uint16)
        rebiased = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
        x = tl.where(bits & 0x7F == 0x7F, float("nan"), rebiased)
    return x.to(target.triton)


@triton.jit
def batch_offset(index, sizes, strides):
    """Return where matrix number `index` of a batch starts."""
    offset = 0
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += index % sizes[axis] * strides[axis]
        index = index // sizes[axis]
    if len(sizes) > 0:
        offset += index * strides[0]
    return offset


@triton.jit
def row_offsets(axes, rows):
    return batch_offset(rows, axes.row_sizes, axes.row_strides)


@triton.jit
def column_offsets(axes, columns):
    return batch_offset(columns, axes.column_sizes, axes.column_strides)


@triton.constexpr_function
def elements_in(length, axis, dtype, side):
    """Return how many rows (`axis` 0) or columns of an operand make up this length of a real tile.

    A complex product is the real one of twice the K and twice the N, in which the left `side` (0) has
    elements [re, im] and the right side (1) has [[re, -im], [im, re]]. Its result is interleaved as C is.
    """
    return length // 2 if dtype.is_complex and (axis or side) else length


@triton.jit
def load_tile(matrix, offset, row, k, rows, columns, dtype: tl.constexpr, side: tl.constexpr):
    """Load a real tile of an operand, with zeros past its edges.

    `rows` and `columns` are a column and a row of indices from 0, as many as `elements_in` says.
    """
    if dtype.is_complex:
        row, k = row // (1 + side), k // 2
    inside = (row + rows < matrix.rows) & (columns < matrix.columns - k)
    if given(matrix.axes):
        pointers = matrix.pointer + offset + row_offsets(matrix.axes, row + rows)
        pointers += column_offsets(matrix.axes, k + columns)
    else:
        # K goes into the scalar offset, so that a loop over it computes the rest only once.
        lying = row + rows
        if matrix.row_index is not None:
            lying = tl.load(matrix.row_index + lying, lying < matrix.rows, other=0)
        pointers = matrix.pointer + lying * matrix.row_stride + columns * matrix.column_stride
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
