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
from anymul.backends.cpu.codegen.memory import Variable
from anymul.backends.refinement import Fold, Formula
from anymul.core.dtypes import int32, int64
from anymul.core.epilogue.program import Program

_UNROLLED = 4  # vectors in a step of the main loop, which hide each other's latency
_CHAIN = 32  # such steps that are summed before they join the total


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


def halved(vector: Value, join: Callable[[Value, Value], Value] = operator.add, lanes: int = 1) -> Value:
    """Join a vector's halves until `lanes` are left."""
    while (half := vector.lanes // 2) >= lanes:
        vector = join(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


def _fold(
    formula: Formula, fold: Fold, a: Matrix, b: Matrix, k: Value, known: Sequence[Value], unrolled: int
) -> Value:
    dtype, add = formula.result.dtype, partial(semirings.add, fold.add)
    lanes = ir.target.get().vector_bytes // max(dtype.itemsize, formula.element.itemsize)
    identity = 0 if fold.add == "add" else -math.inf
    group = int32.itemsize if formula.multiply == "differing_bits" else 1  # elements of K in a lane
    step, wide_step = lanes * group, lanes * group * unrolled

    def terms(start: Value, length: int, count: Value | None = None) -> Value:
        left, right = (row.at(0, start).read(length, count) for row in (a, b))
        left, right = (x.view(int32) if group > 1 else convert(x, formula.element) for x in (left, right))
        product = semirings.multiply(formula.multiply, left, right, formula.element)
        return run(fold.term, product.cast(dtype), [left.cast(dtype), right.cast(dtype), *known])

    total, wide, whole = Variable(ir.constant(identity, dtype, lanes)), k & -wide_step, k & -step
    with loop(wide, _CHAIN * wide_step) as first:
        chain = Variable(ir.constant(identity, dtype, lanes * unrolled))
        with loop(ir.minimum(first + _CHAIN * wide_step, wide), wide_step, start=first) as start:
            chain.value = add(chain.value, terms(start, wide_step))
        total.value = add(total.value, halved(chain.value, add, lanes))
    if unrolled > 1:
        with loop(whole, step, start=wide) as start:
            total.value = add(total.value, terms(start, step))
    with when(whole < k):
        places = ir.constant(range(0, step, group), int32, lanes)
        inside = places < (k - whole).cast(int32).broadcast(lanes)
        total.value = add(total.value, ir.select(inside, terms(whole, step, k - whole), identity))
    return halved(total.value, add)


def evaluate(formula: Formula, a: Matrix, b: Matrix, k: Value, unrolled: int = _UNROLLED) -> Value:
    """Return the formula's value for the first rows of two matrices."""
    known = [depth := k.cast(formula.result.dtype)]
    for fold in formula.folds:
        known.append(_fold(formula, fold, a, b, k, known, unrolled))
    value = run(formula.result, depth, [depth, depth, *known])
    if (fallback := formula.fallback) is None:
        return value
    return choose(value.differs(value), lambda: evaluate(fallback, a, b, k, unrolled=1), lambda: value)


def bits_of(mask: Value) -> Value:
    """Return a mask of up to 64 lanes as an integer."""
    emit = ir.builder.get()
    bits = emit.bitcast(mask.ref, ir.llvm.IntType(mask.lanes))
    return Value(emit.zext(bits, ir.llvm_type(int64)), int64)


@contextmanager
def each_bit(word: Value) -> Iterator[Value]:
    """Loop over the places of the bits that are set, from the lowest."""
    bits = Variable(word)
    with while_(lambda: bits.value.differs(0)):
        place = word.like(ir.call("llvm.cttz.i64", word.ref.type, bits.value, ir.constant(1, ir.MASK)))
        bits.value &= bits.value - 1
        yield place
