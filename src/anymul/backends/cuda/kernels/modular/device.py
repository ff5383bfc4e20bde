"""Products modulo a number, from operands where they lie. A job is a `modular.Job`.

A sum is held exactly, as a tuple of limbs: 32 bits of each product, lowest first, added up in 64.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device import epilogue
from anymul.backends.cuda.common.device.elements import convert
from anymul.backends.cuda.common.device.matrices import batch_offset
from anymul.backends.cuda.common.device.packing import indices
from anymul.backends.cuda.common.device.ptx.pdl import await_inputs


@triton.jit
def _halves(word):
    return (word & 0xFFFFFFFF).to(tl.int64), (word >> 32).to(tl.int64)


@triton.jit
def _product(x, y, LIMBS: tl.constexpr):
    """Only the last limb has a sign."""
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
    """Add up the lanes, and reduce. A limb's share gives its quotient, or one less (Shoup's method)."""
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
def _locate(job, block):
    """A column of items with their matrices, first rows and columns, and a row of lanes.

    Items past the last repeat it, so that nothing needs a mask for them.
    """
    LAYOUT: gl.constexpr = _layout(job.lanes, job.warps, job.block_warps)
    items, lanes = indices(job.items, job.lanes * job.warps, LAYOUT)
    items = gl.minimum(block * job.items + items, job.total - 1)
    line = items // job.n
    return items, line // job.groups, line % job.groups * job.rows, items % job.n, lanes


@triton.jit
def _load(matrix, pointers, inside):
    return convert(tl.load(pointers, inside, other=0), matrix.dtype, matrix.dtype)


@gluon.jit
def multiply(a, b, job, modulus, result):
    """The columns of `a` and of `b` both run along K. An item is `job.rows` cells of a column of C."""
    LANES: gl.constexpr = job.lanes * job.warps
    block = gl.program_id(0).to(job.total.dtype)
    split = block % job.splits
    items, matrix, row, column, lanes = _locate(job, block // job.splits)
    right = b.pointer + batch_offset(matrix, result.batch, b.batch_strides) + column * b.row_stride
    first = a.pointer + batch_offset(matrix, result.batch, a.batch_strides)
    lefts = ()
    for i in gl.static_range(job.rows):
        lefts += (first + gl.minimum(row + i, a.rows - 1) * a.row_stride,)
    sums = ((gl.zeros_like((items + lanes).to(gl.int64)),) * job.limbs,) * job.rows
    await_inputs()
    for start in range(split * job.run * LANES, a.columns, job.splits * job.run * LANES):
        terms = ()
        for j in gl.static_range(job.run):
            k = start + j * LANES + lanes
            factors = (_load(b, right + k * b.column_stride, k < a.columns),)
            for i in gl.static_range(job.rows):
                factors += (_load(a, lefts[i] + k * a.column_stride, k < a.columns),)
            terms += (factors,)
        totals = ()
        for i in gl.static_range(job.rows):
            limbs = sums[i]
            for j in gl.static_range(job.run):
                limbs = _added(limbs, _product(terms[j][i + 1], terms[j][0], job.limbs))
            totals += (limbs,)
        sums = totals
    for i in gl.static_range(job.rows):
        if job.partials is None:
            epilogue.store(result, matrix, row + i, column, _residue(sums[i], modulus))
        else:
            gl.store(job.partials + (items * job.rows + i) * job.splits + split, _residue(sums[i], modulus))


@gluon.jit
def add_splits(job, modulus, result):
    items, matrix, row, column, lanes = _locate(job, gl.program_id(0))
    await_inputs()
    for i in gl.static_range(job.rows):
        partials = job.partials + (items * job.rows + i) * job.splits + lanes
        limbs = _halves(gl.load(partials, lanes < job.splits, other=0))
        for start in range(job.lanes * job.warps, job.splits, job.lanes * job.warps):
            limbs = _added(limbs, _halves(gl.load(partials + start, start + lanes < job.splits, other=0)))
        epilogue.store(result, matrix, row + i, column, _residue(limbs, modulus))
