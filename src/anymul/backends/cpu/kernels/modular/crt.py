"""Exact products modulo any number by the Chinese remainder theorem (CRT), as in Ozaki scheme II.

One pass splits each operand into its residues by small moduli, a batched int8 GEMM multiplies those, and a
last pass rebuilds C.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from llvmlite.ir import Module

from anymul.backends.base import Kernel, Launch, Stream, require, round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import loop
from anymul.backends.cpu.codegen.conversions import convert
from anymul.backends.cpu.codegen.ir import Value, multiply_add, select
from anymul.backends.cpu.codegen.layouts import StaticView
from anymul.backends.cpu.codegen.memory import CACHE_LINE, Variable
from anymul.backends.cpu.codegen.tasks import Signature, define_task
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.blocked.blocking import BlockedConfig
from anymul.backends.cpu.kernels.blocked.kernel import Blocked
from anymul.backends.cpu.kernels.modular.remainders import nearest_remainder, non_negative, reduced
from anymul.backends.cpu.kernels.passes import each_vector, elementwise_job
from anymul.backends.cpu.machine import parallel_seconds
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job
from anymul.core.dtypes import float64, int8, int32, int64
from anymul.core.epilogue.program import Program, Step
from anymul.core.operands import arguments
from anymul.core.problem import Feature, Problem, View, dense
from anymul.core.symbolic import deferred, pin
from anymul.numerics import crt

_INT32_DEPTH = 2**31 // 128**2
_LAUNCHES_CYCLES, _RESIDUE_CYCLES = 15_000, 48  # for the passes, and for a residue if a vector were a byte
# The int8 GEMM's epilogue, which takes each sum to its residue nearest to zero.
_REDUCE = Program(
    float64,
    (
        Step("sum", (0,)),
        Step("array", (0, 0)),  # this matrix's modulus
        Step("array", (1, 0)),  # its reciprocal
        Step("multiply", (0, 2)),
        Step("round", (3,)),
        Step("multiply", (4, 1)),
        Step("subtract", (0, 5)),
    ),
    outputs=(6,),
    scalars=0,
)


class Modular(Kernel[BlockedConfig]):
    """The CRT kernel. Its configs are those of its int8 GEMM."""

    name = "modular"
    features = Feature.SYMMETRY | Feature.MODULUS
    traceable, runtime_fields = True, Blocked.runtime_fields

    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self._inner = isa, Blocked(isa)

    def candidates(self, problem: Problem) -> Iterable[BlockedConfig]:
        require(problem.modulus, "it needs a modulus")
        return self._inner.candidates(_passes(self.isa, problem).product)

    def defaults(self, problem: Problem) -> Iterable[BlockedConfig]:
        require(problem.modulus, "it needs a modulus")
        return self._inner.defaults(_passes(self.isa, problem).product)

    def accepts(self, problem: Problem, config: BlockedConfig) -> bool:
        return True

    def recipe(self, problem: Problem, config: BlockedConfig) -> str:
        return f"int8 products modulo {len(_Passes(self.isa, problem).basis.moduli)} coprime numbers"

    def estimate(self, problem: Problem, config: BlockedConfig) -> float:
        passes = _passes(self.isa, problem)
        cycles = _LAUNCHES_CYCLES + passes.cycles_per_element * sum(
            math.prod(view.shape) for view in passes.residues
        )
        return self._inner.estimate(passes.product, config) + parallel_seconds(cycles)

    def scratch(self, problem: Problem, config: BlockedConfig) -> int:
        passes = _Passes(self.isa, problem)
        return passes.offsets[-1] + self._inner.scratch(passes.product, config)

    def source(self, problem: Problem, config: BlockedConfig) -> str:
        passes = _passes(self.isa, problem)
        return "\n".join(
            [self._inner.source(passes.product, config), *(job.code.assembly() for job in passes.jobs)]
        )

    def precompile(self, problem: Problem, config: BlockedConfig) -> None:
        passes = _passes(self.isa, problem)
        self._inner.precompile(passes.product, config)
        for job in passes.jobs:
            job.precompile()

    def build(self, problem: Problem, config: BlockedConfig) -> Launch:
        passes = _Passes(self.isa, problem)
        launches = [*(job.launcher() for job in passes.jobs), self._inner.build(passes.product, config)]
        moduli = np.array([passes.basis.moduli, [1 / modulus for modulus in passes.basis.moduli]])
        return _in_order(launches, passes.offsets, moduli)


@deferred
def _in_order(launches: Sequence[Launch], offsets: Sequence[int], moduli: np.ndarray) -> Launch:
    split_left, split_right, rebuild, multiply = launches

    def launch(stream: Stream, a: int, b: int, c: int, scratch: int) -> None:
        left, right, sums, rest = (scratch + offset for offset in offsets)
        split_left(stream, *arguments((a, a, left)))
        split_right(stream, *arguments((b, b, right)))
        multiply(stream, *arguments((left, right, sums, *(row.ctypes.data for row in moduli)), rest))
        rebuild(stream, *arguments((sums, sums, c)))

    return launch


def _residues_of(view: View) -> View:
    """Return the view of one modulus's residues: bytes in the view's order, broadcast axes unexpanded."""
    shape, rank = tuple(n if stride else 1 for n, stride in view.axes()), len(view.shape)
    residues = dense(int8, shape, None if view.row_major else (*range(rank - 2), rank - 1, rank - 2))
    return residues.with_axes(residues.axes())


def _words(*numbers: float) -> tuple[int, ...]:
    return struct.unpack(f"{len(numbers)}q", struct.pack(f"{len(numbers)}d", *numbers))


class _Passes:
    """The residues of A, B and C in the scratch memory, and the jobs that pass between them."""

    def __init__(self, isa: InstructionSet, problem: Problem) -> None:
        assert problem.modulus
        self.isa, self.problem, self.modulus = isa, problem, problem.modulus
        self.basis = pin(deferred(crt.basis_modulo)(problem.modulus, problem.k))
        self.residues = list(map(_residues_of, problem.views))
        # The odd cache line keeps the matrices out of each other's sets.
        self.strides = [round_up(residues.nbytes, CACHE_LINE) + CACHE_LINE for residues in self.residues]
        self.offsets = [len(self.basis.moduli) * sum(self.strides[:index]) for index in range(4)]
        self.cycles_per_element = 1 + len(self.basis.moduli) * _RESIDUE_CYCLES / isa.vector_bytes

    @property
    def product(self) -> Problem:
        count = len(self.basis.moduli)
        a, b, c = (
            residues.with_axes([(count, stride), *zip(view.shape, residues.strides, strict=True)])
            for residues, stride, view in zip(self.residues, self.strides, self.problem.views, strict=True)
        )
        per_modulus = View(float64, c.shape, (1, *[0] * (len(c.shape) - 1)))
        dtype = int32 if self.problem.k < _INT32_DEPTH else int64
        return Problem(a, b, c, dtype, epilogue=_REDUCE, extras=(per_modulus, per_modulus))

    @property
    def jobs(self) -> list[Job]:
        moduli, p = self.basis.moduli, self.modulus

        def splitting(factors: Iterable[int]) -> list[int]:
            rows = ((m, 1 / m, factor, (factor << 32) % m) for m, factor in zip(moduli, factors, strict=True))
            return [word for row in rows for word in _words(*row)]

        # The last row takes away the multiple of the basis's product.
        weights = [*(cofactor % p for cofactor in self.basis.cofactors), -self.basis.product % p]
        rows = ((weight, *_words(weight / p, 1 / m)) for weight, m in zip(weights, (*moduli, 1), strict=True))
        tables = (
            splitting([1] * len(moduli)),
            splitting(self.basis.inverses),
            [x for row in rows for x in row],
        )
        return [self._job(index, table) for index, table in enumerate(tables)]

    def _job(self, index: int, table: list[int]) -> Job:
        residues, view = self.residues[index], self.problem.views[index]
        view = replace(view, shape=residues.shape)
        if not view.row_major:
            residues, view = residues.T, view.T
        views, generate = (
            ((residues, residues, view), _rebuild) if index == 2 else ((view, view, residues), _split)
        )
        code = Code(self.isa, generate, (Signature(int64, tuple(map(StaticView.of, views))),))
        constants = (self.modulus, len(self.basis.moduli), self.strides[index], *table)
        return replace(elementwise_job(code, views, self.cycles_per_element), constants=constants)


_passes = lru_cache(maxsize=8)(_Passes)  # ranking asks for them once for each config


def _split(module: Module, name: str, signature: Signature) -> None:
    """Generate the pass from an operand to its residues, each times a factor from the table."""
    with define_task(module, name, signature) as task:
        lanes = ir.target.get().vector_bytes // 2
        modulus, moduli, table = task.constants[0], task.constants[1], (task.constants + 3).view(float64)
        target = replace(task.c, batch_stride=task.constants[2])
        with each_vector(task, lanes) as (row, column, count):
            values, p = reduced(task.a.at(row, column).read(lanes, count), modulus), modulus.broadcast(lanes)
            values = select(values > p >> 1, values - p, values)
            low = values.cast(int32)
            low, high = low.cast(float64), ((values - low.cast(int64)) >> 32).cast(int32).cast(float64)
            with loop(moduli) as index:
                m, reciprocal, low_weight, high_weight = (
                    table[4 * index + i].broadcast(lanes) for i in range(4)
                )
                congruent = multiply_add(high, high_weight, low * low_weight)
                residue = multiply_add(ir.round_to_even(congruent * reciprocal), -m, congruent)
                target.at(row, column, index).write(convert(residue, int8), count)


def _rebuild(module: Module, name: str, signature: Signature) -> None:
    """Generate the CRT reconstruction. The weighted sum is formed modulo 2^64, and its quotient in floats."""
    with define_task(module, name, signature) as task:
        lanes = ir.target.get().vector_bytes // 2
        modulus, moduli, table = task.constants[0], task.constants[1], task.constants + 3
        source = replace(task.a, batch_stride=task.constants[2])
        with each_vector(task, lanes) as (row, column, count):
            total, quotient, wraps = (
                Variable(ir.constant(0, each, lanes)) for each in (int64, float64, float64)
            )

            def add(multiple: Value, index: Value) -> None:
                weight, share, reciprocal = (table[3 * index + i].broadcast(lanes) for i in range(3))
                total.value += multiple.cast(int64) * weight
                quotient.value = multiply_add(multiple.cast(float64), share.view(float64), quotient.value)
                wraps.value = multiply_add(multiple.cast(float64), reciprocal.view(float64), wraps.value)

            with loop(moduli) as index:
                add(source.at(row, column, index).read(lanes, count).cast(int32), index)
            add(ir.round_to_even(wraps.value).cast(int32), moduli)
            remainder = nearest_remainder(total.value, quotient.value, modulus)
            task.store(non_negative(remainder, modulus), count, row, column)
