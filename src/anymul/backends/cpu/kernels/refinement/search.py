"""A whole neighbour search on the CPU: its screens, panels and tasks.

    for each panel of x's rows, and each screen until one is not abandoned:
        quantise the rows                       if the screen is on integers
        for each panel of y's rows:
            quantise them                       likewise
            screen them, and refine             a task has some rows, and a slice of the columns
        merge each row's slices, settle its doubts, and sort

The result is the k least of the exact formula's values, whatever the screen, the panels and the threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anymul.backends.base import Launch, Stream, ceil_div, round_up
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.refinement import assignment, elements, jobs, quantization, screens
from anymul.backends.cpu.kernels.refinement.points import doubts_words
from anymul.backends.cpu.kernels.refinement.quantization import SAMPLE
from anymul.backends.cpu.kernels.refinement.screens import Screen
from anymul.backends.cpu.kernels.refinement.strip import GROUP
from anymul.backends.cpu.runtime.jobs import useful_threads
from anymul.backends.refinement import Query
from anymul.core.dtypes import float32, int16, int32
from anymul.core.semirings import INNER

_LONGEST_SCREENED = 2**16  # beyond this width, a product's error bound would let everything through
_SHALLOW = 4  # up to this width, the metric's own terms cost no more than a product of integers
_DEEP = 32  # from this width on, a pair's time goes to its elements
_FEW_POINTS, _WIDE = 24, 96  # so few on one side repay quantising the other only from this width on
_ASSIGNED, _TRACKING = 8192, 4  # terms of a row, up to which lanes are rows; and a column's cost in terms
_PANEL_BYTES = 4 << 20  # of int16 points. Their floats are then still in the L3 cache when they are refined
_DOUBTS_BYTES = 16 << 20
_DOUBTING_BLOCKS = 4  # in fewer blocks of columns, the k-th distance does not come down much further
# Rows of a task. Each task packs B, and keeps its sums between blocks of K.
_LOWEST, _USUAL, _TALLEST = 48, 500, 1024
_LEAST_SLICE = 8  # times k, in columns: each slice must fill a heap of its own
_ALIGNMENT = 64


def _unscreened_rows(d: int, has_direct: bool) -> int:
    """Return the most rows of x whose every pair takes less time than packing or quantising y."""
    if has_direct:
        return 0 if d <= _SHALLOW else 1 if d < _DEEP else 2
    return 4 if d < _WIDE else 2


def _screens(isa: InstructionSet, query: Query) -> Sequence[Screen]:
    """Return the screens to try in turn. Without one, every pair is computed."""
    (m, d), n, metric, formula = query.x.shape, query.y.rows, query.metric, query.formula
    direct = screens.direct(isa, metric, formula.element, formula.result.dtype)
    if d > _LONGEST_SCREENED or n <= 2 * query.k or m <= _unscreened_rows(d, bool(direct)):
        return ()
    if direct and query.k == 1 and m >= assignment.BLOCK // 2 and n * (d + _TRACKING) <= _ASSIGNED:
        return [direct[0]._replace(transposed=True)]
    is_cheap = d <= _SHALLOW or n < _FEW_POINTS or (m < _FEW_POINTS and d < _WIDE)
    if metric not in screens.QUANTIZABLE or (direct and is_cheap):
        return direct
    return (*screens.quantized(isa), *direct)


def _evened(length: int, most: int) -> int:
    """Return the length of the panels that cut `length` evenly into whole groups, of at most `most`."""
    return round_up(ceil_div(length, ceil_div(length, most // GROUP * GROUP)), GROUP)


class NeighbourSearch:
    """A query's plan. Its jobs are planned when they are first needed, since most screens never are."""

    def __init__(self, isa: InstructionSet, query: Query) -> None:
        metric, x, y, k, formula, threshold, _ = self.query = query
        self._planners = jobs.planners(jobs.Kind(isa, metric, x.dtype, y.dtype, formula, threshold))
        self._launches: dict[tuple[Any, ...], Launch] = {}
        (m, d), n, self.size = x.shape, y.rows, formula.result.dtype.itemsize
        self.screens, self.rows, self.columns = _screens(isa, query), m, n
        self.scratch = self.most_doubts = 0
        team = useful_threads(m * n * (1 + d / 32 if self.screens else elements.cycles(d)))
        if self._quantizes():
            self._make_room_to_quantize(team)

        # Threads take different rows, or where those are few, different slices of the columns.
        rows, columns = min(self.rows, m), min(self.columns, n)
        heaps, doubts = 2 * rows * k * self.size, rows * self._doubts_bytes() * self._quantizes()
        down = min(team, max(rows // _LOWEST, 1))
        while team % down:
            down -= 1
        room = (query.limit - self.scratch - 2 * _ALIGNMENT) // (heaps + doubts)
        slices = max(1, min(team // down, columns // (_LEAST_SLICE * k + GROUP), room))
        self.slice = round_up(ceil_div(columns, slices), GROUP)
        self.slices = ceil_div(columns, self.slice)
        down = ceil_div(team, self.slices)
        self.down = down * max(ceil_div(rows, down * _TALLEST), min(rows // (down * _USUAL), 2))
        self.heaps = self._reserve(self.slices * heaps * (self.slices > 1))
        self.doubts = self._reserve(self.slices * doubts)

    def __str__(self) -> str:
        exact = self.query.exact
        if not self.screens:
            return f"{exact} on every pair"
        return f"screened by {', else by '.join(map(str, self.screens))}; {exact} on the survivors"

    def _quantizes(self) -> bool:
        return bool(self.screens and self.screens[0].integers)

    def _doubts_bytes(self) -> int:
        return doubts_words(self.most_doubts) * int32.itemsize

    def _reserve(self, nbytes: int) -> int:
        start = self.scratch
        self.scratch += round_up(nbytes, _ALIGNMENT)
        return start

    def _make_room_to_quantize(self, team: int) -> None:
        """Size the panels and place their integers and statistics, or drop the screens that need them."""
        _, x, y, k, *_, limit = self.query
        pitch = round_up(x.columns, quantization.WIDTH)
        integers, statistics = pitch * int16.itemsize, len(quantization.STATISTICS) * float32.itemsize
        wanted = max(max(_PANEL_BYTES, team * jobs.BLOCK_BYTES) // integers, team * GROUP)
        most = min(wanted, (limit // 2 - pitch * self.size) // (2 * (integers + statistics)))
        if most < GROUP:
            self.screens = [screen for screen in self.screens if not screen.integers]
            return
        self.columns = _evened(y.rows, most)
        if y.rows * x.columns > _DOUBTING_BLOCKS * jobs.BLOCK_BYTES and x.columns >= _DEEP:
            self.most_doubts = 6 * k + GROUP
            rows = min(_DOUBTS_BYTES, limit // 4) // self._doubts_bytes()
            if rows >= max(min(x.rows, _USUAL), GROUP):
                most = min(most, rows)
            else:  # y would be quantised too often
                self.most_doubts = 0
        self.rows = _evened(x.rows, most)
        self.centre = self._reserve(pitch * self.size)
        self.integers = [self._reserve(count * integers) for count in (self.rows, self.columns)]
        self.statistics = [self._reserve(count * statistics) for count in (self.rows, self.columns)]

    def _job(self, plan: jobs.Planner, variant: Any, numbers: tuple[int, ...]) -> Launch:
        if not (launch := self._launches.get(key := (plan, variant, numbers))):
            launch = self._launches[key] = self._planners(plan, variant).run(numbers)
        return launch

    def launch(self, stream: Stream, x: int, y: int, c: int, scratch: int) -> None:
        metric, left, right, k, *_ = self.query
        (m, d), n = left.shape, right.rows
        untried: list[Screen | None] = [*self.screens] or [None]
        if self._quantizes() and metric is not INNER:
            sample = min(n, SAMPLE), d, right.row_stride * max(1, n // SAMPLE), right.column_stride
            self._job(jobs.centre, None, sample)(stream, y, y, scratch + self.centre, None)
        for top in range(0, m, self.rows):
            rows = min(self.rows, m - top)
            results = c + top * k * self.size, c + (m + top) * k * self.size
            points = x + top * left.row_stride * left.dtype.itemsize
            while not self._search_rows(stream, untried, rows, (points, y), results, scratch):
                del untried[0]

    def _search_rows(
        self,
        stream: Stream,
        untried: Sequence[Screen | None],
        rows: int,
        points: tuple[int, int],
        results: tuple[int, int],
        scratch: int,
    ) -> bool:
        """Search a panel of x by the first screen. Return False if that raises too many false alarms."""
        (_, left, right, k, *_), screen, (x, y) = self.query, untried[0], points
        d, n, keys, indices = left.columns, right.rows, *results
        if self.slices > 1:
            keys = scratch + self.heaps
            indices = keys + self.slices * rows * k * self.size
        tasks = ceil_div(rows, self.down), self.slice, self.slices, self.most_doubts, int(len(untried) > 1)
        numbers = d, k, *left.strides, *right.strides, *tasks
        integers = screen if screen and screen.integers else None
        more = [scratch + offset for offset in (self.doubts, *self.statistics)] if integers else []

        def operand(side: int, count: int, address: int) -> int:
            if not integers:
                return address
            view, target = (left, right)[side], scratch + self.integers[side]
            job = self._job(
                jobs.quantize, (screen, view.dtype), (count, d, *view.strides, integers.largest[side])
            )
            job(stream, address, scratch + self.centre, target, None, scratch + self.statistics[side])
            return target

        a = operand(0, rows, x)
        for first in range(0, n, self.columns):
            columns, part = min(self.columns, n - first), y + first * right.row_stride * right.dtype.itemsize
            b, job = operand(1, columns, part), self._job(jobs.search, screen, (rows, columns, *numbers))
            operands = (b, a) if screen and screen.transposed else (a, b)
            if job(stream, *operands, keys, None, indices, x, part, *more, first):
                return False
        finish = self._job(jobs.finish, bool(integers), (rows, n, *numbers))
        finish(stream, *results, keys, None, indices, x, y, *more)
        return True
