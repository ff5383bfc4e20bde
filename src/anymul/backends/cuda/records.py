"""The records that programs take as arguments. Fields with a plain type are compile-time constants."""

from __future__ import annotations

import math
from typing import NamedTuple

from anymul.backends.cuda.steps import EXTRAS, C, Number, Pointer, Scalar, TensorMap
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.epilogue.program import Program
from anymul.core.problem import ALIGNMENT, Problem, View

GROUP_ROWS = 64  # of a Hopper tile, for each warpgroup
GUARD_CELL = 128  # the float32 guard gives one verdict to a square of this side
DIGIT_CELL = 256  # this many lines of an integer operand share a count of digits
PAIRS, TRIPLES, NATIVE = range(3)  # the guard's verdicts
WORD = dtypes.int32  # of notes, counts and flags

Stride = Number | int | None  # a unit stride is the constant 1, which lets the compiler use vectors


class Matrix(NamedTuple):
    """A stack of matrices. Strides count real numbers, so a complex element has two."""

    pointer: Pointer
    rows: Number
    columns: Number
    row_stride: Stride
    column_stride: Stride
    batch_strides: tuple[Number, ...]
    dtype: DType
    conjugate: bool = False


class Result(NamedTuple):
    """Where sums go, and what happens to them on the way."""

    c: Matrix  # with two columns for each cell of a complex product
    batch: tuple[Number, ...]
    extras: tuple[Matrix, ...]  # a broadcast axis has the stride None
    scalars: tuple[Scalar, ...]
    product: DType
    epilogue: Program | None
    symmetric: bool


class Feed(NamedTuple):
    """An operand as a main loop reads it: lines (rows of A, columns of B) by K."""

    source: Matrix | TensorMap
    places: tuple[Number, ...] = ()  # batch strides, counted in matrices
    dtype: DType | None = None  # what a `Matrix` is converted to as it is read
    side: int = 0  # 0 for A and 1 for B
    transposed: bool = False  # its blocks are read as K by lines
    compact: bool = False  # a tensor map of complex numbers, whose blocks have half the rows of the real ones
    conjugate: bool = False  # of a compact one
    rim: TensorMap | None = None  # of B, for the columns by which a tile is wider than a power of two
    slots: int = 1  # planes stored for each matrix
    plane_stride: Number | int = 0
    scales: Pointer | None = None  # [matrix, chunk, line]
    counts: Pointer | None = None  # of digits: [matrix, cell]
    pitch: Number | None = None  # of the last axis of `scales` or `counts`


class Schedule(NamedTuple):
    """The work items: `whole` tiles, then each split of each of the `cut` tiles that remain."""

    batch: tuple[Number, ...]
    m: Number
    n: Number
    k: Number
    down: Number  # this and the next two count clusters of tiles
    across: Number
    band: Number
    whole: Number
    cut: Number
    stretch: Number  # the K of one split
    items: Number
    partials: Pointer | None  # [split, cut tile, row, column]
    rows: int
    columns: int
    triangular: bool
    cluster_rows: int
    cluster_columns: int
    overlap: Number | int  # columns that neighbouring tiles share


class Packing(NamedTuple):
    """One operand's share of the packing pass, in blocks of `rows` lines by `columns` of K."""

    source: Matrix
    batch: tuple[Number, ...]
    target: Matrix  # the planes of the distinct matrices, each with aligned runs
    plane_stride: Number
    blocks: Number  # along the lines
    chunks: Number  # along K
    total: Number
    rows: int
    columns: int
    slots: int
    dtype: DType
    side: int
    across_k: bool  # the source runs along its lines
    vector: int  # source elements in one load
    run: int  # of K, that a thread writes side by side
    notes: Pointer | None = None  # one word a block: the guard's note, or a count of digits
    counts: Pointer | None = None
    scales: Pointer | None = None
    scales_pitch: Number | None = None
    wanted: Pointer | None = None  # [matrix, cell]: whether the guard asks for three planes


