"""Decodes tiles of a `QuantizedMatrix`. `core.encoding` has the layout and the formula."""

import math

import triton
import triton.language as tl

from anymul.backends.cuda.common.device.matrices import batch_offset, convert
from anymul.backends.cuda.common.device.ptx import halves
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.toolchain import builtins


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
def _units(matrix, starts, k, DEPTH: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr):
    """Load one section of codes as (rows, units, elements of `dtype`)."""
    EACH: tl.constexpr = 128 // dtype.primitive_bitwidth
    places = k // (128 // BITS) * EACH + tl.arange(0, DEPTH * BITS // 128 * EACH)[None, :]
    inside = places // EACH * (128 // BITS) < matrix.columns
    units = _load(matrix, starts.to(tl.pointer_type(dtype)) + places, inside)
    return units.reshape(starts.shape[0], DEPTH * BITS // 128, EACH)


@triton.jit
def _nibbles(matrix, starts, k, DEPTH: tl.constexpr, HALF: tl.constexpr):
    """Return 4-bit codes in `halves.integer_base`, as int16: each unit's first 16 and last."""
    x = halves.nibbles(_units(matrix, starts, k, DEPTH, 4, tl.int32), HALF)
    low = tl.join(tl.join(x[0], x[2]), tl.join(x[1], x[3])).reshape(starts.shape[0], DEPTH // 32, 16)
    high = tl.join(tl.join(x[4], x[6]), tl.join(x[5], x[7])).reshape(starts.shape[0], DEPTH // 32, 16)
    return low, high


@triton.jit
def _high_bits(matrix, starts, k, DEPTH: tl.constexpr):
    x = _units(matrix, starts + matrix.high_bits, k, DEPTH, 2, tl.uint8)
    return _interleaved(_interleaved(x & 3, x >> 2 & 3), _interleaved(x >> 4 & 3, x >> 6)).reshape(
        starts.shape[0], DEPTH
    )


@triton.jit
def _field(matrix, starts, field, k, DEPTH: tl.constexpr, EVERY: tl.constexpr = 1):
    """Return a field's float32 entry for one in `EVERY` weights of the tile."""
    ROWS: tl.constexpr = starts.shape[0]
    SHARED: tl.constexpr = _shared_by(field.span, DEPTH)
    firsts = k + tl.arange(0, DEPTH // SHARED)[None, :] * SHARED
    pointers = (starts + field.start).to(tl.pointer_type(field.dtype.triton))
    pointers += firsts // field.span if field.span > 0 else firsts * 0
    entries = convert(
        _load(matrix, pointers, firsts < matrix.columns), field.dtype, matrix.encoding.accumulator
    )
    return tl.broadcast_to(entries[:, :, None], ROWS, DEPTH // SHARED, SHARED // EVERY).reshape(
        ROWS, DEPTH // EVERY
    )


@triton.jit
def look_up(codes, table: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """Choose among `COUNT` entries of a table, by one bit of the codes at a time."""
    if COUNT == 1:
        entries = builtins.scalar(table[FIRST], tl.float32)
    else:
        low = look_up(codes, table, FIRST, COUNT // 2)
        entries = tl.where(
            codes & COUNT // 2 != 0, look_up(codes, table, FIRST + COUNT // 2, COUNT // 2), low
        )
    return entries


@triton.jit
def _in_float32(matrix, starts, k, DEPTH: tl.constexpr):
    """Decode any encoding."""
    SCHEME: tl.constexpr = matrix.encoding.scheme
    LEVELS: tl.constexpr = SCHEME.levels
    if matrix.encoding.levels.bits == 8:
        codes = _units(matrix, starts, k, DEPTH, 8, tl.uint8).reshape(starts.shape[0], DEPTH)
    else:
        low, high = _nibbles(matrix, starts, k, DEPTH, tl.float16)
        codes = _interleaved(low, high).reshape(starts.shape[0], DEPTH)
    if matrix.encoding.levels.bits == 6:
        codes |= _high_bits(matrix, starts, k, DEPTH).to(tl.int16) << 4

    # An integer in the low bits of a power of two is a float at no cost, where a conversion is slow.
    if LEVELS == "e4m3":
        levels, base = convert(codes, matrix.encoding.levels.stored, matrix.encoding.accumulator), 0.0
    elif LEVELS == "e2m1":  # a float16 with fewer bits of exponent
        bits = (codes << 12 & -0x8000) | (codes << 9 & 0xE00)
        levels, base = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0, 0.0
    elif LEVELS == "nf4":
        levels, base = look_up(codes, matrix.encoding.levels.table, 0, 16), 0.0
    elif LEVELS == "int8":  # the base is 2^23 + 128, since the XOR also flips the code's sign bit
        levels, base = (codes.to(tl.int32) ^ 0x4B000080).to(tl.float32, bitcast=True), 8388736.0
    else:
        levels = codes.to(tl.float16, bitcast=True).to(tl.float32)
        base = halves.integer_base(tl.float16) + matrix.encoding.levels.bias
    levels -= _field(matrix, starts, matrix.zeros, k, DEPTH) + base if SCHEME.zeros else base

    scales = _field(matrix, starts, matrix.scales, k, DEPTH)
    if SCHEME.divides:
        scales = tl.div_rn(scales, _field(matrix, starts, matrix.block_scales, k, DEPTH))
    elif SCHEME.block_scales is not None:
        scales *= _field(matrix, starts, matrix.block_scales, k, DEPTH)
    weights = levels * scales
    if SCHEME.minimums:
        minimums = _field(matrix, starts, matrix.minimums, k, DEPTH)
        weights -= minimums * _field(matrix, starts, matrix.block_minimums, k, DEPTH)
    return weights.to(matrix.encoding.decoded.triton)


@triton.jit
def _in_halves(matrix, starts, k, DEPTH: tl.constexpr):
    """Decode 4-bit codes whose scales have the weights' 16-bit dtype. Only the last step rounds."""
    HALF: tl.constexpr = matrix.encoding.decoded.triton
    low, high = _nibbles(matrix, starts, k, DEPTH, HALF)
    low, high = low.to(HALF, bitcast=True), high.to(HALF, bitcast=True)
    scales = _field(matrix, starts, matrix.scales, k, DEPTH, 2).reshape(low.shape).to(HALF)
    # Only before they are interleaved do neighbours along K share a register.
    if matrix.encoding.scheme.levels == "e2m1":
        low, high = halves.scaled_e2m1(low, scales), halves.scaled_e2m1(high, scales)
    else:
        zeros = tl.full(low.shape, halves.integer_base(HALF) + matrix.encoding.levels.bias, tl.float32)
        if matrix.encoding.scheme.zeros:
            zeros += _field(matrix, starts, matrix.zeros, k, DEPTH, 2).reshape(low.shape)
        low = halves.scaled_difference(low, zeros.to(HALF), scales)
        high = halves.scaled_difference(high, zeros.to(HALF), scales)
    return _interleaved(low, high).reshape(starts.shape[0], DEPTH)


@triton.jit
def load_quantized_tile(matrix, offset, row, k, ROWS: tl.constexpr, DEPTH: tl.constexpr, dtype: tl.constexpr):
    """Return a tile's weights as `dtype`, with zeros past K. Rows past the edge repeat the last."""
    rows = tl.minimum(row + tl.arange(0, ROWS), matrix.rows - 1)[:, None]
    starts = matrix.pointer + offset + rows * matrix.row_stride
    if matrix.in_halves:
        weights = _in_halves(matrix, starts, k, DEPTH)
    else:
        weights = _in_float32(matrix, starts, k, DEPTH)
    if weights.dtype != dtype.triton:
        weights = weights.to(tl.float32).to(dtype.triton)
    if not matrix.has_whole_tiles:
        inside = tl.arange(0, DEPTH)[None, :] < matrix.columns - k
        weights = tl.where(inside, weights, tl.zeros(weights.shape, tl.float32).to(weights.dtype))
    return weights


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
