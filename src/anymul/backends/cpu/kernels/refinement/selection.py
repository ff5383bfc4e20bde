"""The tasks of a search: the blocked loop nest, with each row of tiles reduced to its nearest columns.

    MR rows of tiles --> strip of sums --> least value of --> survivors --> exact distances --> heaps
    (the loop nest)      (MR x NC)         each pool

A *group* is 64 columns, and so a word of bits. Each lane of its vectors is a *pool*.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import function, loop, when, while_
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Pointer, Variable
from anymul.backends.cpu.codegen.tasks import Signature, Task, define_task
from anymul.backends.cpu.kernels.base import COLUMNS
from anymul.backends.cpu.kernels.blocked import loops, nests
from anymul.backends.cpu.kernels.refinement import elements
from anymul.backends.cpu.kernels.refinement.elements import bits_of, each_bit, halved
from anymul.backends.cpu.kernels.refinement.points import Points
from anymul.backends.cpu.kernels.refinement.quantization import BASE, ERROR, SCALE
from anymul.backends.cpu.kernels.refinement.screens import Cutoff, DirectBounds, QuantizedBounds, Screen
from anymul.backends.cpu.runtime.scheduler import WORKSPACE_BYTES
from anymul.backends.refinement import Formula, index_type
from anymul.core.dtypes import DType, float32, int32, int64, uint8
from anymul.core.epilogue.program import Program, Step
from anymul.core.semirings import Semiring

GROUP = 64
WIDEST = GROUP * 64  # NC, so that one word has a bit for each group
OWN_BYTES = 1 << 20  # at the end of the workspace, which the loop nest's sums must leave free
FIRST_COLUMN = Program(int64, (Step("sum", (0,)),), outputs=(0,), scalars=1)  # types the launch's scalar

_PITCH = WIDEST + GROUP + 16  # of the strip: room to pad, and rows in different cache sets
_POOLED_ROWS = 3  # which share their loads of the columns' statistics
_WORDS = 8  # that are cleared at a time
_CROWD = 4  # times k: so many spared pools are sorted out even when the heap is full
_HALVINGS = 12
_AHEAD = 2  # survivors
_FETCHED_BYTES, _BYTES_AHEAD = 512, 2048  # of each survivor's point; and of y, where every pair is computed
# False alarms that a screen may raise before the next is tried.
_PER_NEIGHBOUR = 4  # for each column that is expected to enter a heap
_FINER_CYCLES = 0.02  # for each element of K, that the next screen would take more for a pair


Bounds = DirectBounds | QuantizedBounds


class Variant(NamedTuple):
    """What the code is specialised to."""

    metric: Semiring
    formula: Formula
    threshold: Program
    screen: Screen
    nest: loops.Variant


class Constants(NamedTuple):
    """What the task is given at run time, after the loop nest's own constants."""

    k: Value
    nc: Value
    may_abandon: Value  # a finer screen follows
    most_doubts: Value  # of a row


def _begin(task: Task, formula: Formula, k: Value) -> Points:
    """Return a search task's points. The first panel clears their heaps."""
    points = Points(task, formula, k, task.scalars[0] + task.start(COLUMNS))
    with when(task.scalars[0].equals(0)), loop(points.m) as row:
        points.heap(row).clear()
        if points.statistics:
            points.doubts(row).count = 0
    return points


def generate_unscreened(module: Module, name: str, signature: Signature, formula: Formula) -> None:
    """Generate the task that computes every pair's distance, and reads y once. Its constant is k."""
    with define_task(module, name, signature) as task:
        points = _begin(task, formula, task.constants[0])
        ahead = ir.lift(_BYTES_AHEAD) // (points.d * points.y.dtype.itemsize) + 1
        with loop(points.n) as column:
            task.leave_if_stopped()
            points.prefetch(column + ahead, _BYTES_AHEAD)
            with loop(points.m) as row:
                points.offer(row, column, points.key(row, column))


