"""Points as small integers: each row is centred, scaled and rounded, and its rounding error is measured.

docs/internals/distances.md proves that a row lies within its `ERROR` of `SCALE` times its integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import choose, loop, when
from anymul.backends.cpu.codegen.conversions import convert
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Pointer, Variable
from anymul.backends.cpu.codegen.tasks import Signature, define_task
from anymul.backends.cpu.kernels.base import ROWS
from anymul.backends.cpu.kernels.refinement.elements import halved
from anymul.core.dtypes import DType, float32, int32
from anymul.core.semirings import COSINE, INNER, Semiring

WIDTH = 32  # elements in a step. The centre and the rows of integers are padded to whole steps
PADDING = 64  # the statistics are padded to a multiple of this, with rows that are nobody's neighbours
# The rows of the statistics. BASE is a little below the squared norm, or for `inner` the negated norm.
SCALE, BASE, ERROR = STATISTICS = range(3)
NARROW_CHAIN = 128  # elements of K that are summed in a pair of 16-bit sums
LEAST_SCALE = 2.0**-50

_LEAST_ERROR = 2.0**-40  # exceeds all that underflow can lose
_LARGEST_SQUARE, _COSINE_REACH = 2.0**70, 2.0**60  # of a norm; rows beyond these get no bound
# Two rows within such a norm have a product that fits, by Cauchy and Schwarz, even after they are rounded.
_NORM_FOR_INT16, _NORM_FOR_INT32 = 176.5, 46000
_ROWS_AHEAD = 4


class Rounding(NamedTuple):
    """What the code is specialised to. The signature's dtype is that of the distances."""

    metric: Semiring
    narrow_sums: bool  # the product has 16-bit sums


def slack(d: Value, dtype: DType = float32) -> Value:
    """Return a bound on the relative error of a sum of `d` squares in `dtype`, and of a few more steps."""
    return (d.cast(float32) * 0.5 + 64) * 2.0**-dtype.digits


def _reciprocal(x: Value) -> Value:
    return x.match(1) / x


def _read(row: Matrix, start: Value, d: Value, dtype: DType) -> Value:
    piece = row.at(0, start)
    whole = start + WIDTH <= d
    return convert(choose(whole, lambda: piece.read(WIDTH), lambda: piece.read(WIDTH, d - start)), dtype)


class _Sizes(NamedTuple):
    square: Value  # of the norm
    largest: Value  # magnitude
    chain_square: Value  # the largest share of `square` that one of the product's sums has


