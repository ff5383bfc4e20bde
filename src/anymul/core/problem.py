"""What a kernel is asked to compute: sizes, types and layouts, with no pointers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Flag, auto
from functools import cached_property, partial, wraps
from typing import Any, TypeVar, cast

from anymul.core.dtypes import DType
from anymul.core.encoding import Encoding
from anymul.core.epilogue.program import Program
from anymul.core.semirings import Semiring, element_type, working_type
from anymul.core.symbolic import maximum, minimum

ALIGNMENT = 16  # the widest alignment, in bytes, that any kernel asks of an address
POOL_STRIDE = 8  # a pool's columns lie this far apart, as do those of one thread in a tensor core's tile


@dataclass(frozen=True)
class View:
    """How an array lies in memory, relative to the address of its first element.

    Strides count elements and may be zero or negative. In a `Problem` the shape is
    `(*batch, rows, columns)`, and an axis of length 1 has stride 0.
    """

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = False  # the address is known to be a multiple of ALIGNMENT
    conjugate: bool = False

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def row_stride(self) -> int:
        return self.strides[-2]

    @property
    def column_stride(self) -> int:
        return self.strides[-1]

    @property
    def batch_strides(self) -> tuple[int, ...]:
        return self.strides[:-2]

    @property
    def row_major(self) -> bool:
        return self.columns == 1 or self.column_stride == 1

    @property
    def column_major(self) -> bool:
        return self.rows == 1 or self.row_stride == 1

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    @property
    def is_in_c_order(self) -> bool:
        return self.strides == dense(self.dtype, self.shape).strides

    @cached_property
    def nbytes(self) -> int:
        """The bytes that a pass over the array touches, counting broadcast elements once."""
        return self.dtype.itemsize * math.prod(n for n, stride in self.axes() if stride)

    @property
    def span(self) -> tuple[int, int]:
        """The byte offsets at which the array starts and just past where it ends."""
        reach = [(n - 1) * stride for n, stride in self.axes()]
        before = sum(minimum(r, 0) for r in reach)
        return before * self.dtype.itemsize, (sum(reach) - before + 1) * self.dtype.itemsize

    @cached_property
    def T(self) -> View:
        *batch, rows, columns = self.axes()
        return self.with_axes([*batch, columns, rows])

    def axes(self) -> list[tuple[int, int]]:
        """The length and stride of each axis."""
        return list(zip(self.shape, self.strides, strict=True))

    def with_axes(self, axes: list[tuple[int, int]]) -> View:
        shape, strides = [n for n, _ in axes], [0 if n == 1 else stride for n, stride in axes]
        return View(self.dtype, tuple(shape), tuple(strides), self.aligned, self.conjugate)

    def permuted(self, order: tuple[int, ...]) -> View:
        return self.with_axes([(self.shape[axis], self.strides[axis]) for axis in order])

    def resized(self, axis: int, length: int) -> View:
        axes = self.axes()
        axes[axis] = (length, self.strides[axis])
        return self.with_axes(axes)


Axes = tuple[tuple[int, int], ...]  # lengths and strides, outermost first


@dataclass(frozen=True)
class TensorView(View):
    """A stack of matrices whose rows or columns span several axes of a tensor.

    `shape` has their totals and `strides` the innermost axis's, or 1 if any of them is contiguous: enough for
    a cost model. Only a kernel with `Feature.GATHER` is given one.
    """

    row_axes: Axes = ()  # none if one stride walks them
    column_axes: Axes = ()

    @staticmethod
    def of(like: View, batch: Sequence[tuple[int, int]], *sides: Sequence[tuple[int, int]]) -> View:
        """Return a view of the same memory with these axes for the batch, the rows and the columns."""
        if all(len(axes) < 2 for axes in sides):
            return like.with_axes([*batch, *(axes[0] if axes else (1, 0) for axes in sides)])
        strides = [[0, *(stride for _, stride in axes)] for axes in sides]
        core = [
            (math.prod(n for n, _ in axes), 1 if 1 in x else x[-1])
            for axes, x in zip(sides, strides, strict=True)
        ]
        view = like.with_axes([*batch, *core])
        rows, columns = (tuple(axes) if len(axes) > 1 else () for axes in sides)
        return TensorView(view.dtype, view.shape, view.strides, view.aligned, view.conjugate, rows, columns)

    @cached_property
    def T(self) -> View:
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return replace(
            self, shape=shape, strides=strides, row_axes=self.column_axes, column_axes=self.row_axes
        )

    @property
    def sides(self) -> tuple[Axes, Axes]:
        """The axes of the rows, and of the columns."""
        *_, rows, columns = self.axes()
        return self.row_axes or (rows,), self.column_axes or (columns,)

    @property
    def span(self) -> tuple[int, int]:
        return super().with_axes([*self.axes()[:-2], *self.sides[0], *self.sides[1]]).span

    def with_axes(self, axes: list[tuple[int, int]]) -> View:
        """Return the view with another batch. Its matrices cannot be cut or permuted."""
        view = super().with_axes(axes)
        assert (view.shape[-2:], view.strides[-2:]) == (self.shape[-2:], self.strides[-2:])
        return replace(self, shape=view.shape, strides=view.strides)


def dense(dtype: DType, shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> View:
    """A fresh allocation whose axes lie in `order`, outermost first; by default C order."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= maximum(shape[axis], 1)
    return View(dtype, shape, tuple(strides), aligned=True)


