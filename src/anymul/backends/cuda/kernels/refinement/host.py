"""CUDA's `Refiner`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anymul.backends.base import Launch
from anymul.backends.cuda.kernels.refinement import launches, screening
from anymul.backends.cuda.steps import Arena
from anymul.backends.refinement import Formula, PanelRefiner, Screener, Screening, Search
from anymul.core.problem import Problem

if TYPE_CHECKING:
    from anymul.backends.cuda.device import CudaDevice


class CudaScreener(Screener):
    def __init__(self, device: CudaDevice) -> None:
        self.device = device

    def pairs(self, nbytes: int, rows: int, columns: int, k: int) -> int:
        return nbytes // 8 * screening.pooling(self.device, rows, columns, k)

    def screen(self, request: Screening) -> tuple[Launch, int]:
        steps = screening.steps(self.device, request, arena := Arena())
        return self.device.build(steps), arena.nbytes


class CudaRefiner(PanelRefiner):
    most_neighbours = launches.CAPACITIES[-1]
    bounds_bytes = 1 << 30

    def __init__(self, device: CudaDevice) -> None:
        self.device, self.screener = device, CudaScreener(device)

    def pooling(self, columns: int) -> int:
        """A larger pool writes fewer bounds, and computes more distances for each neighbour."""
        return 8 if columns <= 4096 else launches.BATCH

    def recompute(self, problem: Problem, formula: Formula, everything: bool) -> Launch:
        return self.device.build([launches.recompute_step(problem, formula, everything)])

    def select(self, search: Search) -> Launch:
        return self.device.build([launches.select_step(search)])
