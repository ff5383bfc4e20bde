"""The residue kernel's configs and launches. docs/internals/cuda.md describes its passes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from anymul.backends.base import ceil_div, require
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.kernel import CudaKernel
from anymul.backends.cuda.common.product import Tiling
from anymul.backends.cuda.common.tiled import Tiled
from anymul.backends.cuda.kernels.residues import costs, guard, moduli, nesting
from anymul.backends.cuda.kernels.residues.arguments import GuardedConfig, ResidueConfig
from anymul.backends.cuda.kernels.residues.launches import ResidueSteps
from anymul.backends.cuda.kernels.residues.nesting import Nested
from anymul.backends.cuda.kernels.residues.schemes import Scheme
from anymul.backends.cuda.steps import Arena, Step
from anymul.core.problem import Feature, Problem
from anymul.core.symbolic import deferred, maximum
from anymul.numerics import recipes

_LEAST_OPERATIONS = 2**30  # its launches alone take longer than a smaller product
_MOST_TERMS = 2**19  # past this, even normal floats need more bits than two words hold
_K_SLICES = (2**16, 2**14, 2**13, 2**12, 2**11, 2**8)
_STRIPS = (4096, 2048)
_MOST_PORTIONS = 256  # each takes three launches
_DEAREST = 160  # price at which full-range integers still take residues, once the kernel has been chosen


class Residues(CudaKernel[ResidueConfig]):
    name = "residues"
    features = Feature.EPILOGUE | Feature.SYMMETRY | Feature.MODULUS
    traceable, runtime_fields = True, ("stretch",)

    @cached_property
    def _loops(self) -> tuple[Tiled[Any], ...]:
        return tuple(x for x in self.device.kernels if isinstance(x, Tiled) and x.name != "general")

    def defaults(self, problem: Problem) -> Iterator[ResidueConfig]:
        is_large = problem.modulus or problem.operations >= _LEAST_OPERATIONS
        return self._configs(problem, defaults=True) if is_large else iter(())

    def candidates(self, problem: Problem) -> Iterator[ResidueConfig]:
        return self._configs(problem, defaults=False)

    def accepts(self, problem: Problem, config: ResidueConfig) -> bool:
        if isinstance(config, GuardedConfig):
            kernel, tiling = self._fallback_tiling(config)
            if not kernel.accepts(problem, tiling):
                return False
        return not config.strip or config.strip < problem.n

    def _configs(self, problem: Problem, defaults: bool) -> Iterator[ResidueConfig]:
        if problem.modulus:
            return (ResidueConfig(*sizes) for sizes in _portions(problem))
        require(problem.dtype.real.itemsize == 8, "it is for 64-bit types, and for products with a modulus")
        require(guard.terms(problem) <= _MOST_TERMS, "K is too long")
        require(not views.needs_wide_indices(problem), "a size needs 64-bit indices")
        if problem.dtype.is_exact:
            require(min(recipes.int8_slices(problem).slices) >= 4, "digits are faster for a narrow operand")
        else:
            require(problem.precision != "native", "it is not native arithmetic")
            require(
                problem.a.dtype.is_complex == problem.b.dtype.is_complex == problem.dtype.is_complex,
                "an operand is real",
            )
        fallback = nesting.fastest(self._loops, problem, defaults)
        return (
            GuardedConfig(*x, **nesting.shared_fields(fallback.config), fallback=fallback.kernel.name)
            for x in _portions(problem)
        )

    def recipe(self, problem: Problem, config: ResidueConfig) -> str:
        count = len(Scheme(problem).moduli)
        if problem.modulus:
            return f"int8 residues for {count} {'moduli' if count > 1 else 'modulus'}"
        otherwise = "that is faster, int8 digits" if problem.dtype.is_exact else "the guard objects, float64"
        return f"int8 residues for as many of {count} moduli as the values need; where {otherwise}"

    def scratch(self, problem: Problem, config: ResidueConfig) -> int:
        """Return the scratch bytes without listing the steps, which are many for a long K."""
        steps = ResidueSteps(Scheme(problem), config, self.card, arena := Arena())
        if isinstance(config, GuardedConfig):
            self._fallback(problem, config).prepare(steps.borrowed)
        return maximum(arena.nbytes, steps.borrowed.nbytes)

    def steps(self, problem: Problem, config: ResidueConfig, arena: Arena) -> list[Step]:
        steps = ResidueSteps(Scheme(problem), config, self.card, arena)
        guarding: Iterable[Step] = ()
        if steps.decisions and isinstance(config, GuardedConfig):
            fallback = self._fallback(problem, config)
            if problem.dtype.is_exact:
                guarding = steps.guarding_integers(steps.decisions, fallback, self._price(problem, config))
            else:
                guarding = steps.guarding_floats(steps.decisions, fallback)
        return [steps.preparing(), *guarding, *steps.multiplying(self._loops)]

    @deferred
    def _price(self, problem: Problem, config: GuardedConfig) -> int:
        """Return the time of a product of residues, where one of int8 slices takes 100."""
        per_slice = self._fallback(problem, config).seconds() / recipes.int8_slices(problem).products
        residue = costs.unguarded_seconds(scheme := Scheme(problem), config, self.card) / scheme.usual_planes
        return min(round(100 * residue / per_slice), _DEAREST)

    def _fallback_tiling(self, config: GuardedConfig) -> tuple[Tiled[Any], Tiling]:
        kernel = next(x for x in self._loops if x.name == config.fallback)
        return kernel, kernel.config_type(**nesting.shared_fields(config))

    def _fallback(self, problem: Problem, config: GuardedConfig) -> Nested:
        kernel, tiling = self._fallback_tiling(config)
        return Nested(kernel, problem, tiling)

    def estimate(self, problem: Problem, config: ResidueConfig) -> float:
        return costs.seconds(Scheme(problem), config, self.card)


def _portions(problem: Problem) -> Iterator[tuple[int, int]]:
    """Yield the `stretch` and `strip` of each way to slice K evenly, or N instead."""
    longest = moduli.longest_sum(Scheme(problem).moduli)
    counts = sorted({ceil_div(problem.k, min(most, longest)) for most in _K_SLICES})
    for count in counts:
        stretch = ceil_div(problem.k, count * 128) * 128
        if count <= max(counts[0], _MOST_PORTIONS):
            yield stretch, 0
        if count == problem.count == 1 and not problem.symmetric:
            yield from ((stretch, strip) for strip in _STRIPS if strip < problem.n <= _MOST_PORTIONS * strip)
