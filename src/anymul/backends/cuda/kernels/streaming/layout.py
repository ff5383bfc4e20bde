"""Where each element of a streaming kernel's tile lies in shared memory, and which thread takes it."""

from __future__ import annotations

import itertools
import math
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
    Image,
    Outlet,
    Sharing,
    Source,
    Work,
)
from anymul.backends.cuda.steps import A, B, Number, Pointer, Step
from anymul.core import dtypes
from anymul.core.problem import Problem, View, dense
from anymul.numerics.recipes import Recipe


def longest_chain(problem: Problem, recipe: Recipe) -> int | None:
    """How much of K one accumulator may take before its rounding errors threaten the contract."""
    if problem.dtype.is_exact or recipe.sums is not problem.dtype.accumulator.real:
        return None
    return 128 if recipe.primitive in dtypes.HALVES else 64


class Staging:
    """The records that follow from a problem and a config."""

    def __init__(self, problem: Problem, config: Sharing, recipe: Recipe) -> None:
        self.problem, self.config, self.recipe = problem, config, recipe
        self.sizes = (*problem.c.shape, problem.k)
        self.extents = (*batch_extents(problem, config.matrices), config.rows, config.columns, config.depth)
        self.m, self.n, self.k = range(len(self.sizes))[-3:]
        *counts, self.depths = map(ceil_div, self.sizes, self.extents)
        self.counts = (*counts, min(self.depths, config.splits))
        self.parts = 1 + problem.dtype.is_complex
        self.group, self.quad = config.group, config.quad
        self.own = (config.own_rows, config.own_columns)
        self.spread = tuple(ceil_div(self.extents[self.m + i], self.own[i] * self.group) for i in (0, 1))
        self.radices = (*self.extents[:-3], config.lanes, *self.spread, self.group, self.quad)
        self.step = config.lanes * self.quad * config.run
        self.adjacent = [1, 1]  # of a thread's rows and columns, how many lie side by side
        self.a = self._image(0, 0)
        self.b = self._image(1, self.a.nbytes)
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
        core = (0, view.column_stride, view.row_stride) if side else (view.row_stride, 0, view.column_stride)
        return tuple(stride * view.dtype.itemsize for stride in (*view.batch_strides, *core))

    def _lines(self, side: int) -> list[int]:
        """A thread's lines, from its first. Neighbouring threads take the lines between them."""
        adjacent, threads = self.adjacent[side], self.spread[side] * self.group
        return [i // adjacent * adjacent * threads + i % adjacent for i in range(self.own[side])]

    def _image(self, side: int, offset: int) -> Image:
        view, strides, config = self.problem.views[side], self.strides(side), self.config
        size, real = view.dtype.itemsize, view.dtype.real.itemsize
        moves = (
            stride * n for stride, n, end in zip(strides, self.extents, self.sizes, strict=True) if end > n
        )
        grain = math.gcd(VECTOR if view.aligned else real, *moves)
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
        skew = VECTOR - math.gcd(grain, *(strides[axis] for axis in axes))
        vectors = ceil_div(span + skew, VECTOR)
        span = vectors * VECTOR
        for axis in axes:
            pitches[axis] = _staggered(span + strides[axis] % VECTOR)
            span = ceil_div(pitches[axis] * self.extents[axis], VECTOR) * VECTOR

        line, k = pitches[self.m + side], pitches[self.k]
        if line == size:
            alignment = math.gcd(grain, *pitches[: self.m], k)
            self.adjacent[side] = math.gcd(self.own[side], max(1, alignment // size))
        thread = self.adjacent[side] * line
        places = (0, thread * self.group) if side else (thread * self.group, 0)
        weights = (*pitches[: self.m], self.quad * config.run * k, *places, thread, config.run * k)
        imaginary = (0, size - real)[: self.parts]
        offsets = [
            i * line + part + j * k
            for i in self._lines(side)
            for part in imaginary
            for j in range(config.run)
        ]
        steps = ceil_div(config.depth, self.step)
        access = self._access(weights, offsets, real, math.gcd(grain, self.step * k * (steps > 1)))
        # Threads whose lines or K overhang the tile read on past it.
        reach = VECTOR + self._reach(access) + (steps - 1) * self.step * k
        radices = (*(self.extents[axis] for axis in reversed(axes)), vectors)
        return Image(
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
        """The widest accesses that are aligned for every thread and hold nothing but its elements."""
        weights = tuple(weight * (radix > 1) for weight, radix in zip(weights, self.radices, strict=True))
        ordered, width = sorted(set(offsets)), math.gcd(grain, *weights)
        while len({offset // width for offset in ordered}) * width > len(ordered) * size:
            width //= 2
        return Access(weights, width, tuple(ordered[:: width // size]), tuple(map(ordered.index, offsets)))

    def _reach(self, access: Access) -> int:
        last = sum((radix - 1) * weight for radix, weight in zip(self.radices, access.weights, strict=True))
        return last + access.starts[-1] + access.width

    @cached_property
    def partials(self) -> View:
        """Each split's sums."""
        return dense(self.problem.dtype.accumulator, (self.splits, *self.problem.c.shape))

    @cached_property
    def stored(self) -> tuple[Outlet, Problem]:
        """The outlet, and the problem with its results on the outlet's axes."""
        problem, lanes = self.problem, self.config.lanes
        sizes, extents = (*self.sizes[:-1], self.splits), (*self.extents[:-1], 1)
        strides = [(*view.strides, 0) for view in problem.views[2:]]
        if self.splits > 1:
            problem = replace(problem, c=self.partials, dtype=self.partials.dtype, epilogue=None, extras=())
            strides = [(*self.partials.strides[1:], self.partials.strides[0])]
        dtype = (problem.dtype if lanes == 1 and not problem.epilogue else problem.dtype.accumulator).real

        pitches, span = [0] * len(sizes), self.parts * dtype.itemsize
        levels: list[_Level] = []
        for axis in sorted(range(len(sizes)), key=lambda axis: (sizes[axis] == 1, abs(strides[0][axis]))):
            pitches[axis] = _staggered(span) if extents[axis] > 1 else span
            span = pitches[axis] * extents[axis]
            level = _Level(axis, sizes[axis], extents[axis], pitches[axis], tuple(s[axis] for s in strides))
            if level.size > 1:
                levels[:1] = levels[0].within(level) if levels else [level]
        while len(levels) < 2:
            levels.insert(0, _Level(None, 1, 1, 0, (0,) * len(strides)))
        c, *extras = (
            view.with_axes([(level.size, level.strides[i]) for level in levels])
            for i, view in enumerate(problem.views[2:])
        )

        lane_pitch, inner = _staggered(span), levels[-1]
        vector = math.gcd(views.vector_length(c), inner.extent) if c.column_stride == 1 else 1
        while vector > 1 and math.prod(extents) < vector * 32 * self.config.warps:
            vector //= 2
        radices = (*(level.extent for level in levels[:-1]), inner.extent // vector)
        steps = (*(level.pitch for level in levels[:-1]), inner.pitch * vector)
        vector *= self.parts
        in_passes = math.prod(self.radices) > 32 * self.config.warps
        outlet = Outlet(
            dtype,
            (self.a.nbytes + self.b.nbytes) * in_passes,
            self._deposit(pitches, lane_pitch, dtype.itemsize),
            lanes,
            lane_pitch,
            tuple(level.axis for level in levels),
            steps,
            radices,
            vector,
            math.gcd(VECTOR, vector * dtype.itemsize, lane_pitch, *steps),
            math.prod(radices),
        )
        return outlet, replace(problem, c=c, extras=tuple(extras))

    def _deposit(self, pitches: list[int], lane_pitch: int, size: int) -> Deposit:
        (row, column), (rows, columns) = pitches[self.m : self.k], self.extents[self.m : self.k]
        (down, across), others = self.adjacent, [0] * (self.m + 1)
        by_row = (*others, self.group * down, 0, down, 0)
        by_column = (*others, 0, self.group * across, 0, 2 * across)
        weights = [i * row + j * column for i, j in zip(by_row, by_column, strict=True)]
        weights[: self.m + 1] = *pitches[: self.m], lane_pitch
        twins = range(1 + self.config.tensor_cores)
        sums = itertools.product(self._lines(0), self._lines(1), twins, range(self.parts))
        cells = {
            i * row + j * column + part * size: (index, (rows - i, columns - j))
            for index, (i, line, twin, part) in enumerate(sums)
            if i < rows and (j := line + twin * across) < columns
        }
        # No access may lie across an edge that some threads overhang.
        ends = (rows * row, columns * column)
        overhung = (self.spread[i] * self.group * self.own[i] > self.extents[self.m + i] > 1 for i in (0, 1))
        grain = math.gcd(VECTOR, *itertools.compress(ends, overhung))
        access = self._access(weights, list(cells), size, grain)
        order = tuple(cells[offset][0] for offset in sorted(cells))
        return Deposit(access, order, by_row, by_column, tuple(cells[start][1] for start in access.starts))

    @cached_property
    def work(self) -> Work:
        config, (outlet, _) = self.config, self.stored
        chain, stage_bytes = longest_chain(self.problem, self.recipe), self.a.nbytes + self.b.nbytes
        drains = chain and self.problem.k > chain * config.lanes
        return Work(
            self.extents,
            self.radices,
            (*[0] * self.m, self.quad * config.run, 0, 0, 0, config.run),
            math.prod(self.radices),
            self.recipe.primitive,
            self.recipe.sums,
            self.parts,
            1 + config.tensor_cores,
            config.own_rows,
            config.own_columns,
            config.run,
            *divmod(config.depth, self.step),
            max(1, chain * config.lanes // config.depth) if chain and drains else 0,
            config.warps,
            config.stages,
            stage_bytes,
            max(config.stages * stage_bytes, outlet.offset + config.lanes * outlet.lane_pitch),
        )

    def main_step(self, partials: Pointer | None) -> Step:
        (outlet, stored), sources = self.stored, []
        for side, (slot, image) in enumerate(((A, self.a), (B, self.b))):
            strides = tuple(Number(stride, True) if stride else 0 for stride in self.strides(side))
            sources.append(Source(views.pointer_to(self.problem.views[side], slot), strides, image))
        counts = tuple(Number(count) if count > 1 else 1 for count in self.counts)
        grid = Grid(views.numbers(self.sizes, True), counts, Number(self.splits * self.config.depth, True))
        result = views.result(stored)
        if partials:
            result = result._replace(c=result.c._replace(pointer=partials))
        arguments = (*sources, grid, result, self.work, outlet)
        return Step("kernels.streaming.device.multiply", arguments, self.blocks, self.config.warps)


class _Level(NamedTuple):
    """An axis of the results."""

    axis: int | None
    size: int
    extent: int
    pitch: int
    strides: tuple[int, ...]  # of C and of each of the epilogue's arrays, in elements

    def within(self, outer: _Level) -> list[_Level]:
        """One level if a single stride walks both this and `outer`, and otherwise the two."""
        walked = (self.size * self.pitch, tuple(self.size * stride for stride in self.strides))
        if self.extent != self.size or (outer.pitch, outer.strides) != walked:
            return [outer, self]
        return [self._replace(axis=outer.axis, size=outer.size * self.size, extent=outer.extent * self.size)]


def batch_extents(problem: Problem, matrices: int) -> list[int]:
    """A tile of at most this many matrices, with the last axes whole as far as they fit."""
    extents = []
    for size in reversed(problem.batch):
        extents.append(min(size, matrices))
        matrices //= extents[-1]
    return extents[::-1]


def _continues(stride: int, span: int) -> bool:
    """Whether an axis should extend a run of `span` bytes.

    Small gaps are cheaper to copy than to skip. Copies are fastest in whole lines of the cache, so only
    between those is a run broken in order to stagger it.
    """
    return span <= stride <= min(4 * span, span + VECTOR) and stride % LINE != 0


def _staggered(pitch: int) -> int:
    """Rows at this pitch start in different banks of shared memory."""
    return pitch + VECTOR * (pitch % (4 * VECTOR) == 0)
