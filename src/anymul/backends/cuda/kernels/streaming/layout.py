"""Lays a streaming tile out in shared memory, and assigns its elements to threads.

    global memory                shared memory, one stage            shared memory        global
    ..|xxAAAA|AAAAAx|..  cp.async  |xxAAAA|AAAAAx| pad    gather,     | lane 0: C tile |    add the lanes,
    ..|xAAAAA|AAAAxx|..  ------->  |xAAAAA|AAAAxx| pad    multiply    | lane 1: C tile |    epilogue
    ..|BBBBBB|BBBxxx|..            |BBBBBB|BBBxxx| pad    -------->   | ...            |    ------->  C
      '16 B'                       `SharedLayout`         `Access`    `StoreLayout`

Each contiguous run is copied in whole vectors, so it keeps its address modulo 16. The padding staggers the
banks.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common import views
from anymul.backends.cuda.kernels.streaming.arguments import (
    LINE,
    VECTOR,
    Access,
    Deposit,
    Grid,
    LoopSizes,
    SharedLayout,
    StoreLayout,
    StreamedOperand,
    StreamingConfig,
)
from anymul.backends.cuda.steps import Number, Pointer, Step
from anymul.core import dtypes
from anymul.core.operands import operands
from anymul.core.problem import Problem, TensorView, View, dense
from anymul.core.symbolic import concrete, gcd, minimum, pin
from anymul.numerics.recipes import Recipe


def promotion_interval(problem: Problem, recipe: Recipe) -> int | None:
    """Return how much of K one accumulator may take before its rounding errors threaten the contract."""
    if problem.dtype.is_exact or recipe.accumulator is not problem.dtype.accumulator.real:
        return None
    return 128 if recipe.primitive in dtypes.HALVES else 64


class TileLayout:
    """Works out the program's arguments from a problem and a config."""

    def __init__(self, problem: Problem, config: StreamingConfig, recipe: Recipe) -> None:
        self.problem, self.config, self.recipe = problem, config, recipe
        # If K spans several axes the tile holds them all, and the outer ones come before the batch.
        *outer, (depth, _) = k_axes(problem, 0)
        self.summed = tuple(pin(n) for n, _ in outer)
        batch = batch_extents(problem, config.matrices)
        self.sizes = (*self.summed, *problem.c.shape, depth)
        self.extents = (
            *self.summed,
            *batch,
            config.rows,
            config.columns,
            pin(depth) if outer else config.depth,
        )
        self.m, self.n, self.k = range(len(self.sizes))[-3:]
        *counts, self.depths = map(ceil_div, self.sizes, self.extents)
        self.counts = (*counts, 1 if config.splits == 1 else minimum(self.depths, config.splits))
        self.parts = 1 + problem.dtype.is_complex
        self.group, self.quad = config.group, config.quad
        self.own = (config.own_rows, config.own_columns)
        self.spread = tuple(ceil_div(self.extents[self.m + i], self.own[i] * self.group) for i in (0, 1))
        self.radices = (*[1] * len(outer), *batch, config.lanes, *self.spread, self.group, self.quad)
        self.step = config.lanes * self.quad * config.run
        self.adjacent = [1, 1]  # of a thread's rows and columns, how many lie side by side
        self.a = self._shared_layout(0, 0)
        self.b = self._shared_layout(1, self.a.nbytes)
        if problem.symmetric and config.rows == config.columns >= problem.m:  # one copy serves both
            self.b = replace(self.b, offset=0, vectors=0, nbytes=max(0, self.b.nbytes - self.a.nbytes))

    @property
    def blocks(self) -> int:
        return math.prod(self.counts)

    @property
    def splits(self) -> int:
        return self.counts[-1]

    def strides(self, side: int) -> tuple[int, ...]:
        view = self.problem.views[side]
        *outer, k = (stride for _, stride in k_axes(self.problem, side))
        core = (0, view.column_stride, k) if side else (view.row_stride, 0, k)
        return tuple(stride * view.dtype.itemsize for stride in (*outer, *view.batch_strides, *core))

    def _along_k(self, pitches: Sequence[int]) -> list[int]:
        """Return the offsets of the elements of K that a thread reads at a time."""
        lengths = (*self.summed, self.config.run // math.prod(self.summed))
        steps = (*pitches[: len(self.summed)], pitches[self.k])
        return [sum(map(operator.mul, digits, steps)) for digits in itertools.product(*map(range, lengths))]

    def _own_rows(self, side: int) -> list[int]:
        """Return a thread's rows of an operand, from its first. Its neighbours take those in between."""
        adjacent, threads = self.adjacent[side], self.spread[side] * self.group
        return [i // adjacent * adjacent * threads + i % adjacent for i in range(self.own[side])]

    def _shared_layout(self, side: int, offset: int) -> SharedLayout:
        view, strides, config = self.problem.views[side], self.strides(side), self.config
        size, real = view.dtype.itemsize, view.dtype.real.itemsize
        moves = (
            stride * n for stride, n, end in zip(strides, self.extents, self.sizes, strict=True) if end > n
        )
        grain = _gcd(VECTOR if view.aligned else real, *moves)
        # Even a broadcast K is copied out, because its end has to be filled with zeros.
        axes = [axis for axis, n in enumerate(self.extents) if n > 1 and (strides[axis] or axis == self.k)]
        axes.sort(key=lambda axis: abs(strides[axis]))

        pitches, run_axis, run_item, span = [0] * len(strides), None, size, size
        whole = size  # the run with all of its outermost axis, if the tile holds that
        while axes and _continues(strides[axes[0]], whole):
            run_axis, run_item = axes.pop(0), whole
            pitches[run_axis], length, extent = (
                strides[run_axis],
                self.sizes[run_axis],
                self.extents[run_axis],
            )
            span = run_item + (extent - 1) * strides[run_axis]
            whole = run_item + (length - 1) * strides[run_axis]
            if length > extent or (run_axis == self.k and length < extent):
                break
        skew = VECTOR - _gcd(grain, *(strides[axis] for axis in axes))
        vectors = ceil_div(span + skew, VECTOR)
        span = vectors * VECTOR
        for axis in axes:
            pitches[axis] = _staggered(span + pin(strides[axis] % VECTOR))
            span = ceil_div(pitches[axis] * self.extents[axis], VECTOR) * VECTOR

        row, k = pitches[self.m + side], pitches[self.k]
        if row == size:
            alignment = _gcd(grain, *pitches[: self.m], k)
            self.adjacent[side] = _gcd(self.own[side], max(1, alignment // size))
        thread = self.adjacent[side] * row
        places = (0, thread * self.group) if side else (thread * self.group, 0)
        weights = (*pitches[: self.m], self.quad * config.run * k, *places, thread, config.run * k)
        imaginary = (0, size - real)[: self.parts]
        offsets = [
            i * row + part + j
            for i in self._own_rows(side)
            for part in imaginary
            for j in self._along_k(pitches)
        ]
        steps = ceil_div(config.depth, self.step)
        access = self._access(weights, offsets, real, _gcd(grain, self.step * k * (steps > 1)))
        # Threads whose rows or K overhang the tile read on past it.
        reach = VECTOR + self._reach(access) + (steps - 1) * self.step * k
        radices = (*(self.extents[axis] for axis in reversed(axes)), vectors)
        return SharedLayout(
            view.dtype,
            view.conjugate,
            self.recipe.primitive if self.problem.dtype.holds(view.dtype) else self.problem.dtype,
            any(count > 1 and not stride for count, stride in zip(self.counts, strides, strict=True)),
            offset,
            grain == VECTOR,
            skew > 0,
            tuple(reversed(axes)),
            tuple(pitches[axis] for axis in reversed(axes)),
            radices,
            math.prod(radices),
            run_axis or 0,
            0 if run_axis is None else strides[run_axis],
            run_item,
            access,
            self.step * k,
            ceil_div(max(span, reach), VECTOR) * VECTOR,
        )

    def _access(self, weights: Sequence[int], offsets: list[int], size: int, grain: int) -> Access:
        """Return the widest accesses that are aligned for every thread and hold only its elements."""
        weights = tuple(weight * (radix > 1) for weight, radix in zip(weights, self.radices, strict=True))
        ordered, width = sorted(set(offsets)), _gcd(grain, *weights)
        while len({offset // width for offset in ordered}) * width > len(ordered) * size:
            width //= 2
        return Access(weights, width, tuple(ordered[:: width // size]), tuple(map(ordered.index, offsets)))

    def _reach(self, access: Access) -> int:
        last = sum((radix - 1) * weight for radix, weight in zip(self.radices, access.weights, strict=True))
        return last + access.starts[-1] + access.width

    @cached_property
    def partials(self) -> View:
        """The view of split-K's partial sums."""
        return dense(self.problem.dtype.accumulator, (self.splits, *self.problem.c.shape))

    @cached_property
    def stored(self) -> tuple[StoreLayout, Problem]:
        """The layout of the store, and the problem with its results on that layout's axes."""
        problem, lanes = self.problem, self.config.lanes
        ones = (1,) * len(self.summed)
        sizes, extents = (*ones, *problem.c.shape, self.splits), (*ones, *self.extents[len(ones) : -1], 1)
        strides = [(*[0] * len(ones), *view.strides, 0) for view in problem.views[2:]]
        if self.splits > 1:
            problem = replace(problem, c=self.partials, dtype=self.partials.dtype, epilogue=None, extras=())
            strides = [(*self.partials.strides[1:], self.partials.strides[0])]
        dtype = (problem.dtype if lanes == 1 and not problem.epilogue else problem.dtype.accumulator).real

        pitches, span = [0] * len(sizes), self.parts * dtype.itemsize
        dims: list[_MergedAxis] = []
        for axis in sorted(range(len(sizes)), key=lambda axis: (sizes[axis] == 1, abs(strides[0][axis]))):
            pitches[axis] = _staggered(span) if extents[axis] > 1 else span
            span = pitches[axis] * extents[axis]
            dim = _MergedAxis(
                axis, sizes[axis], extents[axis], pitches[axis], tuple(s[axis] for s in strides)
            )
            if dim.size > 1:
                dims[:1] = dims[0].within(dim) if dims else [dim]
        while len(dims) < 2:
            dims.insert(0, _MergedAxis(None, 1, 1, 0, (0,) * len(strides)))
        c, *extras = (
            view.with_axes([(dim.size, dim.strides[i]) for dim in dims])
            for i, view in enumerate(problem.views[2:])
        )

        lane_pitch, inner = _staggered(span), dims[-1]
        vector = _gcd(views.longest_vector(c), inner.extent) if c.column_stride == 1 else 1
        while vector > 1 and math.prod(extents) < vector * 32 * self.config.warps:
            vector //= 2
        radices = (*(dim.extent for dim in dims[:-1]), inner.extent // vector)
        steps = (*(dim.pitch for dim in dims[:-1]), inner.pitch * vector)
        vector *= self.parts
        in_passes = math.prod(self.radices) > 32 * self.config.warps
        store_layout = StoreLayout(
            dtype,
            (self.a.nbytes + self.b.nbytes) * in_passes,
            self._deposit(pitches, lane_pitch, dtype.itemsize),
            lanes,
            lane_pitch,
            tuple(dim.axis for dim in dims),
            steps,
            radices,
            vector,
            _gcd(VECTOR, vector * dtype.itemsize, lane_pitch, *steps),
            math.prod(radices),
        )
        return store_layout, replace(problem, c=c, extras=tuple(extras))

    def _deposit(self, pitches: list[int], lane_pitch: int, size: int) -> Deposit:
        (row, column), (rows, columns) = pitches[self.m : self.k], self.extents[self.m : self.k]
        (down, across), others = self.adjacent, [0] * (self.m + 1)
        by_row = (*others, self.group * down, 0, down, 0)
        by_column = (*others, 0, self.group * across, 0, 2 * across)
        weights = [i * row + j * column for i, j in zip(by_row, by_column, strict=True)]
        weights[: self.m + 1] = *pitches[: self.m], lane_pitch
        twins = range(1 + self.config.tensor_cores)
        acc = itertools.product(self._own_rows(0), self._own_rows(1), twins, range(self.parts))
        elements = {
            i * row + j * column + part * size: (index, (rows - i, columns - j))
            for index, (i, row_pitch, twin, part) in enumerate(acc)
            if i < rows and (j := row_pitch + twin * across) < columns
        }
        # No access may lie across an edge that some threads overhang.
        ends = (rows * row, columns * column)
        overhung = (self.spread[i] * self.group * self.own[i] > self.extents[self.m + i] > 1 for i in (0, 1))
        grain = _gcd(VECTOR, *itertools.compress(ends, overhung))
        access = self._access(weights, list(elements), size, grain)
        order = tuple(elements[offset][0] for offset in sorted(elements))
        return Deposit(access, order, by_row, by_column, tuple(elements[start][1] for start in access.starts))

    @cached_property
    def loop(self) -> LoopSizes:
        config, (store_layout, _) = self.config, self.stored
        interval, stage_bytes = promotion_interval(self.problem, self.recipe), self.a.nbytes + self.b.nbytes
        promotions = interval and self.problem.k > interval * config.lanes
        return LoopSizes(
            self.extents,
            self.radices,
            (*[0] * self.m, self.quad * config.run, 0, 0, 0, config.run),
            math.prod(self.radices),
            self.recipe.primitive,
            self.recipe.accumulator,
            self.parts,
            1 + config.tensor_cores,
            config.own_rows,
            config.own_columns,
            config.run,
            *divmod(config.depth, self.step),
            max(1, interval * config.lanes // config.depth) if interval and promotions else 0,
            config.warps,
            config.stages,
            stage_bytes,
            max(config.stages * stage_bytes, store_layout.offset + config.lanes * store_layout.lane_pitch),
        )

    def main_step(self, partials: Pointer | None) -> Step:
        (store_layout, stored), sources = self.stored, []
        for side, (operand, smem) in enumerate(zip(operands(self.problem), (self.a, self.b), strict=False)):
            strides = tuple(Number(stride, True) if stride else 0 for stride in self.strides(side))
            sources.append(StreamedOperand(views.pointer_to(operand), strides, concrete(smem)))
        counts = tuple(Number(count) if count > 1 else 1 for count in self.counts)
        grid = Grid(views.numbers(self.sizes, True), counts, Number(self.splits * self.config.depth, True))
        result = views.result(stored, exact=True)
        if partials:
            result = result._replace(c=result.c._replace(pointer=partials))
        arguments = (*sources, grid, result, concrete(self.loop), concrete(store_layout))
        return Step("kernels.streaming.device.multiply", arguments, self.blocks, self.config.warps)


class _MergedAxis(NamedTuple):
    """An axis of the results."""

    axis: int | None
    size: int
    extent: int
    pitch: int
    strides: tuple[int, ...]  # of C and of each of the epilogue's arrays, in elements

    def within(self, outer: _MergedAxis) -> list[_MergedAxis]:
        """Merge this axis with `outer` if a single stride walks both, or else return the two."""
        walked = (self.size * self.pitch, tuple(self.size * stride for stride in self.strides))
        if self.extent != self.size or (outer.pitch, outer.strides) != walked:
            return [outer, self]
        return [self._replace(axis=outer.axis, size=outer.size * self.size, extent=outer.extent * self.size)]


def k_axes(problem: Problem, side: int) -> Sequence[tuple[int, int]]:
    """Return the length and stride of each axis of K, in A (side 0) or B."""
    view = problem.views[side]
    return view.sides[1 - side] if isinstance(view, TensorView) else [view.axes()[-1 - side]]


def batch_extents(problem: Problem, matrices: int) -> list[int]:
    """Return the batch axes of a tile of at most this many matrices, the last whole as far as they fit."""
    extents = []
    for size in reversed(problem.batch):
        extents.append(pin(minimum(size, matrices)))
        matrices //= extents[-1]
    return extents[::-1]


def _gcd(*numbers: int) -> int:
    """Return their greatest common divisor. It shapes the code, so it is guarded on if it is symbolic."""
    return pin(gcd(*numbers))


def _continues(stride: int, span: int) -> bool:
    """Whether an axis should extend a run of `span` bytes.

    Small gaps are cheaper to copy than to skip. Copies are fastest in whole lines of the cache, so only
    between those is a run broken in order to stagger it.
    """
    return span <= stride <= min(4 * span, span + VECTOR) and stride % LINE != 0


def _staggered(pitch: int) -> int:
    """Pad a pitch so that consecutive rows start in different banks of shared memory."""
    return pitch + VECTOR * (pitch % (4 * VECTOR) == 0)
