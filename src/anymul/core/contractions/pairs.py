"""A contraction of two tensors as a matrix product, without moving either where that can be done.

    label in     A  B  C
    batch        x  x  x
    M            x     x      Axes of one group are merged wherever one stride walks them in every array.
    N               x  x      If several are left, the others of M and N become batch axes, or else a
    K            x  x         kernel gathers from them all, or else an array is copied.

Sizes and strides may be symbolic.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import NamedTuple

from anymul.core.contractions.equations import Equation, Term
from anymul.core.dtypes import DType
from anymul.core.problem import TensorView, View, dense
from anymul.core.symbolic import maximum, minimum

A, B, C = range(3)
BATCH, M, N, K = range(4)
_PIECES = (16, 24, 20, 12, 8)  # lengths that fill about a cache line, the best first
_LEAST_ROW = 16  # elements that repay a loop along them
_NEAR = 4  # elements; what a two-qubit quantum gate's own axes leave between neighbours
_FAR_SMALLER = 32
_LONG_SUM = 64  # products that repay storing their sum
_SMALL = 2**15  # multiplications, below which any way is quick


class Groups(NamedTuple):
    """The labels of each group, outermost first."""

    batch: Term
    m: Term
    n: Term
    k: Term

    @staticmethod
    def of(equation: Equation) -> Groups:
        """Return the groups, in the order of the output and, for K, of A."""
        (a, b), c = equation
        return Groups(
            tuple(x for x in c if x in a and x in b),
            tuple(x for x in c if x not in b),
            tuple(x for x in c if x not in a),
            tuple(x for x in a if x in b and x not in c),
        )


class Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]  # in A, B and C; 0 in one that lacks it


_NO_AXIS = Axis(1, (0, 0, 0))


class Pair:
    """The operands of a pairwise step."""

    def __init__(self, equation: Equation, a: View, b: View, long_axis: int) -> None:
        """An axis as long as `long_axis` may stand for M or N, while their others join the batch."""
        self.equation, self.operands, self.long_axis = equation, (a, b), long_axis
        self.terms = (*equation.inputs, equation.output)
        self.lengths = dict(zip(self.terms[A] + self.terms[B], a.shape + b.shape, strict=True))
        self.result = tuple(self.lengths[label] for label in equation.output)
        self.groups = Groups(
            *(tuple(x for x in group if self.lengths[x] != 1) for group in Groups.of(equation))
        )
        self.count, self.m, self.n, self.k = (
            math.prod(self.lengths[x] for x in each) for each in self.groups
        )

    def by_stride(self, labels: Term, array: int, view: View) -> Term:
        """Return the labels as the array nests them, outermost first."""
        strides = dict(zip(self.terms[array], view.strides, strict=True))
        return tuple(sorted(labels, key=lambda label: -abs(strides[label])))

    @cached_property
    def as_stored(self) -> Groups:
        """The groups in the order of the operands' memory.

        The larger operand orders those that both have, unless only the other can stay as it is along K.
        """
        (batch, m, n, k), larger = self.groups, B if len(self.groups.k) > 1 and self.n > self.m else A
        walked = [x for x in (larger, A + B - larger) if len(k) > 1 and self._one_stride_walks(k, x)]
        owners = (batch, larger), (m, A), (n, B), (k, [*walked, larger][0])
        return Groups(*(self.by_stride(labels, array, self.operands[array]) for labels, array in owners))

    def _one_stride_walks(self, labels: Term, array: int) -> bool:
        view = self.operands[array]
        strides = dict(zip(self.terms[array], view.strides, strict=True))
        pairs = itertools.pairwise(self.by_stride(labels, array, view))
        return all(strides[outer] == self.lengths[inner] * strides[inner] for outer, inner in pairs)

    def nested(self, array: int, dtype: DType, labels: Term) -> View:
        """Return a dense layout for the array, with its axes nested as `labels` are."""
        term = self.terms[array]
        order = [*(x for x in term if x not in labels), *labels]
        return dense(dtype, tuple(map(self.lengths.__getitem__, term)), tuple(map(term.index, order)))

    def grouped(self, dtype: DType) -> View:
        """Return the layout in which the result is a stack of matrices, each side nested as its operand."""
        (batch, m, n, _), output = self.as_stored, [x for x in self.terms[C] if self.lengths[x] != 1]
        return self.nested(C, dtype, batch + (n + m if m and output[-1] in m else m + n))

    def suits_c_order(self) -> bool:
        """Return whether a result in C order needs no transposing, and is not far larger than an operand."""
        side = M if self.m > self.n else N  # the smaller operand is read in any order at little cost
        return self.as_stored[side] == self.groups[side] and minimum(self.m, self.n) <= 2 * self.k

    def may_be_symmetric(self) -> bool:
        """Return whether B would be the transpose of A if they had one address."""
        if self.m != self.n or self.m == 1:
            return False
        batch, m, n, k = self.product(self.grouped(self.operands[A].dtype)).axes
        shared = all(axis.strides[A] == axis.strides[B] for axis in batch + k)
        return shared and _of(m, A) == _of(n, B)

    def summed_last(self) -> Term:
        """Return the labels of K to sum in a second step, so that the first is a stack of dot products.

        That is where an operand is a vector, and K's innermost axis is long and not the only one.
        """
        if len(self.groups.k) < 2 or (self.groups.m and self.groups.n):
            return ()
        if self.count * self.m * self.n * self.k <= _SMALL:
            return ()
        axes = self.product(self.grouped(self.operands[A].dtype)).axes[K]
        if len(axes) < 2 or axes[-1].length < _LONG_SUM or 1 not in axes[-1].strides:
            return ()
        labels, inner = list(self.as_stored.k), 1
        while inner != axes[-1].length:
            inner *= self.lengths[labels.pop()]
        return tuple(labels)

    def product(self, c: View, a: View | None = None, b: View | None = None) -> Product:
        """Return the product into `c`, of the operands or of copies with other layouts."""
        return Product(self, (a or self.operands[A], b or self.operands[B], c))

    def rearranged(self, c: View) -> tuple[View | None, ...]:
        """Return layouts for A, B and C with which strides suffice, with None for each that can stay."""
        product, temporary = self.product(c), None
        if not all(product.runs_well(side) or len(_merged(product.axes[side], C)) == 1 for side in (M, N)):
            product = self.product(temporary := self.grouped(c.dtype))
        copies: list[View | None] = []
        for array, side in ((A, M), (B, N)):
            if product.runs_well(side) and len(_merged(product.axes[K], array)) <= 1:
                copies.append(None)
                continue
            view, order = self.operands[array], product.order
            along_k = self.by_stride(order[side] + order.k, array, view)[-1] in order.k
            inner = order[side] + order.k if along_k else order.k + order[side]
            copies.append(self.nested(array, view.dtype, order.batch + inner))
        return (*copies, temporary)


class Product:
    """A pair with a layout for each array, and so with its axes ordered and merged."""

    def __init__(self, pair: Pair, views: tuple[View, View, View]) -> None:
        self.pair, self.views = pair, views
        outputs = (pair.by_stride(labels, C, views[C]) for labels in pair.groups[:K])
        self.order = Groups(*outputs, pair.as_stored.k)  # type: ignore[call-arg]
        strides = [dict(zip(term, x.strides, strict=True)) for term, x in zip(pair.terms, views, strict=True)]
        self.axes = [
            _merged(
                [Axis(pair.lengths[x], tuple(each.get(x, 0) for each in strides)) for x in labels], A, B, C
            )
            for labels in self.order
        ]

    def _contiguous(self, side: int) -> list[Axis]:
        """Return the side's axes along which C or its operand is contiguous or nearly so, C's first."""
        found = []
        for array in (C, side - M):
            near = [axis for axis in self.axes[side] if 0 < abs(axis.strides[array]) <= _NEAR]
            found += [min(near, key=lambda axis: abs(axis.strides[array]))] if near else []
        return found

    def _main(self, side: int) -> Axis:
        """Return the axis that stands for M or N if the others join the batch."""
        axes = self.axes[side] or [_NO_AXIS]
        if len(axes) == 1:
            return axes[0]
        return next(iter(self._contiguous(side)), None) or max(reversed(axes), key=lambda axis: axis.length)

    def _run(self, side: int) -> int:
        main = self._main(side)
        return main.length if all(axis is main for axis in self._contiguous(side)) else 0

    def run(self) -> int:
        """Return the least length that stacking leaves a side with several axes, or 0 if it does not suit."""
        cut = [self._run(side) for side in (M, N) if len(self.axes[side]) > 1]
        return reduce(minimum, cut) if cut and len(self.axes[K]) <= 1 else 0

    def runs_well(self, side: int) -> bool:
        """Return whether little is lost if one axis stands for M or N."""
        pair = self.pair
        if len(self.axes[side]) <= 1 or pair.count * pair.m * pair.n * maximum(pair.k, 1) <= _SMALL:
            return True
        return self._run(side) >= pair.long_axis

    def strides_suffice(self) -> bool:
        return self.pair.k == 0 or (len(self.axes[K]) <= 1 and self.runs_well(M) and self.runs_well(N))

    def is_elementwise(self) -> bool:
        """Return whether nothing is summed and C runs along an axis that both operands have."""
        runs = (axis.strides[C] == 1 and axis.length >= _LEAST_ROW for axis in self.axes[BATCH])
        return self.pair.k == 1 and any(runs)

    def is_interleaved(self) -> bool:
        """Return whether vectors can run along C's contiguous axis, and no matrix product is lost by that."""
        pair, (batch, m, n, k) = self.pair, self.axes
        if pair.k == 0 or len(k) > 1 or (m and n and pair.k > 1):
            return False
        runs = (
            axis.strides[C] == 1 and axis.length >= _LEAST_ROW and all(x in (0, 1) for x in axis.strides)
            for axis in (*batch, *m, *n)
        )
        return any(runs) and ((pair.k == 1 and not (m and n)) or not self.strides_suffice())

    def elementwise(self) -> tuple[View, ...]:
        """Return A, B and C as stacks of single sums, nested as C is."""
        batch = sorted(itertools.chain(*self.axes[:K]), key=lambda axis: -abs(axis.strides[C]))
        (k,) = self.axes[K] or [_NO_AXIS]
        cores = (_NO_AXIS, k), (k, _NO_AXIS), (_NO_AXIS, _NO_AXIS)
        return tuple(self.views[x].with_axes(_of([*batch, *cores[x]], x)) for x in (A, B, C))

    def stacked(self) -> tuple[View, ...]:
        """Return A, B and C with one axis for each of M and N. The others join the batch, a gate's last."""
        m, n = self._main(M), self._main(N)
        k = [Axis(0, (0, 0, 0))] if self.pair.k == 0 else self.axes[K]
        sides = (N, M) if len(k) > 1 and self.pair.m < self.pair.n else (M, N)
        batch = [x for group in (BATCH, *sides) for x in self.axes[group] if x is not m and x is not n]
        return tuple(
            TensorView.of(self.views[array], *(_of(axes, array) for axes in (batch, *core)))
            for array, core in ((A, ([m], k)), (B, (k, [n])), (C, ([m], [n])))
        )

    def gathered(self) -> tuple[tuple[View, ...], bool]:
        """Return A, B and C as stacks whose rows and columns span several axes, and whether transposed.

        Vectors run along N, so that is the side on which C is contiguous, unless that side is tiny.
        """
        batch, m, n, _ = self.axes
        rows, columns = (abs((axes or [_NO_AXIS])[-1].strides[C]) for axes in (m, n))
        pair, swapped = self.pair, bool(m) and (not n or rows < columns)
        wide, other = (pair.m, pair.n) if swapped else (pair.n, pair.m)
        if wide <= _NEAR < other:
            swapped = not swapped
        # The operand on the left is packed again for each block of columns, so it counts for more.
        sizes = pair.m * pair.k * (2 - swapped), pair.n * pair.k * (1 + swapped), pair.m * pair.n
        m, n, k = (self._for_gathering(*each, sizes) for each in ((M, A, C), (N, B, C), (K, A, B)))
        a, b, c = (
            TensorView.of(
                self.views[array], _of(batch, array), *(_of(_merged(x, array), array) for x in core)
            )
            for array, core in ((A, (m, k)), (B, (k, n)), (C, (m, n)))
        )
        a, b, c = (b.T, a.T, c.T) if swapped else (a, b, c)
        return (a, _with_gaps(b), _with_gaps(c)), swapped

    def _for_gathering(self, group: int, first: int, second: int, sizes: Sequence[int]) -> list[Axis]:
        """Return a group's axes so that both its arrays use the cache lines that they touch.

        The larger array nests them, but the contiguous axes go innermost, C's or else the larger's first.
        """
        if len(axes := self.axes[group]) < 2:
            return axes
        larger, smaller = (second, first) if sizes[second] > sizes[first] else (first, second)
        axes = sorted(axes, key=lambda axis: -abs(axis.strides[larger]))
        for array in (smaller, larger) if group == K else (first, C):
            axes.sort(key=lambda axis: axis.strides[array] == 1)
        if group == K and sizes[smaller] * _FAR_SMALLER <= sizes[larger]:  # it stays in the cache
            return axes
        *others, beside, inner = axes
        if 1 in beside.strides and 1 in inner.strides and inner.length > 2 * max(_PIECES):
            # A block must reach along both, so the innermost gives way after a piece.
            for piece in (each for each in _PIECES if inner.length % each == 0):
                pieces = Axis(inner.length // piece, tuple(piece * stride for stride in inner.strides))
                return [*others, pieces, beside, Axis(piece, inner.strides)]
        return axes


def _with_gaps(view: View) -> View:
    """Return the view as a tensor if a gate's axes lie between its columns, which suits gathering too."""
    if type(view) is TensorView or not 1 < view.column_stride <= _NEAR:
        return view
    return TensorView(view.dtype, view.shape, view.strides, view.aligned, view.conjugate)


def _of(axes: Sequence[Axis], array: int) -> list[tuple[int, int]]:
    return [(axis.length, axis.strides[array]) for axis in axes]


def _merged(axes: Sequence[Axis], *arrays: int) -> list[Axis]:
    """Return the axes with neighbours joined wherever one stride walks both, in each of these arrays."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and all(merged[-1].strides[x] == axis.length * axis.strides[x] for x in arrays):
            axis = Axis(merged.pop().length * axis.length, axis.strides)
        merged.append(axis)
    return merged
