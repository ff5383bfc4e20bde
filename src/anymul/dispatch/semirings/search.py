"""The launch of `nearest`, on any device: filter and refine, one panel of rows and columns at a time.

    x, y --> tiled product --> lower bounds --> selection: the exact distance wherever a bound is below
             (the filter)      (in scratch)     the row's k-th distance so far

The result is the k least of the exact formula's values, so it does not depend on the filter or the panels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from anymul.backends.base import Device, Launch, Stream, Unsupported
from anymul.backends.refinement import (
    PanelRefiner,
    Query,
    Screener,
    Screening,
    Search,
    WholeRefiner,
    index_type,
    pooled_columns,
)
from anymul.core import dtypes, semirings
from anymul.core.dtypes import DType
from anymul.core.epilogue.program import Program
from anymul.core.operands import Slot
from anymul.core.problem import View
from anymul.core.semirings import BIT_HAMMING, COSINE, EUCLIDEAN, HAMMING, INNER, SQEUCLIDEAN, Semiring
from anymul.core.symbolic import Traced, deferred, item
from anymul.dispatch.panels import Schedule
from anymul.dispatch.semirings import formulas
from anymul.dispatch.semirings.refined import DEEP, FEW_ROWS
from anymul.dispatch.semirings.stages import Placed, Stages, problem_of

_GRAIN = 64  # panels start on multiples of this, and so are aligned as the whole is
_SHALLOW = 16  # up to this width, sums of squared differences cost no more than the ordinary product
_LONGEST_FILTERED = 2**16  # beyond this width, a tiled product's error bound would let everything through


class Searcher:
    """Plans the searches that differ only in sizes. `x` and `y` give the dtypes and the alignment."""

    def __init__(self, device: Device, metric: Semiring, x: View, y: View, dtype: DType) -> None:
        self.device, self.metric, self.dtype = device, metric, dtype
        self.x, self.y = x.with_axes([]), y.with_axes([])
        self.element = semirings.element_type(metric, x.dtype, y.dtype, dtype)
        self.formula = formulas.exact(metric, self.element, dtype)
        self._panel = Traced(self._plan_panel)

    def query(self, x: View, y: View, k: int, limit: int) -> Query:
        return Query(self.metric, x, y, k, self.formula, formulas.threshold(self.metric, self.dtype), limit)

    def schedule(self, x: View, y: View, k: int, limit: int) -> Schedule:
        """Return the launch whose C is (2, m, k): distances, and then indices. The sizes may be symbolic."""
        (m, d), n, refiner = x.shape, y.rows, self.device.refiner
        if isinstance(refiner, WholeRefiner):
            whole = deferred(refiner.search)(self.query(x, y, k, limit))
        else:
            pairs = self._pairs(m, n, d, k, min(self._refiner.bounds_bytes, limit // 2))
            if m * n <= pairs and k <= (self._refiner.most_neighbours or k):
                launch, scratch = self._plan_panel((m, n, d, k, 0, *x.strides, *y.strides, k))
                if scratch <= limit:
                    return Schedule(_alone(launch, m * k * self.dtype.itemsize), scratch)
            whole = deferred(self._in_panels)(x, y, k, limit, pairs)
        return Schedule(item(whole, 0), item(whole, 1))

    @property
    def _refiner(self) -> PanelRefiner:
        return cast(PanelRefiner, self.device.refiner)

    def _pairs(self, m: int, n: int, d: int, k: int, nbytes: int) -> int:
        """Return the size of a panel whose bounds take so many bytes."""
        if screener := self._screener(m, d):
            return screener.pairs(nbytes, m, n, k)
        return nbytes // self.dtype.itemsize * self._refiner.pooling(n)

    def _in_panels(self, x: View, y: View, k: int, limit: int, pairs: int) -> Schedule:
        (m, d), n, refiner = x.shape, y.rows, self._refiner
        columns = _whole(n, max(math.isqrt(pairs), pairs // m))
        rows = _whole(m, pairs // columns)
        count, strides = min(k, refiner.most_neighbours or k), (*x.strides, *y.strides, k)
        while True:
            sizes = itertools.product({rows, m % rows or rows}, {columns, n % columns or columns})
            rounds = {(min(count, k - done), done > 0) for done in range(0, k, count)}
            panels = {
                (*size, *each): self._panel.run((*size, d, each[0], int(each[1]), *strides))
                for size in sizes
                for each in rounds
            }
            if (scratch := max(panel.scratch for panel in panels.values())) <= limit:
                break
            if max(rows, columns) <= _GRAIN:
                raise Unsupported(f"nearest: {limit} bytes of scratch are too few on {self.device}")
            rows, columns = (
                (_whole(m, rows // 2), columns) if rows > columns else (rows, _whole(n, columns // 2))
            )

        size, x_step, y_step = self.dtype.itemsize, x.byte_strides[0], y.byte_strides[0]

        def launch(stream: Stream, a: Any, b: Any, c: Any, room: Any) -> None:
            for top, done, left in itertools.product(
                range(0, m, rows), range(0, k, count), range(0, n, columns)
            ):
                panel = panels[min(rows, m - top), min(columns, n - left), min(count, k - done), done > 0]
                found, is_last = c + (top * k + done) * size, int(left + columns >= n)
                panel.launch(
                    stream,
                    a + top * x_step,
                    b + left * y_step,
                    found,
                    room,
                    found + m * k * size,
                    left,
                    is_last,
                )

        return Schedule(launch, scratch)

    def _screener(self, m: int, d: int) -> Screener | None:
        """Return the filter to use, if any. For a few rows, one exact pass over y is faster."""
        is_product = self.metric in (EUCLIDEAN, SQEUCLIDEAN, COSINE, INNER) and self.element is self.dtype
        is_few = m <= FEW_ROWS and d >= DEEP
        return self._refiner.screener if is_product and d <= _LONGEST_FILTERED and not is_few else None

    def _plan_panel(self, numbers: Sequence[int]) -> Schedule:
        m, n, d, k, resumes, x_row, x_column, y_row, y_column, pitch = numbers
        x = Placed(self.x.with_axes([(m, x_row), (d, x_column)]), Slot.A)
        y = Placed(self.y.with_axes([(d, y_column), (n, y_row)]), Slot.B)
        found = View(self.dtype, (), ()).with_axes([(m, pitch), (k, 1)])
        results = Placed(found, Slot.C), Placed(replace(found, dtype=index_type(self.dtype)), Slot.EXTRAS)

        stages, refiner = Stages(self.device), self._refiner
        if screener := self._screener(m, d):
            problem = problem_of((x, y, *results), self.dtype)
            return Schedule(*screener.screen(Screening(problem, self.metric, self.formula, resumes > 0)))
        pooling = refiner.pooling(n)
        # The odd element keeps the rows out of each other's cache sets.
        bounds = stages.reserve(self.dtype, (m, n), pooled_columns(n, pooling) + 1)
        formula = self.formula
        is_wide = self.element.itemsize == 8 and self.element.is_exact
        if is_wide or d > _LONGEST_FILTERED or (m <= FEW_ROWS and d >= DEEP):
            stages.recompute(formula, (x, y, bounds), everything=True, pooling=pooling)
            threshold = formulas.unchanged(self.dtype)
        else:
            threshold = self._filter(stages, x, y, bounds, pooling)
        arrays = x, y, bounds, *results
        search = Search(problem_of(arrays, self.dtype, pooling=pooling), formula, threshold, resumes > 0)
        stages.add(partial(refiner.select, search), arrays, Slot.EXTRAS + 1)
        launch: Launch = stages.launch()
        return Schedule(launch, stages.scratch)

    def _filter(self, stages: Stages, x: Placed, y: Placed, bounds: Placed, pooling: int) -> Program:
        """Add the stages that fill `bounds`, and return the threshold that they are compared with."""
        metric, dtype, d = self.metric, self.dtype, x.view.columns
        multiply = partial(stages.multiply, pooling=pooling)
        if metric in (COSINE, INNER) or (metric in (EUCLIDEAN, SQEUCLIDEAN) and d > _SHALLOW):
            narrow = self._filter_type()
            left, right = (
                0 if narrow.holds(each.dtype) else 2.0**-narrow.digits for each in (self.x, self.y)
            )
            rounding, sums = left + right + left * right, narrow.accumulator
            side, combine = formulas.lower_bound(metric, dtype, sums, rounding)
            norms = stages.per_column(side, x.T).T, stages.per_column(side, y)
            scalars = (rounding + formulas.Range.of(sums).summing(d),) * combine.scalars
            arrays = x, y, bounds, *(each.broadcast(bounds.view.shape) for each in norms)
            multiply(arrays, narrow, scalars=scalars, epilogue=combine)
        elif metric is BIT_HAMMING:
            multiply((x, y, bounds), dtypes.int32, semiring=metric, epilogue=formulas.unchanged(dtype))
        else:
            tiled = {EUCLIDEAN: SQEUCLIDEAN, HAMMING: semirings.MISMATCHES}.get(metric, metric)
            multiply((x, y, bounds), dtype, semiring=tiled)
        return formulas.threshold(metric, dtype)

    def _filter_type(self) -> DType:
        """Return the type to which the filter rounds the points: that of the fastest multiply unit."""
        points, peak = (self.x.dtype, self.y.dtype), self.device.peak
        if not all(map(dtypes.float32.holds, points)):
            return self.dtype
        halves = [x for x in (dtypes.bfloat16, dtypes.float16) if peak(x) > 1.5 * peak(dtypes.float32)]
        exact = [half for half in halves if all(map(half.holds, points))]
        return (exact or halves or [dtypes.float32])[0]


@deferred
def _alone(panel: Launch, indices: int) -> Launch:
    """Return the launch of a search that is one panel, whose indices start so many bytes into C."""
    return lambda stream, a, b, c, room: panel(stream, a, b, c, room, c + indices, 0, 1)


def _whole(length: int, most: int) -> int:
    """Return the length of the panels that cut `length` evenly, and are no longer than about `most`."""
    parts = -(-length // max(most, _GRAIN))
    return min(length, -(-length // (parts * _GRAIN)) * _GRAIN)
