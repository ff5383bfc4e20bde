"""Keeps scratch memory under a limit by cutting a product along its batch, M and N."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from anymul.backends.base import Kernel, Launch, Stream
from anymul.core.operands import Slot, arguments, first_scalar, operands
from anymul.core.problem import ALIGNMENT, Feature, Problem, View
from anymul.core.symbolic import attribute, deferred

# Panels start on multiples of this, so that they split no guard block.
GRAIN = 256


class Schedule(NamedTuple):
    """The launch of a whole product, in one piece or panel by panel, and its bytes of scratch."""

    launch: Launch
    scratch: int


def shrinking(problem: Problem) -> Iterator[tuple[int, ...]]:
    """Yield ever smaller parts of `c` that may be computed at a time, starting with the whole."""
    shape = list(problem.c.shape)
    while True:
        yield tuple(shape)
        if problem.ragged:  # where its runs lie is known only to the kernel
            return
        longest = max(shape[-2:])
        if batch_axes := [axis for axis, n in enumerate(shape[:-2]) if n > 1]:
            shape[batch_axes[0]] = -(-shape[batch_axes[0]] // 2)
        elif longest > GRAIN and Feature.GATHER not in problem.features:
            for axis in (-2, -1) if problem.symmetric else (shape.index(longest, -2),):
                shape[axis] = -(-longest // (2 * GRAIN)) * GRAIN
        else:
            return


def whole_scratch(problem: Problem, kernel: Kernel[Any], config: Any) -> int:
    """Return the scratch of the product in one piece. The sizes may be symbolic."""
    return (kernel.scratch if kernel.traceable else deferred(kernel.scratch))(problem, config)


def fits(problem: Problem, kernel: Kernel[Any], config: Any, limit: int) -> bool:
    """Return whether there is a `schedule`. The sizes may be symbolic."""
    return whole_scratch(problem, kernel, config) <= limit or bool(
        deferred(panel_shape)(problem, kernel, config, limit)
    )


def panel_shape(problem: Problem, kernel: Kernel[Any], config: Any, limit: int) -> tuple[int, ...] | None:
    """Return the part of `c` to compute at a time, or None if even the smallest needs over `limit` bytes."""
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
    """Return a launch of the whole product within `limit` bytes of scratch, or None if there is none.

    The sizes may be symbolic.
    """
    if (scratch := whole_scratch(problem, kernel, config)) <= limit:
        return Schedule(
            (kernel.build if kernel.traceable else deferred(kernel.build))(problem, config), scratch
        )
    if not (panelled := _in_panels(problem, kernel, config, limit)):
        return None
    return Schedule(attribute(panelled, "launch"), attribute(panelled, "scratch"))


@deferred
def _in_panels(problem: Problem, kernel: Kernel[Any], config: Any, limit: int) -> Schedule | None:
    if (shape := panel_shape(problem, kernel, config, limit)) is None:
        return None
    build = cache(lambda panel: Schedule(kernel.build(panel, config), kernel.scratch(panel, config)))
    steps = [(build(panel), swapped, offsets) for panel, swapped, offsets in _cut(problem, kernel, shape)]

    slots, scalars = [operand.slot for operand in operands(problem)], first_scalar(problem)

    def launch(stream: Stream, *given: Any) -> None:
        for step, swapped, offsets in steps:
            a, b, *others = (given[slot] + offset for slot, offset in zip(slots, offsets, strict=True))
            addresses = (b, a, *others) if swapped else (a, b, *others)
            step.launch(stream, *arguments(addresses, given[Slot.SCRATCH], given[scalars:]))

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
    """For each axis of an array, the slices that panels of this shape cut it into."""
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
