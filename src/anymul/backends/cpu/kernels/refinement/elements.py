"""Single elements of a product by their exact formula, with vectors along K."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from anymul.backends.cpu.codegen import ir, semirings
from anymul.backends.cpu.codegen.control import choose, loop, when, while_
from anymul.backends.cpu.codegen.conversions import convert
from anymul.backends.cpu.codegen.functions import OPERATIONS
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Variable, stack
from anymul.backends.refinement import Fold, Formula
from anymul.core.dtypes import int32, int64
from anymul.core.epilogue.program import Program

_UNROLLED = 4  # vectors in a step of the main loop, which hide each other's latency
_CHAIN = 32  # such steps that are summed before they join the total
_BYTES_AHEAD = 8192

Join = Callable[[Value, Value], Value]


def cycles(k: Any) -> Any:
    """Return roughly what one element takes."""
    return 0.2 * k + 40


def run(program: Program, term: Value, arrays: Sequence[Value]) -> Value:
    """Return the value of one of a formula's programs."""
    leaves: dict[str, Callable[..., Value]] = {
        "sum": lambda part: term,
        "array": lambda index, part: arrays[index].broadcast(term.lanes),
        "constant": term.match,
    }
    return program.evaluate(OPERATIONS | leaves)[0]


def halved(vector: Value, join: Join = operator.add, lanes: int = 1, parts: int = 1) -> Value:
    """Join a vector's halves until `lanes` are left. With several `parts`, do so in each of them."""
    while (half := vector.lanes // parts // 2) >= lanes:
        firsts = [lane for lane in range(vector.lanes) if lane % (2 * half) < half]
        vector = join(vector.shuffle(firsts), vector.shuffle(lane + half for lane in firsts))
    return vector


def lanes_of(formula: Formula) -> int:
    return ir.target.get().vector_bytes // max(formula.result.dtype.itemsize, formula.element.itemsize)


def _fold(
    formula: Formula,
    fold: Fold,
    pairs: tuple[Matrix, Sequence[Matrix]],
    k: Value,
    known: Sequence[Value],
    unrolled: int,
    fetched: Sequence[Matrix] = (),
) -> Value:
    """Return a vector of partial folds for each of A's pairs, end to end, and prefetch some other rows."""
    dtype, add, lanes = formula.result.dtype, partial(semirings.add, fold.add), lanes_of(formula)
    (a, others), identity = pairs, 0 if fold.add == "add" else -math.inf
    group = int32.itemsize if formula.multiply == "differing_bits" else 1  # elements of K in a lane
    step, wide_step, parts = lanes * group, lanes * group * unrolled, len(others)

    def terms(start: Value, length: int, count: Value | None = None) -> Value:
        for row in fetched:
            row.at(0, start).prefetch(length)
        read = [row.at(0, start).read(length, count) for row in (a, *others)]
        read = [x.view(int32) if group > 1 else convert(x, formula.element) for x in read]
        left, right = ir.concatenate(read[:1] * parts), ir.concatenate(read[1:])
        product = semirings.multiply(formula.multiply, left, right, formula.element)
        return run(fold.term, product.cast(dtype), [left.cast(dtype), right.cast(dtype), *known])

    total, wide, whole = Variable(ir.constant(identity, dtype, parts * lanes)), k & -wide_step, k & -step
    with loop(wide, _CHAIN * wide_step) as first:
        chain = Variable(ir.constant(identity, dtype, parts * lanes * unrolled))
        with loop(ir.minimum(first + _CHAIN * wide_step, wide), wide_step, start=first) as start:
            chain.value = add(chain.value, terms(start, wide_step))
        total.value = add(total.value, halved(chain.value, add, lanes, parts))
    if unrolled > 1:
        with loop(whole, step, start=wide) as start:
            total.value = add(total.value, terms(start, step))
    with when(whole < k):
        places = ir.constant([*range(0, step, group)] * parts, int32, parts * lanes)
        inside = places < (k - whole).cast(int32).broadcast(parts * lanes)
        total.value = add(total.value, ir.select(inside, terms(whole, step, k - whole), identity))
    return total.value


def evaluate(formula: Formula, a: Matrix, b: Matrix, k: Value, unrolled: int = _UNROLLED) -> Value:
    """Return the formula's value for the first rows of two matrices."""
    known = [depth := k.cast(formula.result.dtype)]
    for fold in formula.folds:
        partials = _fold(formula, fold, (a, [b]), k, known, unrolled)
        known.append(halved(partials, partial(semirings.add, fold.add)))
    value = run(formula.result, depth, [depth, depth, *known])
    if (fallback := formula.fallback) is None:
        return value
    return choose(value.differs(value), lambda: evaluate(fallback, a, b, k, unrolled=1), lambda: value)


def evaluate_rows(formula: Formula, a: Matrix, b: Matrix, k: Value, count: Value) -> Value:
    """Return a vector with `evaluate`'s bits for the first `count` rows of B, or NaN for its fallback.

    No fold may need an earlier one. B's later rows are prefetched.
    """
    dtype, lanes = formula.result.dtype, lanes_of(formula)
    known, parts = [depth := k.cast(dtype)], min(lanes, ir.target.get().registers // (2 * _UNROLLED))
    ahead = ir.maximum(ir.lift(_BYTES_AHEAD) // (k * b.dtype.itemsize), parts)
    for index, fold in enumerate(formula.folds):
        add, partials = partial(semirings.add, fold.add), stack(dtype, lanes * lanes // parts)
        with loop(lanes, parts) as first:
            others = [b.at(ir.minimum(first + i, count - 1)) for i in range(parts)]
            fetched = [row.at(ahead) for row in others[index :: len(formula.folds)] if row.row_major]
            folded = _fold(formula, fold, (a, others), k, [depth], _UNROLLED, fetched)
            (partials + first * (lanes // parts)).store(halved(folded, add, lanes // parts, parts))
        known.append(halved(partials.load(lanes * lanes // parts), add, parts=lanes))
    return run(formula.result, depth.broadcast(lanes), [depth, depth, *known])


def bits_of(mask: Value) -> Value:
    """Return a mask of up to 64 lanes as an integer."""
    emit = ir.builder.get()
    bits = emit.bitcast(mask.ref, ir.llvm.IntType(mask.lanes))
    return Value(emit.zext(bits, ir.llvm_type(int64)), int64)


def lowest_bit(word: Value) -> Value:
    """Return the place of the lowest bit that is set. There must be one."""
    return word.like(ir.call("llvm.cttz.i64", word.ref.type, word, ir.constant(1, ir.MASK)))


@contextmanager
def each_bit(word: Value) -> Iterator[Value]:
    """Loop over the places of the bits that are set, from the lowest."""
    bits = Variable(word)
    with while_(lambda: bits.value.differs(0)):
        place = lowest_bit(bits.value)
        bits.value &= bits.value - 1
        yield place
