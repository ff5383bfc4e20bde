"""A tiled GEMM as a sequence of launches: pack, multiply, run the guard's fallbacks, reduce split-K."""

from __future__ import annotations

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from anymul.backends.base import Unsupported
from anymul.backends.cuda.common import invariance, packing, split_k
from anymul.backends.cuda.common.arguments import (
    BF16X6_LEVEL,
    FP16X3_LEVEL,
    ElementGuard,
    OperandDescriptor,
    Packing,
    Schedule,
    TilePredicate,
)
from anymul.backends.cuda.common.defaults import Shortlist, Tiles, probed_sizes, shortlist
from anymul.backends.cuda.common.guard import Float32Guard, element_guard, native_recipe, natively
from anymul.backends.cuda.common.kernel import CudaKernel
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.common.product import LoopInputs, TiledProduct, Tiling, operands_of, recipes_for
from anymul.backends.cuda.steps import Arena, Step
from anymul.backends.probes import probes
from anymul.core.dtypes import DType
from anymul.core.problem import Feature, Problem
from anymul.core.symbolic import minimum
from anymul.numerics import recipes
from anymul.numerics.recipes import Fp16x3, InlineFp16x3, Recipe

Config = TypeVar("Config", bound=Tiling)

# What the host spends on one more launch, on allocating scratch, and on a main loop's tensor maps.
_LAUNCH_SECONDS, _SCRATCH_SECONDS, _MAPS_SECONDS = 3e-6, 5e-6, 2e-6


class Prepared(NamedTuple):
    """A tiled product with its scratch memory reserved. An operand that is read in place has no job."""

    product: TiledProduct[Any]
    a: Packing | None
    b: Packing | None
    schedule: Schedule

    @property
    def jobs(self) -> tuple[Packing, ...]:
        return tuple(filter(None, (self.a,) if self.product.shares_planes else (self.a, self.b)))


def with_scheduler_steps(product: TiledProduct[Any], schedule: Schedule, steps: list[Step]) -> list[Step]:
    """Return the launches followed by the one that adds split-K's slices, if there are any."""
    problem, tiles = product.problem, product.scheduler
    if tiles.split_tiles:
        in_order = problem.batch_invariant and tiles.splits <= invariance.MOST_SPANS  # as one block would
        steps = [*steps, split_k.reduce_tiles(tiles, schedule, product.result(), in_order)]
    return [replace(step, contracts=False) for step in steps] if problem.batch_invariant else steps


