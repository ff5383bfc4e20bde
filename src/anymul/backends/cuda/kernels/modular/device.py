"""Multiplies modulo a number, reading the operands in place.

A sum is held exactly, as a tuple of limbs: 32 bits of each product, lowest first, added up in 64.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device import epilogue
from anymul.backends.cuda.common.device.layouts import indices
from anymul.backends.cuda.common.device.matrices import batch_offset, convert
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait


@triton.jit
def _halves(word):
    return (word & 0xFFFFFFFF).to(tl.int64), (word >> 32).to(tl.int64)


@triton.jit
def _product(x, y, LIMBS: tl.constexpr):
    """Return the limbs of `x * y`. Only the last has a sign."""
    WIDE: tl.constexpr = tl.int64 if x.dtype.is_int_signed() or y.dtype.is_int_signed() else tl.uint64
    left, right = tl.broadcast(x.to(tl.int64).to(tl.uint64), y.to(tl.int64).to(tl.uint64))
    if LIMBS == 1:
        limbs = ((left * right).to(tl.int64),)
    elif LIMBS == 2:
        limbs = _halves((left * right).to(WIDE))
    else:
        high = tl.umulhi(left, right) - tl.where(x < 0, right, 0) - tl.where(y < 0, left, 0)
        limbs = _halves(left * right) + _halves(high.to(WIDE))
    return limbs


@triton.jit
def _added(limbs, more):
    sums = ()
    for i in tl.static_range(len(limbs)):
        sums += (limbs[i] + more[i],)
    return sums


@triton.jit
def _residue(limbs, modulus):
    """Return the sum of the lanes' limbs modulo the modulus, by Shoup's multiplication.

    Each limb's precomputed share gives its quotient, or one less.
    """
    divisor, residue = modulus.value.to(tl.uint64), modulus.start.to(tl.uint64)
    for i in tl.static_range(len(limbs)):
        limb = tl.sum(limbs[i], 1)[:, None].to(tl.uint64) ^ 2**63
        quotient = tl.umulhi(limb, modulus.shares[i].to(tl.uint64))
        term = limb * modulus.weights[i].to(tl.uint64) - quotient * divisor
        residue += tl.minimum(term, term - divisor)
        residue = tl.minimum(residue, residue - divisor)
    return residue.to(tl.int64)


@gluon.constexpr_function
def _layout(lanes, warps, block_warps):
    return gl.BlockedLayout([1, 1], [32 // lanes, lanes], [block_warps // warps, warps], [1, 0])


@gluon.jit
def _locate(schedule, block):
    """Return a column of work items with their matrices, first rows and columns, and a row of lanes.

    Items past the last repeat it, so that nothing needs a mask for them.
    """
    LAYOUT: gl.constexpr = _layout(schedule.lanes, schedule.warps, schedule.block_warps)
    items, lanes = indices(schedule.items, schedule.lanes * schedule.warps, LAYOUT)
    items = gl.minimum(block * schedule.items + items, schedule.total - 1)
    group = items // schedule.n
    return items, group // schedule.groups, group % schedule.groups * schedule.rows, items % schedule.n, lanes


@triton.jit
def _load(matrix, pointers, inside):
    return convert(tl.load(pointers, inside, other=0), matrix.dtype, matrix.dtype)


@gluon.jit
def multiply(a, b, schedule, modulus, result):
    """Compute a block's items, each `schedule.rows` elements of a column of C. `b` is B.T."""
    LANES: gl.constexpr = schedule.lanes * schedule.warps
    block = gl.program_id(0).to(schedule.total.dtype)
    split = block % schedule.splits
    items, matrix, row, column, lanes = _locate(schedule, block // schedule.splits)
    right = b.pointer + batch_offset(matrix, result.batch, b.batch_strides) + column * b.row_stride
    first = a.pointer + batch_offset(matrix, result.batch, a.batch_strides)
    lefts = ()
    for i in gl.static_range(schedule.rows):
        lefts += (first + gl.minimum(row + i, a.rows - 1) * a.row_stride,)
    sums = ((gl.zeros_like((items + lanes).to(gl.int64)),) * schedule.limbs,) * schedule.rows
    grid_dependency_wait()
    for start in range(split * schedule.run * LANES, a.columns, schedule.splits * schedule.run * LANES):
        terms = ()
        for j in gl.static_range(schedule.run):
            k = start + j * LANES + lanes
            factors = (_load(b, right + k * b.column_stride, k < a.columns),)
            for i in gl.static_range(schedule.rows):
                factors += (_load(a, lefts[i] + k * a.column_stride, k < a.columns),)
            terms += (factors,)
        totals = ()
        for i in gl.static_range(schedule.rows):
            limbs = sums[i]
            for j in gl.static_range(schedule.run):
                limbs = _added(limbs, _product(terms[j][i + 1], terms[j][0], schedule.limbs))
            totals += (limbs,)
        sums = totals
    for i in gl.static_range(schedule.rows):
        if schedule.partials is None:
            epilogue.store(result, matrix, row + i, column, _residue(sums[i], modulus))
        else:
            matrices = schedule.total // (schedule.groups * schedule.n)
            index = ((split * matrices + matrix) * a.rows + row + i) * schedule.n + column
            gl.store(schedule.partials + index, _residue(sums[i], modulus), row + i < a.rows)
