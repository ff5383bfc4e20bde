"""What the kernel families share: transposing, splitting K, and falling back to a wider primitive."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

from anymul.backends.base import Kernel, Launch, require
from anymul.backends.cpu.cells import join_job, mirror_job
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.jobs import Axis, Job, batch_axes, ceil_div, power_of_two
from anymul.backends.cpu.machine import memory_cycles, shared_seconds
from anymul.problem import Problem, dense

_MOST_SPLITS = 4096
ROWS, COLUMNS, DEPTH, LAYERS = range(4)  # the first axes of a product's grid


@dataclass(frozen=True, kw_only=True)
class ProductConfig:
    transposed: bool = False  # compute c.T = b.T @ a.T
    split: int = 0  # the stretch of K that one task sums; 0 for all of it
    triangle: bool = False  # of a symmetric result, compute the lower half and mirror it


Config = TypeVar("Config", bound=ProductConfig)


def split_near(problem: Problem, length: int) -> int:
    """A config's `split` for stretches of `length`, or for longer ones where those would be too many."""
    return 0 if problem.k <= length else max(length, power_of_two(ceil_div(problem.k, _MOST_SPLITS)))


def splits_of(problem: Problem, config: ProductConfig) -> int:
    return ceil_div(problem.k, config.split or problem.k)


def grid(problem: Problem, config: ProductConfig, height: int, width: int, layers: int = 1) -> list[Axis]:
    """The axes of rows, columns, K and the batch, for tasks that make `height` by `width` cells."""
    a, b, *results = problem.views
    split = config.split or problem.k
    partial_sums = problem.count * problem.m * problem.n
    return [
        Axis.along(problem.m, height, [a.row_stride, 0, *(view.row_stride for view in results)]),
        Axis.along(problem.n, width, [0, b.column_stride, *(view.column_stride for view in results)]),
        Axis(
            problem.k, split, (split * a.column_stride, split * b.row_stride, *[partial_sums] * len(results))
        ),
        *batch_axes(problem.views, layers),
    ]


class ProductKernel(Kernel[Config]):
    """A family says what its jobs are and cost, on a problem that is already transposed and split."""

    takes_modulus = False

    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa

    @abstractmethod
    def configs(self, problem: Problem) -> Iterable[Config]:
        """The candidates for the problem as it was given."""

    @abstractmethod
    def attempts(self, problem: Problem, config: Config) -> Sequence[Job]:
        """Jobs to run in turn until one is not abandoned."""

    @abstractmethod
    def cost(self, problem: Problem, config: Config) -> tuple[float, int]:
        """The cycles that one core would take, and among how many cores they can well be shared."""

    def candidates(self, problem: Problem) -> list[Config]:
        if self.takes_modulus:
            require(problem.modulus, "it needs a modulus")
        else:
            require(not problem.modulus, "it takes no modulus")
        return list(self.configs(problem))

    def estimate(self, problem: Problem, config: Config) -> float:
        cycles, parallelism = self.cost(problem.transposed() if config.transposed else problem, config)
        if partial_bytes := self.scratch(problem, config):
            cycles += 2000 + 2 * memory_cycles(partial_bytes, partial_bytes)
        if config.triangle:
            cycles += 2000 + math.prod(problem.c.shape)
        return shared_seconds(cycles, parallelism)

    def scratch(self, problem: Problem, config: Config) -> int:
        splits = splits_of(problem, config)
        return 0 if splits == 1 else splits * math.prod(problem.c.shape) * problem.dtype.accumulator.itemsize

    def source(self, problem: Problem, config: Config) -> str:
        return "\n".join(job.code.assembly() for job in self._all_jobs(problem, config))

    def precompile(self, problem: Problem, config: Config) -> None:
        for job in self._all_jobs(problem, config):
            job.precompile()

    def build(self, problem: Problem, config: Config) -> Launch:
        attempts, join, mirror = self._jobs(problem, config)
        launch = _first_to_finish(attempts)
        if join:
            launch = _joined(launch, join.launcher())
        if mirror:
            launch = _mirrored(launch, mirror.launcher())
        if config.transposed:
            return lambda stream, a, b, *rest: launch(stream, b, a, *rest)
        return launch

    def _jobs(self, problem: Problem, config: Config) -> tuple[Sequence[Job], Job | None, Job | None]:
        problem = problem.transposed() if config.transposed else problem
        join = None
        mirror = mirror_job(self.isa, problem.c) if config.triangle and problem.symmetric else None
        if (splits := splits_of(problem, config)) > 1:
            partial = dense(problem.dtype.accumulator, problem.c.shape)
            join = join_job(self.isa, problem, partial, splits, math.prod(partial.shape))
            problem = replace(problem, c=partial, epilogue=None, extras=())
        return self.attempts(problem, config), join, mirror

    def _all_jobs(self, problem: Problem, config: Config) -> list[Job]:
        attempts, *passes = self._jobs(problem, config)
        return [*attempts, *filter(None, passes)]


def _first_to_finish(attempts: Sequence[Job]) -> Launch:
    """Later attempts are compiled only when some data needs them."""
    first = attempts[0].launcher()
    if len(attempts) == 1:
        return first
    fallback = cache(lambda: _first_to_finish(attempts[1:]))
    return lambda *arguments: first(*arguments) and fallback()(*arguments)


def _joined(multiply: Launch, join: Launch) -> Launch:
    def launch(stream: None, a: int, b: int, c: int, scratch: int, *rest: Any) -> None:
        multiply(stream, a, b, scratch, None)
        join(stream, scratch, scratch, c, None, *rest)

    return launch


def _mirrored(multiply: Launch, mirror: Launch) -> Launch:
    def launch(stream: None, a: int, b: int, c: int, scratch: int | None) -> None:
        multiply(stream, a, b, c, scratch)
        mirror(stream, c, c, c, None)

    return launch
