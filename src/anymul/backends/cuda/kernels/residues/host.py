"""Products by residue arithmetic: split into residues, multiply in int8, rebuild. See docs/residues.md."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from anymul import settings
from anymul.backends.base import ceil_div, require
from anymul.backends.cuda.common import costs, views
from anymul.backends.cuda.common.kernel import CudaKernel
from anymul.backends.cuda.common.tiled import Tiled, Tiling
from anymul.backends.cuda.kernels.residues import guard, moduli, nesting
from anymul.backends.cuda.kernels.residues.launches import Portions, ResidueSteps
from anymul.backends.cuda.kernels.residues.nesting import Nested
from anymul.backends.cuda.kernels.residues.schemes import Scheme
from anymul.backends.cuda.steps import Arena, Step
from anymul.core import dtypes
from anymul.core.problem import Feature, Problem
from anymul.numerics import recipes

_MOST_TERMS = 2**19  # past this, even normal floats need more bits than two words hold
_STRETCHES = (2**16, 2**14, 2**13, 2**12, 2**11, 2**8)
_STRIPS = (4096, 2048)
_MOST_PORTIONS = 256  # each takes three launches
_PORTION_SECONDS = 12e-6
_FLOAT_GUARD_SECONDS = 18e-6
# It takes 12 us, which small values pay for nothing. The rest keeps residues from products where that shows.
_INTEGER_GUARD_SECONDS = 100e-6
_DEAREST = 160  # price at which full-range integers still take residues, once the kernel has been chosen


@dataclass(frozen=True)
class Guarded(Tiling, Portions):
    """The tiling is that of the kernel for the cells that the guard rejects, which panels must share."""

    fallback: str = ""


class Residues(CudaKernel[Portions]):
    name = "residues"
    features = Feature.EPILOGUE | Feature.SYMMETRY | Feature.MODULUS

    @cached_property
    def _loops(self) -> tuple[Tiled, ...]:
        return tuple(x for x in self.device.kernels if isinstance(x, Tiled) and x.name != "general")

    def candidates(self, problem: Problem) -> Iterator[Portions]:
        if problem.modulus:
            return (Portions(*sizes) for sizes in _portions(problem))
        require(problem.dtype.real.itemsize == 8, "it is for 64-bit types, and for products with a modulus")
        require(guard.terms(problem) <= _MOST_TERMS, "K is too long")
        require(not views.needs_wide_indices(problem), "a size needs 64-bit indices")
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
            Guarded(*x, **vars(fallback.config), fallback=fallback.kernel.name) for x in _portions(problem)
        )

    def recipe(self, problem: Problem, config: Portions) -> str:
        count = len(Scheme(problem).moduli)
        if problem.modulus:
            return f"int8 residues for {count} {'moduli' if count > 1 else 'modulus'}"
        otherwise = "that is faster, int8 digits" if problem.dtype.is_exact else "the guard objects, float64"
        return f"int8 residues for as many of {count} moduli as the values need; where {otherwise}"

    def scratch(self, problem: Problem, config: Portions) -> int:
        """Without the steps, which are many for a long K."""
        steps = ResidueSteps(Scheme(problem), config, self.card, arena := Arena())
        if isinstance(config, Guarded):
            self._fallback(problem, config).steps(steps.borrowed, None)
        return max(arena.nbytes, steps.borrowed.nbytes)

    def steps(self, problem: Problem, config: Portions, arena: Arena) -> list[Step]:
        steps = ResidueSteps(scheme := Scheme(problem), config, self.card, arena)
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
        return [steps.preparing(), *guarding, *steps.multiplying(self._loops)]

    def _fallback(self, problem: Problem, config: Guarded) -> Nested:
        kernel = next(x for x in self._loops if x.name == config.fallback)
        return Nested(kernel.estimate(problem, config), kernel, problem, config)

    def _seconds(self, scheme: Scheme, config: Portions) -> float:
        """From the first split to the rebuilt sums, for normal floats or full-range integers."""
        problem, card, stretches = scheme.problem, self.card, ceil_div(scheme.problem.k, config.stretch)
        down, across = ceil_div(problem.m, 128), ceil_div(problem.n, 256)
        tiles = down * (0.6 * across + 0.5) if guard.mirrors(problem) else down * across
        waves = math.ceil(problem.count * scheme.usual_planes * tiles / card.processors)
        rate = card.rate(dtypes.int8) * (0.78 if card.capability == 90 else 0.55)
        filled = max(min(problem.m, 128) * min(problem.n, 256) / (128 * 256), 0.3)  # or smaller tiles serve
        products = waves * filled * (128 * 256 * problem.k / rate + stretches * 1.5e-6)
        planes = scheme.usual_planes * sum(x.matrices * x.lines for x in scheme.factors) * problem.k
        products = max(products, planes / (card.bandwidth * costs.MEMORY_SHARE))
        # The passes over complex numbers are held up by their arithmetic.
        bandwidth = card.bandwidth * (0.68 if scheme.is_complex else 0.85)
        portions = stretches * ceil_div(problem.n, config.strip or problem.n)
        return products + _traffic(scheme, config) / bandwidth + portions * _PORTION_SECONDS

    def estimate(self, problem: Problem, config: Portions) -> float:
        seconds = self._seconds(Scheme(problem), config)
        if problem.modulus:
            return seconds
        return seconds + (_INTEGER_GUARD_SECONDS if problem.dtype.is_exact else _FLOAT_GUARD_SECONDS)


def _traffic(scheme: Scheme, config: Portions) -> float:
    """The bytes that the passes move. Each panel splits its own lines."""
    problem, planes, stretches = (
        scheme.problem,
        scheme.usual_planes,
        ceil_div(scheme.problem.k, config.stretch),
    )
    room = settings.parse_size(settings.DEFAULT_SCRATCH_LIMIT) / len(scheme.planes)
    m, n = problem.m, problem.n
    while (m + (held := min(n, config.strip or n))) * config.stretch + min(stretches, 2) * m * held >= room:
        m, n = (m // 2, n) if m >= n else (m, n // 2)
    cells = problem.count * problem.m * problem.n
    rebuilt = (problem.c.nbytes + cells * planes) * (
        1.3 if problem.dtype.is_exact else 1
    )  # slowed by its sums
    moved = rebuilt + 3 * cells * len(scheme.planes) * (stretches - 1)
    for x, panels in zip(scheme.factors, (problem.n // n, problem.m // m), strict=False):
        source = x.view.nbytes * (1 if problem.dtype.is_exact else 2)
        moved += (source + x.matrices * x.lines * problem.k * planes) * panels
    return moved


def _portions(problem: Problem) -> Iterator[tuple[int, int]]:
    """Ways to cut K evenly, and to cut N instead."""
    longest = moduli.longest_sum(Scheme(problem).moduli)
    counts = sorted({ceil_div(problem.k, min(most, longest)) for most in _STRETCHES})
    for count in counts:
        stretch = ceil_div(problem.k, count * 128) * 128
        if count <= max(counts[0], _MOST_PORTIONS):
            yield stretch, 0
        if count == problem.count == 1 and not problem.symmetric:
            yield from ((stretch, strip) for strip in _STRIPS if strip < problem.n <= _MOST_PORTIONS * strip)
