"""Products by residue arithmetic: split into residues, multiply in int8, rebuild. See docs/residues.md."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from anymul import dtypes, recipes, settings
from anymul.backends.base import require
from anymul.backends.cuda import costs, moduli, nesting, records, rulings
from anymul.backends.cuda.kernel import CudaKernel
from anymul.backends.cuda.nesting import Nested
from anymul.backends.cuda.operands import cdiv
from anymul.backends.cuda.residue_steps import ResidueSteps
from anymul.backends.cuda.schemes import Scheme
from anymul.backends.cuda.steps import Arena, Step
from anymul.backends.cuda.tiled import Tiled, Tiling
from anymul.problem import Problem

_MOST_TERMS = 2**19  # past this, even normal floats need more bits than two words hold
_STRETCHES = (2**16, 2**14, 2**13, 2**12, 2**11, 2**8)
_MOST_STRETCHES = 256  # each takes two launches
_DEAREST = 160  # price at which full-range integers still take residues, once the kernel has been chosen


@dataclass(frozen=True)
class Stretching:
    stretch: int  # of K, whose residues are held at one time


@dataclass(frozen=True)
class Guarded(Tiling, Stretching):
    """The tiling is that of the kernel for the cells that the guard rejects, which panels must share."""

    fallback: str = ""


class Residues(CudaKernel[Stretching]):
    name = "residues"

    @cached_property
    def _loops(self) -> tuple[Tiled, ...]:
        return tuple(x for x in self.device.kernels if isinstance(x, Tiled) and x.name != "general")

    def candidates(self, problem: Problem) -> Iterator[Stretching]:
        if problem.modulus:
            return map(Stretching, _stretches(problem))
        require(problem.dtype.real.itemsize == 8, "it is for 64-bit types, and for products with a modulus")
        require(rulings.terms(problem) <= _MOST_TERMS, "K is too long")
        require(not records.needs_wide_indices(problem), "a size needs 64-bit indices")
        if problem.dtype.is_exact:
            require(min(recipes.int8_digits(problem).digits) >= 4, "digits are faster for a narrow operand")
        else:
            require(problem.precision != "native", "it is not native arithmetic")
            require(
                problem.a.dtype.is_complex == problem.b.dtype.is_complex == problem.dtype.is_complex,
                "an operand is real",
            )
        fallback = nesting.fastest(self._loops, problem)
        return (
            Guarded(x, **vars(fallback.config), fallback=fallback.kernel.name) for x in _stretches(problem)
        )

    def recipe(self, problem: Problem, config: Stretching) -> str:
        count = len(Scheme(problem).moduli)
        if problem.modulus:
            return f"int8 residues for {count} {'moduli' if count > 1 else 'modulus'}"
        otherwise = "that is faster, int8 digits" if problem.dtype.is_exact else "the guard objects, float64"
        return f"int8 residues for as many of {count} moduli as the values need; where {otherwise}"

    def scratch(self, problem: Problem, config: Stretching) -> int:
        """Without the steps, which are many for a long K."""
        steps = ResidueSteps(Scheme(problem), config.stretch, self.card, arena := Arena())
        if isinstance(config, Guarded):
            self._fallback(problem, config).steps(steps.borrowed, None)
        return max(arena.nbytes, steps.borrowed.nbytes)

    def steps(self, problem: Problem, config: Stretching, arena: Arena) -> list[Step]:
        steps = ResidueSteps(scheme := Scheme(problem), config.stretch, self.card, arena)
        guarding: Iterable[Step] = ()
        if steps.ruling and isinstance(config, Guarded):
            fallback = self._fallback(problem, config)
            if problem.dtype.is_exact:
                digit = fallback.seconds / recipes.int8_digits(problem).products
                residue = self._seconds(scheme, config) / scheme.usual_planes
                guarding = steps.guarding_integers(
                    steps.ruling, fallback, min(round(100 * residue / digit), _DEAREST)
                )
            else:
                guarding = steps.guarding_floats(steps.ruling, fallback)
        return [steps.preparing(), *guarding, *steps.multiplying(self._loops), steps.rebuilding()]

    def _fallback(self, problem: Problem, config: Guarded) -> Nested:
        kernel = next(x for x in self._loops if x.name == config.fallback)
        return Nested(kernel.estimate(problem, config), kernel, problem, config)

    def _seconds(self, scheme: Scheme, config: Stretching) -> float:
        """From the first split to the rebuilt sums, for normal floats or full-range integers."""
        problem, card, planes = scheme.problem, self.card, scheme.usual_planes
        stretch, stretches = min(config.stretch, problem.k), cdiv(problem.k, config.stretch)
        down, across = cdiv(problem.m, 128), cdiv(problem.n, 256)
        tiles = (
            problem.count * planes * (down * (across + 1) // 2 if rulings.mirrors(problem) else down * across)
        )
        rate = card.rate(dtypes.int8) * (0.8 if card.capability == 90 else 0.55)
        tile = 128 * 256 * problem.k / rate + (2 * stretches - 1) * 1.5e-6
        # Square panels of this side fill the scratch memory, and each splits its own lines again.
        room = settings.parse_size(settings.DEFAULT_SCRATCH_LIMIT) / len(scheme.planes)
        fits = (problem.m + problem.n) * stretch + problem.m * problem.n <= room
        side = math.inf if fits else math.sqrt(stretch**2 + room) - stretch
        moved = problem.c.nbytes + problem.count * problem.m * problem.n * planes
        for x, others in zip(scheme.factors, (problem.n, problem.m), strict=False):
            source = x.view.nbytes * (1 if problem.dtype.is_exact else 2)
            moved += (source + x.matrices * x.lines * problem.k * planes) * max(1, math.ceil(others / side))
        passes = moved / (card.bandwidth * costs.MEMORY_SHARE) + (8 + 4 * stretches) * costs.LAUNCH
        return cdiv(tiles, card.processors) * tile + passes

    def estimate(self, problem: Problem, config: Stretching) -> float:
        if not problem.modulus:
            return math.inf
        return self._seconds(Scheme(problem), config)


def _stretches(problem: Problem) -> list[int]:
    """Ways to cut K evenly, the longest first."""
    longest = moduli.longest_sum(Scheme(problem).moduli)
    counts = sorted({cdiv(problem.k, min(most, longest)) for most in _STRETCHES})
    return [
        cdiv(problem.k, count * 128) * 128 for count in counts if count <= max(counts[0], _MOST_STRETCHES)
    ]
