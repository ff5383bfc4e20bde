"""The base of every OpenCL kernel: transposing, split-K, the list of passes and the estimate."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import pyopencl as cl

from anymul.backends.base import Kernel, Launch, ceil_div, power_of_two, require
from anymul.backends.opencl.codegen.access import Access
from anymul.backends.opencl.codegen.arithmetic import Arithmetic, arithmetic_of
from anymul.backends.opencl.codegen.program import Pass, ProgramSource, types_of
from anymul.backends.opencl.hardware import Hardware
from anymul.backends.opencl.kernels import split_k, syrk
from anymul.backends.opencl.kernels.costs import CostModel, CPUCostModel, GPUCostModel, ItemCost
from anymul.backends.opencl.runtime import compiler
from anymul.backends.opencl.runtime.launcher import Launcher
from anymul.core import dtypes
from anymul.core.problem import Feature, Problem

_SCRATCH_SECONDS = 3e-6  # to allocate it, from a pool
_PARTIAL_SUM_CYCLES = 200  # that a GPU waits for each split-K partial sum
_AMPLE_GPU_ITEMS = 1024  # work-items that keep a compute unit busy
NARROW = 32  # an N below this may leave lanes idle


@dataclass(frozen=True, kw_only=True)
class Config:
    width: int  # lanes in a vector
    run: int = (
        split_k.LONGEST_INTERVAL
    )  # the promotion interval: k summed in registers, then added to the total
    splits: int = 1  # split-K slices, which a second pass adds up
    transposed: bool = False  # compute b.T @ a.T


class KernelSpec(NamedTuple):
    """The NDRange, macros and arguments of the `multiply` pass, for one config on one problem."""

    items: int  # work-items for each split-K slice
    group_size: int
    constants: Mapping[str, object]  # become macros
    sizes: Mapping[str, int] = {}  # further integer arguments
    fixed: Collection[str] = ()  # the sizes and strides to compile in
    operand_space: str = "global"
    is_mirrored: bool = False  # the kernel leaves what lies below the diagonal to a last pass


C = TypeVar("C", bound=Config)


@dataclass(eq=False)
class OpenCLKernel(Kernel[C]):
    """A generator of OpenCL programs. Its abstract methods get the problem transposed, if the config is."""

    features = Feature.EPILOGUE | Feature.SYMMETRY | Feature.MODULUS
    handle: cl.Device
    hardware: Hardware = field(repr=False)

    @abstractmethod
    def tilings(self, problem: Problem, arithmetic: Arithmetic) -> Iterable[C]:
        """Yield the configs for this orientation, without split-K."""

    @abstractmethod
    def spec(self, problem: Problem, config: C) -> KernelSpec:
        """Return the NDRange, macros and arguments of the kernel `multiply`."""

    @abstractmethod
    def text(self, config: C) -> str:
        """Return the OpenCL C of the kernel `multiply`."""

    @abstractmethod
    def item_cost(self, problem: Problem, config: C, costs: CostModel) -> ItemCost:
        """Return what one work-item costs."""

    def k_lanes(self, config: C) -> int:
        """Return how many lanes and work-items share K, for one element of one split-K slice."""
        return 1

    def orientations(self, problem: Problem) -> tuple[bool, ...]:
        """Return the values of `transposed` to try. Vectors run along N, so it helps only a narrow N."""
        return (False, True) if problem.n < min(problem.m, NARROW) else (False,)

    def candidates(self, problem: Problem) -> list[C]:
        require(
            self.hardware.has_float64 or dtypes.float64 not in types_of(problem),
            f"{self.handle.name} has no float64 (cl_khr_fp64)",
        )
        arithmetic, run = arithmetic_of(problem), split_k.promotion_interval(problem)
        configs = []
        for transposed in self.orientations(problem):
            oriented = problem.transposed() if transposed else problem
            for tiling in self.tilings(oriented, arithmetic):
                config = replace(tiling, transposed=transposed, run=min(tiling.run, run))
                configs += [replace(config, splits=count) for count in self.split_counts(oriented, config)]
        require(configs, "no tile of it suits these sizes and types within the device's limits")
        return configs

    def split_counts(self, problem: Problem, config: C) -> Iterator[int]:
        """Yield numbers of split-K slices: the fewest that keep the error low, then up to a full device."""
        spec, k_lanes = self.spec(problem, config), self.k_lanes(config)
        longest = split_k.MOST_PROMOTIONS * config.run * k_lanes
        count = 1 if problem.dtype.is_exact else power_of_two(ceil_div(problem.k, longest))
        ample = self.hardware.compute_units * (
            2 * spec.group_size if self.hardware.is_cpu else _AMPLE_GPU_ITEMS
        )
        yield count
        while spec.items * count < ample and problem.k >= 2 * count * k_lanes * split_k.SLICE_MULTIPLE:
            count *= 2
            yield count

    def estimate(self, problem: Problem, config: C) -> float:
        hardware, problem = self.hardware, _oriented(problem, config)
        spec, scratch = self.spec(problem, config), self.scratch(problem, config)
        costs = (CPUCostModel if hardware.is_cpu else GPUCostModel)(
            hardware, arithmetic_of(problem), config.width
        )
        item = self.item_cost(problem, config, costs)
        time = costs.seconds(item, spec.items * config.splits, spec.group_size, problem.nbytes + scratch)
        if spec.is_mirrored:
            time += syrk.mirror_seconds(problem, hardware)
        if scratch:
            team = split_k.reduction_team(problem, hardware, config.width, config.splits)
            waiting = 0 if hardware.is_cpu else _PARTIAL_SUM_CYCLES * config.splits / team / hardware.clock
            time += hardware.launch_seconds + _SCRATCH_SECONDS + waiting + 2 * scratch / hardware.bandwidth
        # A kernel for one shape is not worth its compile for less than this.
        return time + hardware.launch_seconds * (2 if spec.fixed else 1)

    def recipe(self, problem: Problem, config: C) -> str:
        return str(arithmetic_of(problem))

    def scratch(self, problem: Problem, config: C) -> int:
        if config.splits == 1:
            return 0
        return config.splits * problem.count * problem.m * problem.n * arithmetic_of(problem).acc_bytes

    def source(self, problem: Problem, config: C) -> str:
        return self._program(_oriented(problem, config), config).source()

    def build(self, problem: Problem, config: C) -> Launch:
        program = self._program(_oriented(problem, config), config)
        binary, sizes = compiler.cached_binary(self.handle, program.source()), program.sizes.given.values()
        scalar_type = problem.epilogue and problem.epilogue.dtype.numpy
        return Launcher(binary, program.passes, [*sizes], scalar_type, swap=config.transposed)

    def _program(self, problem: Problem, config: C) -> ProgramSource:
        spec, arithmetic = self.spec(problem, config), arithmetic_of(problem)
        constants = {"GROUP": spec.group_size, "OPERANDS": spec.operand_space, **spec.constants}
        text = "\n".join([split_k.TO_SCRATCH if config.splits > 1 else split_k.TO_RESULT, self.text(config)])
        items, sizes = spec.items * config.splits, {"interval": config.run, **spec.sizes}
        passes = [Pass("multiply", items, spec.group_size, text, constants, sizes)]
        if config.splits > 1:
            passes.append(split_k.reduction_pass(problem, self.hardware, config.width, config.splits))
        if spec.is_mirrored:
            passes.append(syrk.mirroring(problem, self.hardware))
        return ProgramSource(
            Access(problem, arithmetic, config.width, self.hardware.is_cpu), passes, spec.fixed
        )

    def fits(self, vectors: int, width: int, arithmetic: Arithmetic) -> bool:
        """Whether this many accumulators stay in registers. A GPU keeps the totals there too."""
        if self.hardware.is_cpu:
            return vectors * arithmetic.acc_parts * self.hardware.vector_bytes <= self.hardware.register_bytes
        return 2 * vectors * width * arithmetic.acc_bytes <= self.hardware.register_bytes

    def widest(self, arithmetic: Arithmetic) -> int:
        return self.hardware.vector_bytes // arithmetic.sum.itemsize


def _oriented(problem: Problem, config: Config) -> Problem:
    return problem.transposed() if config.transposed else problem
