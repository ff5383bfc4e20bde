"""Points as small integers: each row is centred, scaled and rounded, and its rounding error is measured.

docs/internals/distances.md proves that a row lies within its `ERROR` of `SCALE` times its integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import choose, loop, while_
from anymul.backends.cpu.codegen.conversions import convert
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Variable, stack
from anymul.backends.cpu.codegen.tasks import ROWS, Signature, Task, define_task
from anymul.backends.cpu.kernels.refinement.elements import each_bit, halved
from anymul.core.dtypes import DType, float32, int32, int64
from anymul.core.semirings import COSINE, INNER, Semiring

WIDTH = 32  # elements in a step. The centre and the rows of integers are padded to whole steps
PADDING = 64  # the statistics are padded to a multiple of this, with rows that are nobody's neighbours
# The rows of the statistics. BASE is a little below the squared norm, or for `inner` the negated norm.
SCALE, BASE, ERROR = STATISTICS = range(3)
NARROW_CHAIN = 128  # elements of K that are summed in a pair of 16-bit sums
LEAST_SCALE = 2.0**-50
SAMPLE = 64  # the most rows whose mean is the centre, so that a word has a bit for each

_LEAST_ERROR = 2.0**-40  # exceeds all that underflow can lose
_LARGEST_SQUARE, _COSINE_REACH = 2.0**70, 2.0**60  # of a norm; rows beyond these get no bound
# Two rows within such a norm have a product that fits, by Cauchy and Schwarz, even after they are rounded.
_NORM_FOR_INT16, _NORM_FOR_INT32 = 176.5, 46000
_OUTLYING = 8  # times the mean squared distance from the centre
_BATCH, _BATCH_ELEMENTS = 8, 1024  # the most rows, and the elements that are enough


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
    """Generate the task that stores in C the mean of A's rows, which for the cosine are normalised.

    It leaves out rows that are not finite, and outliers: one would take the centre far from all the others.
    """
    with define_task(module, name, signature) as task:
        d, dtype, centre = task.constants[0], task.dtype, task.c.start
        kept, weights, squares = Variable(0), stack(dtype, SAMPLE), stack(dtype, SAMPLE)

        def weighted(index: Value, start: Value) -> Value:
            return _read(task.a.at(index), start, d, dtype) * weights[index].broadcast(WIDTH)

        with loop(task.extent(ROWS)) as index:
            sizes = _measure(lambda start: _read(task.a.at(index), start, d, dtype), d, dtype)
            norm = ir.intrinsic("sqrt", sizes.square)
            weights[index] = _reciprocal(norm) if metric is COSINE else norm.match(1)
            is_usable = _can_be_normalised(sizes) if metric is COSINE else norm < math.inf
            kept.value |= is_usable.cast(int64) << index
        before = Variable(~kept.value)
        with while_(lambda: kept.value.differs(before.value)):
            before.value, total = kept.value, Variable(ir.constant(0, dtype))
            count = ir.maximum(ir.intrinsic("ctpop", kept.value), 1).cast(dtype)
            with loop(d, WIDTH) as start:
                sums = Variable(ir.constant(0, dtype, WIDTH))
                with each_bit(kept.value) as index:
                    sums.value += weighted(index, start)
                (centre + start).store(sums.value / count.broadcast(WIDTH))
            with each_bit(kept.value) as index:
                gaps = _measure(lambda start: weighted(index, start) - (centre + start).load(WIDTH), d, dtype)
                squares[index], total.value = gaps.square, total.value + gaps.square
            with each_bit(kept.value) as index:
                kept.value ^= (squares[index] > total.value / count * _OUTLYING).cast(int64) << index


def generate(module: Module, name: str, signature: Signature, rounding: Rounding) -> None:
    """Generate the task that rounds A's rows less the centre B into C, with their statistics in the extra.

    Its constants are d, and the largest magnitude of an integer.
    """
    with define_task(module, name, signature) as task:
        rows, statistics = task.extent(ROWS), task.extras[0]
        quantizer = _Quantizer(rounding, task)
        with loop(rows, quantizer.batch) as top:
            count = ir.minimum(rows - top, quantizer.batch)
            for index, values in zip(STATISTICS, quantizer.round(top, count), strict=True):
                statistics.at(index, top).write(values, count)
        with loop((rows + (PADDING - 1)) & -PADDING, start=rows) as row:
            for index in STATISTICS:
                statistics.at(index, row).start.store(ir.constant(math.inf if index == BASE else 0, float32))


class _Quantizer:
    """Works on a batch of rows, since one row's steps would each wait for the last."""

    def __init__(self, rounding: Rounding, task: Task) -> None:
        (self.metric, self.narrow_sums), self.dtype = rounding, task.dtype
        self.points, self.centre, self.integers = task.a, task.b.start, task.c
        self.d, self.largest = task.constants[0], task.constants[1].cast(float32).broadcast(_BATCH)
        self.buffer = Matrix(task.workspace.view(float32), (self.d + (WIDTH - 1)) & -WIDTH)
        self.slack = slack(self.d).broadcast(_BATCH)
        self.batch = ir.minimum(ir.lift(_BATCH_ELEMENTS - 1) // self.d + 1, _BATCH)

    def _each_row(self, function: Callable[..., Sequence[Value]], *given: Value) -> list[Value]:
        """Return the vectors of `function(i, *lanes of given)` for the batch's rows."""
        spilled = [stack(each.dtype, _BATCH) for each in given]
        for memory, each in zip(spilled, given, strict=True):
            memory.store(each)
        with loop(self.count) as i:
            values = function(i, *(memory[i] for memory in spilled))
            results = [stack(value.dtype, _BATCH) for value in values]
            for memory, value in zip(results, values, strict=True):
                memory[i] = value
        return [Matrix(memory, 0).read(_BATCH, self.count) for memory in results]

    def round(self, top: Value, count: Value) -> tuple[Value, Value, Value]:
        """Store the integers of `count` rows, and return their statistics.

        A row without a bound has the scale 0. Its base is infinity if all its distances are NaN, and else
        minus infinity.
        """
        self.top, self.count = top, count
        is_bounded, error, weights = ir.constant(1, ir.MASK, _BATCH), self.slack.match(_LEAST_ERROR), []
        is_inexact = self.points.dtype.is_exact and not self.dtype.holds(self.points.dtype)
        if self.metric is COSINE or is_inexact:
            raw = _Sizes(*self._each_row(self._measure_as_given))
            norm = ir.intrinsic("sqrt", raw.square)
            if self.metric is COSINE:
                weights, is_bounded, error = [_reciprocal(norm)], _can_be_normalised(raw), error + self.slack
                is_nan = norm.differs(norm) | raw.largest.equals(0)
            else:
                error += (norm * 2.0 ** (2 - self.dtype.digits)).cast(float32)

        sizes = _Sizes(*self._each_row(self._measure_centred, *weights))
        if self.metric is not COSINE:
            is_nan = sizes.square.differs(sizes.square)
        is_bounded &= sizes.square < _LARGEST_SQUARE
        longest = _NORM_FOR_INT16 if self.narrow_sums else _NORM_FOR_INT32
        for_the_sums = ir.intrinsic("sqrt", sizes.chain_square) * (1 / longest)
        scale = ir.maximum(ir.maximum(sizes.largest / self.largest, for_the_sums), LEAST_SCALE)
        square, residual = self._each_row(self._store, ir.select(is_bounded, _reciprocal(scale), 0))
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

    def _read(self, i: Value, start: Value) -> Value:
        return _read(self.points.at(self.top + i), start, self.d, self.dtype)

    def _measure_as_given(self, i: Value) -> _Sizes:
        return _measure(partial(self._read, i), self.d, self.dtype)

    def _measure_centred(self, i: Value, weight: Value | None = None) -> _Sizes:
        """Measure a row less the centre, which the buffer keeps."""

        def centred(start: Value) -> Value:
            self._prefetch(i, start, 0)
            values = self._read(i, start)
            if weight is not None:
                values *= weight.broadcast(WIDTH)
            if self.metric is not INNER:
                values -= (self.centre + start).load(WIDTH)
            self.buffer.at(i, start).start.store(values := values.cast(float32))
            return values

        return _measure(centred, self.d, float32, self.narrow_sums)

    def _prefetch(self, i: Value, start: Value, half: int) -> None:
        """Fetch half a step of the next batch. Both passes do, so that memory is never idle."""
        if self.points.row_major:
            self.points.at(self.top + self.batch + i, start + half * WIDTH // 2).prefetch(WIDTH // 2)

    def _store(self, i: Value, factor: Value) -> tuple[Value, Value]:
        """Round a row times `factor`, unless that is 0. Return the integers' and errors' squared norms."""
        squares, residuals = (Variable(ir.constant(0, float32, WIDTH)) for _ in range(2))
        target = self.integers.at(self.top + i).start
        with loop(ir.select(factor > 0, self.d, 0), WIDTH) as start:
            self._prefetch(i, start, 1)
            scaled = self.buffer.at(i, start).read(WIDTH) * factor.broadcast(WIDTH)
            whole, limits = ir.round_to_even(scaled), target.dtype.limits
            # The clamp changes nothing, but lets LLVM narrow by its saturating instructions.
            integers = ir.minimum(ir.maximum(whole.cast(int32), limits.min), limits.max)
            (target + start).store(integers.cast(target.dtype))
            squares.value = ir.multiply_add(whole, whole, squares.value)
            residuals.value = ir.multiply_add(scaled - whole, scaled - whole, residuals.value)
        return halved(squares.value), halved(residuals.value)