class Tiled(CudaKernel[Config]):
    """A kernel that multiplies tiles on the tensor cores. Subclasses give the main loop, tiles and cost."""

    features = Feature.EPILOGUE | Feature.SYMMETRY | Feature.SYMMETRIC_DISTANCE | Feature.GATHER
    commutes = False
    multiplies_fp8 = False
    has_maps = False  # whether it reads through TMA's tensor maps
    traceable = True
    runtime_fields = ("splits", "band")
    config_type: type[Config]
    default_tiles: Tiles

    @abstractmethod
    def configs(self, problem: Problem, wanted: Shortlist | None) -> Iterator[Config]:
        """Yield the candidates that are on the shortlist, or with None all of them."""

    def candidates(self, problem: Problem) -> Iterator[Config]:
        return self.configs(problem, None)

    def defaults(self, problem: Problem) -> Iterator[Config]:
        return self.configs(problem, self._shortlists[False])

    def essentials(self, problem: Problem) -> Iterator[Config]:
        """A batch-invariant product cannot split K to fill the card, so it needs the narrow tiles too."""
        return self.configs(problem, self._shortlists[not problem.batch_invariant])

    def default_builds(self, dtype: DType) -> Iterator[tuple[Problem, Config]]:
        seen: set[tuple[object, ...]] = set()
        for source, sizes in itertools.product((self.essentials, self.defaults), probed_sizes()):
            for problem in probes(dtype, *sizes):
                with contextlib.suppress(Unsupported):
                    for config in self.legal_configs(problem, source):
                        binaries = {step.specialisation() for step in self.steps(problem, config, Arena())}
                        if not binaries <= seen:
                            seen |= binaries
                            yield problem, config

    @cached_property
    def _shortlists(self) -> list[Shortlist]:
        return [shortlist(self.default_tiles, essential) for essential in (False, True)]

    def host_seconds(self, problem: Problem, config: Config) -> float:
        product = self.product(problem, config)
        launches = (self.packs(product.a, config) or self.packs(product.b, config)) + (config.splits > 1)
        launches += isinstance(product.recipe, Fp16x3) * (1 + 3 * config.triples)
        return _LAUNCH_SECONDS * launches + _SCRATCH_SECONDS * (launches > 0) + _MAPS_SECONDS * self.has_maps

    @abstractmethod
    def packs(self, operand: GemmOperand, config: Config) -> bool:
        """Whether the operand goes through the packing pass."""

    def block(self, side: int, config: Config) -> tuple[int, int] | None:
        """Return the rows and depth of a tensor map's box, or None if the main loop reads by pointers."""
        return None

    @abstractmethod
    def main_loop(self, product: TiledProduct[Config], inputs: LoopInputs) -> Step:
        """Return the launch that multiplies the tiles which `inputs.predicate` admits."""

    def native_loop(self, product: TiledProduct[Tiling], config: Tiling, inputs: LoopInputs) -> Step:
        """Return the launch of the float32 guard's last level. A kernel that offers FP16x3 must have one."""
        raise Unsupported(f"kernel {self.name!r} has no native level for the float32 guard")

    def bf16x6_tiling(self, config: Config) -> Config:
        """Return the same tile with stages that fit three terms."""
        return replace(config, stages=max(2, config.stages * 2 // 3))

    def serves_panels(self, config: Config, copied: bool) -> bool:
        """Last-wave split-K does not, because a panel's last wave has other tiles than the product's."""
        return not config.order.last_wave

    def recipes(self, problem: Problem, has_room: bool = False) -> dict[str, Recipe]:
        return recipes_for(problem, self.card, self.multiplies_fp8, has_room)

    def product(self, problem: Problem, config: Config) -> TiledProduct[Config]:
        a, b = operands_of(problem, self.recipes(problem, config.has_room)[config.recipe], config.swap)
        return TiledProduct(a, b, config, self.card)

    def recipe(self, problem: Problem, config: Config) -> str:
        recipe = self.recipes(problem)[config.recipe]
        if not isinstance(recipe, Fp16x3):
            return recipe.name
        fallbacks = [recipes.BF16X6] * config.triples + [native_recipe(problem, self.card)]
        return f"{recipe.name}; where the guard objects, " + ", else ".join(r.name for r in fallbacks)

    def prepare(self, problem: Problem, config: Config, arena: Arena) -> Prepared:
        """Reserve the packed operands and the partial sums."""
        product = self.product(problem, config)
        distinct = (product.a,) if product.shares_planes else (product.a, product.b)
        jobs = [
            packing.reserve(x, arena, config.triples) if self.packs(x, config) else None for x in distinct
        ]
        return Prepared(product, jobs[0], jobs[-1], product.schedule(arena))

    def multiply(
        self, prepared: Prepared, predicate: TilePredicate | None = None, recipe: Recipe | None = None
    ) -> Step:
        """Return the main loop's launch. Another `recipe` than the product's reuses its planes' memory."""
        product = prepared.product

        def described(operand: GemmOperand, job: Packing | None) -> OperandDescriptor:
            block = self.block(operand.side, product.config)
            plane_type = recipe.primitive if recipe else operand.plane_type
            return operand.packed(job, block, plane_type) if job else operand.in_place(block)

        a, b = described(product.a, prepared.a), described(product.b, prepared.b)
        return self.main_loop(
            product, LoopInputs(recipe or product.recipe, a, b, prepared.schedule, predicate)
        )

    def steps(self, problem: Problem, config: Config, arena: Arena) -> list[Step]:
        # One binary serves a single product and a stack.
        product, a, b, schedule = prepared = self.prepare(problem.batched(), config, arena)
        if isinstance(product.recipe, InlineFp16x3):
            return self._guarded_by_element(prepared, element_guard(product, arena))
        if isinstance(product.recipe, Fp16x3) and a and b:
            steps = list(self._guarded(prepared, Float32Guard(product, a, b, arena)))
        else:
            steps = [packing.pack_step(prepared.jobs, None)] if prepared.jobs else []
            steps += [*packing.count_steps(prepared.jobs), self.multiply(prepared)]
        return with_scheduler_steps(product, schedule, steps)

    def _guarded_by_element(self, prepared: Prepared, guard: ElementGuard) -> list[Step]:
        """Return the launches of inline FP16x3, and last the one that redoes the rejected elements."""
        product, schedule = prepared.product, prepared.schedule
        loop = self.multiply(prepared._replace(schedule=schedule._replace(guard=guard)))
        steps = with_scheduler_steps(product, schedule, [packing.pack_step(prepared.jobs, guard.busy), loop])
        native, inputs = natively(product)
        redo = self.native_loop(
            native, native.config, inputs._replace(schedule=inputs.schedule._replace(guard=guard))
        )
        return steps + with_scheduler_steps(native, inputs.schedule, [redo])

    def _guarded(self, prepared: Prepared, guard: Float32Guard) -> Iterator[Step]:
        """Yield the packing pass, and a main loop for each fallback level."""
        product, schedule = prepared.product, prepared.schedule
        yield packing.pack_step(prepared.jobs, guard.busy)
        if guard.has_bf16x6:
            yield guard.assign_step(schedule)
            yield self.multiply(prepared, guard.predicate(FP16X3_LEVEL))
            yield guard.repack_step(prepared.jobs)
            retiled = TiledProduct(product.a, product.b, self.bf16x6_tiling(product.config), self.card)
            loop = self.multiply(
                prepared._replace(product=retiled), guard.predicate(BF16X6_LEVEL), recipes.BF16X6
            )
            # Rejected tiles lie in rows and columns, which a round count of blocks would leave to a few.
            yield replace(
                loop, blocks=loop.blocks - minimum(1, (product.scheduler.items - 1) // (4 * loop.blocks))
            )
        else:
            yield self.multiply(prepared)
        yield self.native_loop(product, *guard.native_level(schedule))
