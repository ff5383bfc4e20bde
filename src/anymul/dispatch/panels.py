"""Keeps scratch memory under a limit by cutting a product along its batch, M and N."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from anymul.backends.base import Address, Kernel, Launch, Stream
from anymul.core.problem import ALIGNMENT, Problem, View

# Panels start on multiples of this, so that they cut no group of lines that a guard judges together.
GRAIN = 256


class Schedule(NamedTuple):
    launch: Launch
    scratch: int


def shrinking(problem: Problem) -> Iterator[tuple[int, ...]]:
    """Ever smaller parts of `c` that may be computed at a time, starting with the whole."""
    shape = list(problem.c.shape)
    while True:
        yield tuple(shape)
        longest = max(shape[-2:])
        if batch_axes := [axis for axis, n in enumerate(shape[:-2]) if n > 1]:
            shape[batch_axes[0]] = -(-shape[batch_axes[0]] // 2)
        elif longest > GRAIN:
            for axis in (-2, -1) if problem.symmetric else (shape.index(longest, -2),):
                shape[axis] = -(-longest // (2 * GRAIN)) * GRAIN
        else:
            return


def panel_shape(problem: Problem, kernel: Kernel[Any], config: Any, limit: int) -> tuple[int, ...] | None:
    """The part of `c` to compute at a time, or None if even the smallest needs more than `limit` bytes."""
    for shape in shrinking(problem):
        panel = problem if shape == problem.c.shape else resized(problem, shape)
        if panel.symmetric and panel.m < problem.m:  # off the diagonal, there are two operands to prepare
            panel = replace(panel, symmetric=False)
        if kernel.scratch(panel, config) <= limit:
            return shape
        if not kernel.serves_panels(config, copied=False):
            break
    return None


def schedule(problem: Problem, kernel: Kernel[Any], config: Any, limit: int) -> Schedule | None:
    """A launch of the whole product that needs at most `limit` bytes of scratch, if there is one."""
    shape = panel_shape(problem, kernel, config, limit)
    if shape is None:
        return None
    if shape == problem.c.shape:
        return Schedule(kernel.build(problem, config), kernel.scratch(problem, config))

    build = cache(lambda panel: Schedule(kernel.build(panel, config), kernel.scratch(panel, config)))
    steps = [(build(panel), swapped, offsets) for panel, swapped, offsets in _cut(problem, kernel, shape)]

    def launch(stream: Stream, a: Address, b: Address, c: Address, scratch: Address, *rest: Any) -> None:
        extras, scalars = rest[: len(problem.extras)], rest[len(problem.extras) :]
        for step, swapped, offsets in steps:
            left, right, result, *moved = (x + by for x, by in zip((a, b, c, *extras), offsets, strict=True))
            if swapped:
                left, right = right, left
            step.launch(stream, left, right, result, scratch, *moved, *scalars)

    return Schedule(launch, max(step.scratch for step, _, _ in steps))


def parts(problem: Problem, kernel: Kernel[Any], config: Any, limit: int) -> set[Problem]:
    """The problems that `schedule` builds the kernel for."""
    shape = panel_shape(problem, kernel, config, limit)
    return {panel for panel, _, _ in _cut(problem, kernel, shape)} if shape else set()


def _cut(
    problem: Problem, kernel: Kernel[Any], shape: tuple[int, ...]
) -> Iterator[tuple[Problem, bool, list[int]]]:
    """Each panel, whether its operands change places, and the byte offset of each of its arrays."""
    for region in itertools.product(*slices(problem.c.shape, shape)):
        *batch, row, column = origin = tuple(part.start for part in region)
        corners = [(*batch, row, 0), (*batch, 0, column)] + [origin] * (1 + len(problem.extras))
        offsets = list(map(_offset, problem.views, corners))
        panel = resized(problem, tuple(part.stop - part.start for part in region))
        a, b, c, *extras = (
            replace(view, aligned=view.aligned and offset % ALIGNMENT == 0)
            for view, offset in zip(panel.views, offsets, strict=True)
        )
        panel = replace(
            panel, a=a, b=b, c=c, extras=tuple(extras), symmetric=panel.symmetric and row == column
        )
        # Below the diagonal, repeat the very sums of the panel above it.
        swapped = problem.symmetric and row > column and not kernel.commutes
        yield panel.transposed() if swapped else panel, swapped, offsets


def slices(whole: Sequence[int], shape: Sequence[int]) -> list[list[slice]]:
    """For each axis of an array, the stretches that panels of this shape cut it into."""
    return [
        [slice(start, min(start + n, length)) for start in range(0, length, n)]
        for length, n in zip(whole, shape, strict=True)
    ]


def _offset(view: View, corner: tuple[int, ...]) -> int:
    return view.dtype.itemsize * sum(at * stride for at, stride in zip(corner, view.strides, strict=True))


def resized(problem: Problem, shape: tuple[int, ...]) -> Problem:
    """The first panel whose `c` has this shape."""

    def cut(view: View, lengths: tuple[int, ...]) -> View:
        return view.with_axes(list(zip(lengths, view.strides, strict=True)))

    *batch, m, n = shape
    a, b = cut(problem.a, (*batch, m, problem.k)), cut(problem.b, (*batch, problem.k, n))
    return problem.with_views(a, b, lambda view: cut(view, shape))
