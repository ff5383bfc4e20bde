"""Rounds points to 16 bits for the screen, and bounds what the product of the rounded points can miss.

docs/internals/distances.md proves the bounds.
"""

import triton
import triton.language as tl

from anymul.backends.cuda.common.device import pools
from anymul.backends.cuda.common.device.matrices import convert
from anymul.backends.cuda.common.device.ptx.pdl import grid_dependency_wait
from anymul.backends.cuda.kernels.refinement import arguments
from anymul.backends.cuda.toolchain import builtins
from anymul.backends.cuda.toolchain.builtins import given

PADDING = tl.constexpr(arguments.PADDING)
UNIT = tl.constexpr(2.0**-24)
TINY = tl.constexpr(2.0**-80)  # exceeds what underflow can take from a sum
HUGE = tl.constexpr(2.0**120)  # a column with such a squared norm is not screened
CENTRE = tl.constexpr(arguments.CENTRE)


@triton.jit
def _summing(depth):
    """Return a bound on the relative error of the screen's few sums of so many terms."""
    return (depth.to(tl.float32) * 2.125 + 48) * UNIT


@triton.jit
def _load(points, rows, ks, rounding):
    inside = (rows < points.rows) & (ks < points.columns)
    values = tl.load(points.pointer + rows * points.row_stride + ks * points.column_stride, inside, other=0)
    return convert(values, points.dtype, rounding.working)


