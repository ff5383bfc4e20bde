"""The guard of residue arithmetic: it scales lines to integers, and rules how many moduli each cell takes.

docs/residues.md proves the bound. A ruling and its sides are defined in `residues.rulings`.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device.guard import CELL
from anymul.backends.cuda.common.device.matrices import batch_offset, load_tile
from anymul.backends.cuda.common.device.packing import locate_block, read_block
from anymul.backends.cuda.common.device.ptx.pdl import await_inputs
from anymul.backends.cuda.common.device.scheduler import DIGIT_CELL
from anymul.backends.cuda.kernels.residues import guard
from anymul.backends.cuda.toolchain.builtins import count_of

_RESIDUES, _FALLBACK = tl.constexpr(guard.RESIDUES), tl.constexpr(guard.FALLBACK)
_COUNTED = tl.constexpr(guard.COUNTED)
_SUMS, _GRADES = tl.constexpr(guard.SUMS), tl.constexpr(guard.GRADES)
_ALLOWED = tl.constexpr(8 * 2.0**-53 * (1 - 2.0**-10))
_SLACK = tl.constexpr(1 + 2.0**-20)  # more than the rounding error of any sum over a line
_RANGE = tl.constexpr(2.0**400)  # lines within it, and its reciprocal, neither overflow nor underflow
_FEWEST_ENTRIES = tl.constexpr(32)  # a line with fewer may belong to a product that has to be exact
_NORMAL_EVENNESS = tl.constexpr(0.92)
_INFINITY = tl.constexpr(0x7FF00000)  # its high word


@triton.jit
def _high_word(x):
    return (x.to(tl.int64, bitcast=True) >> 32).to(tl.int32)


@triton.jit
def _from_high_word(word):
    return (word.to(tl.int64) << 32).to(tl.float64, bitcast=True)


@triton.jit
def _roots(sizes):
    """Square roots to three digits, and never too large: a step of Newton's method falls short."""
    reciprocal = _from_high_word(0x5FE6EB50 - (_high_word(sizes) >> 1))
    root = sizes * reciprocal
    return root * (1.5 - 0.5 * (root * reciprocal))


@triton.jit
def _lowest_bits(sizes):
    """The high word of the largest power of two that divides each number."""
    bits = sizes.to(tl.int64, bitcast=True)
    rest = tl.where(bits << 12 == 0, 0, bits & bits - 1).to(tl.float64, bitcast=True)
    return tl.where(bits == 0, _INFINITY, _high_word(sizes - rest))


@gluon.jit
def _summarise(job, matrix, line, k):
    sizes = gl.abs(read_block(job, matrix, line, k))
    lowest = gl.min(_lowest_bits(sizes), 1)
    return gl.sum(_roots(sizes), 1), gl.sum(sizes, 1), gl.sum(sizes * sizes, 1), lowest


@gluon.jit
def _survey(job, index, span):
    """A block's layout does not depend on the source's, so neither does the order of these sums."""
    _, matrix, line, k = locate_block(job, index)
    part, start = k // job.columns, k * span
    roots, sizes, squares, lowest = _summarise(job, matrix, line, start)
    for chunk in range(1, span):
        more = _summarise(job, matrix, line, start + chunk * job.columns)
        roots, sizes, squares = roots + more[0], sizes + more[1], squares + more[2]
        lowest = gl.minimum(lowest, more[3])
    notes = job.notes + (matrix * job.chunks + part) * _SUMS * job.scales_pitch
    notes += line + gl.arange(0, job.rows, roots.type.layout)
    sums = roots, sizes, squares, _from_high_word(lowest)
    for i in gl.static_range(_SUMS):
        gl.store(notes + i * job.scales_pitch, sums[i])


@gluon.jit
def survey(jobs, span):
    """Sum up each part of each line. A job is a `records.Packing`, and a part is `span` of its blocks."""
    index = gl.program_id(0)
    await_inputs()
    for i in gl.static_range(count_of(jobs)):
        if index >= 0 and index < jobs[i].total:
            _survey(jobs[i], index, span)
        index -= jobs[i].total


@triton.jit
def _overlap(a, b):
    """From two lines' evenness, a lower bound on the mean of |a||b| over the product of their own means."""
    cosine = tl.maximum(a * b - tl.sqrt(1 - a * a) * tl.sqrt(1 - b * b), 0)
    return cosine * cosine


@triton.jit
def _scaled(target, length, mean, lowest):
    """The scale that gives each line about this length, and its worst rounding error over its mean.

    A line that is then made of integers is scaled no further than it needs to be.
    """
    is_exact = length <= lowest * target
    # So short a scale has an exact product with another.
    scales = _from_high_word(_high_word(tl.where(is_exact, 1 / lowest, target / length)))
    return scales, tl.where(is_exact, 0, 0.5 * _SLACK / (scales * mean))


@triton.jit
def _line_sums(side, matrix, lines, parts):
    notes = side.sums + matrix * parts * _SUMS * side.pitch + lines
    roots = tl.zeros(lines.shape, tl.float64)
    sizes, squares, lowest = roots, roots, roots + float("inf")
    for _ in tl.range(parts, loop_unroll_factor=4):
        roots += tl.load(notes, lines < side.lines, other=0)
        sizes += tl.load(notes + side.pitch, lines < side.lines, other=0)
        squares += tl.load(notes + 2 * side.pitch, lines < side.lines, other=0)
        lowest = tl.minimum(lowest, tl.load(notes + 3 * side.pitch, lines < side.lines, other=0))
        notes += _SUMS * side.pitch
    return roots, sizes, squares, tl.where(sizes == 0, 1, lowest)