class Feature(Flag):
    """What a problem may ask beyond the plain product. A kernel that ignored one would be wrong."""

    EPILOGUE = auto()
    SYMMETRY = auto()  # `a @ a.T` (SYRK), whose halves must agree bit for bit
    SYMMETRIC_EPILOGUE = auto()  # both of those at once
    SYMMETRIC_DISTANCE = auto()  # likewise, but under a semiring, or with extras that mirror each other
    BATCH_INVARIANCE = auto()  # the order of each sum follows from N, K and the dtypes alone
    GROUPS = auto()  # each matrix of the batch has only its own run of M, or of K
    INDEXED_ROWS = auto()  # a grouped product reads A's rows through an index
    MODULUS = auto()
    GATHER = auto()  # M, N or K spans several axes: a view is a `TensorView`
    QUANTIZED = auto()  # the dtype of B is an `Encoding`, or that of A once a kernel has transposed it
    FP8_PAIR = auto()  # both are, of e4m3 with a scale for each run of K
    SEMIRING = auto()  # other operations in the place of multiply and add
    FORMULA = auto()  # a semiring or metric that takes several passes (`dispatch.semirings`)
    POOLING = auto()  # an epilogue that reduces along a row


@dataclass(frozen=True)
class Problem:
    """`c = epilogue(a @ b)` for each index of the batch. No size is zero, and `c` overlaps nothing.

    Kernels convert `a` and `b` to `dtype` as they read them (never to a lower `DType.rank`) and sum in
    `dtype.accumulator`. Integer sums wrap to `dtype` before the epilogue; float sums reach it unrounded.
    Without an epilogue `c.dtype` is `dtype`. With a `modulus` the operands keep their own integer values.
    """

    a: View
    b: View
    c: View
    dtype: DType
    precision: str = "full"
    epilogue: Program | None = None
    extras: tuple[View, ...] = ()  # the epilogue's arrays, each broadcast to the shape of c
    modulus: int | None = None
    symmetric: bool = False  # b is a.T in the same memory, and any epilogue is symmetric: so is c
    semiring: Semiring | None = None
    # Above 1, each run of `POOL_STRIDE * pooling` columns is stored as the `POOL_STRIDE` minima of its pools.
    pooling: int = 1
    batch_invariant: bool = field(default=False, kw_only=True)
    # "m", "k", or once transposed "n": matrix g of the batch has only the run of that axis which ends at
    # offset g. The offsets are the last of `extras`. The batch has one axis, and what is cut is broadcast.
    ragged: str | None = field(default=None, kw_only=True)
    # Row i of the axis that is cut lies at row `index[i]` of its operand. The index, which is trusted, is the
    # extra before the offsets.
    indexed: bool = field(default=False, kw_only=True)

    # The cost models ask for sizes, and look the problem up, once for each of hundreds of configs.

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.views, self.dtype, self.epilogue))

    def __reduce__(self) -> tuple[Any, ...]:
        """A hash holds in one process only, so it must not travel."""
        return partial(Problem, **{each.name: getattr(self, each.name) for each in fields(self)}), ()

    @cached_property
    def batch(self) -> tuple[int, ...]:
        return self.c.shape[:-2]

    @cached_property
    def count(self) -> int:
        """The number of matrices in the batch."""
        return math.prod(self.batch)

    @cached_property
    def m(self) -> int:
        return self.c.rows

    @cached_property
    def n(self) -> int:
        return self.c.columns

    @cached_property
    def k(self) -> int:
        return self.a.columns

    @cached_property
    def views(self) -> tuple[View, ...]:
        return (self.a, self.b, self.c, *self.extras)

    @cached_property
    def features(self) -> Feature:
        asked = Feature.EPILOGUE if self.epilogue else Feature(0)
        asked |= Feature.BATCH_INVARIANCE if self.batch_invariant else Feature(0)
        asked |= Feature.GROUPS if self.ragged else Feature(0)
        asked |= Feature.INDEXED_ROWS if self.indexed else Feature(0)
        asked |= Feature.SYMMETRY if self.symmetric else Feature(0)
        if self.symmetric and self.epilogue:
            is_distance = self.semiring or any(any(view.strides[-2:]) for view in self.extras)
            asked |= Feature.SYMMETRIC_DISTANCE if is_distance else Feature.SYMMETRIC_EPILOGUE
        asked |= Feature.GATHER if TensorView in map(type, self.views) else Feature(0)
        encoded = sum(isinstance(view.dtype, Encoding) for view in (self.a, self.b))
        asked |= (Feature(0), Feature.QUANTIZED, Feature.QUANTIZED | Feature.FP8_PAIR)[encoded]
        asked |= Feature.POOLING if self.pooling > 1 else Feature(0)
        if semiring := self.semiring:
            element = element_type(semiring, self.a.dtype, self.b.dtype, self.dtype)
            is_one_fold = semiring.add and element is working_type(self.dtype)
            asked |= Feature.SEMIRING if is_one_fold else Feature.FORMULA
        return asked | (Feature(0) if self.modulus is None else Feature.MODULUS)

    @cached_property
    def operations(self) -> int:
        count = 1 if self.ragged else self.count
        return (8 if self.dtype.is_complex else 2) * count * self.m * self.n * self.k

    @cached_property
    def nbytes(self) -> int:
        """The least memory traffic: every array passed over once."""
        return sum(view.nbytes for view in self.views)

    def __str__(self) -> str:
        batch = "".join(f"{n} x " for n in self.batch)
        a, b = (f"({view.rows}, {view.columns}) {view.dtype}" for view in (self.a, self.b))
        gathered = ", over several axes" if Feature.GATHER in self.features else ""
        semiring = f" by {self.semiring}" if self.semiring else ""
        return f"{batch}{a} @ {b} -> {self.c.dtype}{semiring}{gathered}"

    def with_views(self, a: View, b: View, results: Callable[[View], View]) -> Problem:
        """The problem on other operands, with `results` applied to `c` and the arrays shaped like it."""
        return replace(self, a=a, b=b, c=results(self.c), extras=tuple(map(results, self.extras)))

    def batched(self) -> Problem:
        """Return the problem with a batch axis of length 1 if it has none."""
        if self.batch:
            return self

        def stacked(view: View) -> View:
            return replace(view, shape=(1, *view.shape), strides=(0, *view.strides))

        return self.with_views(stacked(self.a), stacked(self.b), stacked)

    def plain(self) -> Problem:
        """The product alone, without its epilogue."""
        kept = self.extras[-1 - self.indexed :] if self.ragged else ()
        return replace(self, c=replace(self.c, dtype=self.dtype), epilogue=None, extras=kept)

    def transposed(self) -> Problem:
        """`c.T = b.T @ a.T`: launch it with the addresses of `a` and `b` exchanged."""
        turned = self.with_views(self.b.T, self.a.T, lambda view: view.T)
        return replace(turned, ragged="mn"[self.ragged == "m"]) if self.ragged in ("m", "n") else turned


Function = TypeVar("Function", bound=Callable[..., Any])


def per_problem(function: Function) -> Function:
    """Cache `function(problem, *others)` on the problem itself, by the identity of the other arguments.

    Unlike `functools.cache` it hashes no size, which would guard on every one that is symbolic.
    """

    @wraps(function)
    def cached(problem: Problem, *others: Any) -> Any:
        kept, key = vars(problem).setdefault("_kept", {}), (function, *map(id, others))
        if key not in kept:
            kept[key] = function(problem, *others), others  # while they live, their identities are theirs
        return kept[key][0]

    return cast(Function, cached)
