"""The residue kernel's guard: it scales rows to integers, and decides how many moduli each block of C takes.

docs/internals/proofs.md defines the terms, and proves the bound.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymul.backends.cuda.common.device.accumulators import ROW_BLOCK
from anymul.backends.cuda.common.device.guard import GUARD_BLOCK
from anymul.backends.cuda.common.device.matrices import batch_offset, load_tile
from anymul.backends.cuda.common.device.packing import locate_block, read_block
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.kernels.residues import arguments
from anymul.backends.cuda.toolchain.builtins import count_of

_RESIDUES, _FALLBACK = tl.constexpr(arguments.RESIDUES), tl.constexpr(arguments.FALLBACK)
_COUNTED = tl.constexpr(arguments.COUNTED)
_SUMS, _GRADES = tl.constexpr(arguments.SUMS), tl.constexpr(arguments.GRADES)
_ALLOWED = tl.constexpr(8 * 2.0**-53 * (1 - 2.0**-10))
_SLACK = tl.constexpr(1 + 2.0**-20)  # more than the rounding error of any sum over a row
_RANGE = tl.constexpr(2.0**400)  # rows within it, and its reciprocal, neither overflow nor underflow
_FEWEST_ENTRIES = tl.constexpr(32)  # a row with fewer may belong to a product that has to be exact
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
    """Return square roots to three digits and never too large, since a Newton step falls short."""
    reciprocal = _from_high_word(0x5FE6EB50 - (_high_word(sizes) >> 1))
    root = sizes * reciprocal
    return root * (1.5 - 0.5 * (root * reciprocal))


@triton.jit
def _lowest_bits(sizes):
    """Return the high word of the largest power of two that divides each number."""
    bits = sizes.to(tl.int64, bitcast=True)
    rest = tl.where(bits << 12 == 0, 0, bits & bits - 1).to(tl.float64, bitcast=True)
    return tl.where(bits == 0, _INFINITY, _high_word(sizes - rest))


@gluon.jit
def _summarise(job, matrix, row, k):
    sizes = gl.abs(read_block(job, matrix, row, k))
    lowest = gl.min(_lowest_bits(sizes), 1)
    return gl.sum(_roots(sizes), 1), gl.sum(sizes, 1), gl.sum(sizes * sizes, 1), lowest


@gluon.jit
def _survey(job, index, span):
    """Store the sums of one part of some rows. Their order does not depend on the source's layout."""
    _, matrix, row, k = locate_block(job, index)
    part, start = k // job.columns, k * span
    roots, sizes, squares, lowest = _summarise(job, matrix, row, start)
    for k_block in range(1, span):
        more = _summarise(job, matrix, row, start + k_block * job.columns)
        roots, sizes, squares = roots + more[0], sizes + more[1], squares + more[2]
        lowest = gl.minimum(lowest, more[3])
    statistics = job.statistics + (matrix * job.k_blocks + part) * _SUMS * job.scales_pitch
    statistics += row + gl.arange(0, job.rows, roots.type.layout)
    sums = roots, sizes, squares, _from_high_word(lowest)
    for i in gl.static_range(_SUMS):
        gl.store(statistics + i * job.scales_pitch, sums[i])


@gluon.jit
def survey(jobs, span):
    """Take the statistics of each part of each row. A part is `span` blocks of a `Packing`."""
    index = gl.program_id(0)
    grid_dependency_wait()
    for i in gl.static_range(count_of(jobs)):
        if index >= 0 and index < jobs[i].total:
            _survey(jobs[i], index, span)
        index -= jobs[i].total


@triton.jit
def _overlap(a, b):
    """Return a lower bound on the mean of |a||b| over the product of their means, from two rows' evenness."""
    cosine = tl.maximum(a * b - tl.sqrt(1 - a * a) * tl.sqrt(1 - b * b), 0)
    return cosine * cosine


@triton.jit
def _scaled(target, length, mean, lowest):
    """Return the scale that gives each row about this length, and its worst rounding error over its mean.

    A row that is then made of integers is scaled no further than it needs to be.
    """
    is_exact = length <= lowest * target
    # Cut to its high word, a scale has an exact product with another.
    scales = _from_high_word(_high_word(tl.where(is_exact, 1 / lowest, target / length)))
    return scales, tl.where(is_exact, 0, 0.5 * _SLACK / (scales * mean))


@triton.jit
def _row_sums(side, matrix, rows, parts):
    statistics = side.sums + matrix * parts * _SUMS * side.pitch + rows
    roots = tl.zeros(rows.shape, tl.float64)
    sizes, squares, lowest = roots, roots, roots + float("inf")
    for _ in tl.range(parts, loop_unroll_factor=4):
        roots += tl.load(statistics, rows < side.rows, other=0)
        sizes += tl.load(statistics + side.pitch, rows < side.rows, other=0)
        squares += tl.load(statistics + 2 * side.pitch, rows < side.rows, other=0)
        lowest = tl.minimum(lowest, tl.load(statistics + 3 * side.pitch, rows < side.rows, other=0))
        statistics += _SUMS * side.pitch
    return roots, sizes, squares, tl.where(sizes == 0, 1, lowest)


