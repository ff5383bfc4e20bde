"""The kernel for products that memory bounds: stacks of small matrices, and those with a short M, N or K."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from anymul.backends.base import ceil_div, require
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.kernel import CudaKernel
from anymul.backends.cuda.common.tiled import recipes_for
from anymul.backends.cuda.kernels.streaming.arguments import Sharing
from anymul.backends.cuda.kernels.streaming.costs import seconds
from anymul.backends.cuda.kernels.streaming.layout import Staging
from anymul.backends.cuda.kernels.streaming.tiles import SHARED_BYTES, SHORT, sharings, tiles
from anymul.backends.cuda.runtime.cards import Card
from anymul.backends.cuda.steps import Arena, Number, Pointer, Step
from anymul.core import dtypes
from anymul.core.problem import Feature, Problem
from anymul.numerics.recipes import Recipe


class Streaming(CudaKernel[Sharing]):
    """Reads each operand once, where it lies, and splits no type into planes."""

    name = "streaming"
    features = Feature.EPILOGUE | Feature.SYMMETRY

    def candidates(self, problem: Problem) -> list[Sharing]:
        require(problem.modulus is None, "it does not reduce by a modulus")
        require(problem.dtype is not dtypes.bool_ or problem.k < 2**31, "a count could overflow")
        shortest, middle, _ = sorted((problem.m, problem.n, problem.k))
        require(
            shortest <= SHORT // 2 or middle <= SHORT,
            f"it needs one of M, N and K to be {SHORT // 2} at most, or two to be {SHORT} at most",
        )
        # Gaps and skew can make a tile take several times the bytes of its elements.
        found: list[Sharing] = next(
            filter(None, ([*self._fitting(problem, waste)] for waste in (1, 2, 4))), []
        )
        require(found, "no tile of it fits in shared memory")
        return list(dict.fromkeys(found))

    def _fitting(self, problem: Problem, waste: int) -> Iterator[Sharing]:
        for tile in dict.fromkeys(tiles(problem, waste)):
            for key, tensor_cores in self._units(problem):
                on_unit = replace(tile, recipe=key, tensor_cores=tensor_cores)
                for config in sharings(problem, on_unit, _recipes(problem, self.card)[key]):
                    staging = _staging(problem, config, self.card)
                    if staging.work.shared <= SHARED_BYTES and staging.blocks < 2**31:
                        yield from (replace(config, splits=splits) for splits in self._splits(staging))

    def _units(self, problem: Problem) -> Iterator[tuple[str, bool]]:
        """Each recipe of one plane, and whether it runs on the tensor cores."""
        found = _recipes(problem, self.card)
        yield "native", False
        if "narrow" in found:
            yield "narrow", True
        elif "digits" in found and found["digits"].orders == 1 and problem.dtype.itemsize < 8:
            yield "digits", True
        elif self.card.capability == 90 and "widened" in found:
            yield "widened", True
        elif self.card.capability == 90 and problem.dtype.real is dtypes.float64:
            yield "native", True

    def _splits(self, staging: Staging) -> list[int]:
        """Counts that give each processor a whole number of blocks."""
        longest = staging.depths // 2
        counts = (min(longest, share * self.card.processors // staging.blocks) for share in (1, 2, 4))
        return sorted({1, *(count for count in counts if count > 1)})

    def estimate(self, problem: Problem, config: Sharing) -> float:
        return seconds(_staging(problem, config, self.card), self.card)

    def recipe(self, problem: Problem, config: Sharing) -> str:
        return _recipes(problem, self.card)[config.recipe].name

    def scratch(self, problem: Problem, config: Sharing) -> int:
        staging = _staging(problem, config, self.card)
        return staging.partials.nbytes if staging.splits > 1 else 0

    def steps(self, problem: Problem, config: Sharing, arena: Arena) -> list[Step]:
        staging = _staging(problem, config, self.card)
        if staging.splits == 1:
            return [staging.main_step(None)]
        real = staging.partials.dtype.real
        partials = arena.reserve(real, staging.partials.nbytes // real.itemsize)
        return [staging.main_step(partials), _reduction(staging, partials)]


def _recipes(problem: Problem, card: Card) -> dict[str, Recipe]:
    return recipes_for(problem, card, False)


@lru_cache(256)
def _staging(problem: Problem, config: Sharing, card: Card) -> Staging:
    return Staging(problem, config, _recipes(problem, card)[config.recipe])


def _reduction(staging: Staging, partials: Pointer) -> Step:
    """Many splits mean few cells, so each block then takes fewer cells and more splits at a time."""
    problem, splits = staging.problem, staging.splits
    at_once = min(1 << (splits - 1).bit_length(), 512)
    at_a_time = max(4, 512 // at_once)
    cells = problem.count * problem.m * problem.n * staging.parts
    arguments = (partials, Number(splits), Number(cells), views.result(problem), at_a_time, at_once)
    return Step("kernels.streaming.device.add_splits", arguments, ceil_div(cells, at_a_time))