def generate(module: Module, name: str, signature: Signature, variant: Variant) -> None:
    """Generate the task that screens its columns a block at a time."""
    with function(module, name, *[Pointer] * 5) as parameters:
        task, product = Task(signature, parameters), Task(signature._replace(epilogue=None), parameters)
        own = task.constants + len(loops.Constants._fields)
        given = Constants(*(own[index] for index in range(len(Constants._fields))))
        points = _begin(task, variant.formula, given.k)
        selector = _Selector(points, variant, task.workspace, given)
        with loop(points.n, given.nc) as left:
            width = ir.minimum(points.n - left, given.nc)
            selector.select(product.part(COLUMNS, width, (task.a, task.b.at(0, left), selector.strip)), left)


def _above(limit: Value) -> Value:
    """Return a limit that also spares the values equal to this one."""
    size = ir.intrinsic("fabs", limit)
    return ir.select(limit < math.inf, limit + (size * 2.0**-20 + 2.0**-100), math.nan)


class _Selector:
    def __init__(self, points: Points, variant: Variant, workspace: Pointer, given: Constants) -> None:
        self.most_doubts = given.most_doubts
        self.points, self.variant, self.is_quantized = points, variant, variant.screen.integers is not None
        self.dtype = float32 if self.is_quantized else variant.threshold.dtype
        self.lanes = ir.target.get().vector_bytes // self.dtype.itemsize
        self._free = workspace.view(uint8) + (WORKSPACE_BYTES - OWN_BYTES)
        pools = _PITCH // GROUP * self.lanes
        self.pools = Matrix(self._array(self.dtype, variant.nest.rows * pools), pools)  # their least values
        self.largest_errors = self._array(self.dtype, pools)
        self.listed = self._array(int64, WIDEST // GROUP)  # a bit for each column
        self.survivors = self._array(int64, WIDEST)
        self.keys = self._array(index_type(variant.threshold.dtype), WIDEST)
        self.strip = Matrix(self._array(variant.screen.dtype, variant.nest.rows * _PITCH), _PITCH)
        d = points.d.cast(float32)
        self.share = d * _FINER_CYCLES / elements.cycles(d)  # of the pairs, that may be false alarms
        grace = self.share * (points.m * (points.first + points.n)).cast(float32) * 0.5
        self.credit = Variable(ir.select(given.may_abandon.differs(0), grace, math.inf))

    def _array(self, dtype: DType, count: int) -> Pointer:
        start, self._free = self._free, self._free + round_up(count * dtype.itemsize, CACHE_LINE)
        return start.view(dtype)

    def select(self, product: Task, left: Value) -> None:
        """Multiply a block of columns, and select from each row of tiles as soon as it is whole."""
        points, self.left, self.width = self.points, left, product.extent(COLUMNS)
        self.groups = (self.width + (GROUP - 1)) >> 6
        if self.is_quantized:
            with loop(self.groups) as group:
                (self.largest_errors + group * self.lanes).store(
                    halved(
                        points.statistics[1].at(ERROR, left + group * GROUP).read(GROUP),
                        ir.maximum,
                        self.lanes,
                    )
                )
        entering = points.k.cast(float32) / (points.first + left + self.width).cast(float32)
        allowance = (self.share + _PER_NEIGHBOUR * entering) * self.width.cast(float32)

        @contextmanager
        def row_of_tiles(top: Value, last_block: Value) -> Iterator[None]:
            product.c = self.strip.at(-top)
            ir.free_registers()  # or LLVM spills the tile's sums for the sake of the deeper loops below
            yield
            ir.free_registers()
            with when(last_block):
                self._pool(top, height := ir.minimum(points.m - top, self.variant.nest.rows))
                with loop(height) as i:
                    self.credit.value += allowance
                    self._select_row(top, i)
            product.abandon_if(self.credit.value < 0)
            product.leave_if_stopped()

        nest = nests.nest_for(product, self.variant.nest)
        nest.row_of_tiles = row_of_tiles
        nest.generate()

    def _bounds(self, row: Value) -> Bounds:
        if self.is_quantized:
            return self.points.bounds(self.variant.metric, row)
        return DirectBounds(self.variant.threshold, self.points.d)

    def _of_columns(self, column: Value, lanes: int, *indices: int) -> list[Value]:
        """Return some statistics of the block's columns, if the screen has any."""
        of_y = self.points.statistics[1:]
        return [each.at(index, self.left + column).read(lanes) for each in of_y for index in indices]

    def _pool(self, top: Value, height: Value) -> None:
        """Find the least value of each pool in the strip. A NaN is a distance of NaN, and is passed over."""
        if not self.is_quantized:
            with when((self.width & (GROUP - 1)).differs(0)), loop(height) as i:
                farthest = int32.limits.max if self.strip.dtype.is_exact else math.inf
                self.strip.at(i, self.width).start.store(ir.constant(farthest, self.strip.dtype, GROUP))
        with loop(height, _POOLED_ROWS) as first:
            rows = [ir.minimum(first + i, height - 1) for i in range(_POOLED_ROWS)]
            rows_at_hand = [(self._bounds(top + i), self.strip.at(i), self.pools.at(i)) for i in rows]
            with loop(self.groups) as group:
                least = [ir.constant(math.inf, self.dtype, self.lanes)] * _POOLED_ROWS
                for column in (group * GROUP + offset for offset in range(0, GROUP, self.lanes)):
                    of_columns = self._of_columns(column, self.lanes, SCALE, BASE)
                    least = [
                        ir.minimum(bounds.values(sums.at(0, column).read(self.lanes), of_columns), so_far)
                        for (bounds, sums, _), so_far in zip(rows_at_hand, least, strict=True)
                    ]
                for (*_, pools), values in zip(rows_at_hand, least, strict=True):
                    pools.at(0, group * self.lanes).start.store(values)

    def _select_row(self, top: Value, i: Value) -> None:
        """Offer the heap all that the screen spares, or put it among the doubts.

        Where that is much, the k likeliest go first, and the heap that they leave rules most others out.
        """
        self.row, self.sums, self.least = top + i, self.strip.at(i).start, self.pools.at(i).start
        bounds, heap, k = self._bounds(self.row), self.points.heap(self.row), self.points.k
        slope, limit = map(Variable, bounds.cutoff(heap))

        def cutoff() -> Cutoff:
            return Cutoff(slope.value, limit.value)

        groups, count = map(Variable, self._spared_pools(cutoff()))
        with when(groups.value.differs(0)):
            with loop(self.groups, _WORDS) as group:
                (self.listed + group).store(ir.constant(0, int64, _WORDS))
            self.listed[self.groups - 1] = ir.lift(-2) << ((self.width - 1) & (GROUP - 1))  # past the end
            is_crowded = (count.value > k + (k >> 1)) & (~heap.is_full | (count.value > _CROWD * k))
            with when(is_crowded):
                slope.value, limit.value = slope.value.match(0), _above(self._likeliest_limit())
            with loop(1 + is_crowded.cast(int64)) as turn:
                with when(turn > 0):  # a column may now tie with a neighbour of a higher index
                    tighter = bounds.cutoff(heap)
                    slope.value, limit.value = tighter.slope, _above(tighter.limit)
                with when(is_crowded):
                    groups.value = self._spared_pools(cutoff())[0]
                survivors = Variable(self._list_survivors(bounds, cutoff(), groups.value))
                if isinstance(bounds, QuantizedBounds):
                    with when(self.most_doubts > 0):
                        survivors.value = self._put_doubts_aside(bounds, survivors.value)
                self._refine(survivors.value)

    def _least(self, group: Value) -> Value:
        return (self.least + group * self.lanes).load(self.lanes)

    def _spared_pools(self, cutoff: Cutoff) -> tuple[Value, Value]:
        """Return a bit for each group that has such a pool, and the number of such pools."""
        integers = index_type(self.dtype)
        groups, counts = Variable(0), Variable(ir.constant(0, integers, self.lanes))
        with loop(self.groups) as group:
            errors = (
                (self.largest_errors + group * self.lanes).load(self.lanes) if self.is_quantized else None
            )
            spared = cutoff.spares(self._least(group), errors)
            counts.value += spared.cast(integers)
            groups.value |= spared.any().cast(int64) << group
        return groups.value, halved(counts.value).cast(int64)

    def _likeliest_limit(self) -> Value:
        """Return a value that k pools reach, and not many more, by bisection."""
        k, integers = self.points.k, index_type(self.dtype)
        lows, highs = (Variable(ir.constant(x, self.dtype, self.lanes)) for x in (math.inf, -math.inf))
        with loop(self.groups) as group:
            least = self._least(group)
            lows.value = ir.minimum(ir.select(least > -math.inf, least, math.inf), lows.value)
            highs.value = ir.maximum(ir.select(least < math.inf, least, -math.inf), highs.value)
        low = Variable(halved(lows.value, ir.minimum))
        high = Variable(ir.select(k > 1, halved(highs.value, ir.maximum), low.value))
        left = Variable(ir.select(k > 1, _HALVINGS, 0))
        with while_(lambda: left.value > 0):
            middle, counts = (low.value + high.value) * 0.5, Variable(ir.constant(0, integers, self.lanes))
            with loop(self.groups) as group:
                counts.value += (self._least(group) <= middle.broadcast(self.lanes)).cast(integers)
            excess = halved(counts.value).cast(int64) - k
            low.value, high.value = (
                ir.select(excess < 0, middle, low.value),
                ir.select(excess < 0, high.value, middle),
            )
            left.value = ir.select((excess >= 0) & (excess <= k >> 2), 0, left.value - 1)
        return high.value

    def _values(self, bounds: Bounds, column: Value, lanes: int) -> tuple[Value, Value | None]:
        """Return the row's values in some of the block's columns, and their errors."""
        values = bounds.values((self.sums + column).load(lanes), self._of_columns(column, lanes, SCALE, BASE))
        return values, next(iter(self._of_columns(column, lanes, ERROR)), None)

    def _list_survivors(self, bounds: Bounds, cutoff: Cutoff, groups: Value) -> Value:
        """List those groups' columns that are spared and were not listed before, and return how many."""
        count = Variable(0)
        with each_bit(groups) as group:
            spared = bits_of(cutoff.spares(*self._values(bounds, group * GROUP, GROUP))) & ~self.listed[group]
            self.listed[group] |= spared
            with each_bit(spared) as lane:
                self.survivors[count.value] = group * GROUP + lane
                count.value += 1
        return count.value

    def _put_doubts_aside(self, bounds: QuantizedBounds, count: Value) -> Value:
        """Make doubts of the survivors that are unlikely to enter the heap. Return how many are left."""
        heap, doubts, left = self.points.heap(self.row), self.points.doubts(self.row), Variable(0)
        with when((doubts.count + count > self.most_doubts) & (doubts.count > 0)):
            doubts.keep_spared(bounds.cutoff(heap))
        estimate, held = bounds.estimate(heap), Variable(doubts.count)
        with loop(count) as index:  # both lists take each column, and one of them then grows
            column = self.survivors[index]
            value, error = self._values(bounds, column, 1)
            assert error is not None
            is_doubtful = (value >= estimate) & (held.value < self.most_doubts)
            doubts[held.value] = value, error, (self.points.first + self.left + column).cast(int32)
            self.survivors[left.value] = column
            held.value += is_doubtful.cast(int64)
            left.value += (~is_doubtful).cast(int64)
        doubts.count = held.value
        return left.value

    def _refine(self, count: Value) -> None:
        """Offer the survivors. Their distances come first, where no branch on them stops the next one."""
        points, row, refused = self.points, self.row, Variable(0)
        with loop(count) as index:
            points.prefetch(self.left + self.survivors[ir.minimum(index + _AHEAD, count - 1)], _FETCHED_BYTES)
            self.keys[index] = points.key(row, self.left + self.survivors[index])
        with loop(count) as index:
            is_kept = points.offer(row, self.left + self.survivors[index], self.keys[index])
            refused.value += (~is_kept).cast(int64)
        # No screen would help a row that has no k-th distance.
        farthest = points.heap(row).farthest
        self.credit.value -= ir.select(farthest.equals(farthest), refused.value, 0).cast(float32)
