"""A screen's sums for MR rows and a block of columns, and the least value of each of their pools.

A *group* is 64 columns, and so a word of bits. Each lane of its vectors is a *pool*.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import loop, when, while_
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import Pointer, Variable
from anymul.backends.cpu.kernels.refinement.elements import Join, bits_of, halved
from anymul.backends.cpu.kernels.refinement.quantization import BASE, ERROR, SCALE
from anymul.backends.cpu.kernels.refinement.screens import Bounds, Cutoff
from anymul.backends.refinement import index_type
from anymul.core.dtypes import DType, int32, int64, uint16

GROUP = GROUPS = 64  # columns of a group, and the most groups, so that a word has a bit for each
WIDEST = GROUP * GROUPS  # NC

_PITCH = WIDEST + GROUP + 16  # room to pad, and rows in different cache sets
_POOLED_ROWS = 3  # which share their loads of the columns' statistics
_UNROLLED, _HALVINGS = 4, 12

Allocate = Callable[[DType, int], Pointer]


class Strip:
    """`sums` is the product's C. Its values have this `dtype`, and `statistics` are y's, if it has any."""

    def __init__(
        self, allocate: Allocate, rows: int, sums: DType, dtype: DType, statistics: Sequence[Matrix]
    ) -> None:
        self.dtype, self._statistics = dtype, statistics
        self.lanes = ir.target.get().vector_bytes // dtype.itemsize
        pools = _PITCH // GROUP * self.lanes
        self._pools, self._largest_errors = (
            Matrix(allocate(dtype, rows * pools), pools),
            allocate(dtype, pools),
        )
        self._marks = Matrix(allocate(uint16, rows * GROUPS), GROUPS)
        self.sums = Matrix(allocate(sums, rows * _PITCH), _PITCH)

    def move_to(self, left: Value, width: Value) -> None:
        """Begin a block of columns."""
        self.left, self.width, self.groups = left, width, (width + (GROUP - 1)) >> 6
        if self._statistics:
            with loop(self.groups) as group:
                (errors,) = self._of_columns(group * GROUP, GROUP, ERROR)
                (self._largest_errors + group * self.lanes).store(halved(errors, ir.maximum, self.lanes))

    def _of_columns(self, column: Value, lanes: int, *indices: int) -> list[Value]:
        return [x.at(index, self.left + column).read(lanes) for x in self._statistics for index in indices]

    def _least(self, i: Index, group: Value) -> Pointer:
        return self._pools.at(i, group * self.lanes).start

    def pool_group(
        self, rows: Sequence[tuple[Index, Bounds]], group: Value, sums: Callable[[Index, int], Value]
    ) -> None:
        """Keep the least value of each pool, from a row's `sums` at an offset in the group.

        A NaN is a distance of NaN, and is passed over.
        """
        least = [ir.constant(math.inf, self.dtype, self.lanes)] * len(rows)
        for offset in range(0, GROUP, self.lanes):
            of_columns = self._of_columns(group * GROUP + offset, self.lanes, SCALE, BASE)
            least = [
                ir.minimum(bounds.values(sums(i, offset), of_columns), so_far)
                for (i, bounds), so_far in zip(rows, least, strict=True)
            ]
        for (i, _), values in zip(rows, least, strict=True):
            self._least(i, group).store(values)

    def pool(self, bounds: Callable[[Value], Bounds], height: Value, first_group: Value) -> None:
        """Pool the stored sums from a group on."""
        if not self._statistics:
            with when((self.width & (GROUP - 1)).differs(0)), loop(height) as i:
                farthest = int32.limits.max if self.sums.dtype.is_exact else math.inf
                self.sums.at(i, self.width).start.store(ir.constant(farthest, self.sums.dtype, GROUP))
        with when(first_group < self.groups), loop(height, _POOLED_ROWS) as first:
            rows = [ir.minimum(first + i, height - 1) for i in range(_POOLED_ROWS)]
            at_hand = [(i, bounds(i)) for i in rows]
            with loop(self.groups, start=first_group) as group:
                self.pool_group(
                    at_hand, group, lambda i, offset: self.sums.at(i, group * GROUP + offset).read(self.lanes)
                )

    def values(self, bounds: Bounds, i: Value, column: Value, lanes: int) -> tuple[Value, Value | None]:
        """Return a row's values in some columns, and their errors."""
        sums, of_columns = self.sums.at(i, column).read(lanes), self._of_columns(column, lanes, SCALE, BASE)
        return bounds.values(sums, of_columns), next(iter(self._of_columns(column, lanes, ERROR)), None)

    def mark(self, i: Value, cutoff: Cutoff) -> None:
        """Mark the pools of a row that are spared."""
        with loop(self.groups, _UNROLLED) as first:
            for group in (first + index for index in range(_UNROLLED)):
                errors = self._largest_errors + group * self.lanes
                least = self._least(i, group).load(self.lanes)
                spared = cutoff.spares(least, errors.load(self.lanes) if self._statistics else None)
                self._marks.at(i, group).start.store(bits_of(spared).cast(uint16))

    def marked_groups(self, i: Value) -> Value:
        """Return a bit for each group that has a marked pool."""
        return bits_of(self._marks.at(i).read(GROUPS).differs(0)) & ~(ir.lift(-2) << (self.groups - 1))

    def marked_pools(self, i: Value, group: Value) -> Value:
        return ir.intrinsic("ctpop", self._marks.at(i, group).read(1).cast(int64))

    def likeliest_limit(self, i: Value, k: Value) -> Value:
        """Return a value that k pools reach, and not many more, by bisection."""

        def extreme(join: Join, none: float) -> Value:
            """Return the least or greatest of the pools' values, leaving out those that are `-none`."""
            found = Variable(ir.constant(none, self.dtype, self.lanes))
            with loop(self.groups) as group:
                least = self._least(i, group).load(self.lanes)
                found.value = join(ir.select(least.differs(-none), least, none), found.value)
            return halved(found.value, join)

        low = Variable(extreme(ir.minimum, math.inf))
        high, left = Variable(low.value), Variable(_HALVINGS)
        with when(k > 1):
            high.value = extreme(ir.maximum, -math.inf)
            with while_(lambda: left.value > 0):
                middle, integers = (low.value + high.value) * 0.5, index_type(self.dtype)
                counts = Variable(ir.constant(0, integers, self.lanes))
                with loop(self.groups) as group:
                    is_below = self._least(i, group).load(self.lanes) <= middle.broadcast(self.lanes)
                    counts.value += is_below.cast(integers)
                excess = halved(counts.value).cast(int64) - k
                low.value = ir.select(excess < 0, middle, low.value)
                high.value = ir.select(excess < 0, high.value, middle)
                left.value = ir.select((excess >= 0) & (excess <= k >> 2), 0, left.value - 1)
        return high.value
