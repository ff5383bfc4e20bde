"""Two kernels for a quantised B, which decode it in the main loop for few rows and before it for many."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from anymul.backends.base import ceil_div, require
from anymul.backends.cuda.common import invariance, views
from anymul.backends.cuda.common.arguments import OperandDescriptor
from anymul.backends.cuda.common.kernel import CudaKernel
from anymul.backends.cuda.common.product import LoopInputs, TiledProduct, Tiling
from anymul.backends.cuda.common.tiled import Tiled, with_scheduler_steps
from anymul.backends.cuda.kernels.portable.host import loop_step
from anymul.backends.cuda.kernels.quantized import costs
from anymul.backends.cuda.kernels.quantized.arguments import decoded_stack, quantized_matrix, with_b_decoded
from anymul.backends.cuda.steps import Arena, Step, relocated
from anymul.core.operands import Slot
from anymul.core.problem import Feature, Problem

# The rows, columns, depth, stages and warps of the main loop's tiles, for each recipe.
_TILES = {
    "narrow": ((16, 64, 128, 4, 4), (128, 128, 64, 4, 8), (64, 64, 128, 3, 4)),
    "native": ((16, 32, 64, 3, 4),),
}
_TUNABLE_TILES = {
    "narrow": (
        (16, 32, 128, 4, 2),
        (16, 32, 256, 3, 4),
        (16, 128, 128, 3, 8),
        (32, 64, 128, 4, 4),
    ),
    "native": ((32, 32, 64, 3, 8),),
}
_BLOCKS_PER_SM = (1, 2, 4)  # that split-K aims for
_PASS_ROWS, _PASS_DEPTH = 32, 128  # of a block of the decoding pass
_FEW_ROWS = 16


class OfQuantized(CudaKernel[Any]):
    """A tiled kernel's steps for the plain product, with B's decoding added."""

    features = Feature.EPILOGUE | Feature.QUANTIZED
    commutes = False
    traceable = True
    runtime_fields: tuple[str, ...] = Tiled.runtime_fields
    tiled: Tiled[Any]

    def recipe(self, problem: Problem, config: Tiling) -> str:
        return self.tiled.recipe(with_b_decoded(problem), config)

    def _require_quantized(self, problem: Problem) -> None:
        require(Feature.QUANTIZED in problem.features, "B is not quantised")


class Decoding(OfQuantized):
    """The portable main loop, which decodes each tile of B as it loads it. It takes any such product."""

    name = "decoding"
    features = OfQuantized.features | Feature.BATCH_INVARIANCE | Feature.GROUPS

    @cached_property
    def tiled(self) -> Tiled[Any]:  # type: ignore[override]
        return cast(Tiled[Any], self.device.kernel("portable"))

    def defaults(self, problem: Problem) -> Iterator[Tiling]:
        return self._configs(problem, _TILES)

    def candidates(self, problem: Problem) -> Iterator[Tiling]:
        yield from self.defaults(problem)
        yield from self._configs(problem, _TUNABLE_TILES)

    def _configs(self, problem: Problem, tiles: dict[str, Any]) -> Iterator[Tiling]:
        self._require_quantized(problem)
        key = "narrow" if "narrow" in self.tiled.recipes(with_b_decoded(problem)) else "native"
        fitted = (self._within_shared_memory(problem, Tiling(key, *tile)) for tile in tiles[key])
        configs = [config for config in fitted if config]
        # There, K is not split at will, and Triton chooses its instruction by the tile.
        if invariance.is_asked(problem):
            require(not views.needs_wide_indices(problem), "a size is 2**29 or more")
            if problem.batch_invariant:
                configs = [x for x in configs if tiles is _TILES][-1:]
            yield from configs
            return
        for config in configs:
            count, longest = self._product(problem, config).scheduler.tiles, problem.k // (2 * config.depth)
            if count < 2**31 and config.rows < 2 * max(problem.m, 64):
                wanted = (min(each * self.card.sms // count, longest) for each in _BLOCKS_PER_SM)
                yield from (replace(config, splits=x) for x in sorted({1, *wanted} - {0}))

    def _within_shared_memory(self, problem: Problem, config: Tiling) -> Tiling | None:
        """Return the tiling with as many of its stages as fit. A stage holds A and the codes as stored."""
        stage = (config.rows * problem.a.dtype.itemsize + config.columns) * config.depth
        converted = (config.rows + config.columns) * config.depth * problem.dtype.itemsize
        stages = min(config.stages, (self.card.shared - converted) // stage)
        return replace(config, stages=stages) if stages >= 2 else None

    def accepts(self, problem: Problem, config: Tiling) -> bool:
        return True

    def _product(self, problem: Problem, config: Tiling) -> TiledProduct[Tiling]:
        return self.tiled.product(with_b_decoded(problem), config)

    def estimate(self, problem: Problem, config: Tiling) -> float:
        return costs.decoding_seconds(problem, self._product(problem, config))

    def host_seconds(self, problem: Problem, config: Tiling) -> float:
        return self.tiled.host_seconds(with_b_decoded(problem), config)

    def steps(self, problem: Problem, config: Tiling, arena: Arena) -> list[Step]:
        product = self._product(problem := problem.batched(), config)
        b = OperandDescriptor(
            quantized_matrix(problem, config.depth), dtype=product.recipe.primitive, quantized=True
        )
        schedule = product.schedule(arena)
        loop = loop_step(product, config, LoopInputs(product.recipe, product.a.in_place(None), b, schedule))
        return with_scheduler_steps(product, schedule, [loop])


class Unpacking(OfQuantized):
    """A pass that decodes B to scratch memory, and then the card's best tiled kernel."""

    name = "unpacking"

    @cached_property
    def tiled(self) -> Tiled[Any]:  # type: ignore[override]
        return cast(Tiled[Any], self.device.kernel("hopper" if self.card.capability == 90 else "portable"))

    def _plain(self, problem: Problem) -> Problem:
        self._require_quantized(problem)
        require(problem.m > _FEW_ROWS, f"M must be over {_FEW_ROWS}")
        return with_b_decoded(problem)

    def candidates(self, problem: Problem) -> Iterable[Tiling]:
        return self.tiled.candidates(self._plain(problem))

    def defaults(self, problem: Problem) -> Iterable[Tiling]:
        """Yield only the tiled kernel's essentials, since a model's M changes all the time."""
        return self.tiled.essentials(self._plain(problem))

    def accepts(self, problem: Problem, config: Tiling) -> bool:
        return self.tiled.accepts(with_b_decoded(problem), config)

    def serves_panels(self, config: Tiling, copied: bool) -> bool:
        return self.tiled.serves_panels(config, copied)

    def estimate(self, problem: Problem, config: Tiling) -> float:
        plain = with_b_decoded(problem)
        return costs.pass_seconds(problem, plain, self.card) + self.tiled.estimate(plain, config)

    def steps(self, problem: Problem, config: Tiling, arena: Arena) -> list[Step]:
        stack = decoded_stack(problem := problem.batched())
        *batch, n, length = stack.shape
        matrices, wide = math.prod(batch), views.needs_wide_indices(problem)
        scratch = arena.reserve(stack.dtype, matrices * n * length)
        target = views.matrix(stack.with_axes([(n, length), (length, 1)]), scratch, wide)
        arguments = quantized_matrix(problem, _PASS_DEPTH), views.numbers(tuple(batch), wide), target
        blocks = matrices * ceil_div(n, _PASS_ROWS) * ceil_div(problem.k, _PASS_DEPTH)
        steps = self.tiled.steps(with_b_decoded(problem), config, arena)
        return [
            Step("common.device.decoding.dequantize", (*arguments, _PASS_ROWS, _PASS_DEPTH), blocks),
            *(replace(step, arguments=relocated(step.arguments, {Slot.B: scratch})) for step in steps),
        ]
