"""How panels of host arrays lie in a device's memory, and the order in which they pass through it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from anymul import settings
from anymul.backends.base import Kernel
from anymul.core.problem import Problem, View, dense
from anymul.dispatch import panels

PANEL_BYTES = 256 << 20  # long enough to fill a GPU, and short enough that the first and last wait is small
SLOT_ALIGNMENT = 512
Region = tuple[slice, ...]


def is_column_major(view: View) -> bool:
    return 0 < abs(view.row_stride) < abs(view.column_stride)


def _packed(view: View) -> View:
    """A dense copy that runs the way `view` does, so that no transfer transposes. Broadcasts stay so."""
    if is_column_major(view):
        return _packed(view.T).T
    stored = dense(view.dtype, tuple(n if stride else 1 for n, stride in view.axes()))
    strides = [stride * (n > 1) for n, stride in stored.axes()]
    return replace(stored, shape=view.shape, strides=tuple(strides), conjugate=view.conjugate)


def staged(problem: Problem) -> Problem:
    """The problem on copies of its arrays."""
    a = _packed(problem.a)
    return problem.with_views(a, a.T if problem.symmetric else _packed(problem.b), _packed)


class StagedPanel(NamedTuple):
    problem: Problem
    regions: tuple[Region, ...]  # the part of each of the whole problem's arrays, without its broadcasts


@dataclass(frozen=True)
class Layout:
    """Slots for each array's panels. With two, one is filled or emptied while a kernel uses the other."""

    problem: Problem
    shape: tuple[int, ...]  # of a panel of c
    kernel: Kernel[Any]
    config: Any
    band: int = 1  # how many panels of b stay on the device while those of a go past

    @cached_property
    def _counts(self) -> list[int]:
        """How many panels there are along each axis of c."""
        return [-(-whole // n) for whole, n in zip(self.problem.c.shape, self.shape, strict=True)]

    @property
    def _is_one_triangle(self) -> bool:
        """Whether one panel holds all of a symmetric c. Then b is never sent: a serves for both."""
        return self.problem.symmetric and max(self._counts[-2:]) == 1

    def _panel(self, shape: tuple[int, ...], on_diagonal: bool) -> Problem:
        panel = panels.resized(self.problem, shape)
        return staged(replace(panel, symmetric=panel.symmetric and on_diagonal))

    @cached_property
    def slot_bytes(self) -> list[int]:
        a, b, *results = (_rounded(view.nbytes) for view in self._panel(self.shape, False).views)
        return [a, 0 if self._is_one_triangle else b, *results]

    @cached_property
    def slot_counts(self) -> list[int]:
        *batch, rows, columns = self._counts
        matrices = math.prod(batch)
        results = [min(2, matrices * rows * columns)] * (1 + len(self.problem.extras))
        return [min(2, matrices * rows), min(max(2, self.band), matrices * columns), *results]

    @cached_property
    def scratch(self) -> int:
        """The most scratch of any panel. One at an edge may need more than a full one, to pad odd rows."""
        sizes = [(n, whole % n or n) for whole, n in zip(self.problem.c.shape, self.shape, strict=True)]
        shapes = set(itertools.product(*sizes))
        kinds = {self._panel(shape, on_diagonal=True) for shape in shapes if shape[-2] == shape[-1]}
        if not self._is_one_triangle:
            kinds |= {self._panel(shape, on_diagonal=False) for shape in shapes}
        return min(settings.scratch_limit(), max(self.kernel.scratch(kind, self.config) for kind in kinds))

    @property
    def nbytes(self) -> int:
        return self.scratch + sum(map(math.prod, zip(self.slot_bytes, self.slot_counts, strict=True)))

    def widened(self, limit: int) -> Layout:
        """The layout with as wide a band as fits in `limit` bytes, since a is sent once for each band."""
        *_, rows, columns = self._counts
        if rows == 1 or columns == 1:
            return self
        return replace(self, band=min(columns, 2 + (limit - self.nbytes) // self.slot_bytes[1]))

    def tiles(self) -> Iterator[StagedPanel]:
        """Every panel of c; of a symmetric one, those on and above the diagonal."""
        whole = self.problem
        *batch, rows, columns = panels.slices(whole.c.shape, self.shape)
        bands = [columns[start : start + self.band] for start in range(0, len(columns), self.band)]
        for matrices, band, row in itertools.product(itertools.product(*batch), bands, rows):
            for column in band:
                if whole.symmetric and row.start > column.start:
                    continue
                region, depth = (*matrices, row, column), slice(0, whole.k)
                parts = [(*matrices, row, depth), (*matrices, depth, column)] + [region] * (
                    1 + len(whole.extras)
                )
                panel = self._panel(tuple(part.stop - part.start for part in region), row == column)
                yield StagedPanel(panel, tuple(map(_stored, whole.views, parts)))


def _stored(view: View, region: Region) -> Region:
    return tuple(part if stride else slice(0, 1) for part, stride in zip(region, view.strides, strict=True))


def _rounded(nbytes: int) -> int:
    return -(-nbytes // SLOT_ALIGNMENT) * SLOT_ALIGNMENT
