"""The structs that the shared GPU code takes as arguments, and the constants that it shares with the host.

A field with a plain Python type is a compile-time constant. An operand is A or B.T, so its rows are rows of A
or columns of B, and its columns run along K. A plane is one packed matrix in scratch memory: a copy of an
operand, or one of its split terms, int8 slices or residues.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from anymul.backends.cuda.steps import Number, Pointer, Scalar, TensorMap
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.encoding import Encoding
from anymul.core.epilogue.program import Program

WARPGROUP_ROWS = 64  # the M of one wgmma
GUARD_BLOCK = 128  # a guard makes one decision for each square block of C with this side
ROW_BLOCK = 256  # this many rows of an operand share a count of int8 slices, or of moduli
FP16X3_LEVEL, BF16X6_LEVEL, NATIVE_LEVEL = range(3)  # the float32 guard's fallback levels
WORD = dtypes.int32  # of statistics, counts and flags

Stride = Number | int | None  # a unit stride is the constant 1, which lets the compiler use vectors


class Axes(NamedTuple):
    """The axes of a tensor that make up a matrix's rows and columns, outermost first."""

    row_sizes: tuple[Number, ...]
    row_strides: tuple[Number | int, ...]
    column_sizes: tuple[Number, ...]
    column_strides: tuple[Number | int, ...]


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
    row_index: Pointer | None = None  # [row]: where it lies, counted in `row_stride`
    axes: Axes | None = None  # of a `TensorView`, in the place of `row_stride` and `column_stride`


class Section(NamedTuple):
    """A field of each row of a `QuantizedMatrix`."""

    start: Number  # in bytes
    dtype: DType
    span: int


class QuantizedMatrix(NamedTuple):
    """A stack of quantised B.T, for `common.device.decoding`. Strides count bytes."""

    pointer: Pointer
    rows: Number
    columns: Number
    row_stride: Number
    batch_strides: tuple[Number, ...]
    has_whole_tiles: bool  # along K, so that nothing is masked
    encoding: Encoding
    high_bits: Number | None
    scales: Section
    zeros: Section | None = None
    minimums: Section | None = None
    block_scales: Section | None = None
    block_minimums: Section | None = None
    # Whether 16-bit arithmetic decodes it exactly. Triton 3.6 loses constants if the last field is a struct.
    in_halves: bool = False


class Result(NamedTuple):
    """Where the accumulators go: C, and the epilogue that is applied on the way."""

    c: Matrix  # with two columns for each element of a complex product
    batch: tuple[Number, ...]
    extras: tuple[Matrix, ...]  # a broadcast axis has the stride None
    scalars: tuple[Scalar, ...]
    product: DType
    epilogue: Program | None
    symmetric: bool
    pooling: int = 1  # above 1, C holds one word for each pool of so many columns


class OperandDescriptor(NamedTuple):
    """How a main loop reads an operand: through pointers or a tensor map, in place or from packed planes."""

    source: Matrix | TensorMap | QuantizedMatrix
    places: tuple[Number, ...] = ()  # batch strides, counted in matrices
    dtype: DType | None = None  # what a `Matrix` is converted to as it is read
    side: int = 0  # 0 for A and 1 for B
    transposed: bool = False  # its blocks are read as K by rows
    compact: bool = False  # a tensor map of complex numbers, whose blocks have half the rows of the real ones
    conjugate: bool = False  # of a compact one
    n_remainder: TensorMap | None = None  # of B, for the columns by which a tile is wider than a power of two
    plane_count: int = 1  # planes stored for each matrix
    plane_stride: Number | int = 0
    scales: Pointer | None = None  # [matrix, interval of K, row]
    counts: Pointer | None = None  # of slices: [matrix, block of rows]
    pitch: Number | None = None  # of the last axis of `scales` or `counts`
    quantized: bool = False  # `source` is a `QuantizedMatrix`, which is decoded to `dtype`


class Groups(NamedTuple):
    """The runs into which a grouped product's offsets cut M or K."""

    offsets: Pointer
    stride: Number
    size: Number  # of `offsets`
    length: Number  # of the axis that they cut
    parts: int  # real numbers along that axis for each element
    swapped: bool  # the product is transposed, so the groups' rows are its tiles' columns


