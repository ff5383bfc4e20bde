"""The cost model's common part: what a work-item's steps cost, and how a device overlaps them.

Costs are in cycles of a CPU's core, or in issue slots of a GPU's lane. The numbers here and in each
family's `work` were fitted to sweeps on PoCL with AVX-512 and on an H100.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from anymul.backends.opencl.access import is_aligned, unit_axis
from anymul.backends.opencl.arithmetic import Arithmetic
from anymul.backends.opencl.hardware import Hardware
from anymul.core.problem import Problem, View


class Work(NamedTuple):
    """What each work-item does."""

    cycles: float
    waits: float = 1  # on a GPU, for loads that it cannot issue together
    sums: int = 0  # the vectors that it keeps in registers


@dataclass(frozen=True)
class Costs(ABC):
    hardware: Hardware
    arithmetic: Arithmetic
    width: int

    @abstractmethod
    def step(self, products: int, reading: float) -> float:
        """One k: this many vector multiply-adds, and their reads."""

    @abstractmethod
    def read(self, view: View, axis: str | None, neighbours: float = 1, apart: int = 0) -> float:
        """A vector along `axis`, or else one element.

        Of 32 adjacent work-items, `neighbours` read different places, which are `apart` elements apart.
        """

    @abstractmethod
    def write(self, problem: Problem, apart: int = 0) -> float:
        """A vector of results, on average over a row. Adjacent work-items' rows may lie `apart`."""

    @abstractmethod
    def seconds(self, work: Work, items: int, group_size: int, nbytes: int) -> float: ...

    def reread(self, nbytes: float, working_set: float) -> float:
        """Bringing bytes back from the level of cache that holds the working set."""
        return 0

    def _turns(self, items: int, group_size: int) -> int:
        """How many groups the busiest unit gets."""
        return math.ceil(items / group_size / self.hardware.units)


class CPUCosts(Costs):
    def step(self, products: int, reading: float) -> float:
        latency = 4  # a sum cannot take its next product sooner
        return max(products * len(self.arithmetic.products) / 2, reading, latency)

    def read(self, view: View, axis: str | None, neighbours: float = 1, apart: int = 0) -> float:
        is_converted = view.dtype.itemsize != self.arithmetic.value.itemsize
        cycles = self.arithmetic.value_parts * (0.5 + is_converted)
        if axis is None or self.width == 1 or axis == unit_axis(view):
            return cycles
        # Wide vectors are gathered through memory, and a load must wait for the lanes' stores to retire.
        return cycles + 0.7 * self.width + 24 * (self.width > 4)

    def write(self, problem: Problem, apart: int = 0) -> float:
        is_contiguous = self.width == 1 or unit_axis(problem.c) == "column"
        singly = 0.5 * (problem.n % self.width) if is_contiguous else 1.5 * problem.n
        return 0.5 + singly / math.ceil(problem.n / self.width)

    def reread(self, nbytes: float, working_set: float) -> float:
        cycles_a_line = 0 if working_set <= 2**15 else 1 if working_set <= 2**19 else 2
        return cycles_a_line * nbytes / 64

    def seconds(self, work: Work, items: int, group_size: int, nbytes: int) -> float:
        hardware = self.hardware
        lateness = 0.2  # of a group: cores do not start together, and small groups even that out
        busiest = min((self._turns(items, group_size) + lateness) * group_size, items)
        moving = 0.3 * nbytes * busiest / items * hardware.units / hardware.bandwidth
        return math.hypot(busiest * work.cycles / hardware.clock, moving)


class GPUCosts(Costs):
    def step(self, products: int, reading: float) -> float:
        return math.hypot(products * self.width * self.arithmetic.cost, reading)

    def read(self, view: View, axis: str | None, neighbours: float = 1, apart: int = 0) -> float:
        """The cache serves one 128-byte line at a time."""
        lines = math.ceil(neighbours * min(max(abs(apart) * view.dtype.itemsize, 1), 128) / 128)
        is_one_load = axis is None or (axis == unit_axis(view) and is_aligned(view, self.width))
        return (1 + 5.7 * lines) * (1 if is_one_load else self.width)

    def write(self, problem: Problem, apart: int = 0) -> float:
        c = problem.c
        return 5.6 + 1.4 * self.read(c, "column", 32, max(self.width * abs(c.column_stride), apart))

    def seconds(self, work: Work, items: int, group_size: int, nbytes: int) -> float:
        hardware = self.hardware
        registers = min(64 + work.sums * self.width * self.arithmetic.sum_bytes / 4, 255)
        resident = int(max(min(2048, 65536 / registers) // group_size, 1))

        def wave(groups: int) -> float:
            """A unit's lanes are shared among its groups, which hide each other's waits."""
            issuing = math.ceil(groups * group_size / hardware.lanes) * work.cycles
            return _overlapped(issuing, 1.2 * work.cycles + 600 * work.waits) if groups else 0

        full, rest = divmod(self._turns(items, group_size), resident)
        computing = (full * wave(resident) + wave(rest)) / hardware.clock
        return _overlapped(computing, nbytes / hardware.bandwidth)


def _overlapped(first: float, second: float) -> float:
    """A little more than the longer of the two."""
    return (first**3 + second**3) ** (1 / 3)
