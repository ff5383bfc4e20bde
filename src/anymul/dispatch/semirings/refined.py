"""The kernel for `Feature.FORMULA`, on any device: another kernel's product, and then refinement.

route          first pass                                    refinement computes
"differences"  a tiled sum of squares, or of mismatches      sums that left the range
"expansion"    the ordinary product, with norms or shifts    elements that its guard refuses
"elements"     none                                          every element
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from anymul import settings
from anymul.backends.base import Device, Kernel, Launch, Scope, Unsupported
from anymul.core import dtypes, semirings
from anymul.core.dtypes import DType
from anymul.core.epilogue.program import Step
from anymul.core.operands import first_scalar, operands
from anymul.core.problem import Feature, Problem, per_problem
from anymul.core.semirings import COSINE, EUCLIDEAN, HAMMING, LOG, Semiring
from anymul.core.symbolic import minimum
from anymul.dispatch import panels, selection
from anymul.dispatch.selection import Choice
from anymul.dispatch.semirings import formulas
from anymul.dispatch.semirings.stages import Placed, Stages

FEW_ROWS, DEEP = 4, 32  # so few rows fill no tile, and from this K on, vectors along K are full
_FEW_TERMS = 2**15  # of the log semiring, which take less time than the passes of an expansion
_LONGEST_TILED = 2**15  # beyond this K, a tile's two levels of sums might miss a Euclidean distance's bound
_EXPANDED_OPERATIONS = 2**30  # a smaller Euclidean product gains less than the norms cost
_LONGEST_EXPANDED, _LONGEST_TRUNCATED = 2048, 256  # for float32, and for operands that tensor cores sum whole


@dataclass(frozen=True)
class RefinedConfig:
    route: str
    kernel: Kernel[Any] | None = field(default=None, repr=False)  # of the first pass
    config: Any = None


class Refined(Kernel[RefinedConfig]):
    name = "refined"
    features = Feature.EPILOGUE | Feature.SYMMETRY | Feature.SYMMETRIC_DISTANCE | Feature.FORMULA
    commutes, traceable = False, True

    def __init__(self, device: Device) -> None:
        self.device = device

    def candidates(self, problem: Problem) -> Iterator[RefinedConfig]:
        yield choose(problem, self.device).config

    def estimate(self, problem: Problem, config: RefinedConfig) -> float:
        return problem.operations / self.device.peak(problem.dtype.accumulator)

    def serves_panels(self, config: RefinedConfig, copied: bool) -> bool:
        return config.kernel is None or config.kernel.serves_panels(config.config, copied)

    def scratch(self, problem: Problem, config: RefinedConfig) -> int:
        return _stages_of(problem, self.device, config).scratch

    def build(self, problem: Problem, config: RefinedConfig) -> Launch:
        return _stages_of(problem, self.device, config).launch()

    def source(self, problem: Problem, config: RefinedConfig) -> str:
        raise Unsupported(f"{problem} is several programs")

    def recipe(self, problem: Problem, config: RefinedConfig) -> str:
        exact = f"{problem.semiring}'s own formula in {problem.dtype.accumulator}"
        if config.kernel is None:
            return exact
        first = "the ordinary product" if config.route == "expansion" else "a sum over differences"
        return f"{first} by kernel {config.kernel.name!r}; where a guard objects, {exact}"


_refined = cache(Refined)


def choose(
    problem: Problem,
    device: Device,
    forced: str | None = None,
    library: str | None = None,
    copied: bool = False,
    scope: Scope = Scope.KERNEL,
) -> Choice:
    """Return `selection.choose`, or this kernel where only it serves. `forced` then names its first pass."""
    scope = Scope.CALL if problem.semiring else scope
    if Feature.FORMULA not in problem.features or forced == selection.LIBRARY:
        return selection.choose(problem, device, forced, library, copied, scope)
    kernel, forced = _refined(device), None if forced == Refined.name else forced
    selection.allowed_kernels(device, forced)  # which raises even where no first pass is needed
    # The log semiring's operands are copies, whose strides follow the panel.
    copied |= problem.semiring is LOG
    inner = partial(selection.choose, device=device, forced=forced, copied=copied, scope=scope)
    for route in (_route(problem, device), "elements"):
        first = _Passes(problem, device, inner).add(route)
        config = RefinedConfig(route, first.kernel, first.config)
        if panels.fits(problem, kernel, config, settings.scratch_limit()):
            return Choice(kernel, config, first.reason)
    raise Unsupported(
        f"{problem} does not fit within {settings.scratch_limit()} bytes of scratch on {device}"
    )


def tiled_product(problem: Problem, device: Device, config: Any) -> Problem | None:
    """Return what there is to tune in a problem that has this config: itself, or a formula's first pass."""
    if not isinstance(config, RefinedConfig):
        return problem
    found: list[Problem] = []

    def keep(product: Problem) -> Choice:
        found.append(product)
        return Choice(config.kernel, config.config, "")

    _Passes(problem, device, keep).add(config.route)
    return next(iter(found), None)


