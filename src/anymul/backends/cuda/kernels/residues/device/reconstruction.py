"""Reconstructs sums from their residues by the Chinese remainder theorem. A `crt` is a `moduli.CrtTable`.

It is in Gluon because Triton takes seconds to choose layouts for so many loads.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device import epilogue
from anymul.backends.cuda.common.device.guard import GUARD_BLOCK
from anymul.backends.cuda.common.device.layouts import indices
from anymul.backends.cuda.common.device.matrices import batch_offset
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.kernels.residues import moduli
from anymul.backends.cuda.toolchain.builtins import as_values, count_of, given

_FRACTION_BITS = tl.constexpr(moduli.FRACTION_BITS)


@triton.jit
def _weighted_sum(values, weights, dtype: tl.constexpr):
    total = values[0].to(dtype) * weights[0]
    for i in tl.static_range(1, len(values)):
        total += values[i].to(dtype) * weights[i]
    return total


@triton.jit
def _quotient(values, fractions):
    """Return the sum of the values times fixed-point fractions, rounded to an integer."""
    return _weighted_sum(values, fractions, tl.int32) + (1 << _FRACTION_BITS - 1) >> _FRACTION_BITS


@triton.jit
def _integers(residues, crt, modulus):
    """Return the sums modulo 2^64, or modulo `modulus` if that is given."""
    terms = residues + (_quotient(residues, crt.fractions),)  # noqa: RUF005
    sums = _weighted_sum(terms, crt.weights, tl.int64)
    if given(modulus):
        sums -= _quotient(terms, crt.shares) * modulus.value
        sums = tl.where(sums < 0, sums + modulus.value, sums)
    return sums


@triton.jit
def _floats(residues, weights, reciprocal: tl.constexpr):
    """Return the sums in float64. Each limb is exact, so only the last two additions round."""
    high = _weighted_sum(residues, weights[0], tl.float64)
    middle = _weighted_sum(residues, weights[1], tl.float64)
    low = _weighted_sum(residues, weights[2], tl.float64)
    quotient = (high + middle + low) * reciprocal + 1.5 * 2.0**52 - 1.5 * 2.0**52
    high += quotient * weights[0][len(residues)]
    middle += quotient * weights[1][len(residues)]
    return high + middle + (low + quotient * weights[2][len(residues)])


@triton.jit
def _sums(job, pointers, inside, crt, product: tl.constexpr):
    residues = ()
    for _ in tl.static_range(crt.planes):
        residues += (tl.load(pointers, inside),)
        pointers += job.plane_stride
    if product.is_exact:
        sums = _integers(residues, crt, job.modulus)
    elif product.is_complex:
        added, subtracted = (), ()
        for i in tl.static_range(0, crt.planes, 2):
            added += (residues[i].to(tl.int32) + residues[i + 1].to(tl.int32),)
            subtracted += (residues[i].to(tl.int32) - residues[i + 1].to(tl.int32),)
        real = _floats(added, as_values(crt.weights[0], tl.float64), crt.reciprocal)
        sums = tl.interleave(real, _floats(subtracted, as_values(crt.weights[1], tl.float64), crt.reciprocal))
    else:
        sums = _floats(residues, as_values(crt.weights[0], tl.float64), crt.reciprocal)
    return sums


@triton.jit
def _scales(side, batch, matrix, rows):
    return tl.load(side.scales + batch_offset(matrix, batch, side.places) * side.pitch + rows)


@gluon.constexpr_function
def _layout(rows, columns, run, down):
    """Return a layout with a `run` of a row to each thread, and `down` rows to a warp where it can."""
    across = min(32 // min(down, rows), columns // run)
    warps_down = min(4, rows * across // 32)
    return gl.BlockedLayout([1, run], [32 // across, across], [warps_down, 4 // warps_down], [1, 0])


@gluon.jit
def _sums_by_need(job, pointers, inside, crts, product: gl.constexpr, need, CRT: gl.constexpr):
    if count_of(crts) == CRT + 1 or need == crts[CRT].planes:
        sums = _sums(job, pointers, inside, crts[CRT], product)
    else:
        sums = _sums_by_need(job, pointers, inside, crts, product, need, CRT + 1)
    return sums


@gluon.jit
def _reconstruct_block(job, crts, result, matrix, row, column, need):
    PARTS: gl.constexpr = 2 if result.product.is_complex else 1
    WIDTH: gl.constexpr = PARTS * job.columns
    # Four rows to a warp fill whole sectors of a mirrored or column-major C too.
    STORED: gl.constexpr = _layout(job.rows, WIDTH, job.vector, 4)
    down, across = indices(job.rows, WIDTH, STORED)
    if not result.product.is_exact:
        scales = _scales(job.decisions.a, result.batch, matrix, row + down)
        scales *= _scales(job.decisions.b, result.batch, matrix, column + across // PARTS)
    rows, columns = indices(job.rows, job.columns, _layout(job.rows, job.columns, job.run, 1))
    rows, columns = row + rows, column - job.first + columns
    pointers = (
        job.residues + matrix * job.plane_count * job.plane_stride + rows.to(gl.int64) * job.pitch + columns
    )
    inside = (rows < result.c.rows) & (columns < job.pitch)
    sums = gl.convert_layout(_sums_by_need(job, pointers, inside, crts, result.product, need, 0), STORED)
    if not result.product.is_exact:
        sums /= scales
    others = gl.convert_layout(epilogue.neighbours(sums), STORED) if result.product.is_complex else sums
    down, across = row + down, PARTS * column + across
    epilogue.put(result, matrix, down, across, epilogue.finish(result, matrix, down, across, sums, others))


@gluon.jit
def reconstruct(job, crts, result, busy):
    """Reconstruct the blocks of a `Reconstruction`, undo the scales, apply the epilogue and store."""
    grid_dependency_wait()
    if busy is None or gl.load(busy) != 0:
        for index in range(gl.program_id(0).to(job.total.dtype), job.total, gl.num_programs(0)):
            matrix = index // (job.down * job.across)
            row = index // job.across % job.down * job.rows
            column = job.first + index % job.across * job.columns
            need = job.plane_count
            if given(job.decisions):
                block = (
                    matrix * job.decisions.down + row // GUARD_BLOCK
                ) * job.decisions.across + column // GUARD_BLOCK
                need = gl.load(job.decisions.needs + block)
            if need > 0:
                _reconstruct_block(job, crts, result, matrix, row, column, need)
