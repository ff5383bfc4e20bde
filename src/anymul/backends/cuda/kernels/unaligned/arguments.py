"""The unaligned kernel's config, and the arguments that its program takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from anymul.backends.base import round_up
from anymul.backends.cuda.common.product import Tiling
from anymul.backends.cuda.common.scheduler import TileOrder
from anymul.backends.cuda.steps import Number
from anymul.core.dtypes import DType
from anymul.core.problem import ALIGNMENT

GRANULE = 128  # TMA writes to multiples of this many bytes


@dataclass(frozen=True)
class UnalignedTiling(Tiling):
    overlap: int = 0  # columns that neighbouring tiles both compute, so that each stores whole sectors of C

    @property
    def order(self) -> TileOrder:
        return TileOrder(self.band, self.splits, overlap=self.overlap)


class RowMaps(NamedTuple):
    """An operand's contiguous rows behind two tensor maps, which have one row for each `period` of them.

    The first classes have one row more than the rest. A map for each kind keeps copies inside the array.
    """

    first_map: int  # of the program's four
    longer_classes: Number
    pitch: Number
    places: tuple[Number, ...]  # batch strides, counted in rows
    transposed: bool  # the rows run across K


@dataclass(frozen=True)
class RowClassLayout:
    """A tile in shared memory, with its rows grouped by class. `device.row_classes` explains it."""

    rows: int
    columns: int  # in a row
    dtype: DType

    @property
    def period(self) -> int:
        return ALIGNMENT // self.dtype.itemsize

    @property
    def pitch(self) -> int:
        return self.columns * self.dtype.itemsize + ALIGNMENT

    @property
    def copied_bytes(self) -> int:
        """The bytes that TMA copies for each class."""
        return self.rows // self.period * self.pitch

    @property
    def class_bytes(self) -> int:
        return round_up(self.copied_bytes, GRANULE)

    @property
    def nbytes(self) -> int:
        return self.period * self.class_bytes


@dataclass(frozen=True)
class UnalignedSizes:
    """The program's compile-time sizes."""

    depth: int
    stages: int
    a: RowClassLayout
    b: RowClassLayout
    # A's rows go by class, be they rows or K, so that those that a warp reads together share no bank.
    row_period: int
    k_period: int
    staging_bytes: int  # for `sectors`, or 0 if C is not stored by it
    ping_pong: bool  # each warpgroup splits its terms while the other multiplies
    converting_registers: int
    fetching_registers: int = 24

    @property
    def stage_bytes(self) -> int:
        return self.a.nbytes + self.b.nbytes

    # The offsets of what follows the stages.

    @property
    def staging(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def barriers(self) -> int:
        return self.staging + self.staging_bytes

    @property
    def flags(self) -> int:
        return self.barriers + 2 * GRANULE

    @property
    def nbytes(self) -> int:
        return self.flags + GRANULE