def _measure(read: Callable[[Value], Value], d: Value, dtype: DType, narrow_sums: bool = False) -> _Sizes:
    chain: Index = NARROW_CHAIN if narrow_sums else d
    total, worst = (Variable(ir.constant(0, dtype, 4)) for _ in range(2))
    largest = Variable(ir.constant(0, dtype, WIDTH // 2))
    with loop(d, chain) as first:
        squares = Variable(ir.constant(0, dtype, WIDTH))
        with loop(ir.minimum(first + chain, d), WIDTH, start=first) as start:
            values = read(start)
            squares.value = ir.multiply_add(values, values, squares.value)
            largest.value = ir.maximum(
                halved(ir.intrinsic("fabs", values), ir.maximum, WIDTH // 2), largest.value
            )
        quarters = halved(squares.value, lanes=4)
        total.value += quarters
        # Of each four elements, the first two go to one 16-bit sum and the last two to the other.
        worst.value = ir.maximum(quarters + quarters.shuffle((1, 0, 3, 2)), worst.value)
    square = halved(total.value)
    chain_square = halved(worst.value, ir.maximum) if narrow_sums else square
    return _Sizes(square, halved(largest.value, ir.maximum), chain_square)


def _can_be_normalised(sizes: _Sizes) -> Value:
    return (sizes.square > 1 / _COSINE_REACH) & (sizes.square < _COSINE_REACH)


def generate_centre(module: Module, name: str, signature: Signature, metric: Semiring) -> None:
    """Generate the task that stores in C the mean of A's finite rows, which for the cosine are normalised."""
    with define_task(module, name, signature) as task:
        d, dtype, count = task.constants[0], task.dtype, Variable(ir.constant(0, task.dtype))

        def update(new: Callable[[Value, Value], Value]) -> None:
            with loop(d, WIDTH) as start:
                (task.c.start + start).store(new(start, (task.c.start + start).load(WIDTH)))

        update(lambda start, old: old.match(0))
        with loop(task.extent(ROWS)) as index:
            row = task.a.at(index)
            sizes = _measure(lambda start: _read(row, start, d, dtype), d, dtype)
            weight = (
                _reciprocal(ir.intrinsic("sqrt", sizes.square)) if metric is COSINE else sizes.square.match(1)
            )
            with when(_can_be_normalised(sizes) if metric is COSINE else sizes.square < math.inf):
                update(lambda start, old: old + _read(row, start, d, dtype) * weight.broadcast(WIDTH))
                count.value += 1
        update(lambda start, old: old / ir.maximum(count.value, 1).broadcast(WIDTH))


def generate(module: Module, name: str, signature: Signature, rounding: Rounding) -> None:
    """Generate the task that rounds A's rows less the centre B into C, with their statistics in the extra.

    Its constants are d, and the largest magnitude of an integer.
    """
    with define_task(module, name, signature) as task:
        rows, statistics = task.extent(ROWS), task.extras[0]
        quantizer = _Quantizer(
            rounding, task.dtype, task.b.start, task.workspace.view(float32), task.constants
        )
        with loop(rows) as row:
            for index, value in zip(
                STATISTICS, quantizer.round(task.a.at(row), task.c.at(row).start), strict=True
            ):
                statistics.at(index, row).start.store(value)
        with loop((rows + (PADDING - 1)) & -PADDING, start=rows) as row:
            for index in STATISTICS:
                statistics.at(index, row).start.store(ir.constant(math.inf if index == BASE else 0, float32))


class _Quantizer:
    def __init__(
        self, rounding: Rounding, dtype: DType, centre: Pointer, buffer: Pointer, constants: Pointer
    ) -> None:
        (self.metric, self.narrow_sums), self.dtype = rounding, dtype
        self.centre, self.buffer = centre, buffer
        self.d, self.largest = constants[0], constants[1].cast(float32)
        self.slack = slack(self.d)

    def round(self, row: Matrix, target: Pointer) -> tuple[Value, Value, Value]:
        """Store a row's integers, and return its statistics.

        A row without a bound has the scale 0. Its base is infinity if all its distances are NaN, and else
        minus infinity.
        """
        is_nan, is_bounded, error = (
            ir.constant(0, ir.MASK),
            ir.constant(1, ir.MASK),
            self.slack.match(_LEAST_ERROR),
        )
        weight = None
        is_inexact = row.dtype.is_exact and not self.dtype.holds(row.dtype)
        if self.metric is COSINE or is_inexact:
            raw = _measure(lambda start: _read(row, start, self.d, self.dtype), self.d, self.dtype)
            norm = ir.intrinsic("sqrt", raw.square)
            if self.metric is COSINE:
                weight, is_bounded, error = _reciprocal(norm), _can_be_normalised(raw), error + self.slack
                is_nan = norm.differs(norm) | raw.largest.equals(0)
            else:
                error += (norm * 2.0 ** (2 - self.dtype.digits)).cast(float32)

        sizes = _measure(lambda start: self._centred(row, start, weight), self.d, float32, self.narrow_sums)
        if self.metric is not COSINE:
            is_nan = sizes.square.differs(sizes.square)
        is_bounded &= sizes.square < _LARGEST_SQUARE
        longest = _NORM_FOR_INT16 if self.narrow_sums else _NORM_FOR_INT32
        scale = ir.maximum(
            ir.maximum(
                sizes.largest / self.largest, ir.intrinsic("sqrt", sizes.chain_square) * (1 / longest)
            ),
            LEAST_SCALE,
        )
        square, residual = self._store(target, _reciprocal(scale), ir.select(is_bounded, self.d, 0))
        error += scale * ir.intrinsic("sqrt", residual) + self.slack * ir.intrinsic("sqrt", sizes.square)
        error *= 1 + self.slack
        square *= scale * scale
        if self.metric is INNER:
            base = -(ir.intrinsic("sqrt", square) * (1 + self.slack) + error)
        else:
            base = square * (1 - self.slack) - error * error
        unbounded = ir.select(is_nan, base.match(math.inf), -math.inf)
        return (
            ir.select(is_bounded, scale, 0),
            ir.select(is_bounded, base, unbounded),
            ir.select(is_bounded, error, 0),
        )

    def _centred(self, row: Matrix, start: Value, weight: Value | None) -> Value:
        """Return a step of the row less the centre, which the buffer keeps."""
        if row.row_major:
            row.at(_ROWS_AHEAD, start).prefetch(WIDTH)
        values = _read(row, start, self.d, self.dtype)
        if weight is not None:
            values *= weight.broadcast(WIDTH)
        if self.metric is not INNER:
            values -= (self.centre + start).load(WIDTH)
        (self.buffer + start).store(values := values.cast(float32))
        return values

    def _store(self, target: Pointer, factor: Value, length: Value) -> tuple[Value, Value]:
        """Round the buffer times `factor`. Return the squared norms of the integers and of their errors."""
        squares, residuals = (Variable(ir.constant(0, float32, WIDTH)) for _ in range(2))
        with loop(length, WIDTH) as start:
            scaled = (self.buffer + start).load(WIDTH) * factor.broadcast(WIDTH)
            whole, limits = ir.round_to_even(scaled), target.dtype.limits
            # The clamp changes nothing, but lets LLVM narrow by its saturating instructions.
            integers = ir.minimum(ir.maximum(whole.cast(int32), limits.min), limits.max)
            (target + start).store(integers.cast(target.dtype))
            squares.value = ir.multiply_add(whole, whole, squares.value)
            residuals.value = ir.multiply_add(scaled - whole, scaled - whole, residuals.value)
        return halved(squares.value), halved(residuals.value)
