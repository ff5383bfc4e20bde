"""What a search keeps for each row of x, and the task that turns it into the results."""

from __future__ import annotations

from functools import partial

from llvmlite.ir import Module

from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import choose, loop, when
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Pointer, Variable, stack
from anymul.backends.cpu.codegen.tasks import COLUMNS, DEPTH, ROWS, Signature, Task, define_task
from anymul.backends.cpu.kernels.refinement import elements
from anymul.backends.cpu.kernels.refinement.heap import Heap, distance_of, key_of
from anymul.backends.cpu.kernels.refinement.screens import Cutoff, QuantizedBounds
from anymul.backends.refinement import Formula
from anymul.core.dtypes import float32, int32, int64, uint8
from anymul.core.semirings import INNER, Semiring

_DOUBT_WORDS = 3
_FETCHED_BYTES = 4096  # of a doubt's point, which has long left the caches

Doubt = tuple[Value, Value, Value]  # a column's value in the screen, its error, and its index


def doubts_words(most: int) -> int:
    """Return the length of a row's doubts: their count, and room for one more than the most."""
    return 1 + _DOUBT_WORDS * (most + 1)


class Doubts:
    """The columns that a row's screen spared only by its margin.

    They wait for the end of the search, when the k-th distance has come down and rules most of them out.
    """

    def __init__(self, words: Pointer) -> None:
        self._words = words

    @property
    def count(self) -> Value:
        return self._words[0].cast(int64)

    @count.setter
    def count(self, count: Index) -> None:
        self._words[0] = ir.lift(count).cast(int32)

    def __getitem__(self, place: Value) -> Doubt:
        words = self._words + (1 + place * _DOUBT_WORDS)
        return words.view(float32)[0], words.view(float32)[1], words[2]

    def __setitem__(self, place: Value, doubt: Doubt) -> None:
        for index, word in enumerate(doubt):
            self._words[1 + place * _DOUBT_WORDS + index] = word

    def keep_spared(self, cutoff: Cutoff) -> None:
        kept = Variable(0)
        with loop(self.count) as place:
            self[kept.value] = doubt = self[place]
            kept.value += cutoff.spares(*doubt[:2]).cast(int64)
        self.count = kept.value


class Points:
    """A task's rows of x and y, whose first column has the index `first`.

    C holds the heaps' keys. The extras are their indices, x and y; and then, for a screen on integers, the
    doubts and the statistics of x and of y. The heaps and the doubts have the slices as their batch.
    """

    def __init__(self, task: Task, formula: Formula, k: Value, first: Value) -> None:
        self.formula, self.k, self.first = formula, k, first
        self._keys, (self._indices, self.x, self.y, *rest) = task.c, task.extras
        self._doubts, self.statistics = rest[:1], rest[1:]
        self.m, self.n, self.d = map(task.extent, (ROWS, COLUMNS, DEPTH))

    def heap(self, row: Value, part: Index = 0) -> Heap:
        return Heap(self._keys.at(row, 0, part), self._indices.at(row, 0, part), self.k)

    def doubts(self, row: Value, part: Index = 0) -> Doubts:
        return Doubts(self._doubts[0].at(row, 0, part).start)

    def bounds(self, metric: Semiring, row: Value) -> QuantizedBounds:
        return QuantizedBounds(metric, self.d, self.statistics[0].at(0, row))

    def key(self, row: Value, column: Value) -> Value:
        return key_of(elements.evaluate(self.formula, self.x.at(row), self.y.at(column), self.d))

    def offer(self, row: Value, column: Value, key: Value) -> Value:
        return self.heap(row).offer((key, (self.first + column).cast(key.dtype)))

    def offer_all(self, row: Value, left: Value) -> None:
        """Compute and offer a vector of columns, which follow all that the row was offered before."""
        count = ir.minimum(self.n - left, lanes := elements.lanes_of(self.formula))
        found = elements.evaluate_rows(self.formula, self.x.at(row), self.y.at(left), self.d, count)
        spared = elements.bits_of(~(found >= self.heap(row).farthest.broadcast(lanes)))
        (distances := stack(found.dtype, lanes)).store(found)
        with elements.each_bit(spared & ((ir.lift(1) << count) - 1)) as lane:
            distance, again = distances[lane], partial(self.key, row, left + lane)
            self.offer(row, left + lane, choose(distance.differs(distance), again, partial(key_of, distance)))


def prefetch(point: Matrix, d: Value, most_bytes: int) -> None:
    if point.row_major:
        with loop(ir.minimum(d * point.dtype.itemsize, most_bytes), CACHE_LINE) as offset:
            (point.start.view(uint8) + offset).prefetch()


def generate_finish(
    module: Module, name: str, signature: Signature, metric: Semiring, formula: Formula
) -> None:
    """Generate the task that merges each row's slices, settles its doubts, and sorts it.

    A and B get the distances and the indices, and may be the first slice. The constants are k and the slices.
    """
    with define_task(module, name, signature) as task:
        k, slices = task.constants[0], task.constants[1]
        points = Points(task, formula, k, ir.lift(0))
        with loop(points.m) as row:
            task.leave_if_stopped()
            heap = points.heap(row)
            with loop(slices, start=1) as part, loop(k) as place:
                heap.offer(points.heap(row, part)[place])
            if points.statistics:
                with loop(slices) as part, when((doubts := points.doubts(row, part)).count > 0):
                    doubts.keep_spared(points.bounds(metric, row).cutoff(heap))
                    _settle(points, row, doubts)
            heap.sort()
            with loop(k) as place:
                key, index = heap[place]
                # The caller negates inner products again, so their zero is negative here.
                task.a.at(row, place).start.store(-distance_of(-key) if metric is INNER else distance_of(key))
                task.b.at(row, place).start.store(index)


def _settle(points: Points, row: Value, doubts: Doubts) -> None:
    count = doubts.count
    with loop(count) as place:
        following = doubts[ir.minimum(place + 1, count - 1)][2].cast(int64)
        prefetch(points.y.at(following), points.d, _FETCHED_BYTES)
        column = doubts[place][2].cast(int64)
        points.offer(row, column, points.key(row, column))