def _route(problem: Problem, device: Device) -> str:
    semiring, dtype = problem.semiring, problem.dtype.accumulator
    if semiring is LOG:
        return "expansion" if problem.operations > 2 * _FEW_TERMS else "elements"
    if minimum(problem.m, problem.n) <= FEW_ROWS and problem.k >= DEEP:
        return "elements"
    if semiring is COSINE:
        return "expansion"
    if _element_type(problem) is not dtype or problem.k > _LONGEST_TILED:
        return "elements"
    has_tensor_cores = device.peak(dtypes.float16) > 4 * device.peak(dtypes.float32)
    if semiring is EUCLIDEAN and dtype is dtypes.float32 and has_tensor_cores:
        longest = _LONGEST_EXPANDED if problem.a.dtype is problem.b.dtype is dtype else _LONGEST_TRUNCATED
        if 2 * DEEP <= problem.k <= longest and problem.operations >= _EXPANDED_OPERATIONS:
            return "expansion"
    return "differences"


def _element_type(problem: Problem) -> DType:
    assert problem.semiring
    return semirings.element_type(problem.semiring, problem.a.dtype, problem.b.dtype, problem.dtype)


@per_problem
def _stages_of(problem: Problem, device: Device, config: RefinedConfig) -> Stages:
    passes = _Passes(problem, device, lambda _: Choice(config.kernel, config.config, ""))
    passes.add(config.route)
    return passes.stages


class _Passes:
    """Puts a problem's stages together. `choose` gives the kernel of its first pass."""

    def __init__(self, problem: Problem, device: Device, choose: Callable[[Problem], Choice]) -> None:
        assert problem.semiring
        self.problem, self.stages, self.dtype = problem, Stages(device), problem.dtype.accumulator
        self.semiring: Semiring = problem.semiring
        self.a, self.b, self.c, *self.extras = (Placed(x.view, x.slot) for x in operands(problem))
        self._multiply = partial(
            self.stages.multiply, dtype=self.dtype, choose=choose, symmetric=problem.symmetric
        )

    def add(self, route: str) -> Choice:
        """Add every stage, and return the choice for the first pass."""
        problem, stages = self.problem, self.stages
        is_final = not problem.epilogue and problem.c.dtype is self.dtype
        sums = self.c if is_final else stages.reserve(self.dtype, problem.c.shape)
        choice, is_settled = (
            Choice(None, None, "the sizes and types, for which no tiled product helps"),
            False,
        )
        if route == "differences":
            choice, is_settled = self._differences(sums)
        elif route == "expansion":
            choice = self._expansion(sums)
        if not is_settled:
            formula = formulas.exact(self.semiring, _element_type(problem), self.dtype)
            is_turned = route == "elements" and problem.n < problem.m
            arrays = (self.b.T, self.a.T, sums.T) if is_turned else (self.a, self.b, sums)
            stages.recompute(formula, arrays, everything=route == "elements")
        if not is_final:
            program, stored = (
                problem.epilogue or formulas.unchanged(self.dtype),
                Step("array", (len(self.extras), 0)),
            )
            steps = tuple(stored if step.operation == "sum" else step for step in program.steps)
            stages.map(replace(program, steps=steps), self.c, [*self.extras, sums], first_scalar(problem))
        return choice

    def _differences(self, sums: Placed) -> tuple[Choice, bool]:
        """Add the tiled pass. Also return whether it leaves no element open."""
        multiply = partial(self._multiply, (self.a, self.b, sums))
        if self.semiring is HAMMING:
            mean, k = formulas.mean(self.dtype), self.problem.k * 1.0
            return multiply(semiring=semirings.MISMATCHES, epilogue=mean, scalars=(k,)), True
        is_safe = all(
            x.is_exact or 2 * x.limits.maxexp < self.dtype.limits.maxexp
            for x in (self.a.view.dtype, self.b.view.dtype)
        )
        return multiply(semiring=semirings.SQEUCLIDEAN, epilogue=formulas.root(self.dtype, is_safe)), is_safe

    def _expansion(self, sums: Placed) -> Choice:
        (side, combine), shape = formulas.expansion(self.semiring, self.dtype), self.problem.c.shape
        a, b, symmetric = self.a, self.b, self.problem.symmetric
        columns = self.stages.per_column(side, b)
        rows = (columns if symmetric else self.stages.per_column(side, a.T)).T
        if self.semiring is LOG:
            a = self._exponential(a, rows)
            b = a.T if symmetric else self._exponential(b, columns)
        return self._multiply((a, b, sums, rows.broadcast(shape), columns.broadcast(shape)), epilogue=combine)

    def _exponential(self, operand: Placed, largest: Placed) -> Placed:
        """Add the pass that makes `exp(operand - largest)`, in the operand's own memory order."""
        if not operand.view.row_major and operand.view.column_major:
            return self._exponential(operand.T, largest.T).T
        distinct = operand.distinct()
        copy = self.stages.reserve(self.dtype, distinct.view.shape)
        self.stages.map(formulas.shifted_exponential(self.dtype), copy, [distinct, largest])
        return copy.broadcast(operand.view.shape)
