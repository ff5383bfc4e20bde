"""The Hopper kernel's config, and the compile-time sizes that its program takes."""

from __future__ import annotations

from dataclasses import dataclass

from anymul.backends.cuda.common.arguments import WARPGROUP_ROWS
from anymul.backends.cuda.common.product import Tiling
from anymul.backends.cuda.common.scheduler import TileOrder

SHIFT_GRAIN = 16  # elements: an edge tile moves in such steps, so that a box of any type starts on a vector


@dataclass(frozen=True)
class HopperTiling(Tiling):
    """A tiling with the fields that only this kernel has."""

    tail: bool = False  # last-wave split-K
    overlap: int = 0  # columns that neighbouring tiles both compute, so that each stores whole sectors of C
    cluster_rows: int = 1  # tiles, one above another, whose blocks share each multicast of B
    cluster_columns: int = 1  # tiles side by side, which share A
    turns: bool = False  # ping-pong: each warpgroup has its own tile, and stores while the other multiplies

    @property
    def order(self) -> TileOrder:
        return TileOrder(
            self.band, self.splits, self.tail, self.overlap, self.cluster_rows, self.cluster_columns
        )

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns

    @property
    def n_remainder(self) -> int:
        """The tile's columns past a power of two. They have an accumulator of their own."""
        return self.columns - (1 << self.columns.bit_length() - 1)

    @property
    def width(self) -> int:
        """The columns of the first accumulator. Inline FP16x3 needs three more of that size."""
        return min(self.columns, 64) if self.recipe == "inline_pairs" else self.columns - self.n_remainder

    @property
    def warpgroup_rows(self) -> int:
        """The rows of each warpgroup's part of the tile."""
        return self.rows if self.turns else WARPGROUP_ROWS


@dataclass(frozen=True)
class StoreSizes:
    """The compile-time sizes of the epilogue store."""

    piece: int  # columns that are finished at a time
    buffers: int = 0  # for pieces on their way to TMA, if it takes them
    span: int = 0  # pieces that `sectors` stores together, if it does
    group_bytes: int = 0  # of shared memory, for each warpgroup
    overread: int = 128  # `sectors` reads past its last row

    def room(self, groups: int) -> int:
        return groups * self.group_bytes + self.overread if self.span else 0


@dataclass(frozen=True)
class Role:
    warps: int
    registers: int  # of each thread


@dataclass(frozen=True)
class HopperSizes:
    """The program's compile-time sizes."""

    roles: tuple[Role, ...]
    groups: int  # of four warps, that multiply a tile together
    tiles_in_flight: int  # 2 in ping-pong
    cluster: int
    rows: int  # of each warpgroup's part of the tile
    columns: int  # a power of two
    n_remainder: int  # the tile's other columns
    width: int  # of the first accumulator
    depth: int
    stages: int
    gathers: bool  # A is a `Matrix`, and not a tensor map
    indexed: bool  # and its rows are read through an index
    copied_rows: int  # of each warpgroup's part of A
    store: StoreSizes
    room: int  # bytes of shared memory for it, past the compiler's
    alternates: bool = False  # two warpgroups take turns at the tensor cores
    pooling: int = 1
    shifts_rows: bool = False  # see `device.edges`
    shifts_columns: bool = False
