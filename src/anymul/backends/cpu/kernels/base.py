"""What the CPU's kernels share: the grid of tasks, the passes as jobs, and fallback attempts."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from anymul.backends.base import Launch, ceil_div, power_of_two, round_up
from anymul.backends.cpu.codegen.tasks import ALL_TRUE
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.passes import mirror_job, reduction_job
from anymul.backends.cpu.machine import CORES, memory_cycles, parallel_seconds
from anymul.backends.cpu.runtime.jobs import Axis, Job, batch_axes
from anymul.backends.decomposition import DecomposedKernel, Decomposition
from anymul.core.dtypes import bool_
from anymul.core.operands import Slot, arguments
from anymul.core.problem import Feature, Problem, dense
from anymul.core.symbolic import deferred

CYCLES_WORTH_A_COMPILE = 3000  # below this gain, a product shares code that is not specialised to its shape
_MOST_SPLITS = 4096
_PASS_CYCLES = 3000  # to launch one more job
_PREFIXES = (64, 256, 1024, 4096, 16384)
_SETTLED_BYTES = 1 << 17  # a smaller product is over before a look at the start of K would be repaid
ROWS, COLUMNS, DEPTH, BATCH = range(4)  # the first axes of a product's grid


@dataclass(frozen=True, kw_only=True)
class CpuConfig:
    transposed: bool = False  # compute c.T = b.T @ a.T
    split: int = 0  # split-K: the length of a slice; 0 for all of K
    triangle: bool = False  # SYRK: compute the lower half and mirror it


Config = TypeVar("Config", bound=CpuConfig)


def splits_near(problem: Problem, lengths: Iterable[int], shortest: int) -> list[int]:
    """Return values of `split` for slices of these lengths, or for longer ones where those would be too many.

    A small result cannot keep every core busy, so there is also a slice for each core, if that is shorter.
    """
    fewest = power_of_two(ceil_div(problem.k, _MOST_SPLITS))
    splits = {0 if problem.k <= length else max(length, fewest) for length in lengths}
    for_each_core = round_up(max(shortest, ceil_div(problem.k, ceil_div(CORES, problem.count))), 64)
    few_elements = problem.count * problem.m * problem.n <= 2**17
    if (
        few_elements
        and problem.nbytes > 2**17
        and for_each_core < max(split or problem.k for split in splits)
    ):
        splits.add(for_each_core)
    return sorted(splits)


def k_slices(problem: Problem, config: CpuConfig) -> int:
    return ceil_div(problem.k, config.split or problem.k)


def grid(problem: Problem, config: CpuConfig, height: int, width: int, matrices: int = 1) -> list[Axis]:
    """Return the axes of rows, columns, K and the batch, for tasks that make `height` by `width` elements."""
    a, b, *results = problem.views
    split = config.split or problem.k
    partial_sums = problem.count * problem.m * problem.n
    return [
        Axis.along(problem.m, height, [a.row_stride, 0, *(view.row_stride for view in results)]),
        Axis.along(problem.n, width, [0, b.column_stride, *(view.column_stride for view in results)]),
        Axis(
            problem.k, split, (split * a.column_stride, split * b.row_stride, *[partial_sums] * len(results))
        ),
        *batch_axes(problem.views, matrices),
    ]


class CpuKernel(DecomposedKernel[Config]):
    """A kernel whose passes are jobs. A subclass gives the main pass's jobs and their cost."""

    features = Feature.EPILOGUE | Feature.SYMMETRY

    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa

    @abstractmethod
    def attempts(self, problem: Problem, config: Config) -> Sequence[Job]:
        """Return the main pass's jobs, which are run in turn until one is not abandoned."""

    @abstractmethod
    def cost(self, problem: Problem, config: Config) -> tuple[float, int]:
        """Return the main pass's cycles on one core, and among how many cores they can well be shared."""

    def k_slices(self, problem: Problem, config: Config) -> int:
        return k_slices(problem, config)

    def computes_triangle(self, problem: Problem, config: Config) -> bool:
        return config.triangle

    def main_seconds(self, passes: Decomposition, config: Config) -> float:
        return parallel_seconds(*self.cost(passes.problem, config))

    def reduction_seconds(self, passes: Decomposition, config: Config) -> float:
        # Other cores wrote the partial sums, if there are any.
        return parallel_seconds(_PASS_CYCLES + 3 * memory_cycles(passes.scratch, passes.scratch * CORES))

    def mirror_seconds(self, problem: Problem) -> float:
        return parallel_seconds(_PASS_CYCLES + memory_cycles(2 * problem.c.nbytes, problem.c.nbytes))

    def source_of_passes(self, passes: Decomposition, config: Config) -> str:
        return "\n".join(job.code.assembly() for job in self._all_jobs(passes, config))

    def precompile(self, problem: Problem, config: Config) -> None:
        for job in self._all_jobs(self.decompose(problem, config), config):
            job.precompile()

    def build_passes(self, passes: Decomposition, config: Config) -> Launch:
        attempts, reduction, mirror = self._jobs(passes, config)
        prefixes = list(self._prefixes(passes.problem, config))
        # A job that runs only after another was abandoned is compiled when some data needs it.
        lazy = bool(prefixes)
        launch = _in_turn([job.launcher(lazy or level > 0) for level, job in enumerate(attempts)])
        if reduction:
            launch = deferred(partial)(_then_reduce, launch, reduction.launcher(lazy))
        if mirror:
            launch = deferred(partial)(_then_mirror, launch, mirror.launcher(lazy))
        return _in_turn([*(job.launcher(level > 0) for level, job in enumerate(prefixes)), launch])

    def _prefixes(self, problem: Problem, config: Config) -> Iterator[Job]:
        """Yield jobs over the start of K, which settle a deep bool product if every element is true."""
        deep = problem.k >= 16 * min(problem.m, problem.n) and problem.nbytes > _SETTLED_BYTES
        if problem.dtype is bool_ and deep and not problem.epilogue:
            for depth in (each for each in _PREFIXES if 4 * each <= problem.k):
                a, b = problem.a.resized(-1, depth), problem.b.resized(-2, depth)
                prefix = replace(problem, a=a, b=b, epilogue=ALL_TRUE, symmetric=False)
                yield self.attempts(prefix, replace(config, split=0, triangle=False))[-1]

    def _jobs(self, passes: Decomposition, config: Config) -> tuple[Sequence[Job], Job | None, Job | None]:
        """Return the main pass's attempts, the reduction and the mirror."""
        problem, reduction = passes.problem, None
        mirror = mirror_job(self.isa, problem.c) if passes.mirrored else None
        if passes.slices > 1:
            sums = dense(problem.dtype.accumulator, problem.c.shape)
            reduction = reduction_job(self.isa, problem, sums, passes.slices, math.prod(sums.shape))
            problem = replace(problem, c=sums, epilogue=None, extras=())
        return self.attempts(problem, config), reduction, mirror

    def _all_jobs(self, passes: Decomposition, config: Config) -> list[Job]:
        attempts, *later = self._jobs(passes, config)
        return [*attempts, *filter(None, later), *self._prefixes(passes.problem, config)]


def _in_turn(launches: Sequence[Launch]) -> Launch:
    """Return a launch that tries each of these until one is not abandoned."""
    first, *rest = launches
    return _or_else(first, _in_turn(rest)) if rest else first


@deferred
def _or_else(first: Launch, fallback: Launch) -> Launch:
    return lambda *given: first(*given) and fallback(*given)


def _then_reduce(multiply: Launch, reduce: Launch, stream: None, *given: Any) -> None:
    sums = given[Slot.SCRATCH]
    multiply(stream, *arguments((given[Slot.A], given[Slot.B], sums)))
    reduce(stream, *arguments((sums, sums, given[Slot.C])), *given[Slot.EXTRAS :])


def _then_mirror(multiply: Launch, mirror: Launch, stream: None, *given: Any) -> None:
    multiply(stream, *given)
    mirror(stream, *arguments([given[Slot.C]] * 3))
