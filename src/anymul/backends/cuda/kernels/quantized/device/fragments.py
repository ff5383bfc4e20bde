"""Decodes codes in shared memory into wgmma's register operand. `core.encoding` has the formula.

For each 16 of K, thread `4 * g + t` gives wgmma two pairs of neighbours from row `g`, and two from `g + 8`.
Their codes are bytes of one unit, so the stored rows need no reordering:

    byte of the unit   0 1 2 3 4 5 6 7   8 9 a b c d e f     4-bit codes: high nibbles are the next 16 of K
    t                  0 0 1 1 2 2 3 3   0 0 1 1 2 2 3 3

With few rows of x, the time goes with the count of these instructions.
"""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device.decoding import look_up
from anymul.backends.cuda.common.device.ptx import halves, threads
from anymul.backends.cuda.common.device.ptx.threads import text
from anymul.backends.cuda.kernels.quantized.device import ptx


@triton.constexpr_function
def _kind(dtype):
    return "f16" if dtype.is_fp16() else "bf16"


@triton.constexpr_function
def _twice(value, dtype):
    """Return the bits of two 16-bit floats that are this positive integer."""
    exponent, digits = int(value).bit_length() - 1, dtype.fp_mantissa_width
    return ((exponent + dtype.exponent_bias - 1 << digits) + (int(value) << digits >> exponent)) * 0x10001


@triton.jit
def _word(CODE: tl.constexpr, KINDS: tl.constexpr, operands):
    return tl.inline_asm_elementwise(CODE, "=r," + KINDS, operands, tl.uint32, True, 1)


@triton.jit
def _in_pairs(OPERATION: tl.constexpr, x, y, HALF: tl.constexpr):
    return _word(text("{}.rn.{}x2 $0, $1, $2;", OPERATION, _kind(HALF)), "r,r", (x, y))


@triton.jit
def _times(x, y):
    """Return a product that is rounded, and never fused with a sum."""
    return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", (x, y), tl.float32, True, 1)


@triton.jit
def _merged(x, mask, y):
    """Return `x & mask | y` by one instruction, where ptxas would take two for two constants."""
    return _word("lop3.b32 $0, $1, $2, $3, 0xea;", "r,r,r", (x, mask, y))


@triton.jit
def _permuted(x, y, SELECTOR: tl.constexpr):
    return _word(text("prmt.b32 $0, $1, $2, {};", SELECTOR), "r,r", (x, y))


@triton.jit
def _shuffled(value, lane, WIDTH: tl.constexpr):
    """Return the value of a lane among this many neighbours. The lane's higher bits are ignored."""
    CODE: tl.constexpr = text("shfl.sync.idx.b32 $0, $1, $2, {}, -1;", 32 - WIDTH << 8 | 31)
    return tl.inline_asm_elementwise(CODE, "=f,f,r", (value, lane), tl.float32, True, 1)


@triton.jit
def total_of_neighbours(value):
    """Return the sum over the four threads that share a row."""
    lane = ptx.lane()
    value += _shuffled(value, lane ^ 1, 4)
    return value + _shuffled(value, lane ^ 2, 4)


@triton.jit
def _from_e4m3(octets):
    """Return the two low bytes' values."""
    CODE: tl.constexpr = """{ .reg .b16 x, y; .reg .b32 z; cvt.u16.u32 x, $2; cvt.rn.f16x2.e4m3x2 z, x;
        mov.b32 {x, y}, z; cvt.f32.f16 $0, x; cvt.f32.f16 $1, y; }"""
    return tl.inline_asm_elementwise(CODE, "=f,=f,r", (octets,), (tl.float32, tl.float32), True, 1)


@triton.jit
def table(encoding: tl.constexpr):
    """Return the lane's entry of the levels' table, in which a shuffle looks codes up."""
    return look_up(ptx.lane(), encoding.levels.table, 0, 16) if len(encoding.levels.table) else 0.0


@triton.jit
def load_pairs(address):
    """Return the thread's two pairs of bytes of a unit, from the address of the first."""
    CODE: tl.constexpr = "ld.shared.u16 $0, [$2]; ld.shared.u16 $1, [$2+8];"
    return tl.inline_asm_elementwise(CODE, "=&r,=r,r", (address,), (tl.uint32, tl.uint32), False, 1)


