"""`numpy.matmul`'s shape rules, and the folding that reduces a call to its simplest `Problem`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from anymul.core.dtypes import DType
from anymul.core.problem import Problem, View, dense


@dataclass(frozen=True)
class Shapes:
    """The operands as stacks of matrices over one batch, and where the result's axes go."""

    a: View
    b: View
    kept: tuple[bool, bool]  # whether the result has an axis for M, and for N: a vector operand has none
    places: tuple[int, ...]  # the result's axes, in the order batch, M, N

    @property
    def result(self) -> tuple[int, ...]:
        core = [n for n, kept in zip((self.a.rows, self.b.columns), self.kept, strict=True) if kept]
        lengths = dict(zip(self.places, (*self.a.shape[:-2], *core), strict=True))
        return tuple(lengths[axis] for axis in range(len(lengths)))

    def fresh(self, dtype: DType, order: str) -> View:
        """The layout of a new result. "K" nests the batch as the operands do."""
        if order == "F":
            return dense(dtype, self.result, tuple(reversed(range(len(self.result)))))
        if order == "C":
            return dense(dtype, self.result)
        rank = len(self.a.shape) - 2
        nestings = {
            tuple(sorted(range(rank), key=lambda axis: -abs(view.strides[axis])))
            for view in (self.a, self.b)
            if all(stride or n == 1 for n, stride in view.axes()[:rank])
        }
        nesting = nestings.pop() if len(nestings) == 1 else range(rank)
        return dense(dtype, self.result, (*(self.places[axis] for axis in nesting), *self.places[rank:]))

    def as_matrices(self, view: View) -> View:
        """An array that broadcasts against the result, as a stack of M by N matrices."""
        axes = broadcast(view, self.result).permuted(self.places).axes()
        if not self.kept[1]:
            axes.append((1, 0))
        if not self.kept[0]:
            axes.insert(-1, (1, 0))
        return view.with_axes(axes)


def arrange(a: View, b: View, out: View | None, axes: Sequence[Any] | None) -> Shapes:
    """Apply the rules for vectors, `axes=` and broadcasting. Raises what NumPy raises."""
    call = partial("{} @ {}".format, a.shape, b.shape)  # the text of symbolic sizes would guard on them
    if not a.shape or not b.shape:
        raise ValueError(f"matmul: an operand of {call()} does not have enough dimensions; use * for scalars")
    a_axes, b_axes, result_axes = entries(axes)
    kept = (len(a.shape) > 1, len(b.shape) > 1)
    a = a.permuted(core_last(len(a.shape), 1 + kept[0], a_axes))
    b = b.permuted(core_last(len(b.shape), 1 + kept[1], b_axes))
    a = a if kept[0] else a.with_axes([(1, 0), *a.axes()])
    b = b if kept[1] else b.with_axes([*b.axes(), (1, 0)])
    if a.columns != b.rows:
        raise ValueError(f"matmul: mismatch in the core dimension of {call()}: {a.columns} is not {b.rows}")
    # `np.broadcast_shapes` takes only half as many axes as an array may have.
    lengths = itertools.zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1)
    batch = tuple(y if x == 1 else x for x, y in lengths)[::-1]
    if not broadcasts(b.shape[:-2], batch):
        raise ValueError(f"matmul: the batches of {call()} could not be broadcast together")

    places = core_last(len(batch) + sum(kept), sum(kept), result_axes)
    if out is not None and len(out.shape) >= len(places):
        # As in NumPy, the batch may broadcast up to that of `out`, but never down.
        places = core_last(len(out.shape), sum(kept), result_axes)
        wider = out.permuted(places).shape[: len(places) - sum(kept)]
        if broadcasts(batch, wider):
            batch = wider
        else:
            places = core_last(len(batch) + sum(kept), sum(kept), result_axes)
    a, b = (broadcast(view, (*batch, *view.shape[-2:])) for view in (a, b))
    shapes = Shapes(a, b, kept, places)
    # Also as in NumPy, `out` may lack leading axes of length 1.
    if out is not None and (1,) * (len(places) - len(out.shape)) + out.shape != shapes.result:
        raise ValueError(
            f"matmul: non-broadcastable out of shape {out.shape}: {call()} gives {shapes.result}"
        )
    return shapes