@triton.jit
def _grade(side, cell, parts, terms, targets):
    matrix, lines = cell // side.cells, cell % side.cells * DIGIT_CELL + tl.arange(0, DIGIT_CELL)
    roots, sizes, squares, lowest = _line_sums(side, matrix, lines, parts)
    length, mean = tl.sqrt(squares) * _SLACK, sizes / terms
    evenness = tl.where(sizes * sizes < _FEWEST_ENTRIES * squares, 0, roots / tl.sqrt(sizes * terms) / _SLACK)
    evenness = tl.min(tl.where(sizes == 0, 1 / _SLACK, evenness))
    # The shorter target must do beside a partner a little less even than these lines, or than normal ones.
    scales, errors = _scaled(targets[0], length, mean, lowest)
    if 2 * tl.max(errors) > _ALLOWED * _overlap(evenness, 0.99 * tl.minimum(evenness, _NORMAL_EVENNESS)):
        scales, errors = _scaled(targets[1], length, mean, lowest)
    in_range = (sizes == 0) | (sizes < _RANGE) & (sizes * _RANGE > 1)
    tl.store(side.scales + matrix * side.pitch + lines, scales)
    tl.store(side.grades + cell * _GRADES, tl.max(tl.where(in_range, length * scales, float("inf"))))
    tl.store(side.grades + cell * _GRADES + 1, tl.max(errors))
    tl.store(side.grades + cell * _GRADES + 2, evenness)


@triton.jit
def grade(sides, parts, terms, targets):
    """Scale a cell of lines, and record their greatest length, greatest error and least evenness."""
    cell = tl.program_id(0)
    await_inputs()
    for i in tl.static_range(count_of(sides)):
        if cell >= 0 and cell < sides[i].total:
            _grade(sides[i], cell, parts, terms.to(tl.float64), targets)
        cell -= sides[i].total


@triton.jit
def _is_mostly_wide(source, dtype: tl.constexpr):
    """Whether most of a sample from the first matrix needs seven digits or more."""
    at = tl.arange(0, 16).to(tl.int64)
    rows, columns = at[:, None] * source.rows // 16, at[None, :] * source.columns // 16
    sample = load_tile(source, 0, 0, 0, rows, columns, dtype, 0).to(tl.int64)
    return tl.sum((((sample >> 48) + 1) >> 1 != 0).to(tl.int32)) > 192


@triton.jit
def glance(a, b, counted, a_type: tl.constexpr, b_type: tl.constexpr):
    """Say whether the digits of integers are worth counting. To assume them all is never wrong."""
    await_inputs()
    tl.store(counted, 1 - (_is_mostly_wide(a, a_type) & _is_mostly_wide(b, b_type)).to(tl.int32))


@triton.jit
def _fewest_planes(size, rungs):
    need = 0
    for i in tl.static_range(count_of(rungs) - 1, -1, -1):
        need = tl.where(size <= rungs[i].limit, rungs[i].planes, need)
    return need


@triton.jit
def _float_need(a, b, rungs):
    error = tl.load(a + 1) + tl.load(b + 1)
    is_accurate = error <= _ALLOWED * _overlap(tl.load(a + 2), tl.load(b + 2))
    return tl.where(is_accurate, _fewest_planes(tl.load(a) * tl.load(b), rungs), 0)


@triton.jit
def _integer_need(a_digits, b_digits, rungs, price):
    need = _fewest_planes(a_digits + b_digits, rungs)
    beyond = tl.maximum(a_digits + b_digits - 9, 0)  # orders of digits that fall past 64 bits
    products = a_digits * b_digits - beyond * (beyond + 1) // 2
    return tl.where(100 * products > price * need, need, 0)


@triton.jit
def judge(ruling, batch, rungs, BLOCK: tl.constexpr):
    """Record how many planes a cell of C takes, or that it is the fallback's, for each later launch."""
    cell = tl.program_id(0)
    matrix, within = cell // (ruling.down * ruling.across), cell % (ruling.down * ruling.across)
    i, j = within // ruling.across * CELL // DIGIT_CELL, within % ruling.across * CELL // DIGIT_CELL
    a = batch_offset(matrix, batch, ruling.a.places) * ruling.a.cells + i
    b = batch_offset(matrix, batch, ruling.b.places) * ruling.b.cells + j
    await_inputs()
    if ruling.price is None:
        need = _float_need(ruling.a.grades + a * _GRADES, ruling.b.grades + b * _GRADES, rungs)
    else:
        counted = tl.load(ruling.busy + _COUNTED) != 0
        a_digits, b_digits = (
            tl.load(ruling.a.grades + a, counted, 8),
            tl.load(ruling.b.grades + b, counted, 8),
        )
        need = _integer_need(a_digits, b_digits, rungs, ruling.price)
    tier = tl.where(need > 0, _RESIDUES, _FALLBACK)
    tl.store(ruling.tiers + cell * ruling.parts + tl.arange(0, ruling.parts), tier)
    tl.store(ruling.busy + tier, 1)
    if ruling.mirrors:
        need = tl.where(i > j, 0, need)
    tl.store(ruling.needs + cell, need)
    planes = tl.arange(0, BLOCK)
    products = ruling.products + (matrix * ruling.slots + planes) * ruling.down * ruling.across + within
    tl.store(products, tl.where(planes < need, _RESIDUES, _FALLBACK), planes < ruling.slots)
    if need > 0:
        tl.atomic_max(ruling.a.wanted + a, need, sem="relaxed")
        tl.atomic_max(ruling.b.wanted + b, need, sem="relaxed")