class Notes(NamedTuple):
    """What the guard reads of one `Packing`."""

    words: Pointer | None
    places: tuple[Number, ...]
    blocks: Number
    chunks: Number
    wanted: Pointer | None
    lines: int  # in a block


class Gate(NamedTuple):
    """Lets a launch compute only the tiles that the guard gave to its tier."""

    tier: int
    a: Notes
    b: Notes
    k: Number
    down: Number
    across: Number
    verdicts: Pointer | None  # [matrix, cell row, cell column]
    busy: Pointer | None  # for each tier, whether it has a cell
    chunk: int


def needs_wide_indices(problem: Problem) -> bool:
    return max(problem.count, problem.m, problem.n, problem.k) >= 2**29


def numbers(values: tuple[int, ...], wide: bool = False) -> tuple[Number, ...]:
    return tuple(Number(value, wide) for value in values)


def distinct(view: View) -> tuple[int, ...]:
    """The batch, with 1 along each axis on which the operand is broadcast."""
    return tuple(n if stride else 1 for n, stride in view.axes()[:-2])


def places(batch: tuple[int, ...]) -> tuple[int, ...]:
    """The batch strides of whatever is kept for each of these matrices, counted in matrices."""
    return tuple(math.prod(batch[i + 1 :]) * (n > 1) for i, n in enumerate(batch))


def is_across_k(view: View) -> bool:
    """Whether an operand whose rows are its lines runs from line to line in memory."""
    return 0 < abs(view.row_stride) < abs(view.column_stride)


def vector_length(view: View) -> int:
    """How many consecutive elements can always be moved as one aligned access, edges included."""
    if not view.aligned or 1 not in view.strides[-2:]:
        return 1
    run = -1 if view.column_stride == 1 else -2
    others = [stride for axis, stride in enumerate(view.strides, -len(view.strides)) if axis != run]
    return math.gcd(ALIGNMENT // view.dtype.itemsize, view.shape[run], *others)


def matrix(view: View, pointer: Pointer, wide: bool) -> Matrix:
    parts, vector = 1 + view.dtype.is_complex, vector_length(view)

    def size(axis: int) -> Number:
        return Number(view.shape[axis], wide, vector if view.strides[axis] == 1 else 1)

    def stride(value: int) -> Number:
        return Number(value * parts, True, vector * parts)

    row_stride, column_stride = (parts if value == 1 else stride(value) for value in view.strides[-2:])
    batch_strides = tuple(map(stride, view.batch_strides))
    return Matrix(
        pointer, size(-2), size(-1), row_stride, column_stride, batch_strides, view.dtype, view.conjugate
    )


def pointer_to(view: View, slot: int) -> Pointer:
    return Pointer(slot, view.dtype.real, view.aligned)


def as_reals(view: View) -> View:
    """A row-major complex matrix as the real one with twice the columns."""
    *outer, (columns, _) = view.axes()
    axes = [(n, 2 * stride) for n, stride in outer] + [(2 * columns, 1)]
    return View(view.dtype.real, (), (), view.aligned).with_axes(axes)


def result(problem: Problem, symmetric: bool = False) -> Result:
    wide, view = needs_wide_indices(problem), problem.c
    if problem.dtype.is_complex and view.row_major:
        view = as_reals(view)
    c = matrix(view, pointer_to(view, C), wide)
    if problem.dtype.is_complex and view.dtype.is_complex:
        c = c._replace(columns=Number(2 * view.columns, wide, 2))

    def extra(slot: int, view: View) -> Matrix:
        record = matrix(view, pointer_to(view, slot), wide)
        return record._replace(
            row_stride=record.row_stride if view.row_stride else None,
            column_stride=record.column_stride if view.column_stride else None,
        )

    extras = tuple(extra(slot, view) for slot, view in enumerate(problem.extras, EXTRAS))
    program, first = problem.epilogue, EXTRAS + len(extras)
    scalars = tuple(Scalar(first + i, program.dtype) for i in range(program.scalars)) if program else ()
    return Result(c, numbers(problem.batch, wide), extras, scalars, problem.dtype, program, symmetric)