@triton.jit
def _grade(side, block, parts, terms, targets):
    matrix, rows = block // side.blocks, block % side.blocks * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
    roots, sizes, squares, lowest = _row_sums(side, matrix, rows, parts)
    length, mean = tl.sqrt(squares) * _SLACK, sizes / terms
    evenness = tl.where(sizes * sizes < _FEWEST_ENTRIES * squares, 0, roots / tl.sqrt(sizes * terms) / _SLACK)
    evenness = tl.min(tl.where(sizes == 0, 1 / _SLACK, evenness))
    # The shorter target must do beside a partner a little less even than these rows, or than normal ones.
    scales, errors = _scaled(targets[0], length, mean, lowest)
    if 2 * tl.max(errors) > _ALLOWED * _overlap(evenness, 0.99 * tl.minimum(evenness, _NORMAL_EVENNESS)):
        scales, errors = _scaled(targets[1], length, mean, lowest)
    in_range = (sizes == 0) | (sizes < _RANGE) & (sizes * _RANGE > 1)
    tl.store(side.scales + matrix * side.pitch + rows, scales)
    tl.store(side.grades + block * _GRADES, tl.max(tl.where(in_range, length * scales, float("inf"))))
    tl.store(side.grades + block * _GRADES + 1, tl.max(errors))
    tl.store(side.grades + block * _GRADES + 2, evenness)


@triton.jit
def grade(sides, parts, terms, targets):
    """Scale a block of rows, and record their greatest length, greatest error and least evenness."""
    block = tl.program_id(0)
    grid_dependency_wait()
    for i in tl.static_range(count_of(sides)):
        if block >= 0 and block < sides[i].total:
            _grade(sides[i], block, parts, terms.to(tl.float64), targets)
        block -= sides[i].total


@triton.jit
def _is_mostly_wide(source, dtype: tl.constexpr):
    """Whether most of a sample from the first matrix needs seven slices or more."""
    at = tl.arange(0, 16).to(tl.int64)
    rows, columns = at[:, None] * source.rows // 16, at[None, :] * source.columns // 16
    sample = load_tile(source, 0, 0, 0, rows, columns, dtype, 0).to(tl.int64)
    return tl.sum((((sample >> 48) + 1) >> 1 != 0).to(tl.int32)) > 192


@triton.jit
def sample_widths(a, b, counted, a_type: tl.constexpr, b_type: tl.constexpr):
    """Record whether the integers' slices are worth counting. To assume them all is never wrong."""
    grid_dependency_wait()
    tl.store(counted, 1 - (_is_mostly_wide(a, a_type) & _is_mostly_wide(b, b_type)).to(tl.int32))


@triton.jit
def _fewest_planes(size, crts):
    """Return the planes of the smallest CRT basis whose limit holds `size`, or 0 if none does."""
    need = 0
    for i in tl.static_range(count_of(crts) - 1, -1, -1):
        need = tl.where(size <= crts[i].limit, crts[i].planes, need)
    return need


@triton.jit
def _float_need(a, b, crts):
    """Return the planes that row blocks with these grades need, or 0 if they need the fallback."""
    error = tl.load(a + 1) + tl.load(b + 1)
    is_accurate = error <= _ALLOWED * _overlap(tl.load(a + 2), tl.load(b + 2))
    return tl.where(is_accurate, _fewest_planes(tl.load(a) * tl.load(b), crts), 0)


@triton.jit
def _integer_need(a_slices, b_slices, crts, price):
    """Return the planes that integers of so many slices need, or 0 where the slices' products cost less."""
    need = _fewest_planes(a_slices + b_slices, crts)
    beyond = tl.maximum(a_slices + b_slices - 9, 0)  # orders of slices that fall past 64 bits
    products = a_slices * b_slices - beyond * (beyond + 1) // 2
    return tl.where(100 * products > price * need, need, 0)


@triton.jit
def decide(decisions, batch, crts, BLOCK: tl.constexpr):
    """Record how many planes a guard block takes, or that it is the fallback's, for each later launch."""
    block = tl.program_id(0)
    matrix, within = block // (decisions.down * decisions.across), block % (decisions.down * decisions.across)
    i, j = (
        within // decisions.across * GUARD_BLOCK // ROW_BLOCK,
        within % decisions.across * GUARD_BLOCK // ROW_BLOCK,
    )
    a = batch_offset(matrix, batch, decisions.a.places) * decisions.a.blocks + i
    b = batch_offset(matrix, batch, decisions.b.places) * decisions.b.blocks + j
    grid_dependency_wait()
    if decisions.price is None:
        need = _float_need(decisions.a.grades + a * _GRADES, decisions.b.grades + b * _GRADES, crts)
    else:
        counted = tl.load(decisions.busy + _COUNTED) != 0
        a_slices, b_slices = (
            tl.load(decisions.a.grades + a, counted, 8),
            tl.load(decisions.b.grades + b, counted, 8),
        )
        need = _integer_need(a_slices, b_slices, crts, decisions.price)
    level = tl.where(need > 0, _RESIDUES, _FALLBACK)
    tl.store(decisions.levels + block * decisions.parts + tl.arange(0, decisions.parts), level)
    tl.store(decisions.busy + level, 1)
    if decisions.mirrors:
        need = tl.where(i > j, 0, need)
    tl.store(decisions.needs + block, need)
    planes = tl.arange(0, BLOCK)
    products = (
        decisions.products
        + (matrix * decisions.plane_count + planes) * decisions.down * decisions.across
        + within
    )
    tl.store(products, tl.where(planes < need, _RESIDUES, _FALLBACK), planes < decisions.plane_count)
    if need > 0:
        tl.atomic_max(decisions.a.wanted + a, need, sem="relaxed")
        tl.atomic_max(decisions.b.wanted + b, need, sem="relaxed")
