"""Products modulo a number that are too thin or small to repay the CRT's passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llvmlite.ir import Module

from anymul.backends.base import ceil_div, power_of_two, require, round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import loop
from anymul.backends.cpu.codegen.conversions import convert
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.layouts import StaticView
from anymul.backends.cpu.codegen.memory import Variable, prefetch_span
from anymul.backends.cpu.codegen.microkernel import horizontal_sums
from anymul.backends.cpu.codegen.tasks import BATCH, COLUMNS, DEPTH, ROWS, Signature, Task, define_task
from anymul.backends.cpu.kernels.base import TASK_CYCLES, CpuConfig, CpuKernel, grid
from anymul.backends.cpu.kernels.modular.remainders import nearest_remainder, non_negative, reduced
from anymul.backends.cpu.machine import memory_cycles
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, task_count
from anymul.core.dtypes import float64, int64, uint64
from anymul.core.problem import Feature, Problem
from anymul.core.symbolic import maximum, minimum

_CHAIN = 256  # products after which the float sum's error is still far below the modulus
_ROWS_AHEAD = 8
# Cycles.
_PRODUCT, _EMULATED_PRODUCT = 0.7, 4  # with and without instructions for 64-bit integers
_ALONG_K_PRODUCT, _BROADCAST = 0.3, 3
_SUMMED_ELEMENT, _STORED_ELEMENT = 80, 5


@dataclass(frozen=True)
class DirectConfig(CpuConfig):
    along_k: bool  # vectors run along K, and else along the rows of the result


class ModularDirect(CpuKernel[DirectConfig]):
    name = "modular_direct"
    features = Feature.SYMMETRY | Feature.MODULUS

    def defaults(self, problem: Problem) -> Iterator[DirectConfig]:
        require(problem.modulus, "it needs a modulus")
        yield DirectConfig(along_k=True, transposed=problem.m > problem.n)
        yield from (DirectConfig(along_k=False, transposed=transposed) for transposed in (False, True))

    def recipe(self, problem: Problem, config: DirectConfig) -> str:
        return "sums modulo 2^64, whose quotients by the modulus are found in float64"

    def cost(self, problem: Problem, config: DirectConfig) -> tuple[float, int]:
        lanes, m, n, k = self._lanes(problem, config), problem.m, problem.n, problem.k
        per_lane = self._product_cycles
        if config.along_k:
            per_lane += _ALONG_K_PRODUCT + (not problem.a.row_major) + (not problem.b.column_major)
            cycles = m * n * (round_up(k, lanes) * per_lane + _SUMMED_ELEMENT)
        else:
            cycles = (
                m
                * round_up(n, lanes)
                * (k * (per_lane + (not problem.b.row_major) + _BROADCAST / lanes) + _STORED_ELEMENT)
            )
        moving = memory_cycles(problem.nbytes, problem.nbytes)
        return TASK_CYCLES + problem.count * cycles + moving, problem.count * m * n

    def attempts(self, problem: Problem, config: DirectConfig) -> Sequence[Job]:
        assert problem.modulus
        lanes, outputs = self._lanes(problem, config), problem.count * problem.m * problem.n
        cycles = outputs * (problem.k * self._product_cycles + _STORED_ELEMENT)
        tasks = task_count(cycles)
        parts = ceil_div(tasks, problem.count)
        width = round_up(ceil_div(problem.n, parts), 1 if config.along_k else lanes)
        height = ceil_div(problem.m, ceil_div(parts, ceil_div(problem.n, width)))
        right = StaticView.of(problem.b.T).T if config.along_k else StaticView.of(problem.b)
        signature = Signature(int64, (StaticView.of(problem.a), right, StaticView.of(problem.c)))
        code = Code(self.isa, _generate, (signature, config.along_k, lanes))
        axes = grid(problem, config, height, width, ceil_div(problem.count, tasks))
        return [Job(code, problem.views, axes, cycles, constants=(problem.modulus,))]

    @property
    def _product_cycles(self) -> float:
        return _PRODUCT if self.isa.has("avx512dq") else _EMULATED_PRODUCT

    def _lanes(self, problem: Problem, config: DirectConfig) -> int:
        return minimum(
            self.isa.vector_bytes // 2, power_of_two(maximum(4, problem.k if config.along_k else problem.n))
        )


class _Sum:
    """A sum known exactly modulo 2^64 and roughly as a float, which together give its remainder."""

    def __init__(self, lanes: int) -> None:
        self.wrapped, self.rough = (
            Variable(ir.constant(0, int64, lanes)),
            Variable(ir.constant(0, float64, lanes)),
        )

    def add(self, x: Value, y: Value) -> None:
        lanes = y.lanes
        self.wrapped.value += x.broadcast(lanes) * y
        self.rough.value = ir.multiply_add(
            x.cast(float64).broadcast(lanes), y.cast(float64), self.rough.value
        )

    def reduce(self, modulus: Value) -> None:
        self.wrapped.value = _remainder(self.wrapped.value, self.rough.value, modulus)
        self.rough.value = self.wrapped.value.cast(float64)


def _remainder(wrapped: Value, rough: Value, modulus: Value) -> Value:
    reciprocal = ir.constant(1, float64) / modulus.cast(float64)
    return nearest_remainder(wrapped, rough * reciprocal.broadcast(rough.lanes), modulus)


def _generate(module: Module, name: str, signature: Signature, along_k: bool, lanes: int) -> None:
    with define_task(module, name, signature) as task:
        n, modulus = task.extent(COLUMNS), task.constants[0]
        with loop(task.extent(BATCH)) as batch, loop(n, 1 if along_k else lanes) as column:
            count = 1 if along_k else n - column
            with loop(task.extent(ROWS)) as row:
                low, high = _sums_of_halves(task, (row, column, batch), along_k, lanes)
                wrapped = (high.wrapped.value << 32) + low.wrapped.value
                rough = high.rough.value * 2.0**32 + low.rough.value
                if along_k:
                    wrapped, rough = horizontal_sums([wrapped]), horizontal_sums([rough])
                task.store(
                    non_negative(_remainder(wrapped, rough, modulus), modulus), count, row, column, batch
                )


def _sums_of_halves(
    task: Task, origin: tuple[Value, Value, Value], along_k: bool, lanes: int
) -> tuple[_Sum, _Sum]:
    """Return the sums of B's remainders times the low, and the high, 32 bits of A."""
    (row, column, batch), depth, modulus = origin, task.extent(DEPTH), task.constants[0]
    a, b, step = task.a.at(row, 0, batch), task.b.at(0, column, batch), lanes if along_k else 1
    low, high = _Sum(lanes), _Sum(lanes)
    with loop(depth, _CHAIN * step) as begin:
        task.leave_if_stopped()
        with loop(ir.minimum(begin + _CHAIN * step, depth), step, start=begin) as k:
            if along_k:
                left, right = a.at(0, k).read(lanes, depth - k), b.at(k).T.read(lanes, depth - k)
            else:
                prefetch_span(b.at(k + _ROWS_AHEAD).start, lanes)
                left, right = a.at(0, k).read(1), b.at(k).read(lanes, task.extent(COLUMNS) - column)
            left, right = convert(left, uint64 if left.dtype is uint64 else int64), reduced(right, modulus)
            low.add((left & 0xFFFFFFFF).view(int64), right)
            high.add((left >> 32).view(int64), right)
        low.reduce(modulus)
        high.reduce(modulus)
    return low, high
