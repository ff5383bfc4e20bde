"""What the kernel families share: orientation, splits of K, source, launch and estimate."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import pyopencl as cl

from anymul import dtypes
from anymul.backends.base import Kernel, Launch, require
from anymul.backends.opencl import runtime, splits, symmetry
from anymul.backends.opencl.arithmetic import Arithmetic, arithmetic_of
from anymul.backends.opencl.costs import Costs, CPUCosts, GPUCosts, Work
from anymul.backends.opencl.elements import parts
from anymul.backends.opencl.hardware import Hardware
from anymul.backends.opencl.prelude import Prelude, types_of
from anymul.backends.opencl.runtime import Pass
from anymul.problem import Problem

_SPLIT_GRAIN = 32  # a split starts on a whole vector and a whole step of every kernel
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
    bands: int = 0  # if the kernel can skip blocks below the diagonal, the steps in which it follows that


C = TypeVar("C", bound=Config)


def ceiling(x: int, y: int) -> int:
    return -(-x // y)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@dataclass(eq=False)
class Family(Kernel[C]):
    """The abstract methods see the problem already transposed, if the config says so."""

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
        count = 1 if problem.dtype.is_exact else power_of_two(ceiling(problem.k, longest))
        ample = self.hardware.units * (2 * layout.group_size if self.hardware.is_cpu else 1024)
        yield count
        while layout.items * count < ample and problem.k >= 2 * count * chains * _SPLIT_GRAIN:
            count *= 2
            yield count

    def estimate(self, problem: Problem, config: C) -> float:
        hardware, problem = self.hardware, _oriented(problem, config)
        layout, scratch = self.layout(problem, config), self.scratch(problem, config)
        costs = (CPUCosts if hardware.is_cpu else GPUCosts)(hardware, arithmetic_of(problem), config.width)
        work = self.work(problem, config, costs)
        items, time = layout.items * config.splits, 0.0
        if self._is_mirrored(problem, layout):
            items = ceiling(items * (layout.bands + 1), 2 * layout.bands)
            time = symmetry.mirror_seconds(problem, hardware)
        time += costs.seconds(work, items, layout.group_size, problem.nbytes + scratch)
        if scratch:
            team, _ = self._combining(problem, config, costs.arithmetic)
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
        return self._program(_oriented(problem, config), config)[0]

    def build(self, problem: Problem, config: C) -> Launch:
        source, passes, sizes = self._program(_oriented(problem, config), config)
        scalar_type = problem.epilogue and problem.epilogue.dtype.numpy
        binary = runtime.cached_binary(self.handle, source)
        return runtime.Launcher(binary, passes, sizes, scalar_type, swap=config.transposed)

    def _program(self, problem: Problem, config: C) -> tuple[str, list[Pass], list[int]]:
        """The source, its passes, and the sizes that they take."""
        layout, arithmetic = self.layout(problem, config), arithmetic_of(problem)
        constants = {"GROUP": layout.group_size, "OPERANDS": layout.operand_space, **layout.constants}
        sizes = {"run": config.run, **layout.sizes}
        groups = ceiling(layout.items * config.splits, layout.group_size)
        passes = [Pass("multiply", groups, layout.group_size)]
        if config.splits > 1:
            team, combine = self._combining(problem, config, arithmetic)
            passes.append(combine)
            constants |= {"COMBINE_GROUP": combine.group_size, "COMBINE_TEAM": team}
            sizes |= {
                "splits": config.splits,
                "split_depth": split_depth(problem, config),
                "combine_run": math.isqrt(config.splits // team) + 8,
            }
        is_mirrored = self._is_mirrored(problem, layout)
        constants["UPPER_ONLY"] = int(is_mirrored)
        if is_mirrored:
            side, group = symmetry.side(self.hardware), self.group_size(128)
            passes.append(
                Pass("mirror", ceiling(problem.count * ceiling(problem.n, side) ** 2, group), group)
            )
            constants |= {"MIRROR_GROUP": group, "MIRROR_SIDE": side, "C_PARTS": parts(problem.c.dtype)}
        # A GPU divides 32-bit numbers several times faster.
        is_short = all(step.groups * step.group_size < 2**31 for step in passes)
        constants["counter"] = "uint" if is_short else "ulong"
        prelude = Prelude(
            problem,
            arithmetic,
            config.width,
            constants,
            sizes,
            layout.fixed,
            has_scratch=config.splits > 1,
            is_cpu=self.hardware.is_cpu,
        )
        delivery = splits.SPLIT if config.splits > 1 else splits.WHOLE
        source = prelude.source(
            "\n".join(
                [
                    symmetry.SKIPPING,
                    symmetry.MIRROR * is_mirrored,
                    splits.TEAM_SUM,
                    delivery,
                    self.text(config),
                ]
            )
        )
        return source, passes, list(prelude.sizes()[0].values())

    def _is_mirrored(self, problem: Problem, layout: Layout) -> bool:
        """Either way gives the same bits, since exchanging the operands changes none."""
        if not (problem.symmetric and layout.bands):
            return False
        saved = problem.operations / 2 / self.hardware.peak(problem.dtype)
        return saved > 1.5 * symmetry.mirror_seconds(problem, self.hardware)

    def _combining(self, problem: Problem, config: C, arithmetic: Arithmetic) -> tuple[int, Pass]:
        """How many work-items add up the splits of one vector, and their pass."""
        group = self.group_size(128, config.width * arithmetic.sum_bytes)
        team = (
            1 if self.hardware.is_cpu or config.splits < 16 else min(8 if config.splits < 128 else 32, group)
        )
        items = problem.count * problem.m * ceiling(problem.n, config.width) * team
        return team, Pass("combine", ceiling(items, group), group)

    def group_size(self, wanted: int, local_bytes_each: int = 1) -> int:
        """The largest power of two, up to `wanted`, that the device has room for."""
        room = min(wanted, self.hardware.group_limit, self.hardware.local_bytes // local_bytes_each)
        return 1 << (room.bit_length() - 1)

    def fits(self, vectors: int, width: int, arithmetic: Arithmetic) -> bool:
        """Whether this many sums stay in registers. A GPU keeps the totals there too."""
        if self.hardware.is_cpu:
            return vectors * arithmetic.sum_parts * self.hardware.vector_bytes <= self.hardware.register_bytes
        return 2 * vectors * width * arithmetic.sum_bytes <= self.hardware.register_bytes

    def widest(self, arithmetic: Arithmetic) -> int:
        return self.hardware.vector_bytes // arithmetic.sum.itemsize


def split_depth(problem: Problem, config: Config) -> int:
    """The k in one split. The last ones may be short, or empty."""
    if config.splits == 1:
        return problem.k
    return ceiling(problem.k, config.splits * _SPLIT_GRAIN) * _SPLIT_GRAIN


def _oriented(problem: Problem, config: Config) -> Problem:
    return problem.transposed() if config.transposed else problem
