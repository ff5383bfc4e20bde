"""The base of every OpenCL kernel: its configs, its estimate, and the program of its passes."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, TypeVar

import pyopencl as cl

from anymul.backends.base import Launch, Unsupported, ceil_div, power_of_two, require
from anymul.backends.decomposition import DecomposedKernel, Decomposition, oriented
from anymul.backends.opencl.codegen.access import Access
from anymul.backends.opencl.codegen.arithmetic import Arithmetic, arithmetic_of
from anymul.backends.opencl.codegen.program import Pass, ProgramSource, types_of
from anymul.backends.opencl.hardware import Hardware
from anymul.backends.opencl.kernels import default_set, split_k, syrk
from anymul.backends.opencl.kernels.costs import CostModel, CPUCostModel, GPUCostModel, ItemCost
from anymul.backends.opencl.runtime import compiler
from anymul.backends.opencl.runtime.launcher import executable
from anymul.core import dtypes
from anymul.core.dtypes import DType
from anymul.core.problem import Feature, Problem

_SCRATCH_SECONDS = 3e-6  # to allocate it, from a pool
_PARTIAL_SUM_CYCLES = 200  # that a GPU waits for each split-K partial sum
_AMPLE_GPU_ITEMS = 1024  # work-items that keep a compute unit busy
NARROW = 32  # an N below this may leave lanes idle
_CLASS_SPREAD = 2  # a class's representative has at most so many times the operations of a member
_DEFAULT_SPLITS = 3  # of the numbers of slices that fill a device, a default choice weighs the largest few


@dataclass(frozen=True)
class Config:
    width: int  # lanes in a vector
    # The promotion interval: so many k are summed in registers, and then added to the total.
    run: int = split_k.LONGEST_INTERVAL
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
    generic: Collection[str] = ()  # the arrays that it moves one element at a time, whatever their layout


C = TypeVar("C", bound=Config)


def launch_of(handle: cl.Device, program: ProgramSource) -> Launch:
    """Compile the program, or load it from the cache, and return the launch of its passes."""
    binary, sizes = compiler.cached_binary(handle, program.source()), program.sizes.given
    kernels = tuple((step.name, step.group_size) for step in program.passes)
    groups = tuple(ceil_div(step.items, step.group_size) for step in program.passes)
    epilogue = program.problem.epilogue
    built = executable(binary, kernels, len(sizes), epilogue and epilogue.dtype.numpy)
    return built.bind(tuple(sizes.values()), groups)


@dataclass(eq=False)
class OpenCLKernel(DecomposedKernel[C]):
    """A generator of OpenCL programs. Its abstract methods get the problem transposed, if the config is."""

    features = Feature.EPILOGUE | Feature.SYMMETRY | Feature.SYMMETRIC_DISTANCE | Feature.MODULUS
    traceable, runtime_fields = True, ("run", "splits")
    vector_axes: ClassVar[Mapping[str, str]] = {"b": "column"}  # see `Access`
    handle: cl.Device
    hardware: Hardware = field(repr=False)

    @abstractmethod
    def tilings(self, problem: Problem, arithmetic: Arithmetic) -> Iterable[C]:
        """Yield the configs for this orientation, without split-K."""

    @abstractmethod
    def default_tilings(self, problem: Problem, arithmetic: Arithmetic, transposed: bool) -> Iterable[C]:
        """Yield the few tilings that default choices use. They come from a fixed list for each dtype."""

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

    def computes_triangle(self, problem: Problem, config: C) -> bool:
        return False

    def candidates(self, problem: Problem) -> list[C]:
        interval = split_k.promotion_interval(problem)
        configs = self._configs(problem, lambda view, arithmetic, _: self.tilings(view, arithmetic), interval)
        configs = list(dict.fromkeys([*self.defaults(problem), *configs]))
        require(configs, "no tile of it suits these sizes and types within the device's limits")
        return configs

    def defaults(self, problem: Problem) -> list[C]:
        # The smallest members of a class may need a shorter interval than its representative.
        intervals = dict.fromkeys(split_k.promotion_interval(problem, x) for x in (1, _CLASS_SPREAD))
        lists = (self._configs(problem, self.default_tilings, x, _DEFAULT_SPLITS) for x in intervals)
        return [config for configs in lists for config in configs]

    def _configs(
        self,
        problem: Problem,
        tilings: Callable[[Problem, Arithmetic, bool], Iterable[C]],
        interval: int,
        most_splits: int = 64,
    ) -> list[C]:
        """Return each tiling in each orientation, with the fewest split-K slices and the largest numbers."""
        if not self.hardware.has_float64 and dtypes.float64 in types_of(problem):
            raise Unsupported(f"{self.handle.name} has no float64 (cl_khr_fp64)")
        arithmetic, configs = arithmetic_of(problem), []
        for transposed in self.orientations(problem):
            seen = oriented(problem, transposed)
            for tiling in tilings(seen, arithmetic, transposed):
                config = replace(tiling, transposed=transposed, run=min(tiling.run, interval))
                fewest, *more = self.split_counts(seen, config)
                for count in (fewest, *more[-most_splits:]):
                    configs.append(config if count == 1 else replace(config, splits=count))
        return configs

    def default_builds(self, dtype: DType) -> Iterator[tuple[Problem, C]]:
        sources = set()
        for problem in default_set.problems(dtype, aligns=not self.hardware.is_cpu):
            with contextlib.suppress(Unsupported):
                for config in self.defaults(problem):
                    if (source := self.source(problem, config)) not in sources:
                        sources.add(source)
                        yield problem, config

    def accepts(self, problem: Problem, config: C) -> bool:
        """Return whether the sums are short enough. Every kernel masks its edges, so any size is right."""
        if problem.dtype.is_exact:
            return True
        longest = split_k.MOST_PROMOTIONS * config.run * self.k_lanes(config)
        is_short = config.run <= split_k.SHORTEST_INTERVAL // 2
        return problem.k <= config.splits * longest and (
            is_short or config.run <= split_k.promotion_interval(problem)
        )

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

    def k_slices(self, problem: Problem, config: C) -> int:
        return config.splits

    def partial_sum_bytes(self, problem: Problem) -> int:
        return arithmetic_of(problem).acc_bytes

    def main_seconds(self, passes: Decomposition, config: C) -> float:
        hardware, problem = self.hardware, passes.problem
        model = CPUCostModel if hardware.is_cpu else GPUCostModel
        costs, spec = model(hardware, arithmetic_of(problem), config.width), self.spec(problem, config)
        item, nbytes = self.item_cost(problem, config, costs), problem.nbytes + passes.scratch
        time = costs.seconds(item, spec.items * passes.slices, spec.group_size, nbytes)
        # A kernel for one shape is not worth its compile for a gain of less than a launch.
        return time + hardware.launch_seconds * (2 if spec.fixed else 1)

    def reduction_seconds(self, passes: Decomposition, config: C) -> float:
        hardware = self.hardware
        team = split_k.reduction_team(passes.problem, hardware, config.width, passes.slices)
        waiting = 0 if hardware.is_cpu else _PARTIAL_SUM_CYCLES * passes.slices / team / hardware.clock
        return hardware.launch_seconds + _SCRATCH_SECONDS + waiting + 2 * passes.scratch / hardware.bandwidth

    def mirror_seconds(self, problem: Problem) -> float:
        return syrk.mirror_seconds(problem, self.hardware)

    def recipe(self, problem: Problem, config: C) -> str:
        return str(arithmetic_of(problem))

    def source_of_passes(self, passes: Decomposition, config: C) -> str:
        return self._program(passes, config).source()

    def build_passes(self, passes: Decomposition, config: C) -> Launch:
        return launch_of(self.handle, self._program(passes, config))

    def _program(self, decomposition: Decomposition, config: C) -> ProgramSource:
        hardware, (problem, slices, mirrored, _) = self.hardware, decomposition
        spec, is_split = self.spec(problem, config), slices > 1
        constants = {"GROUP": spec.group_size, "OPERANDS": spec.operand_space, **spec.constants}
        text = "\n".join([split_k.TO_SCRATCH if is_split else split_k.TO_RESULT, self.text(config)])
        sizes = {"interval": config.run, **spec.sizes}
        passes = [Pass("multiply", spec.items * slices, spec.group_size, text, constants, sizes)]
        generic = {*spec.generic}
        if is_split:
            passes.append(split_k.reduction_pass(problem, hardware, config.width, slices))
            generic.add("c")  # there is little to store, beside so long a K
        if mirrored:
            passes.append(syrk.mirroring(problem, hardware))
        if "c" in generic:
            generic.update(f"extra{index}" for index in range(len(problem.extras)))
        arithmetic = arithmetic_of(problem)
        access = Access(problem, arithmetic, config.width, hardware.is_cpu, self.vector_axes, generic)
        return ProgramSource(access, passes, spec.fixed)

    def fits(self, vectors: int, width: int, arithmetic: Arithmetic) -> bool:
        """Whether this many accumulators stay in registers. A GPU keeps the totals there too."""
        if self.hardware.is_cpu:
            return vectors <= self.cpu_registers(arithmetic)
        return 2 * vectors * width * arithmetic.acc_bytes <= self.hardware.register_bytes

    def cpu_registers(self, arithmetic: Arithmetic) -> int:
        """Return how many accumulators a CPU can keep in registers."""
        return self.hardware.register_bytes // (self.hardware.vector_bytes * arithmetic.acc_parts)

    def widest(self, arithmetic: Arithmetic) -> int:
        return self.hardware.vector_bytes // arithmetic.sum.itemsize
