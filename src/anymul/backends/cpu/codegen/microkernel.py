"""The microkernel: the one inner loop, whose accumulators stay in registers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from anymul.backends.base import power_of_two
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.memory import Variable
from anymul.backends.cpu.codegen.primitives import Primitive


class MicroTile:
    """The accumulators of an MR x NR tile: `rows` by `vectors` vectors, each of `lanes` elements.

    A complex product is a real one with twice the rows: A's real and imaginary parts each multiply B's
    interleaved vectors, and the two accumulators are combined at the end.
    """

    def __init__(
        self, primitive: Primitive, rows: int, vectors: int, lanes: int, start: Sequence[Value] = ()
    ) -> None:
        self._primitive, self._rows, self._parts = primitive, rows, primitive.parts
        start = (
            start
            or [
                ir.constant(
                    primitive.identity, primitive.accumulator.real, lanes * ir.parts_of(primitive.accumulator)
                )
            ]
            * vectors
        )
        self._sums = [[Variable(value) for value in start] for _ in range(rows * self._parts)]

    def step(
        self, left: Callable[[int, int], Value], right: Sequence[Value], rows: int = 0, first: int = 0
    ) -> None:
        """Add the products of `left(row, part)` with each vector of `right`.

        At an edge of C, `right` may have fewer vectors than the tile, and `rows` may name fewer rows.
        The vectors are the tile's from `first` on.
        """
        right = [vector.view(vector.dtype.real) for vector in right]
        for index, sums in enumerate(self._sums[: rows * self._parts or None]):
            row, part = divmod(index, self._parts)
            a = left(row, part * self._primitive.accumulator.is_complex).broadcast(right[0].lanes)
            for total, b in zip(sums[first:], right, strict=False):
                total.value = self._primitive.multiply_add(total.value, a, b, part)
            if len(self._sums) * len(right) > ir.target.get().registers // 4:
                # Left to itself, LLVM loads for every row first, and then spills sums to make room.
                ir.scheduling_barrier([total.value for total in sums[first : first + len(right)]])

    def add(self, other: MicroTile) -> None:
        """Add the accumulators of another tile to this one's."""
        for mine, theirs in zip(self._sums, other._sums, strict=True):
            for total, addend in zip(mine, theirs, strict=True):
                total.value += addend.value

    def resume(self, sums: Sequence[Sequence[Value]]) -> None:
        """Carry on from what `sums` gave earlier. Each element must have one accumulator."""
        for row, values in zip(self._sums, sums, strict=True):
            for total, value in zip(row, values, strict=True):
                total.value = value

    def sums(self) -> list[list[Value]]:
        """Return the tile's sums, row by row."""
        rows = [[total.value for total in sums] for sums in self._sums]
        if self._parts == 1:
            return [list(map(self._primitive.finish, row)) for row in rows]
        return [list(map(self._primitive.combine, *pair)) for pair in zip(rows[::2], rows[1::2], strict=True)]


def repeated_part(vectors: Sequence[Value], row: int, part: int) -> Value:
    """Return one part of each element of a row's vector, in all that element's places."""
    reals, parts = vectors[row].view(vectors[row].dtype.real), ir.parts_of(vectors[row].dtype)
    return reals.shuffle(lane - lane % parts + part for lane in range(reals.lanes))


def horizontal_sums(vectors: Sequence[Value], add: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Return a vector whose leading lanes are the sums of each vector's lanes.

    All are summed in one order, which keeps a symmetric product symmetric.
    """
    count = power_of_two(len(vectors))
    sums = ir.concatenate([*vectors, *[vectors[0].match(0)] * (count - len(vectors))])
    while sums.lanes > count:
        sums = add(*(sums.shuffle(range(first, sums.lanes, 2)) for first in range(2)))
    return sums
