"""Decodes tiles of a `QuantizedMatrix`. `core.encoding` has the layout and the formula."""

import math

import triton
import triton.language as tl

from anymul.backends.cuda.common.device.matrices import batch_offset, convert
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait


@triton.constexpr_function
def _shared_by(span, depth):
    """Return how many neighbours in a tile of this depth always have the same entry of a field."""
    return math.gcd(span, depth)


@triton.jit
def _load(matrix, pointers, inside):
    return tl.load(pointers) if matrix.has_whole_tiles else tl.load(pointers, inside, other=0)


@triton.jit
def _interleaved(first, second):
    """Alternate the runs along the last axis of two tensors (rows, units, run)."""
    return (
        tl.join(first, second).permute(0, 1, 3, 2).reshape(first.shape[0], first.shape[1], 2 * first.shape[2])
    )


@triton.jit
def _plane(matrix, starts, section, k, DEPTH: tl.constexpr, BITS: tl.constexpr):
    """Return the codes of one section, as bytes."""
    ROWS: tl.constexpr = starts.shape[0]
    places = tl.multiple_of(k // (8 // BITS), 16) + tl.arange(0, DEPTH * BITS // 8)[None, :]
    octets = _load(matrix, starts + section + places, places // 16 * (128 // BITS) < matrix.columns)
    if BITS < 8:
        units = octets.reshape(ROWS, DEPTH * BITS // 128, 16)
        if BITS == 4:
            octets = _interleaved(units & 15, units >> 4).reshape(ROWS, DEPTH)
        else:
            halves = _interleaved(units & 3, units >> 2 & 3), _interleaved(units >> 4 & 3, units >> 6)
            octets = _interleaved(halves[0], halves[1]).reshape(ROWS, DEPTH)
    return octets


@triton.jit
def _field(matrix, starts, field, k, DEPTH: tl.constexpr):
    """Return a field's float32 entry for each weight of the tile."""
    SHARED: tl.constexpr = _shared_by(field.span, DEPTH)
    firsts = k + tl.arange(0, DEPTH // SHARED)[None, :] * SHARED
    pointers = (starts + field.start).to(tl.pointer_type(field.dtype.triton))
    pointers += firsts // field.span if field.span > 0 else firsts * 0
    entries = _load(matrix, pointers, firsts < matrix.columns)
    entries = convert(entries, field.dtype, matrix.encoding.accumulator)
    return tl.broadcast_to(entries[:, :, None], starts.shape[0], DEPTH // SHARED, SHARED).reshape(
        starts.shape[0], DEPTH
    )


@triton.jit
def _look_up(codes, table: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """Choose among `COUNT` entries of a table, by one bit of the codes at a time."""
    if COUNT == 1:
        entries = tl.full(codes.shape, table[FIRST], tl.float32)
    else:
        low = _look_up(codes, table, FIRST, COUNT // 2)
        entries = tl.where(
            codes & COUNT // 2 != 0, _look_up(codes, table, FIRST + COUNT // 2, COUNT // 2), low
        )
    return entries


@triton.jit
def load_quantized_tile(matrix, offset, row, k, ROWS: tl.constexpr, DEPTH: tl.constexpr, dtype: tl.constexpr):
    """Return a tile's weights as `dtype`, with zeros past K. Rows past the edge repeat the last."""
    SCHEME: tl.constexpr = matrix.encoding.scheme
    LEVELS: tl.constexpr = SCHEME.levels
    rows = tl.minimum(row + tl.arange(0, ROWS), matrix.rows - 1)[:, None]
    starts = matrix.pointer + offset + rows * matrix.row_stride
    codes = _plane(matrix, starts, 0, k, DEPTH, 8 if matrix.encoding.levels.bits == 8 else 4)
    if matrix.encoding.levels.bits == 6:
        codes |= _plane(matrix, starts, matrix.high_bits, k, DEPTH, 2) << 4

    # An integer in the low bits of 2^23 is a float at no cost, where a conversion takes eight issue slots.
    BIASED: tl.constexpr = 8388608.0 + (128 if LEVELS == "int8" else matrix.encoding.levels.bias)
    if LEVELS == "e4m3":
        levels = convert(codes, matrix.encoding.levels.stored, matrix.encoding.accumulator)
    elif LEVELS == "e2m1":  # a float16 with fewer bits of exponent
        bits = codes.to(tl.uint16)
        levels = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    elif LEVELS == "nf4":
        levels = _look_up(codes, matrix.encoding.levels.table, 0, 16)
    else:
        unsigned = codes ^ 128 if LEVELS == "int8" else codes
        levels = (unsigned.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        if SCHEME.zeros:
            levels -= _field(matrix, starts, matrix.zeros, k, DEPTH) + BIASED
        else:
            levels -= BIASED
    if SCHEME.zeros and (LEVELS == "e4m3" or LEVELS == "e2m1" or LEVELS == "nf4"):
        levels -= _field(matrix, starts, matrix.zeros, k, DEPTH)

    scales = _field(matrix, starts, matrix.scales, k, DEPTH)
    if SCHEME.divides:
        scales = tl.div_rn(scales, _field(matrix, starts, matrix.block_scales, k, DEPTH))
    elif SCHEME.block_scales is not None:
        scales *= _field(matrix, starts, matrix.block_scales, k, DEPTH)
    weights = levels * scales
    if SCHEME.minimums:
        minimums = _field(matrix, starts, matrix.minimums, k, DEPTH)
        weights -= minimums * _field(matrix, starts, matrix.block_minimums, k, DEPTH)
    if not matrix.has_whole_tiles:
        weights = tl.where(tl.arange(0, DEPTH)[None, :] < matrix.columns - k, weights, 0.0)
    weights = weights.to(matrix.encoding.decoded.triton)
    return weights if matrix.encoding.decoded.name == dtype.name else weights.to(tl.float32).to(dtype.triton)


@triton.jit
def dequantize(source, batch, target, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """Decode one tile of `source` to `target`, whose rows are padded to whole vectors."""
    index = tl.program_id(0).to(source.rows.dtype)
    across, down = tl.cdiv(source.columns, DEPTH), tl.cdiv(source.rows, ROWS)
    k, row, matrix = index % across * DEPTH, index // across % down * ROWS, index // (across * down)
    grid_dependency_wait()
    offset = batch_offset(matrix, batch, source.batch_strides)
    weights = load_quantized_tile(source, offset, row, k, ROWS, DEPTH, target.dtype)
    rows, columns = row + tl.arange(0, ROWS)[:, None], k + tl.arange(0, DEPTH)[None, :]
    pointers = target.pointer + (matrix.to(tl.int64) * source.rows + rows) * target.row_stride + columns
    tl.store(pointers, weights, (rows < source.rows) & (columns < target.columns))
