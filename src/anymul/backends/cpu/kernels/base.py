"""What the CPU's kernels share: the grid of tasks, the passes as jobs, and fallback attempts."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from anymul.backends.base import Launch, Stream, Unsupported, ceil_div, power_of_two, round_up
from anymul.backends.cpu.codegen.primitives import Primitive
from anymul.backends.cpu.codegen.quantized.matrix import LONGEST_RUN
from anymul.backends.cpu.codegen.tasks import ALL_TRUE
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.passes import mirror_job, reduction_job
from anymul.backends.cpu.machine import CORES, L2_BYTES_PER_CYCLE, memory_cycles, parallel_seconds
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Axis, Job, batch_axes, linear
from anymul.backends.decomposition import DecomposedKernel, Decomposition
from anymul.backends.probes import probes
from anymul.core.dtypes import DType, bool_
from anymul.core.operands import Slot, arguments
from anymul.core.problem import Feature, Problem, dense
from anymul.core.symbolic import deferred, maximum, minimum

TASK_CYCLES = 120  # to start a task
_MOST_SPLITS = 4096
_SLICE_GRAIN = 64  # a slice of K starts on a whole chain of the shortest kind
_PASS_CYCLES = 3000  # to launch one more job
_REDUCTION_PASSES = 3  # its cost in passes over the partial sums
_PREFIXES = (64, 256, 1024, 4096, 16384)
_SETTLED_BYTES = 1 << 17  # a smaller product is over before a look at the start of K would be repaid


@dataclass(frozen=True, kw_only=True)
class CpuConfig:
    transposed: bool = False  # compute c.T = b.T @ a.T
    split: int = 0  # split-K: the greatest length of a slice; 0 for all of K
    triangle: bool = False  # SYRK: compute the lower half and mirror it


Config = TypeVar("Config", bound=CpuConfig)
less: Callable[[Any, Any], bool] = deferred(operator.lt)  # `<` with no guard, to be combined by `&` and `*`


def splits_near(problem: Problem, lengths: Iterable[int], shortest: int) -> list[int]:
    """Return values of `split` for slices of these lengths, or for longer ones where those would be too many.

    A small result cannot keep every core busy, so there is also a slice for each core, if that is shorter.
    """
    fewest = power_of_two(ceil_div(problem.k, _MOST_SPLITS))
    splits = {0 if problem.k <= length else max(length, fewest) for length in lengths}
    if problem.batch_invariant:
        return sorted(splits)
    for_each_core = round_up(
        max(shortest, ceil_div(problem.k, ceil_div(CORES, problem.count))), _grain(problem)
    )
    few_elements = problem.count * problem.m * problem.n <= 2**17
    if (
        few_elements
        and problem.nbytes > 2**17
        and for_each_core < max(split or problem.k for split in splits)
    ):
        splits.add(for_each_core)
    return sorted(splits)


def k_slices(problem: Problem, config: CpuConfig) -> int:
    """Return the number of split-K slices."""
    return maximum(ceil_div(problem.k, maximum(config.split, 1)) * minimum(config.split, 1), 1)


def slice_length(problem: Problem, config: CpuConfig) -> int:
    """Return the length of each slice but the last. They are evened out, as K varies within a class."""
    slices = k_slices(problem, config)
    return problem.k if slices == 1 else round_up(ceil_div(problem.k, slices), _grain(problem))


def _grain(problem: Problem) -> int:
    return LONGEST_RUN if Feature.QUANTIZED in problem.features else _SLICE_GRAIN


def lanes_for(length: int, lanes: int) -> int:
    """Return the lanes of the narrowest vector that holds a tiny side. Fewer than four would gain nothing."""
    return min(lanes, power_of_two(max(4, length)))


def elements(problem: Problem) -> int:
    """Return how many elements the matrices of A, B and C have in all."""
    return problem.count * ((problem.m + problem.n) * problem.k + problem.m * problem.n)


def rough_cycles(problem: Problem, primitive: Primitive, multiply_adds: int) -> float:
    """Return a product's cycles well enough to share it among threads, given each matrix's vector steps."""
    element = max(4, problem.dtype.itemsize) / L2_BYTES_PER_CYCLE  # narrow ones have to be converted
    return problem.count * multiply_adds * (primitive.parts * primitive.cycles) + elements(problem) * element


def grid(problem: Problem, config: CpuConfig, height: int, width: int, matrices: int = 1) -> list[Axis]:
    """Return the axes of rows, columns, K and the batch, for tasks that make `height` by `width` elements."""
    a, b, *results = map(linear, problem.views)
    split = slice_length(problem, config)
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

    features = Feature.EPILOGUE | Feature.SYMMETRY | Feature.SYMMETRIC_EPILOGUE | Feature.SYMMETRIC_DISTANCE
    traceable = True
    runtime_fields: tuple[str, ...] = ("split",)
    samples: Sequence[tuple[int, int, int]] = ()  # values of M, N and K whose `defaults` reach every binary

    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa

    def defaults(self, problem: Problem) -> Iterable[Config]:
        return ()

    def tunable(self, problem: Problem) -> Iterable[Config]:
        """Yield the configs that only tuning reaches. Some defaults may be among them."""
        return ()

    def candidates(self, problem: Problem) -> Iterable[Config]:
        return dict.fromkeys(
            [*self.tunable(problem), *self.defaults(problem), *self.specialisations(problem)]
        )

    def accepts(self, problem: Problem, config: Config) -> bool:
        return True  # every limit on a size is an upper one, and any stride is read correctly

    def default_builds(self, dtype: DType) -> Iterator[tuple[Problem, Config]]:
        seen: set[Code] = set()
        for problem in (each for size in self.samples for each in probes(dtype, *size)):
            try:
                configs = self.legal_configs(problem, self.defaults)
            except Unsupported:
                continue
            for config in configs:
                codes = {job.code for job in self.jobs(self.decompose(problem, config), config)}
                if not codes <= seen:
                    seen |= codes
                    yield problem, config

    @abstractmethod
    def attempts(self, problem: Problem, config: Config) -> Sequence[Job]:
        """Return the main pass's jobs, which are run in turn until one is not abandoned."""

    @abstractmethod
    def cost(self, problem: Problem, config: Config) -> tuple[float, int]:
        """Return the main pass's cycles on one core, and among how many cores they can well be shared."""

    def reduction_order(self, problem: Problem) -> tuple[int, ...] | None:
        """Return how the axes of split-K's partial sums nest, outermost first, if not in C order."""
        return None

    def k_slices(self, problem: Problem, config: Config) -> int:
        return k_slices(problem, config)

    def computes_triangle(self, problem: Problem, config: Config) -> bool:
        return config.triangle

    def main_seconds(self, passes: Decomposition, config: Config) -> float:
        return parallel_seconds(*self.cost(passes.problem, config))

    def reduction_seconds(self, passes: Decomposition, config: Config) -> float:
        # Other cores wrote the partial sums, if there are any.
        return parallel_seconds(
            _PASS_CYCLES + _REDUCTION_PASSES * memory_cycles(passes.scratch, passes.scratch * CORES)
        )

    def mirror_seconds(self, problem: Problem) -> float:
        return parallel_seconds(_PASS_CYCLES + memory_cycles(2 * problem.c.nbytes, problem.c.nbytes))

    def source_of_passes(self, passes: Decomposition, config: Config) -> str:
        return "\n".join(job.code.assembly() for job in self.jobs(passes, config))

    def precompile(self, problem: Problem, config: Config) -> None:
        for job in self.jobs(self.decompose(problem, config), config):
            job.precompile()

    def build_passes(self, passes: Decomposition, config: Config) -> Launch:
        attempts, reduction, mirror = self._passes(passes, config)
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
        if problem.dtype is not bool_ or problem.features & (
            Feature.EPILOGUE | Feature.GATHER | Feature.GROUPS
        ):
            return
        if less(16 * minimum(problem.m, problem.n) - 1, problem.k) & less(_SETTLED_BYTES, problem.nbytes):
            for depth in (each for each in _PREFIXES if 4 * each <= problem.k):
                a, b = problem.a.resized(-1, depth), problem.b.resized(-2, depth)
                prefix = replace(problem, a=a, b=b, epilogue=ALL_TRUE, symmetric=False)
                yield self.attempts(prefix, replace(config, split=0, triangle=False))[-1]

    def _passes(self, passes: Decomposition, config: Config) -> tuple[Sequence[Job], Job | None, Job | None]:
        """Return the main pass's attempts, the reduction and the mirror."""
        problem, reduction = passes.problem, None
        mirror = mirror_job(self.isa, problem.c) if passes.mirrored else None
        if passes.slices > 1:
            order = self.reduction_order(problem)
            sums = dense(problem.dtype.accumulator, problem.c.shape, order)
            ordered = (lambda view: view.permuted(order)) if order else (lambda view: view)
            results = problem.with_views(problem.a, problem.b, ordered)
            reduction = reduction_job(self.isa, results, ordered(sums), passes.slices, math.prod(sums.shape))
            problem = replace(problem, c=sums, epilogue=None, extras=())
        return self.attempts(problem, config), reduction, mirror

    def jobs(self, passes: Decomposition, config: Config) -> list[Job]:
        """Return every job that a launch may run."""
        attempts, *later = self._passes(passes, config)
        return [*attempts, *filter(None, later), *self._prefixes(passes.problem, config)]


def _in_turn(launches: Sequence[Launch]) -> Launch:
    """Return a launch that tries each of these until one is not abandoned."""
    first, *rest = launches
    return _or_else(first, _in_turn(rest)) if rest else first


@deferred
def _or_else(first: Launch, fallback: Launch) -> Launch:
    return lambda *given: first(*given) and fallback(*given)


def _then_reduce(multiply: Launch, reduce: Launch, stream: Stream, *given: Any) -> None:
    sums = given[Slot.SCRATCH]
    multiply(stream, *arguments((given[Slot.A], given[Slot.B], sums)))
    reduce(stream, *arguments((sums, sums, given[Slot.C])), *given[Slot.EXTRAS :])


def _then_mirror(multiply: Launch, mirror: Launch, stream: Stream, *given: Any) -> None:
    multiply(stream, *given)
    mirror(stream, *arguments([given[Slot.C]] * 3))
