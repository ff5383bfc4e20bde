"""Turns operands into planes of residues. A job is a `Packing`, and a plane a `moduli.Plane`."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device.accumulators import ROW_BLOCK
from anymul.backends.cuda.common.device.packing import locate_block, read_block
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.toolchain.builtins import as_values, count_of, given


@triton.jit
def prepare(table, reducers, flags, length, BLOCK: tl.constexpr):
    """Write what the products' epilogue reads of each `moduli.Reducer`, and clear the guard's flags."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    grid_dependency_wait()
    tl.store(flags + at, 0, at < length)
    if tl.program_id(0) == 0:
        for i in tl.static_range(count_of(reducers)):
            for field in tl.static_range(count_of(reducers[i])):
                tl.store(table + i * count_of(reducers[i]) + field, reducers[i][field])


@triton.jit
def _low_word(x):
    return x.to(tl.int64, bitcast=True).to(tl.int32)


@triton.jit
def _nearest_integers(x, scales):
    """Return `x * scales`, which is below 2**62, rounded once. Adding a large constant rounds each half."""
    high = tl.fma(x, scales, 1.5 * 2.0**83)
    low = tl.fma(x, scales, 1.5 * 2.0**83 - high) + 1.5 * 2.0**52
    return (_low_word(high).to(tl.int64) << 31) + _low_word(low)


@triton.jit
def _nearest_residues(x, modulus):
    """Return the integers' residues nearest to zero, by Barrett reduction."""
    negative = x < 0
    wide = x.to(tl.int64)
    size = tl.where(negative, -wide, wide).to(tl.uint64)
    divisor = modulus.value.to(tl.uint64)
    size -= tl.umulhi(size, modulus.reciprocal.to(tl.uint64)) * divisor
    size = tl.where(size >= divisor, size - divisor, size)
    residue = tl.where(size > divisor // 2, size - divisor, size).to(tl.int64)
    return tl.where(negative, -residue, residue)


@triton.jit
def _words(x, COUNT: tl.constexpr):
    """Return signed integers' words, lowest first, with the sign flipped so that no byte is negative."""
    if COUNT == 1:
        words = (x.to(tl.int32) ^ -(2**31),)
    else:
        words = x.to(tl.int32), (x.to(tl.int64) >> 32).to(tl.int32) ^ -(2**31)
    return words


@triton.jit
def _add_weighted_bytes(word, weights, total):
    return tl.inline_asm_elementwise(
        "dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r", [word, weights, total], tl.int32, True, 1
    )


@triton.jit
def _residues(words, plane):
    """Return the residues as int8. In the low byte, both float32 numbers have the bits of their integers."""
    modulus, reciprocal, weights, congruent = plane
    for i in tl.static_range(len(words)):
        congruent = _add_weighted_bytes(words[i], weights[i], congruent)
    quotient = tl.fma(congruent.to(tl.float32, bitcast=True), reciprocal, 2.0**23)
    return (congruent - quotient.to(tl.int32, bitcast=True) * modulus).to(tl.int8)


@gluon.jit
def _store_planes(words, planes, wanted, pointers, plane_stride, inside):
    for i in gl.static_range(count_of(planes)):
        if i < wanted:
            gl.store(pointers, _residues(words, as_values(planes[i], gl.float32)), inside)
            pointers += plane_stride


@gluon.jit
def _split(job, matrix, row, k, wanted, planes, modulus):
    x = read_block(job, matrix, row, k)
    if job.scales is not None:
        operand_rows = row + gl.arange(0, job.rows, gl.SliceLayout(1, x.type.layout))
        x = _nearest_integers(x, gl.load(job.scales + matrix * job.scales_pitch + operand_rows)[:, None])
    elif given(modulus):
        x = _nearest_residues(x, modulus)
    if job.dtype.is_complex:
        real, imaginary = x.reshape(job.rows, job.columns // 2, 2).split()
        words, k = _words(real, 2) + _words(imaginary, 2), k // 2
    else:
        words = _words(x, len(planes[0].weights))
    rows = row + gl.arange(0, job.rows, gl.SliceLayout(1, words[0].type.layout))[:, None]
    columns = k + gl.arange(0, words[0].shape[1], gl.SliceLayout(0, words[0].type.layout))[None, :]
    pointers = job.target.pointer + matrix * job.plane_count * job.plane_stride
    pointers += rows * job.target.row_stride + columns
    inside = (rows < job.target.rows) & (columns < job.target.columns)
    _store_planes(words, planes, wanted, pointers, job.plane_stride, inside)


@gluon.jit
def _split_blocks(job, planes, modulus):
    for index in range(gl.program_id(0).to(job.total.dtype), job.total, gl.num_programs(0)):
        _, matrix, row, k = locate_block(job, index)
        wanted = job.plane_count
        if job.wanted is not None:
            wanted = gl.load(job.wanted + matrix * gl.cdiv(job.target.rows, ROW_BLOCK) + row // ROW_BLOCK)
        if wanted > 0:
            _split(job, matrix, row, k, wanted, planes, modulus)


@gluon.jit
def split(jobs, planes, modulus, busy):
    """Write as many planes of each row as the guard asks for."""
    grid_dependency_wait()
    if busy is None or gl.load(busy) != 0:
        for i in gl.static_range(count_of(jobs)):
            _split_blocks(jobs[i], planes, modulus)


@triton.jit
def merge(
    sums,
    more,
    table,
    size,
    pieces,
    total,
    PLANES: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    busy,
):
    """Add the residues of one more slice of K. Each plane has `size` of them, in `pieces`."""
    grid_dependency_wait()
    if busy is None or tl.load(busy) != 0:
        for index in range(tl.program_id(0).to(tl.int64), total, tl.num_programs(0)):
            plane, at = index // pieces, index % pieces * BLOCK + tl.arange(0, BLOCK)
            both = tl.load(sums + plane * size + at, at < size).to(tl.uint32)
            both += tl.load(more + plane * size + at, at < size)
            modulus = tl.load(table + plane % PLANES * WORDS).to(tl.uint32)
            tl.store(sums + plane * size + at, tl.minimum(both, both - modulus), at < size)
