"""The cost model's common part: what a work-item's steps cost, and how a device overlaps them.

CostModel are in cycles of a CPU's core, or in issue slots of a GPU's lane. The numbers here and in each
kernel's module were fitted to sweeps on PoCL with AVX-512 and on an H100.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from anymul.backends.opencl.codegen.access import is_aligned, unit_axis
from anymul.backends.opencl.codegen.arithmetic import Arithmetic
from anymul.backends.opencl.hardware import Hardware
from anymul.core.problem import Problem, View

CACHE_LINE_BYTES = 64  # of a CPU
L1_BYTES, L2_BYTES = 2**15, 2**19  # what a core can count on keeping in each
WARP = 32  # work-items whose loads a GPU coalesces

_FMA_LATENCY, _FMA_PORTS = 4, 2
_LOAD_CYCLES = _STORE_CYCLES = 0.5
_STRIDED_STORE_CYCLES = 1.5
_GATHER_LANE_CYCLES = 0.7
_STORE_FORWARDING_STALL = 24  # a wide vector is gathered through memory, and waits for its lanes' stores
_L2_LINE_CYCLES, _FAR_LINE_CYCLES = 1, 2
START_SKEW = 0.2  # of a work-group: cores do not start together, and small groups even that out
_UNCACHED_SHARE = 0.3  # of a product's bytes, that come from main memory

_GPU_LINE_BYTES, _GPU_LINE_SLOTS = 128, 5.7
_GPU_STORE_SLOTS, _GPU_STORE_OVER_LOAD = 5.6, 1.4
_GPU_BASE_REGISTERS, _GPU_MOST_REGISTERS, _GPU_REGISTER_FILE = 64, 255, 65536
_GPU_MOST_RESIDENT_ITEMS = 2048
_GPU_LONE_ITEM_SLOWDOWN = 1.2  # with no other work-item to hide its dependencies
_GPU_LOAD_LATENCY = 600


class ItemCost(NamedTuple):
    """What one work-item costs."""

    cycles: float
    waits: float = 1  # on a GPU, for loads that it cannot issue together
    accumulators: int = 0  # the vectors that it keeps in registers


@dataclass(frozen=True)
class CostModel(ABC):
    """The costs of loads, multiply-adds and stores on one kind of device, at one vector width."""

    hardware: Hardware
    arithmetic: Arithmetic
    width: int

    @abstractmethod
    def step(self, products: int, reading: float) -> float:
        """Return the cost of one k: this many vector multiply-adds, overlapped with their loads."""

    @abstractmethod
    def read(self, view: View, axis: str | None, neighbours: float = 1, apart: int = 0) -> float:
        """Return the cost of loading a vector along `axis`, or with None, one element.

        Of 32 adjacent work-items, `neighbours` read different places, which are `apart` elements apart.
        """

    @abstractmethod
    def write(self, problem: Problem, apart: int = 0) -> float:
        """Return the mean cost of storing a vector of results. Adjacent work-items may write `apart`."""

    @abstractmethod
    def seconds(self, item: ItemCost, items: int, group_size: int, nbytes: int) -> float:
        """Return the time of a whole NDRange that moves `nbytes`."""

    def reread(self, nbytes: float, working_set: float) -> float:
        """Return the cost of loading bytes again, from the level of cache that holds the working set."""
        return 0

    def _waves(self, items: int, group_size: int) -> int:
        """Return how many work-groups the busiest compute unit gets."""
        return math.ceil(items / group_size / self.hardware.compute_units)


class CPUCostModel(CostModel):
    def step(self, products: int, reading: float) -> float:
        return max(products * len(self.arithmetic.products) / _FMA_PORTS, reading, _FMA_LATENCY)

    def read(self, view: View, axis: str | None, neighbours: float = 1, apart: int = 0) -> float:
        is_converted = view.dtype.itemsize != self.arithmetic.fragment.itemsize
        cycles = self.arithmetic.fragment_parts * (_LOAD_CYCLES + is_converted)
        if axis is None or self.width == 1 or axis == unit_axis(view):
            return cycles
        return cycles + _GATHER_LANE_CYCLES * self.width + _STORE_FORWARDING_STALL * (self.width > 4)

    def write(self, problem: Problem, apart: int = 0) -> float:
        is_contiguous = self.width == 1 or unit_axis(problem.c) == "column"
        singly = (
            _STORE_CYCLES * (problem.n % self.width) if is_contiguous else _STRIDED_STORE_CYCLES * problem.n
        )
        return _STORE_CYCLES + singly / math.ceil(problem.n / self.width)

    def reread(self, nbytes: float, working_set: float) -> float:
        if working_set <= L1_BYTES:
            return 0
        return (_L2_LINE_CYCLES if working_set <= L2_BYTES else _FAR_LINE_CYCLES) * nbytes / CACHE_LINE_BYTES

    def seconds(self, item: ItemCost, items: int, group_size: int, nbytes: int) -> float:
        hardware = self.hardware
        busiest = min((self._waves(items, group_size) + START_SKEW) * group_size, items)
        moving = _UNCACHED_SHARE * nbytes * busiest / items * hardware.compute_units / hardware.bandwidth
        return math.hypot(busiest * item.cycles / hardware.clock, moving)


class GPUCostModel(CostModel):
    def step(self, products: int, reading: float) -> float:
        return math.hypot(products * self.width * self.arithmetic.cost, reading)

    def read(self, view: View, axis: str | None, neighbours: float = 1, apart: int = 0) -> float:
        # The cache serves one line at a time.
        lines = math.ceil(
            neighbours * min(max(abs(apart) * view.dtype.itemsize, 1), _GPU_LINE_BYTES) / _GPU_LINE_BYTES
        )
        is_one_load = axis is None or (axis == unit_axis(view) and is_aligned(view, self.width))
        return (1 + _GPU_LINE_SLOTS * lines) * (1 if is_one_load else self.width)

    def write(self, problem: Problem, apart: int = 0) -> float:
        c = problem.c
        return _GPU_STORE_SLOTS + _GPU_STORE_OVER_LOAD * self.read(
            c, "column", WARP, max(self.width * abs(c.column_stride), apart)
        )

    def seconds(self, item: ItemCost, items: int, group_size: int, nbytes: int) -> float:
        hardware = self.hardware
        registers = min(
            _GPU_BASE_REGISTERS + item.accumulators * self.width * self.arithmetic.acc_bytes / 4,
            _GPU_MOST_REGISTERS,
        )
        occupancy = int(max(min(_GPU_MOST_RESIDENT_ITEMS, _GPU_REGISTER_FILE / registers) // group_size, 1))

        def wave(groups: int) -> float:
            """Return the cycles of work-groups that share a compute unit, and hide each other's waits."""
            issuing = math.ceil(groups * group_size / hardware.lanes) * item.cycles
            return (
                _overlapped(issuing, _GPU_LONE_ITEM_SLOWDOWN * item.cycles + _GPU_LOAD_LATENCY * item.waits)
                if groups
                else 0
            )

        full, rest = divmod(self._waves(items, group_size), occupancy)
        computing = (full * wave(occupancy) + wave(rest)) / hardware.clock
        return _overlapped(computing, nbytes / hardware.bandwidth)


def _overlapped(first: float, second: float) -> float:
    """Return the time of two things that overlap: a little more than the longer."""
    return (first**3 + second**3) ** (1 / 3)
