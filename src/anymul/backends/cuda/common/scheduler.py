"""The tile scheduler's host side: how many work items a product has, and in what order blocks take them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cuda.common.arguments import Schedule
from anymul.backends.cuda.common.views import numbers
from anymul.backends.cuda.steps import Arena, Number
from anymul.core.dtypes import DType
from anymul.core.symbolic import maximum, minimum


class TileOrder(NamedTuple):
    """How the tiles of C are walked."""

    group_m: int  # rows of tiles in a raster group, which share B's tiles in L2
    splits: int = 1  # split-K
    last_wave: bool = False  # split only the tiles of the last, partly filled wave
    overlap: int = 0  # columns that neighbouring tiles both compute
    cluster_rows: int = 1
    cluster_columns: int = 1

    @property
    def cluster(self) -> int:
        return self.cluster_rows * self.cluster_columns


class TileScheduler:
    """Numbers the work items: first the tiles that are summed whole, then each split-K slice of the rest.

    `tile` is rows, columns and the K of a stage. A split-K slice is a multiple of `grain`. With `triangle`
    (SYRK), only the tiles on and above the diagonal are visited. `common.device.scheduler` decodes an item.
    """

    def __init__(
        self,
        batch: tuple[int, ...],
        sizes: tuple[int, int, int],
        tile: tuple[int, int, int],
        order: TileOrder,
        *,
        sms: int,
        grain: int,
        triangle: bool,
    ) -> None:
        self.batch, self.order = batch, order
        (self.m, self.n, self.k), (self.rows, self.columns, self.depth) = sizes, tile
        self.down = round_up(ceil_div(self.m, self.rows), order.cluster_rows)
        across = ceil_div(
            maximum(self.n - order.overlap, 1) if order.overlap else self.n, self.columns - order.overlap
        )
        self.across = round_up(across, order.cluster_columns)
        self.triangular = triangle and self.down > 1
        if self.triangular:
            self.down, self.across = ceil_div(self.down, 2), self.across + 1
        self.tiles = math.prod(batch) * self.down * self.across
        self.k_per_split = ceil_div(self.k, order.splits * grain) * grain
        self.splits = 1 if order.splits == 1 else ceil_div(self.k, self.k_per_split)
        self.split_tiles = 0 if self.splits == 1 else self.tiles % sms if order.last_wave else self.tiles
        self.whole_tiles = self.tiles - self.split_tiles
        self.items = self.whole_tiles + self.split_tiles * self.splits

    def schedule(self, arena: Arena, accumulator: DType, wide: bool) -> Schedule:
        """Return the programs' argument, and reserve the partial sums. `wide` asks for 64-bit indices."""
        order, partials = self.order, None
        if self.split_tiles:
            partials = arena.reserve(accumulator, self.split_tiles * self.splits * self.rows * self.columns)
        names = "m", "n", "k", "whole_tiles", "split_tiles", "items"
        sizes: dict[str, Any] = {name: Number(getattr(self, name), wide) for name in names}
        return Schedule(
            **sizes,
            batch=numbers(self.batch, wide),
            down=Number(self.down // order.cluster_rows, wide),
            across=Number(self.across // order.cluster_columns, wide),
            group_m=Number(ceil_div(minimum(order.group_m, self.down), order.cluster_rows), wide),
            k_per_split=Number(self.k_per_split, wide, self.depth),
            partials=partials,
            rows=self.rows,
            columns=self.columns,
            triangular=self.triangular,
            overlap=order.overlap,
            cluster_rows=order.cluster_rows,
            cluster_columns=order.cluster_columns,
        )
