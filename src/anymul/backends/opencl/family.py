"""What the kernel families share: orientation, splits of K, passes and estimate."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import pyopencl as cl

from anymul.backends.base import Kernel, Launch, ceil_div, power_of_two, require
from anymul.backends.opencl import compiler, splits, symmetry
from anymul.backends.opencl.access import Access
from anymul.backends.opencl.arithmetic import Arithmetic, arithmetic_of
from anymul.backends.opencl.costs import Costs, CPUCosts, GPUCosts, Work
from anymul.backends.opencl.hardware import Hardware
from anymul.backends.opencl.program import Program, types_of
from anymul.backends.opencl.runtime import Launcher, Pass
from anymul.core import dtypes
from anymul.core.problem import Feature, Problem

_SCRATCH_SECONDS = 3e-6  # to allocate it, from a pool


@dataclass(frozen=True, kw_only=True)
class Config:
    width: int  # lanes in a vector
    run: int = splits.LONGEST_RUN  # k summed in a register before it is added to the total
    splits: int = 1  # of K, among work-items that a second pass waits for
    transposed: bool = False  # compute b.T @ a.T


class Layout(NamedTuple):
    """How a config is laid over a problem."""

    items: int  # work-items for each split of K
    group_size: int
    constants: Mapping[str, object]
    sizes: Mapping[str, int] = {}
    fixed: Collection[str] = ()
    operand_space: str = "global"
    is_mirrored: bool = False  # the kernel leaves what lies below the diagonal to a last pass


C = TypeVar("C", bound=Config)


@dataclass(eq=False)
class Family(Kernel[C]):
    """The abstract methods see the problem already transposed, if the config says so."""

    features = Feature.EPILOGUE | Feature.SYMMETRY | Feature.MODULUS
    handle: cl.Device
    hardware: Hardware = field(repr=False)

    @abstractmethod
    def shapes(self, problem: Problem, arithmetic: Arithmetic) -> Iterable[C]:
        """The configs for this orientation, without splits."""

    @abstractmethod
    def layout(self, problem: Problem, config: C) -> Layout: ...

    @abstractmethod
    def text(self, config: C) -> str:
        """The kernel `multiply`."""

    @abstractmethod
    def work(self, problem: Problem, config: C, costs: Costs) -> Work: ...

    def chains(self, config: C) -> int:
        """How many sums run side by side along K, for one cell in one split."""
        return 1

    def orientations(self, problem: Problem) -> tuple[bool, ...]:
        """Vectors run along N, so only a product that is narrow in N gains from being turned."""
        return (False, True) if problem.n < min(problem.m, 32) else (False,)

    def candidates(self, problem: Problem) -> list[C]:
        require(
            self.hardware.has_float64 or dtypes.float64 not in types_of(problem),
            f"{self.handle.name} has no float64 (cl_khr_fp64)",
        )
        arithmetic, run = arithmetic_of(problem), splits.run_length(problem)
        configs = []
        for transposed in self.orientations(problem):
            oriented = problem.transposed() if transposed else problem
            for shape in self.shapes(oriented, arithmetic):
                config = replace(shape, transposed=transposed, run=min(shape.run, run))
                configs += [replace(config, splits=count) for count in self.split_counts(oriented, config)]
        require(configs, "no tile of it suits these sizes and types within the device's limits")
        return configs

    def split_counts(self, problem: Problem, config: C) -> Iterator[int]:
        """From the fewest that keep the sums accurate, until every unit has ample work."""
        layout, chains = self.layout(problem, config), self.chains(config)
        longest = splits.LONGEST_CHAIN * config.run * chains
        count = 1 if problem.dtype.is_exact else power_of_two(ceil_div(problem.k, longest))
        ample = self.hardware.units * (2 * layout.group_size if self.hardware.is_cpu else 1024)
        yield count
        while layout.items * count < ample and problem.k >= 2 * count * chains * splits.GRAIN:
            count *= 2
            yield count

    def estimate(self, problem: Problem, config: C) -> float:
        hardware, problem = self.hardware, _oriented(problem, config)
        layout, scratch = self.layout(problem, config), self.scratch(problem, config)
        costs = (CPUCosts if hardware.is_cpu else GPUCosts)(hardware, arithmetic_of(problem), config.width)
        work = self.work(problem, config, costs)
        time = costs.seconds(work, layout.items * config.splits, layout.group_size, problem.nbytes + scratch)
        if layout.is_mirrored:
            time += symmetry.mirror_seconds(problem, hardware)
        if scratch:
            team = splits.combining_team(problem, hardware, config.width, config.splits)
            waiting = 0 if hardware.is_cpu else 200 * config.splits / team / hardware.clock
            time += hardware.launch_seconds + _SCRATCH_SECONDS + waiting + 2 * scratch / hardware.bandwidth
        # A kernel for one shape is not worth its compile for less than this.
        return time + hardware.launch_seconds * (2 if layout.fixed else 1)

    def recipe(self, problem: Problem, config: C) -> str:
        return str(arithmetic_of(problem))

    def scratch(self, problem: Problem, config: C) -> int:
        if config.splits == 1:
            return 0
        return config.splits * problem.count * problem.m * problem.n * arithmetic_of(problem).sum_bytes

    def source(self, problem: Problem, config: C) -> str:
        return self._program(_oriented(problem, config), config).source()

    def build(self, problem: Problem, config: C) -> Launch:
        program = self._program(_oriented(problem, config), config)
        binary, sizes = compiler.cached_binary(self.handle, program.source()), program.sizes.given.values()
        scalar_type = problem.epilogue and problem.epilogue.dtype.numpy
        return Launcher(binary, program.passes, [*sizes], scalar_type, swap=config.transposed)

    def _program(self, problem: Problem, config: C) -> Program:
        layout, arithmetic = self.layout(problem, config), arithmetic_of(problem)
        constants = {"GROUP": layout.group_size, "OPERANDS": layout.operand_space, **layout.constants}
        text = "\n".join([splits.TO_SCRATCH if config.splits > 1 else splits.TO_RESULT, self.text(config)])
        items, sizes = layout.items * config.splits, {"run": config.run, **layout.sizes}
        passes = [Pass("multiply", items, layout.group_size, text, constants, sizes)]
        if config.splits > 1:
            passes.append(splits.combining(problem, self.hardware, config.width, config.splits))
        if layout.is_mirrored:
            passes.append(symmetry.mirroring(problem, self.hardware))
        return Program(Access(problem, arithmetic, config.width, self.hardware.is_cpu), passes, layout.fixed)

    def fits(self, vectors: int, width: int, arithmetic: Arithmetic) -> bool:
        """Whether this many sums stay in registers. A GPU keeps the totals there too."""
        if self.hardware.is_cpu:
            return vectors * arithmetic.sum_parts * self.hardware.vector_bytes <= self.hardware.register_bytes
        return 2 * vectors * width * arithmetic.sum_bytes <= self.hardware.register_bytes

    def widest(self, arithmetic: Arithmetic) -> int:
        return self.hardware.vector_bytes // arithmetic.sum.itemsize


def _oriented(problem: Problem, config: Config) -> Problem:
    return problem.transposed() if config.transposed else problem