class RowRanges(NamedTuple):
    """An operand's words of range statistics for the element guard, one for each row and span of K."""

    words: Pointer  # [matrix, span, row]
    places: tuple[Number, ...]
    rows: Number


class ElementGuard(NamedTuple):
    """What inline FP16x3 leaves for the launch that redoes the elements which it cannot vouch for."""

    a: RowRanges
    b: RowRanges
    spans: Number
    busy: Pointer  # its word `NATIVE_LEVEL` says whether any element may be rejected


class Schedule(NamedTuple):
    """The tile scheduler's work items: `whole_tiles`, then each split-K slice of the `split_tiles`."""

    batch: tuple[Number, ...]
    m: Number
    n: Number
    k: Number
    down: Number  # this and the next two count clusters of tiles
    across: Number
    group_m: Number  # rows of clusters in a raster group
    whole_tiles: Number
    split_tiles: Number
    k_per_split: Number
    items: Number
    partials: Pointer | None  # [split, tile, row, column]
    rows: int
    columns: int
    triangular: bool
    cluster_rows: int
    cluster_columns: int
    overlap: Number | int  # columns that neighbouring tiles share
    groups: Groups | None = None
    guard: ElementGuard | None = None
    span: int = 0  # a work item sums each run of this much of K apart, unless it is 0
    carries: Pointer | None = None  # [block, row, column]: the sum of the spans so far
    ragged_m: bool = False  # then `items` is only an upper bound
    ragged_k: bool = False
    run: Number | None = None  # tiles side by side in each item of a pooled product


class Packing(NamedTuple):
    """One operand's job in the packing pass, which takes it in blocks of `rows` by `columns` of K."""

    source: Matrix
    batch: tuple[Number, ...]
    target: Matrix  # the planes of the distinct matrices, each with aligned runs
    plane_stride: Number
    blocks: Number  # along the rows
    k_blocks: Number  # along K
    total: Number
    rows: int
    columns: int
    plane_count: int
    dtype: DType
    side: int
    across_k: bool  # the source runs along its rows
    vector: int  # source elements in one load
    run: int  # of K, that a thread writes side by side
    statistics: Pointer | None = None  # one word a block: its range statistics, or a count of slices
    counts: Pointer | None = None
    scales: Pointer | None = None
    scales_pitch: Number | None = None
    by_row: bool = False  # each of `scales` is a word of the element guard
    wanted: Pointer | None = None  # [matrix, block of rows]: whether the guard asks for BF16x6


class RangeStatistics(NamedTuple):
    """The words that one `Packing` leaves for the float32 guard, one for each of its blocks."""

    words: Pointer | None
    places: tuple[Number, ...]
    blocks: Number
    k_blocks: Number
    wanted: Pointer | None
    rows: int  # in a block


class Ranges(NamedTuple):
    """What the float32 guard decides from: both operands' statistics for each `interval` of K."""

    a: RangeStatistics
    b: RangeStatistics
    k: Number
    interval: int


class TilePredicate(NamedTuple):
    """Lets a launch compute only the tiles in those guard blocks that were given to its `level`."""

    level: int
    ranges: Ranges | None  # of the float32 guard
    down: Number  # this and the next count guard blocks
    across: Number
    levels: Pointer | None  # [matrix, down, across]; with None, each tile works its level out from `ranges`
    busy: Pointer | None  # for each level, whether it has a block
    may_be_idle: bool = True  # the launch reads `busy` first, and may end at once


class DensePartials(NamedTuple):
    """Split-K partial sums that lie as [split, matrix, row, column]."""

    pointer: Pointer
    elements: Number  # real numbers in each split


@dataclass(frozen=True)
class ReductionSizes:
    """The share of the split-K reduction that one block takes."""

    rows: int
    columns: int
    lanes: int  # threads that share an element and divide its splits. With several, `rows` is 1
    at_once: int  # splits that a thread loads before it adds
    in_order: bool = False  # it adds them one after another, and not in pairs