def entries(axes: Sequence[Any] | None) -> Sequence[Any]:
    """What `axes=` says of each operand and of the result."""
    if axes is not None and len(axes) != 3:
        raise ValueError(f"matmul: axes needs an entry for each operand and for the result, not {axes}")
    return axes or (None, None, None)


def core_last(rank: int, core: int, entry: Any) -> tuple[int, ...]:
    """The permutation that moves the `core` axes named by an entry of `axes=` to the end."""
    if entry is None:
        return tuple(range(rank))
    named = entry if isinstance(entry, tuple) else (operator.index(entry),)
    if len(named) != core:
        raise np.exceptions.AxisError(f"matmul: the entry {entry} of axes should name {core} axes")
    named = normalize_axis_tuple(named, rank)
    return (*(axis for axis in range(rank) if axis not in named), *named)


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    tail = target[len(target) - len(shape) :]
    return len(shape) <= len(target) and all(n in (1, goal) for n, goal in zip(shape, tail, strict=True))


def check_broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    if not broadcasts(shape, target):
        raise ValueError(f"matmul: an array of shape {shape} could not be broadcast to {target}")


def broadcast(view: View, shape: tuple[int, ...]) -> View:
    check_broadcasts(view.shape, shape)
    axes = [(1, 0)] * (len(shape) - len(view.shape)) + view.axes()
    return view.with_axes(
        [(goal, stride * (n == goal)) for goal, (n, stride) in zip(shape, axes, strict=True)]
    )


def fold(problem: Problem) -> tuple[Problem, bool]:
    """The same product with the fewest batch axes, and with `c` running along its rows.

    Also returns whether it was transposed, so that `a` and `b` have changed places.
    """
    axes = [axis for axis, n in enumerate(problem.batch) if n > 1]
    order = (*sorted(axes, key=lambda axis: -abs(problem.c.strides[axis])), -2, -1)
    problem = _with_all(problem, [view.permuted(order) for view in problem.views])
    for axis in reversed(range(len(axes) - 1)):
        merged = _merged(problem.views, axis, axis + 1)
        problem = _with_all(problem, merged) if merged else problem
    if problem.batch_invariant:  # whose N must be the caller's, and whose operands must keep their sides
        return _fold_into_rows(problem), False
    problem = _fold_into_rows(_fold_into_rows(problem).transposed()).transposed()
    c = problem.c
    swapped = c.rows > 1 and abs(c.row_stride) < abs(c.column_stride)
    return (problem.transposed() if swapped else problem), swapped


def _fold_into_rows(problem: Problem) -> Problem:
    """Matrices that share one `b` are one taller matrix, if their rows are evenly spaced."""
    for axis in reversed(range(len(problem.batch))):
        a, b, *results = problem.views
        if b.strides[axis] == 0 and (merged := _merged((a, *results), axis, -2)):
            b = b.with_axes(b.axes()[:axis] + b.axes()[axis + 1 :])
            problem = _with_all(problem, [merged[0], b, *merged[1:]])
    return problem


def _merged(views: Sequence[View], axis: int, into: int) -> list[View] | None:
    """The views with `axis` merged into a later one, if one stride can walk both in each of them."""
    for outer, inner in ((axis, into), (into, axis)):
        if all(v.shape[outer] == 1 or v.strides[outer] == v.shape[inner] * v.strides[inner] for v in views):
            merged = []
            for view in views:
                axes = view.axes()
                axes[into] = (view.shape[axis] * view.shape[into], view.strides[inner])
                merged.append(view.with_axes(axes[:axis] + axes[axis + 1 :]))
            return merged
    return None


def _with_all(problem: Problem, views: Sequence[View]) -> Problem:
    a, b, c, *extras = views
    return replace(problem, a=a, b=b, c=c, extras=tuple(extras))
