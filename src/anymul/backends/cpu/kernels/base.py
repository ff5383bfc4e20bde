"""What the kernel families share: transposing, splitting K, and falling back to a wider primitive."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

from anymul.backends.base import Kernel, Launch, ceil_div, power_of_two, require, round_up
from anymul.backends.cpu.codegen.tasks import ALL_TRUE
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.passes import join_job, mirror_job
from anymul.backends.cpu.machine import CORES, memory_cycles, shared_seconds
from anymul.backends.cpu.runtime.jobs import Axis, Job, batch_axes
from anymul.core.dtypes import bool_
from anymul.core.problem import Feature, Problem, dense

CYCLES_WORTH_A_COMPILE = 3000  # below this gain, a product shares code that is not specialised to its shape
_MOST_SPLITS = 4096
_PASS_CYCLES = 3000  # to launch one more job
_HEADS = (64, 256, 1024, 4096, 16384)
_SETTLED_BYTES = 1 << 17  # a smaller product is over before a look at its head would be repaid
ROWS, COLUMNS, DEPTH, LAYERS = range(4)  # the first axes of a product's grid


@dataclass(frozen=True, kw_only=True)
class ProductConfig:
    transposed: bool = False  # compute c.T = b.T @ a.T
    split: int = 0  # the stretch of K that one task sums; 0 for all of it
    triangle: bool = False  # of a symmetric result, compute the lower half and mirror it


Config = TypeVar("Config", bound=ProductConfig)


def splits_near(problem: Problem, lengths: Iterable[int], shortest: int) -> list[int]:
    """Values of `split` for stretches of these lengths, or for longer ones where those would be too many.

    A small result cannot keep every core busy, so there is also a stretch for each core, if that is shorter.
    """
    fewest = power_of_two(ceil_div(problem.k, _MOST_SPLITS))
    splits = {0 if problem.k <= length else max(length, fewest) for length in lengths}
    for_each_core = round_up(max(shortest, ceil_div(problem.k, ceil_div(CORES, problem.count))), 64)
    few_cells = problem.count * problem.m * problem.n <= 2**17
    if few_cells and problem.nbytes > 2**17 and for_each_core < max(split or problem.k for split in splits):
        splits.add(for_each_core)
    return sorted(splits)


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

    features = Feature.EPILOGUE | Feature.SYMMETRY | Feature.MODULUS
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
        seconds = shared_seconds(cycles, parallelism)
        if partial_bytes := self.scratch(problem, config):  # which other cores wrote, if there are any
            seconds += shared_seconds(_PASS_CYCLES + 3 * memory_cycles(partial_bytes, partial_bytes * CORES))
        if config.triangle:
            seconds += shared_seconds(_PASS_CYCLES + memory_cycles(2 * problem.c.nbytes, problem.c.nbytes))
        return seconds

    def scratch(self, problem: Problem, config: Config) -> int:
        splits = splits_of(problem, config)
        return 0 if splits == 1 else splits * math.prod(problem.c.shape) * problem.dtype.accumulator.itemsize

    def source(self, problem: Problem, config: Config) -> str:
        return "\n".join(job.code.assembly() for job in self._all_jobs(problem, config))

    def precompile(self, problem: Problem, config: Config) -> None:
        for job in self._all_jobs(problem, config):
            job.precompile()

    def build(self, problem: Problem, config: Config) -> Launch:
        problem = problem.transposed() if config.transposed else problem
        heads = [head.launcher for head in self._heads(problem, config)]
        launch = _first_to_finish([*heads, lambda: self._whole(problem, config)])
        if config.transposed:
            return lambda stream, a, b, *rest: launch(stream, b, a, *rest)
        return launch

    def _whole(self, problem: Problem, config: Config) -> Launch:
        attempts, join, mirror = self._jobs(problem, config)
        launch = _first_to_finish([attempt.launcher for attempt in attempts])
        if join:
            launch = _joined(launch, join.launcher())
        return _mirrored(launch, mirror.launcher()) if mirror else launch

    def _heads(self, problem: Problem, config: Config) -> Iterator[Job]:
        """A true cell stays true, so a deep product of dense bools is settled by the start of K."""
        deep = problem.k >= 16 * min(problem.m, problem.n) and problem.nbytes > _SETTLED_BYTES
        if problem.dtype is bool_ and deep and not problem.epilogue:
            for depth in (each for each in _HEADS if 4 * each <= problem.k):
                a, b = problem.a.resized(-1, depth), problem.b.resized(-2, depth)
                head = replace(problem, a=a, b=b, epilogue=ALL_TRUE, symmetric=False)
                yield self.attempts(head, replace(config, split=0, triangle=False))[-1]

    def _jobs(self, problem: Problem, config: Config) -> tuple[Sequence[Job], Job | None, Job | None]:
        join = None
        mirror = mirror_job(self.isa, problem.c) if config.triangle and problem.symmetric else None
        if (splits := splits_of(problem, config)) > 1:
            partial = dense(problem.dtype.accumulator, problem.c.shape)
            join = join_job(self.isa, problem, partial, splits, math.prod(partial.shape))
            problem = replace(problem, c=partial, epilogue=None, extras=())
        return self.attempts(problem, config), join, mirror

    def _all_jobs(self, problem: Problem, config: Config) -> list[Job]:
        problem = problem.transposed() if config.transposed else problem
        attempts, *passes = self._jobs(problem, config)
        return [*attempts, *filter(None, passes), *self._heads(problem, config)]


def _first_to_finish(attempts: Sequence[Callable[[], Launch]]) -> Launch:
    """Later attempts are compiled only when some data needs them."""
    first = attempts[0]()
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
