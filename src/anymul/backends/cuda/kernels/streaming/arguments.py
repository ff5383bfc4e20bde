"""The streaming kernel's config, and the arguments that its program takes.

A problem's axes are numbered in the order batch, M, N, K. Pitches, strides and offsets count bytes. A work
item is one thread's share of a tile. Its number has a digit for each batch axis, then for its lane along K,
its place down and its place across, and last the two by which a warp divides a tensor-core product.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from anymul.backends.cuda.steps import Number, Pointer
from anymul.core.dtypes import DType

VECTOR = 16  # bytes in the widest access
LINE = 128  # bytes in a line of the cache, and across the banks of shared memory


@dataclass(frozen=True)
class StreamingConfig:
    """How a product is shared among blocks, and a block's tile among threads."""

    recipe: str  # a key of `recipes_for`
    tensor_cores: bool
    matrices: int  # this and the next three are the extents of a block's tile
    rows: int
    columns: int
    depth: int
    own_rows: int  # that one thread reads
    own_columns: int
    run: int  # of K, that a thread reads at a time
    lanes: int  # threads, or warps on the tensor cores, that share an element and divide K
    warps: int
    stages: int  # 1 if the tile holds all of K
    splits: int = 1  # of K, among blocks

    @property
    def group(self) -> int:
        """The rows over which a warp's product spreads its threads."""
        return 8 if self.tensor_cores else 1

    @property
    def quad(self) -> int:
        """The threads among which a warp's product divides K."""
        return 4 if self.tensor_cores else 1


@dataclass(frozen=True)
class Access:
    """How a thread reaches its elements in shared memory."""

    weights: tuple[int, ...]  # what each digit of its item adds to its address
    width: int
    starts: tuple[int, ...]  # of its accesses, from that address
    ranks: tuple[int, ...]  # where each element comes among those that the accesses hold


@dataclass(frozen=True)
class SharedLayout:
    """An operand's tile in shared memory: runs of global memory, each at its own address modulo `VECTOR`."""

    dtype: DType
    conjugate: bool
    read_as: DType
    reused: bool  # by other blocks, which would crowd a few lines of L2 if L1 did not keep it
    offset: int
    aligned: bool  # every tile starts on a vector
    ragged: bool  # some run does not
    axes: tuple[int, ...]  # that number the runs, outermost first
    pitches: tuple[int, ...]
    radices: tuple[int, ...]  # their extents, and then the vectors in a run
    vectors: int
    run_axis: int  # the outermost of a run, and the only one that an edge can cut short
    run_stride: int
    run_item: int  # the bytes of a run that is cut to length 1
    access: Access
    step: int  # from one step along K to the next
    nbytes: int


@dataclass(frozen=True)
class Deposit:
    """How a thread writes its accumulators to shared memory."""

    access: Access
    order: tuple[int, ...]  # its sums by address
    row_weights: tuple[int, ...]  # what each digit of its item adds to its first row
    column_weights: tuple[int, ...]
    limits: tuple[tuple[int, int], ...]  # for each access, the first row and column that put it past the tile


@dataclass(frozen=True)
class StoreLayout:
    """The tile of C in shared memory, on axes that are merged wherever it and C both allow."""

    dtype: DType
    offset: int
    deposit: Deposit
    lanes: int
    lane_pitch: int
    axes: tuple[int | None, ...]  # the outermost of each merger
    pitches: tuple[int, ...]
    radices: tuple[int, ...]  # the last counts vectors
    vector: int  # real numbers that a thread stores side by side
    width: int  # of the loads that fetch them
    vectors: int


@dataclass(frozen=True)
class LoopSizes:
    """The compile-time sizes of the main loop."""

    extents: tuple[int, ...]
    radices: tuple[int, ...]
    k_weights: tuple[int, ...]
    items: int
    primitive: DType
    accumulator: DType
    parts: int  # 2 for a complex product
    pair: int  # 2 on the tensor cores, which take rows in pairs and give a thread two sums for each column
    rows: int
    columns: int
    run: int
    steps: int  # whole ones in a stage
    remainder: int  # of the stage's depth
    period: int  # stages between promotions, or 0
    warps: int
    stages: int
    stage_bytes: int
    shared: int


class StreamedOperand(NamedTuple):
    pointer: Pointer
    strides: tuple[Number | int, ...]
    smem: SharedLayout


class Grid(NamedTuple):
    sizes: tuple[Number, ...]
    counts: tuple[Number | int, ...]  # of blocks
    leap: Number  # along K, from one of a block's stages to its next
