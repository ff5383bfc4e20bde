"""Transposing, split-K and SYRK's mirroring, for back ends that make each a pass of its own.

    transposed?    main pass                     reduction pass            mirror pass
    c.T = b.T a.T  one task for each K slice --> adds the slices in a  --> copies one triangle
                   (partial sums in scratch)     fixed order; epilogue     of c to the other

A product with one K slice has no reduction pass, and its main pass applies the epilogue.
"""

from __future__ import annotations

from abc import abstractmethod
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from anymul.backends.base import Address, Kernel, Launch, Stream
from anymul.core.problem import Problem
from anymul.core.symbolic import deferred


class Transposable(Protocol):
    @property
    def transposed(self) -> bool:
        """Whether the kernel computes `c.T = b.T @ a.T`."""


Config = TypeVar("Config", bound=Transposable)


class Decomposition(NamedTuple):
    """The passes that a config makes of a problem."""

    problem: Problem  # already transposed, if the config says so
    slices: int  # of K
    mirrored: bool  # the main pass computes one triangle
    scratch: int  # bytes of partial sums


def oriented(problem: Problem, transposed: bool) -> Problem:
    """Return the problem as the main pass sees it."""
    return problem.transposed() if transposed else problem


class DecomposedKernel(Kernel[Config]):
    """A kernel made of those passes. Its abstract methods see the problem already `oriented`."""

    @abstractmethod
    def k_slices(self, problem: Problem, config: Config) -> int:
        """Return the number of split-K slices, which is 1 if K is not split."""

    @abstractmethod
    def computes_triangle(self, problem: Problem, config: Config) -> bool:
        """Return whether the main pass skips half of this symmetric problem."""

    @abstractmethod
    def main_seconds(self, passes: Decomposition, config: Config) -> float:
        """Estimate the main pass."""

    @abstractmethod
    def reduction_seconds(self, passes: Decomposition, config: Config) -> float:
        """Estimate the split-K reduction."""

    @abstractmethod
    def mirror_seconds(self, problem: Problem) -> float:
        """Estimate the mirror pass."""

    @abstractmethod
    def build_passes(self, passes: Decomposition, config: Config) -> Launch:
        """Return a launch of all the passes, which takes the operands of the oriented problem."""

    @abstractmethod
    def source_of_passes(self, passes: Decomposition, config: Config) -> str:
        """Return the generated code of all the passes."""

    def partial_sum_bytes(self, problem: Problem) -> int:
        """Return the size of one element of a slice's partial sums."""
        return problem.dtype.accumulator.itemsize

    def decompose(self, problem: Problem, config: Config) -> Decomposition:
        """Return the passes for the problem as it was given."""
        problem = oriented(problem, config.transposed)
        slices = self.k_slices(problem, config)
        mirrored = problem.symmetric and self.computes_triangle(problem, config)
        if slices == 1:
            return Decomposition(problem, 1, mirrored, 0)
        elements = slices * problem.count * problem.m * problem.n
        return Decomposition(problem, slices, mirrored, elements * self.partial_sum_bytes(problem))

    def estimate(self, problem: Problem, config: Config) -> float:
        passes = self.decompose(problem, config)
        seconds = self.main_seconds(passes, config)
        if passes.slices > 1:
            seconds += self.reduction_seconds(passes, config)
        return seconds + self.mirror_seconds(passes.problem) if passes.mirrored else seconds

    def scratch(self, problem: Problem, config: Config) -> int:
        return self.decompose(problem, config).scratch

    def source(self, problem: Problem, config: Config) -> str:
        return self.source_of_passes(self.decompose(problem, config), config)

    def build(self, problem: Problem, config: Config) -> Launch:
        launch = self.build_passes(self.decompose(problem, config), config)
        return deferred(partial)(_with_operands_exchanged, launch) if config.transposed else launch


def _with_operands_exchanged(launch: Launch, stream: Stream, a: Address, b: Address, *rest: Any) -> object:
    return launch(stream, b, a, *rest)