@triton.jit
def load_entries(address, field: tl.constexpr):
    """Return the entries of one load from a field. High bits give a word for each step of their unit."""
    NBYTES: tl.constexpr = field.vector * field.dtype.itemsize
    if field.name == "high_bits":
        first, second = load_pairs(address + (ptx.lane() & 3) * 2)
        word = _permuted(first, second, 0x5140)
        entries = (word, word >> 2, word >> 4, word >> 6)
    elif field.dtype.name == "float8_e4m3fn":
        words, entries = threads.load(address, tl.uint32, NBYTES), ()
        for i in tl.static_range(0, NBYTES, 2):
            entries += _from_e4m3(words[i // 4] >> i % 4 * 8)
        entries = entries[:NBYTES]
    else:
        entries = threads.load(address, field.dtype.triton, NBYTES)
    return entries


@triton.jit
def _zero_level(zero, weights: tl.constexpr, HALF: tl.constexpr):
    """Return the bits, twice, that `_integers` makes of the code which stands for 0."""
    BASE: tl.constexpr = _twice(halves.integer_base(HALF) + weights.encoding.levels.bias, HALF)
    if weights.encoding.scheme.zeros:
        CODE: tl.constexpr = text(
            "{{ .reg .b16 h; cvt.rn.{}.s16 h, $1; mov.b32 $0, {{h, h}}; }}", _kind(HALF)
        )
        bits = _in_pairs("add", _word(CODE, "h", (zero.to(tl.int16),)), BASE, HALF)
    else:
        bits = BASE
    return bits


@triton.jit
def factors(entries, weights: tl.constexpr):
    """Return a step's scale, zero and minimum, from its entry of each field."""
    SCHEME: tl.constexpr = weights.encoding.scheme
    scale, zero, minimum = entries[weights.scales], entries[weights.zeros], 0.0
    if weights.in_halves:
        zero = _zero_level(zero, weights, scale.dtype)
        scale = _word("mov.b32 $0, {$1, $1};", "h", (scale.to(tl.uint16, bitcast=True),))
    else:
        scale = scale.to(tl.float32)
        if weights.converts_integers:
            zero = _zero_level(zero, weights, tl.bfloat16)
        else:
            zero = zero.to(tl.float32) if SCHEME.zeros else 0.0
        if SCHEME.divides:
            scale = tl.div_rn(scale, entries[weights.block_scales].to(tl.float32))
        elif SCHEME.block_scales is not None:
            scale = _times(scale, entries[weights.block_scales].to(tl.float32))
        if SCHEME.minimums:
            minimum = _times(
                entries[weights.minimums].to(tl.float32), entries[weights.block_minimums].to(tl.float32)
            )
    return scale, zero, minimum


@triton.jit
def where(condition, scaling):
    """Return these `factors`, or else some that decode every code to 0."""
    scale, zero, minimum = scaling
    return tl.where(condition, scale, 0), zero, tl.where(condition, minimum, 0.0)


@triton.jit
def from_neighbour(own, LANE: tl.constexpr, weights: tl.constexpr):
    """Return the `factors` of one of the four threads that share a row."""
    scale, zero, minimum = own
    if weights.encoding.scheme.zeros:
        zero = _shuffled(zero.to(tl.float32, bitcast=True), LANE, 4).to(zero.dtype, bitcast=True)
    return (
        _shuffled(scale, LANE, 4),
        zero,
        _shuffled(minimum, LANE, 4) if weights.encoding.scheme.minimums else minimum,
    )


@triton.jit
def _integers(codes, high, zero, BITS: tl.constexpr, HALF: tl.constexpr):
    """Return the codes at bits 0 and 16, less their zero. Put in a power of two, an integer is a float."""
    bits = _merged(codes, 0x000F000F, _twice(halves.integer_base(HALF), HALF))
    if BITS == 6:
        bits = _merged(high << 4, 0x00300030, bits)
    return _in_pairs("sub", bits, zero, HALF)


@triton.jit
def _e2m1(octets, NIBBLE: tl.constexpr, HALF: tl.constexpr):
    """Return two bytes' levels. In the fields of a 16-bit float, a code is too small by a power of two."""
    SHIFT: tl.constexpr = HALF.fp_mantissa_width - 1
    MASK: tl.constexpr = (0x8000 | 7 << SHIFT) * 0x10001
    extended = _permuted(octets, 0, 0x9180)  # each byte by its sign, which is its high nibble's
    if NIBBLE == 1:
        bits = extended << SHIFT - 4 & MASK
    elif HALF.is_fp16():
        bits = _merged(extended << 12, 0x80008000, extended << SHIFT & MASK & 0x7FFF7FFF)
    else:
        bits = _word("mul.lo.u32 $0, $1, 0x1040;", "r", (extended & 0x000F000F,)) & MASK
    return _in_pairs("mul", bits, _twice(2 ** (HALF.exponent_bias - 1), HALF), HALF)


@triton.jit
def _pair(unit, SECOND: tl.constexpr, NIBBLE: tl.constexpr, high, scaling, entry, weights: tl.constexpr):
    """Return the first or second pair of weights of a step: one register, or for float32 two."""
    LEVELS: tl.constexpr = weights.encoding.scheme.levels
    BITS: tl.constexpr = weights.encoding.levels.bits
    HALF: tl.constexpr = weights.rounded.triton
    scale, zero, minimum = scaling
    octets, codes = unit[SECOND], _permuted(unit[0], unit[1], 0x5140) >> 8 * SECOND + 4 * NIBBLE
    if weights.in_halves:
        levels = _e2m1(octets, NIBBLE, HALF) if LEVELS == "e2m1" else _integers(codes, high, zero, 4, HALF)
        pair = _in_pairs("mul", levels, scale, HALF)
    else:
        if weights.converts_integers:
            x, y = widened(_integers(codes, high >> 8 * SECOND, zero, BITS, tl.bfloat16), tl.bfloat16)
        elif LEVELS == "int8":
            x = _permuted(octets ^ 0x8080, 0x4B000000, 0x7640).to(tl.float32, bitcast=True) - (
                zero + 8388736.0
            )
            y = _permuted(octets ^ 0x8080, 0x4B000000, 0x7641).to(tl.float32, bitcast=True) - (
                zero + 8388736.0
            )
        else:
            if LEVELS == "e4m3":
                x, y = _from_e4m3(octets)
            elif LEVELS == "e2m1" and NIBBLE == 1:  # shuffles alone would be the bottleneck
                x, y = widened(_e2m1(octets, NIBBLE, tl.bfloat16), tl.bfloat16)
            else:
                x, y = (
                    _shuffled(entry, octets >> 4 * NIBBLE, 32),
                    _shuffled(entry, octets >> 4 * NIBBLE + 8, 32),
                )
            if weights.encoding.scheme.zeros:
                x, y = x - zero, y - zero
        x, y = _times(x, scale), _times(y, scale)
        if weights.encoding.scheme.minimums:
            x, y = x - minimum, y - minimum
        if HALF.is_fp32():
            pair = x, y
        else:
            pair = _word(text("cvt.rn.{}x2.f32 $0, $2, $1;", _kind(HALF)), "f,f", (x, y))
    return pair


@triton.jit
def widened(pair, DTYPE: tl.constexpr):
    """Return a pair of this dtype as two float32 numbers."""
    if DTYPE.is_bf16():
        values = (pair << 16).to(tl.float32, bitcast=True), (pair >> 16 << 16).to(tl.float32, bitcast=True)
    elif DTYPE.is_fp16():
        CODE: tl.constexpr = "{ .reg .b16 x, y; mov.b32 {x, y}, $2; cvt.f32.f16 $0, x; cvt.f32.f16 $1, y; }"
        values = tl.inline_asm_elementwise(CODE, "=f,=f,r", (pair,), (tl.float32, tl.float32), True, 1)
    else:
        values = pair
    return values


@triton.jit
def decode_row(units, steps, entry, weights: tl.constexpr):
    """Return a row's two registers for each step. `steps` has each one's `factors`, and its high bits."""
    PER_UNIT: tl.constexpr = len(steps) // len(units)
    registers = ()
    for i in tl.static_range(len(steps)):
        scaling, high = steps[i]
        first = _pair(units[i // PER_UNIT], 0, i % PER_UNIT, high, scaling, entry, weights)
        registers += ((first, _pair(units[i // PER_UNIT], 1, i % PER_UNIT, high, scaling, entry, weights)),)
    return registers
