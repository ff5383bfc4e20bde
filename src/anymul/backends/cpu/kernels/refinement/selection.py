"""The tasks of a search: the blocked loop nest, with each row of tiles reduced to its nearest columns.

    MR rows of tiles --> strip of sums, --> spared --> survivors --> exact distances --> heaps
    (the loop nest)      and its pools      groups

Each arrow is a loop over all MR rows, whose steps do not wait for each other and seldom branch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import first_of, function, loop, when, while_
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Pointer, Variable
from anymul.backends.cpu.codegen.tasks import COLUMNS, Signature, Task, define_task
from anymul.backends.cpu.kernels.blocked import loops, nests
from anymul.backends.cpu.kernels.refinement import elements
from anymul.backends.cpu.kernels.refinement.elements import bits_of, each_bit, lowest_bit
from anymul.backends.cpu.kernels.refinement.points import Points, prefetch
from anymul.backends.cpu.kernels.refinement.screens import (
    Bounds,
    Cutoff,
    DirectBounds,
    QuantizedBounds,
    Screen,
)
from anymul.backends.cpu.kernels.refinement.strip import GROUP, GROUPS, WIDEST, Allocate, Strip
from anymul.backends.cpu.runtime.scheduler import WORKSPACE_BYTES
from anymul.backends.refinement import Formula, index_type
from anymul.core.dtypes import DType, float32, int32, int64, uint8
from anymul.core.epilogue.program import Program, Step
from anymul.core.semirings import INNER, Semiring

OWN_BYTES = 1 << 20  # at the end of the workspace, which the loop nest's sums must leave free
FIRST_COLUMN = Program(int64, (Step("sum", (0,)),), outputs=(0,), scalars=1)  # types the launch's scalar

_WORDS = 8  # that are cleared at a time
_CROWD = 4  # times k: so many spared pools are sorted out even when the heap is full
_BATCH, _AHEAD = 256, 4  # survivors that are listed at a time, and that are prefetched
_FETCHED_BYTES = 512  # of each survivor's point
# False alarms that a screen may raise before the next is tried.
_PER_NEIGHBOUR = 4  # for each column that is expected to enter a heap
_FINER_CYCLES = 0.02  # for each element of K, that the next screen would take more for a pair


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
        with loop(points.n, elements.lanes_of(formula)) as left:
            task.leave_if_stopped()
            with loop(points.m) as row:
                points.offer_all(row, left)


@contextmanager
def define_search(
    module: Module, name: str, signature: Signature, variant: Variant
) -> Iterator[tuple[Task, Points, Constants, Allocate]]:
    """Define a task with a screen. Yield its product, points and constants, and the maker of its arrays."""
    with function(module, name, *[Pointer] * 5) as parameters:
        task, product = Task(signature, parameters), Task(signature._replace(epilogue=None), parameters)
        own = task.constants + len(loops.Constants._fields)
        given = Constants(*(own[index] for index in range(len(Constants._fields))))
        free = WORKSPACE_BYTES - OWN_BYTES

        def allocate(dtype: DType, count: int) -> Pointer:
            nonlocal free
            start, free = free, free + round_up(count * dtype.itemsize, CACHE_LINE)
            assert free <= WORKSPACE_BYTES
            return (task.workspace.view(uint8) + start).view(dtype)

        yield product, _begin(task, variant.formula, given.k), given, allocate


def generate(module: Module, name: str, signature: Signature, variant: Variant) -> None:
    """Generate the task that screens its columns a block at a time."""
    with define_search(module, name, signature, variant) as (product, points, given, allocate):
        selector = _Selector(points, variant, allocate, given)
        with loop(points.n, given.nc) as left:
            matrices = product.a, product.b.at(0, left), selector.strip.sums
            selector.select(product.part(COLUMNS, ir.minimum(points.n - left, given.nc), matrices), left)


def _above(limit: Value) -> Value:
    """Return a limit that also spares the values equal to this one."""
    size = ir.intrinsic("fabs", limit)
    return ir.select(limit < math.inf, limit + (size * 2.0**-20 + 2.0**-100), math.nan)


class _Selector:
    def __init__(self, points: Points, variant: Variant, allocate: Allocate, given: Constants) -> None:
        self.points, self.variant, self.most_doubts = points, variant, given.most_doubts
        self.is_quantized, rows = variant.screen.integers is not None, variant.nest.rows
        dtype = float32 if self.is_quantized else variant.threshold.dtype
        self.slopes, self.limits, self.estimates = (allocate(dtype, rows) for _ in range(3))
        # A *place* is `i * WIDEST + column` in the strip. A group has a word, with a bit for each column.
        self.places, self.words, self.listed = (allocate(int64, rows * GROUPS) for _ in range(3))
        self.survivors = allocate(int64, _BATCH)
        self.keys = allocate(index_type(variant.threshold.dtype), _BATCH)
        self.strip = Strip(allocate, rows, variant.screen.dtype, dtype, points.statistics[1:])
        d = points.d.cast(float32)
        self.share = d * _FINER_CYCLES / elements.cycles(d)  # of the pairs, that may be false alarms
        grace = self.share * (points.m * (points.first + points.n)).cast(float32) * 0.5
        self.credit = Variable(ir.select(given.may_abandon.differs(0), grace, math.inf))

    def select(self, product: Task, left: Value) -> None:
        """Multiply a block of columns, and select from each row of tiles as soon as it is whole."""
        points, strip, rows = self.points, self.strip, self.variant.nest.rows
        strip.move_to(left, product.extent(COLUMNS))
        entering = points.k.cast(float32) / (points.first + left + strip.width).cast(float32)
        allowance = (self.share + _PER_NEIGHBOUR * entering) * strip.width.cast(float32)
        nest, pooled = nests.nest_for(product, self.variant.nest), Variable(0)

        @contextmanager
        def row_of_tiles(row: Value, last_block: Value) -> Iterator[None]:
            self.top, product.c, pooled.value = row, strip.sums.at(-row), ir.lift(0)
            height = ir.minimum(points.m - row, rows)
            at_hand = [(i, self._bounds(ir.minimum(i, height - 1))) for i in range(rows * pools_tiles)]

            def pool_tile(column: Value, sums: loops.Sums) -> None:
                strip.pool_group(at_hand, column >> 6, lambda i, offset: sums[i, offset])  # type: ignore[index]
                pooled.value += 1

            with when(left.equals(0)), loop(height) as i:  # then every row has survivors
                prefetch(points.x.at(row + i), points.d, _FETCHED_BYTES)
            nest.on_shallow_tile = pool_tile if pools_tiles else None
            ir.free_registers()  # or LLVM spills the tile's sums for the sake of the deeper loops below
            yield
            ir.free_registers()
            with when(last_block):
                strip.pool(self._bounds, height, pooled.value)
                self.credit.value += allowance * height.cast(float32)
                self._select_rows(height)
            product.abandon_if(self.credit.value < 0)
            product.leave_if_stopped()

        pools_tiles = nest.nr == GROUP and nest.lanes == strip.lanes  # while their sums are in registers
        nest.row_of_tiles = row_of_tiles
        nest.generate()

    def _bounds(self, i: Value) -> Bounds:
        if self.is_quantized:
            return self.points.bounds(self.variant.metric, self.top + i)
        return DirectBounds(self.variant.threshold, self.points.d)

    def _cutoff(self, i: Value) -> Cutoff:
        return Cutoff(self.slopes[i], self.limits[i])

    def _select_rows(self, height: Value) -> None:
        """Offer the heaps all that the screen spares, or put it among the doubts.

        Where that is much, the row is *crowded*. Its k likeliest then go first, and the heap that they leave
        rules most others out in a second turn.
        """
        points, strip = self.points, self.strip
        rows, turn = Variable((ir.lift(1) << height) - 1), Variable(0)
        with while_(lambda: rows.value.differs(0)):
            is_first, crowded, count = turn.value.equals(0), Variable(0), Variable(0)
            with each_bit(rows.value) as i:
                is_new = is_first & ~points.heap(self.top + i).is_full & (strip.width > 2 * points.k)
                first_of([(is_new, partial(self._crowd, i, crowded))], partial(self._set_cutoff, i, is_first))
            with each_bit(rows.value) as i:
                strip.mark(i, self._cutoff(i))
            with each_bit(rows.value) as i:
                start, is_open = count.value, is_first & (crowded.value >> i & 1).equals(0)
                pools = self._list_groups(i, count)
                with when(is_open & (pools > _CROWD * points.k)):
                    self._crowd(i, crowded)
                    strip.mark(i, self._cutoff(i))
                    count.value = start
                    self._list_groups(i, count)
                self._make_room_for_doubts(i, pools)
            self._offer(self._list_words(count.value, is_first))
            rows.value, turn.value = crowded.value, turn.value + 1

    def _set_cutoff(self, i: Value, is_first: Value) -> None:
        bounds, heap = self._bounds(i), self.points.heap(self.top + i)
        self.slopes[i], limit = bounds.cutoff(heap)
        # In the first turn a column follows all in the heap and loses ties, so none beats a distance of 0.
        is_settled = heap.farthest.equals(0) & (self.variant.metric is not INNER)
        self.limits[i] = ir.select(is_first, ir.select(is_settled, -math.inf, limit), _above(limit))
        if isinstance(bounds, QuantizedBounds):
            with when(self.most_doubts > 0):
                self.estimates[i] = bounds.estimate(heap)

    def _crowd(self, i: Value, crowded: Variable) -> None:
        """Give a row a second turn, and in this one a cutoff that spares its likeliest columns."""
        crowded.value |= ir.lift(1) << i
        with loop(self.strip.groups, _WORDS) as group:
            (self.listed + (i * GROUPS + group)).store(ir.constant(0, int64, _WORDS))
        self.limits[i] = limit = _above(self.strip.likeliest_limit(i, self.points.k))
        self.slopes[i], self.estimates[i] = limit.match(0), limit.match(math.nan)

    def _list_groups(self, i: Value, count: Variable) -> Value:
        """Add a row's marked groups to the `count` places, and return the number of their marked pools."""
        pools = Variable(0)
        with each_bit(self.strip.marked_groups(i)) as group:
            self.places[count.value] = i * WIDEST + group * GROUP
            count.value += 1
            pools.value += self.strip.marked_pools(i, group)
        return pools.value

    def _make_room_for_doubts(self, i: Value, count: Value) -> None:
        if self.is_quantized:
            with when(self.most_doubts > 0):
                doubts = self.points.doubts(self.top + i)
                with when(doubts.count + count > self.most_doubts):
                    doubts.keep_spared(self._bounds(i).cutoff(self.points.heap(self.top + i)))

    def _list_words(self, count: Value, is_first: Value) -> Value:
        """Find each listed group's spared columns that no turn had. Keep and count those that have any."""
        kept = Variable(0)
        with loop(count) as index:
            i, column = _parted(place := self.places[index])
            spared = self._cutoff(i).spares(*self.strip.values(self._bounds(i), i, column, GROUP))
            past_the_end = ir.lift(-2) << ir.minimum(self.strip.width - 1 - column, GROUP - 1)
            word = bits_of(spared) & ~(past_the_end | ir.select(is_first, 0, self.listed[place >> 6]))
            self.places[kept.value], self.words[kept.value], self.listed[place >> 6] = place, word, word
            kept.value += word.differs(0).cast(int64)
        return kept.value

    def _offer(self, words: Value) -> None:
        """Take the survivors out of so many words, and refine them a batch at a time."""
        index = Variable(0)
        with while_(lambda: index.value < words):
            count = Variable(0)
            with while_(lambda: (index.value < words) & (count.value < _BATCH)):
                word = self.words[index.value]
                self.survivors[count.value] = self.places[index.value] + lowest_bit(word)
                self.words[index.value] = rest = word & (word - 1)
                index.value += rest.equals(0).cast(int64)
                count.value += 1
            if self.is_quantized:
                with when(self.most_doubts > 0):
                    count.value = self._put_doubts_aside(count.value)
            self._refine(count.value)

    def _put_doubts_aside(self, count: Value) -> Value:
        """Make doubts of the survivors that are unlikely to enter the heap. Return how many are left."""
        left = Variable(0)
        with loop(count) as index:  # both lists take each column, and one of them then grows
            i, column = _parted(place := self.survivors[index])
            value, error = self.strip.values(self._bounds(i), i, column, 1)
            assert error is not None
            held = (doubts := self.points.doubts(self.top + i)).count
            is_doubtful = (value >= self.estimates[i]) & (held < self.most_doubts)
            doubts[held] = value, error, (self.points.first + self.strip.left + column).cast(int32)
            doubts.count, self.survivors[left.value] = held + is_doubtful.cast(int64), place
            left.value += (~is_doubtful).cast(int64)
        return left.value

    def _refine(self, count: Value) -> None:
        """Offer the survivors. Their distances come first, where no branch on them stops the next one."""
        points, refused = self.points, Variable(0)

        def pair(index: Value) -> tuple[Value, Value]:
            i, column = _parted(self.survivors[index])
            return self.top + i, self.strip.left + column

        with loop(count, start=-_AHEAD) as index:
            with when(index + _AHEAD < count):
                prefetch(points.y.at(pair(index + _AHEAD)[1]), points.d, _FETCHED_BYTES)
            with when(index >= 0):
                self.keys[index] = points.key(*pair(index))
        with loop(count) as index:
            (row, column), key = pair(index), self.keys[index]
            # No finer screen would rule out a tie, or help a row that has no k-th distance.
            refused.value += (key > points.heap(row).keys[0]).cast(int64)
            points.offer(row, column, key)
        self.credit.value -= refused.value.cast(float32)


def _parted(place: Value) -> tuple[Value, Value]:
    """Return a place's row and column."""
    return place >> (WIDEST.bit_length() - 1), place & (WIDEST - 1)