@triton.jit
def find_frame(points, rounding, SAMPLES: tl.constexpr, DEPTH: tl.constexpr):
    """Clear the extremes, and choose from a sample the frame in which float16 holds the points best.

    Any frame gives the right answer. Against outliers, a coordinate whose mean is small beside its
    spread is not moved, and the scale follows the mean exponent of the points' largest coordinates.
    """
    grid_dependency_wait()
    tl.store(rounding.extremes + tl.arange(0, 2), 0)
    if rounding.frame is not None:
        WORKING: tl.constexpr = rounding.working.triton
        BITS: tl.constexpr = tl.int32 if rounding.working.itemsize == 4 else tl.int64
        FRACTION: tl.constexpr = 23 if rounding.working.itemsize == 4 else 52
        BIAS: tl.constexpr = 127 if rounding.working.itemsize == 4 else 1023
        rows, largest = (
            tl.arange(0, SAMPLES).to(tl.int64) * points.rows // SAMPLES,
            tl.zeros((SAMPLES,), WORKING),
        )
        for k in range(0, points.columns, DEPTH):
            ks = tl.multiple_of(k, DEPTH) + tl.arange(0, DEPTH)
            sample = _load(points, rows[:, None], ks[None, :], rounding)
            is_finite = tl.abs(sample) < float("inf")
            sample, count = tl.where(is_finite, sample, 0), tl.sum(is_finite.to(WORKING), 0)
            mean, mean_square = tl.sum(sample, 0) / count, tl.sum(sample * sample, 0) / count
            centre = tl.where(8 * mean * mean > mean_square, mean, 0)
            tl.store(rounding.frame + CENTRE + ks, centre)
            largest = tl.maximum(largest, tl.max(tl.where(is_finite, tl.abs(sample - centre[None, :]), 0), 1))
        exponents, count = (
            (largest.to(BITS, bitcast=True) >> FRACTION).to(tl.int32),
            tl.sum((largest > 0).to(tl.int32)),
        )
        typical = tl.where(count > 0, tl.sum(exponents) // tl.maximum(count, 1), BIAS)
        exponent = tl.minimum(tl.maximum(2 * BIAS + 3 - typical, 1), 2 * BIAS)
        tl.store(rounding.frame, (exponent.to(BITS) << FRACTION).to(WORKING, bitcast=True))


@triton.jit
def _normalisers(points, rows, rounding, DEPTH: tl.constexpr):
    """Return each row's largest magnitude, and the norm of the row divided by that."""
    ks = tl.arange(0, DEPTH)[None, :]
    acc = tl.zeros((rows.shape[0], DEPTH), rounding.working.triton)
    for k in range(0, points.columns, DEPTH):
        acc = tl.maximum(acc, tl.abs(_load(points, rows, tl.multiple_of(k, DEPTH) + ks, rounding)))
    top, acc = tl.max(acc, 1)[:, None], tl.zeros_like(acc)
    for k in range(0, points.columns, DEPTH):
        values = _load(points, rows, tl.multiple_of(k, DEPTH) + ks, rounding) / top
        acc += values * values
    return top, tl.sqrt(tl.sum(acc, 1))[:, None]


@triton.jit
def _framed(values, centre, scale):
    """Return points in the frame. They are clamped to float16's range, which brings no two farther apart."""
    moved = (values * 0.5 - centre * 0.5) * scale  # halves cannot overflow
    return tl.minimum(tl.maximum(moved, -65504.0, tl.PropagateNan.ALL), 65504.0, tl.PropagateNan.ALL)


@triton.jit
def _round(values, ks, rounding, sums, ROUNDS: tl.constexpr):
    """Return one stage of some points as the screen has them, and add to the sums of squares and errors."""
    if rounding.frame is not None:
        spread = ks + tl.zeros(values.shape, ks.dtype)  # a load of the same shape gets the same layout
        values = _framed(values, tl.load(rounding.frame + CENTRE + spread), tl.load(rounding.frame))
    square, error = sums
    kept = values.to(tl.float32)
    narrow = kept.to(rounding.narrow.triton)
    if ROUNDS:
        kept = narrow.to(tl.float32)
        lost = (values - kept.to(values.dtype)).to(tl.float32)
        error += tl.sum(lost * lost, 1)
    return narrow, (square + tl.sum(kept * kept, 1), error)


@triton.jit
def _measured(sums, depth, ROUNDS: tl.constexpr):
    """Return the squared norms and the errors that `_round`'s sums give."""
    square, error = sums
    if ROUNDS:
        error = tl.sqrt(error + TINY) * (1 + _summing(depth)) + 2 * UNIT * tl.sqrt(square)
    return square, error


@triton.jit
def _measure(points, rows, copy, rounding, DEPTH: tl.constexpr):
    """Return the rounded points' squared norms and their errors, and store the `copy` unless it is None."""
    rows = rows[:, None]
    if rounding.metric == "cosine":
        top, norm = _normalisers(points, rows, rounding, DEPTH)
    zeros = tl.zeros((rows.shape[0],), tl.float32)
    sums = zeros, zeros
    for k in range(0, points.columns, DEPTH):
        ks = tl.multiple_of(k, DEPTH) + tl.arange(0, DEPTH)[None, :]
        values = _load(points, rows, ks, rounding)
        if rounding.metric == "cosine":
            values = values / top * (1 / norm)
        narrow, sums = _round(values, ks, rounding, sums, given(copy))
        if given(copy):
            tl.store(
                copy.pointer + rows * copy.row_stride + ks, narrow, (rows < copy.rows) & (ks < copy.columns)
            )
    return _measured(sums, points.columns, given(copy))


@triton.jit
def _raise_to(address, values):
    """Raise a float to the greatest of some that are not negative, which compare as their bits do."""
    greatest = tl.max(values.to(tl.int32, bitcast=True))
    if greatest > tl.load(address):
        tl.atomic_max(address, greatest, sem="relaxed")


@triton.jit
def _terms(points, columns, square, error, rounding):
    """Return these columns' terms, and note their extremes."""
    inside = columns < points.rows
    _raise_to(rounding.extremes, tl.where(inside & (square < HUGE), error, 0))
    if rounding.metric == "inner":
        _raise_to(rounding.extremes + 1, tl.where(inside & (square == square), square, 0))
    term = square * (0 if rounding.metric == "inner" else (1 - _summing(points.columns)) / 2)
    return tl.where(inside, tl.where(square < HUGE, term, float("nan")), PADDING)


@triton.jit
def round_points(points, copy, terms, rounding, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """Measure a block of points, and write their rounded `copy` if they need one. Columns get `terms`."""
    rows = tl.program_id(0).to(points.rows.dtype) * ROWS + tl.arange(0, ROWS)
    grid_dependency_wait()
    square, error = _measure(points, rows, copy, rounding, DEPTH)
    if terms is None:
        tl.store(rounding.squares + rows, square, rows < points.rows)
        tl.store(rounding.errors + rows, error, rows < points.rows)
    else:
        tl.store(terms + rows, _terms(points, rows, square, error, rounding))


@triton.jit
def screen_few(queries, points, selection, rounding, TILE: tl.constexpr, ROUNDS: tl.constexpr):
    """Screen a block of columns for all of a few rows. The columns are read once, and rounded on the way.

    For the cosine it is the product that is divided by their norms, which are not known before.
    """
    first = tl.program_id(0).to(points.rows.dtype) * TILE.columns
    rows, columns = tl.arange(0, TILE.rows)[:, None], first + tl.arange(0, TILE.columns)
    acc, zeros = tl.zeros((TILE.rows, TILE.columns), tl.float32), tl.zeros((TILE.columns,), tl.float32)
    sums = zeros, zeros
    grid_dependency_wait()
    for k in tl.range(0, points.columns, TILE.depth, num_stages=TILE.stages):
        ks = tl.multiple_of(k, TILE.depth) + tl.arange(0, TILE.depth)[None, :]
        inside = (rows < queries.rows) & (ks < queries.columns)
        left = tl.load(queries.pointer + rows * queries.row_stride + ks, inside, other=0)
        right, sums = _round(_load(points, columns[:, None], ks, rounding), ks, rounding, sums, ROUNDS)
        acc = tl.dot(left, right.T, acc)
    square, error = _measured(sums, points.columns, ROUNDS)
    if rounding.metric == "cosine":
        is_scaled = (square > TINY**0.5) & (square < HUGE)
        scale = tl.where(is_scaled, tl.rsqrt(square), 0)
        error = error * scale * 1.01 + _summing(points.columns)
        terms = _terms(points, columns, tl.where(square == square, 1.0, square), error, rounding)
        terms = tl.where(is_scaled | (terms != terms) | (columns >= points.rows), terms, -PADDING)
        acc = tl.where(is_scaled[None, :], acc * scale[None, :], 0)
    else:
        terms = _terms(points, columns, square, error, rounding)
    pools.store_tile(selection.bounds, rows, first, terms[None, :] - acc, selection.pooling)


@triton.jit
def load_margins(points, rows, rounding, DEPTH: tl.constexpr):
    """Return what `limit` needs to know of these rows, and of all the columns."""
    if rounding.squares is None:
        square, error = _measure(points, rows, None, rounding, DEPTH)
    else:
        square = tl.load(rounding.squares + rows, rows < points.rows, other=0)
        error = tl.load(rounding.errors + rows, rows < points.rows, other=0)
    worst_error = tl.load(rounding.extremes).to(tl.float32, bitcast=True)
    if rounding.frame is None:
        last = tl.load(rounding.extremes + 1).to(tl.float32, bitcast=True)
    else:
        last = tl.load(rounding.frame)
    return square, error, worst_error, last


@triton.jit
def limit(distance, margins, depth, rounding, POOLING: tl.constexpr):
    """Return the screen's value above which a column is farther than `distance`, or NaN if there is none."""
    square, error, worst_error = margins[:3]
    summing = _summing(depth)
    SMALLEST = builtins.scalar(2.0**-126 if rounding.working.itemsize == 4 else 2.0**-1022, distance.dtype)
    norm = tl.sqrt(square + TINY) * (1 + summing) + error
    if rounding.metric == "inner":
        greatest_square = margins[3]
        longest = tl.sqrt(greatest_square + TINY) * (1 + summing) + worst_error
        value = distance.to(tl.float32) + ((error + summing * norm) * longest + norm * worst_error)
        is_trusted = greatest_square < HUGE
    else:
        if rounding.metric == "cosine":
            reach = tl.sqrt(2 * (distance + summing)) + summing
        elif rounding.metric == "sqeuclidean":
            reach = tl.sqrt(distance + SMALLEST)
        else:
            reach = distance + SMALLEST
        if rounding.frame is not None:
            reach = reach * margins[3] * 0.5
        reach = reach.to(tl.float32) * (1 + summing)
        subnormal = tl.sqrt(depth.to(tl.float32)) * UNIT if rounding.narrow.digits > 8 else TINY**0.5
        reach += error + tl.minimum(
            worst_error, 1.01 / (1 << rounding.narrow.digits) * (norm + reach) + subnormal
        )
        value = (reach * reach * (1 + summing) - square * (1 - summing)) / 2
        is_trusted = reach * reach < HUGE / 16
    value += tl.abs(value) * ((2 * POOLING + 8) * UNIT) + TINY  # the place took the low bits
    return tl.where(is_trusted & (square < HUGE / 16), value, float("nan"))
