"""The one inner loop: a tile of sums held in registers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from anymul.backends.base import power_of_two
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.memory import Variable
from anymul.backends.cpu.codegen.primitives import Primitive


class Tile:
    """`rows` by `vectors` vectors of sums, each of `lanes` cells.

    A complex product is a real one with twice the rows: the left operand's real and imaginary parts each
    multiply the right operand's interleaved vectors, and the two sums meet at the end.
    """

    def __init__(
        self, primitive: Primitive, rows: int, vectors: int, lanes: int, start: Sequence[Value] = ()
    ) -> None:
        self._primitive, self._rows, self._parts = primitive, rows, primitive.parts
        start = start or [ir.constant(0, primitive.sums.real, lanes * ir.parts_of(primitive.sums))] * vectors
        self._sums = [[Variable(value) for value in start] for _ in range(rows * self._parts)]

    def step(self, left: Callable[[int, int], Value], right: Sequence[Value]) -> None:
        """Add the products of `left(row, part)` with each vector of `right`."""
        right = [vector.view(vector.dtype.real) for vector in right]
        for index, sums in enumerate(self._sums):
            row, part = divmod(index, self._parts)
            a = left(row, part * self._primitive.sums.is_complex).broadcast(right[0].lanes)
            for total, b in zip(sums, right, strict=True):
                total.value = self._primitive.multiply_add(total.value, a, b, part)
            if len(self._sums) * len(right) > ir.target.get().registers // 4:
                # Left to itself, LLVM loads for every row first, and then spills sums to make room.
                ir.finish_before_next_load([total.value for total in sums])

    def sums(self) -> list[list[Value]]:
        rows = [[total.value for total in sums] for sums in self._sums]
        if self._parts == 1:
            return rows
        return [list(map(self._primitive.join, *pair)) for pair in zip(rows[::2], rows[1::2], strict=True)]


def sum_each(vectors: Sequence[Value], add: Callable[[Value, Value], Value] = operator.add) -> Value:
    """A leading lane for each vector. One order of summing for all keeps a symmetric product symmetric."""
    count = power_of_two(len(vectors))
    sums = ir.concatenate([*vectors, *[vectors[0].match(0)] * (count - len(vectors))])
    while sums.lanes > count:
        sums = add(*(sums.shuffle(range(first, sums.lanes, 2)) for first in range(2)))
    return sums
