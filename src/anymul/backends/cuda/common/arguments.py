"""The records that programs take as arguments. Fields with a plain type are compile-time constants."""

from __future__ import annotations

from typing import NamedTuple

from anymul.backends.cuda.steps import Number, Pointer, Scalar, TensorMap
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.epilogue.program import Program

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
