"""The streaming kernel's configs and launches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from anymul.backends.base import require
from anymul.backends.cuda.common import split_k
from anymul.backends.cuda.common.kernel import CudaKernel
from anymul.backends.cuda.common.product import recipes_for
from anymul.backends.cuda.kernels.streaming.arguments import StreamingConfig
from anymul.backends.cuda.kernels.streaming.costs import seconds
from anymul.backends.cuda.kernels.streaming.layout import TileLayout, k_axes
from anymul.backends.cuda.kernels.streaming.tiles import (
    MOST_GATHERED,
    SHARED_BYTES,
    SHORT,
    thread_partitions,
    tiles,
)
from anymul.backends.cuda.runtime.cards import Card
from anymul.backends.cuda.steps import Arena, Step
from anymul.core import dtypes
from anymul.core.problem import Feature, Problem, TensorView, per_problem
from anymul.core.symbolic import deferred, pin
from anymul.numerics.recipes import Recipe

_HEAD_SIZES = (32, 64, 80, 96, 128, 256)
_GAIN_PER_LENGTH = 0.25e-6  # seconds. A side that grows to a length compiles for each length on the way


def repays_compile(problem: Problem, times: int = 1) -> bool:
    """Whether the product is this many times as large as one that is all latency. Sizes may be symbolic."""
    return problem.nbytes >= times * (1 << 20 if problem.batch else 1 << 18)


def may_grow(problem: Problem) -> bool:
    """Whether it has the form of attention over a sequence, or of a Krylov basis times a vector.

    Sizes may be symbolic.
    """
    fixed = _HEAD_SIZES if problem.batch else (1,)
    return problem.dtype.kind == "f" and pin(deferred(_meet)(fixed, (problem.m, problem.n, problem.k)))


def _meet(first: Sequence[int], second: Sequence[int]) -> bool:
    return not set(first).isdisjoint(second)


class Streaming(CudaKernel[StreamingConfig]):
    """Reads each operand once, in place, and never splits a type into terms."""

    name = "streaming"
    features = Feature.EPILOGUE | Feature.SYMMETRY | Feature.GATHER
    traceable = True
    runtime_fields = ("splits",)

    def defaults(self, problem: Problem) -> tuple[()]:
        return ()  # its code is made for the short sides' lengths, and for the strides' remainders

    def specialisations(self, problem: Problem) -> list[StreamingConfig]:
        return self.candidates(problem) if repays_compile(problem) else []

    def accepts(self, problem: Problem, config: StreamingConfig) -> bool:
        if config.stages == 1 and config.depth != problem.k:
            return False
        if Feature.GATHER in problem.features and not (config.run == problem.k and _is_gate(problem)):
            return False
        layout = _layout(problem, config, self.card)
        return layout.loop.shared <= SHARED_BYTES and layout.blocks < 2**31

    def candidates(self, problem: Problem) -> list[StreamingConfig]:
        require(problem.dtype is not dtypes.bool_ or problem.k < 2**31, "a count could overflow")
        require(
            Feature.GATHER not in problem.features or _is_gate(problem),
            f"only K may span several axes, and it must then be {MOST_GATHERED} at most",
        )
        shortest, middle, _ = sorted((problem.m, problem.n, problem.k))
        require(
            shortest <= SHORT // 2 or middle <= SHORT,
            f"it needs one of M, N and K to be {SHORT // 2} at most, or two to be {SHORT} at most",
        )
        # Gaps and skew can make a tile take several times the bytes of its elements.
        found: list[StreamingConfig] = next(
            filter(None, ([*self._fitting(problem, waste)] for waste in (1, 2, 4))), []
        )
        require(found, "no tile of it fits in shared memory")
        return list(dict.fromkeys(found))

    def _fitting(self, problem: Problem, waste: int) -> Iterator[StreamingConfig]:
        for tile in dict.fromkeys(tiles(problem, waste)):
            for key, tensor_cores in self._units(problem):
                on_unit = replace(tile, recipe=key, tensor_cores=tensor_cores)
                for config in thread_partitions(problem, on_unit, _recipes(problem, self.card)[key]):
                    layout = _layout(problem, config, self.card)
                    if layout.loop.shared <= SHARED_BYTES and layout.blocks < 2**31:
                        yield config  # itself, whose layout is kept
                        yield from (replace(config, splits=splits) for splits in self._splits(layout))

    def _units(self, problem: Problem) -> Iterator[tuple[str, bool]]:
        """Yield the key of each recipe of one product, and whether it runs on the tensor cores."""
        found = _recipes(problem, self.card)
        yield "native", False
        if Feature.GATHER in problem.features:
            return
        if "narrow" in found:
            yield "narrow", True
        elif "digits" in found and found["digits"].orders == 1 and problem.dtype.itemsize < 8:
            yield "digits", True
        elif self.card.capability == 90 and "widened" in found:
            yield "widened", True
        elif self.card.capability == 90 and problem.dtype.real is dtypes.float64:
            yield "native", True

    def _splits(self, layout: TileLayout) -> list[int]:
        """Return the numbers of split-K slices that give each SM a whole number of blocks."""
        longest = layout.depths // 2
        counts = (min(longest, share * self.card.sms // layout.blocks) for share in (1, 2, 4))
        return sorted({count for count in counts if count > 1})

    def estimate(self, problem: Problem, config: StreamingConfig) -> float:
        return seconds(_layout(problem, config, self.card), self.card)

    def least_gain(self, problem: Problem) -> float:
        """Ask more if one short length is compiled in that looks as if it grows. Round ones seldom do."""
        a, b, c, *_ = problem.views
        is_exact = min(problem.k, max(problem.m, problem.n)) <= SHORT  # or `tiles` rounds them up
        sides = (
            (problem.m, is_exact or 1 in (a.row_stride, c.row_stride)),
            (problem.n, is_exact or 1 in (b.column_stride, c.column_stride)),
            (problem.k, True),
        )
        uneven = {n for n, is_compiled_in in sides if is_compiled_in and 4 < n <= SHORT and n % 8}
        return _GAIN_PER_LENGTH * max(uneven) if len(uneven) == 1 and may_grow(problem) else 0

    def recipe(self, problem: Problem, config: StreamingConfig) -> str:
        return _recipes(problem, self.card)[config.recipe].name

    def scratch(self, problem: Problem, config: StreamingConfig) -> int:
        layout = _layout(problem, config, self.card)
        return layout.partials.nbytes if layout.splits > 1 else 0

    def steps(self, problem: Problem, config: StreamingConfig, arena: Arena) -> list[Step]:
        layout = _layout(problem, config, self.card)
        if layout.splits == 1:
            return [layout.main_step(None)]
        real = layout.partials.dtype.real
        partials = arena.reserve(real, layout.partials.nbytes // real.itemsize)
        return [layout.main_step(partials), split_k.reduce_dense(problem, partials, layout.splits)]


def _is_gate(problem: Problem) -> bool:
    """Whether K is short, is all that spans several axes, and has the same ones in A and B."""
    a, b, c = problem.a, problem.b, problem.c
    if not (isinstance(a, TensorView) and isinstance(b, TensorView)) or isinstance(c, TensorView):
        return False
    left, right = ([n for n, _ in k_axes(problem, side)] for side in (0, 1))
    return not (a.row_axes or b.column_axes) and left == right and problem.k <= MOST_GATHERED


def _recipes(problem: Problem, card: Card) -> dict[str, Recipe]:
    return recipes_for(problem, card, False)


@per_problem
def _layout(problem: Problem, config: StreamingConfig, card: Card) -> TileLayout:
    return TileLayout(problem, config, _recipes(problem, card)[config.recipe])
