"""GER and rank-k updates with K up to 8. Storing C is most of the work, so it is written row by row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from llvmlite.ir import Module

from anymul.backends.base import ceil_div, require, round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import loop, when
from anymul.backends.cpu.codegen.conversions import convert_operand
from anymul.backends.cpu.codegen.ir import Index, Value
from anymul.backends.cpu.codegen.layouts import reading_cycles, writing_cycles
from anymul.backends.cpu.codegen.matrices import Matrix
from anymul.backends.cpu.codegen.microkernel import MicroTile
from anymul.backends.cpu.codegen.packing import Packer
from anymul.backends.cpu.codegen.primitives import Primitive, for_unpacked
from anymul.backends.cpu.codegen.tasks import COLUMNS, ROWS, Signature, define_task
from anymul.backends.cpu.kernels.base import TASK_CYCLES, CpuConfig, CpuKernel, grid, less, rough_cycles
from anymul.backends.cpu.machine import L1_BYTES, L3_BYTES, memory_cycles, overlapped
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, task_count
from anymul.core.problem import Problem
from anymul.core.symbolic import maximum

_DEEPEST = 8  # past this, each sum waits too long for the one before
# Cycles.
_CONVERTED_LOAD, _PACKED_LOAD, _LOAD_FACTOR, _CHAIN_STEP = 0.5, 0.8, 1.1, 1 / 6  # in a k-step
_NARROWED_STORE, _STORE_SHARE, _UNMASKED_ELEMENT = 1.5, 0.5, 1.5
_SWEEP, _BROADCAST, _PACKED_ROW = 12, 0.7, 20
_IN_ORDER_SHARE = 0.85  # of memory's usual time
_LEAST_SIDE = 32
_Left = list[list[list[Value]]]  # by k, row and part, each in every lane


@dataclass(frozen=True)
class OuterConfig(CpuConfig):
    rows: int  # of the left operand, which stay in registers
    pack_right: bool


class _Variant(NamedTuple):
    primitive: Primitive
    rows: int
    k: int
    pack_right: bool


class Outer(CpuKernel[OuterConfig]):
    name = "outer"
    runtime_fields = ("rows", "pack_right")
    samples = (*((512, 512, k) for k in range(1, _DEEPEST + 1)), (4096, 4096, 1))

    def defaults(self, problem: Problem) -> Iterator[OuterConfig]:
        """Yield the highest tile, with packing, unless C is so small that another kernel's code serves."""
        if problem.k <= _DEEPEST and min(problem.m, problem.n) >= _LEAST_SIDE and problem.c.row_major:
            yield OuterConfig(self._most_rows(problem), pack_right=True)

    def _most_rows(self, problem: Problem) -> int:
        if problem.k == 1 and problem.c.nbytes > L3_BYTES // 2:
            return 1  # memory takes a single stream of stores fastest
        fitting = (self.isa.registers - 2) // (for_unpacked(self.isa, problem.dtype).parts * (problem.k + 1))
        return max(1, min(fitting, 4))

    def tunable(self, problem: Problem) -> Iterator[OuterConfig]:
        require(problem.k <= _DEEPEST, f"K must be at most {_DEEPEST}")
        for transposed, m in ((False, problem.m), (True, problem.n)):
            for rows in range(1, 1 + min(m, self._most_rows(problem))):
                for pack_right in (False, True) if m > rows else (False,):
                    yield OuterConfig(rows, pack_right, transposed=transposed)

    def cost(self, problem: Problem, config: OuterConfig) -> tuple[float, int]:
        primitive, (_, b, c, *_), rows = for_unpacked(self.isa, problem.dtype), problem.views, config.rows
        lanes = primitive.lanes(self.isa)
        vectors, rest = ceil_div(problem.n, lanes), problem.n % lanes
        reading = reading_cycles(self.isa, b, lanes, lanes) + _CONVERTED_LOAD * (
            b.dtype is not primitive.packed
        )
        step = max(
            rows * primitive.parts * primitive.cycles,
            problem.k * _CHAIN_STEP,
            _PACKED_LOAD if config.pack_right else _LOAD_FACTOR * reading,
        )
        storing = writing_cycles(self.isa, c, lanes) + _NARROWED_STORE * (
            c.dtype.itemsize < primitive.packed.itemsize
        )
        sweep = (
            _SWEEP
            + _BROADCAST * rows * problem.k
            + vectors * (problem.k * step + _STORE_SHARE * rows * storing)
        )
        if not (c.row_major and self.isa.masks_stores):
            sweep += _UNMASKED_ELEMENT * rows * rest
        if rest and not config.pack_right:
            sweep += problem.k * reading_cycles(self.isa, b, lanes, rest)
        packing = config.pack_right * problem.k * (_PACKED_ROW + vectors * (reading + 1))
        computing = problem.count * (TASK_CYCLES + packing + ceil_div(problem.m, rows) * sweep)
        moving = _IN_ORDER_SHARE * memory_cycles(problem.nbytes, problem.nbytes)
        return overlapped(computing, moving), problem.count * problem.m * vectors

    def attempts(self, problem: Problem, config: OuterConfig) -> Sequence[Job]:
        primitive = for_unpacked(self.isa, problem.dtype)
        lanes = primitive.lanes(self.isa)
        cycles = rough_cycles(problem, primitive, problem.m * ceil_div(problem.n, lanes) * problem.k)
        pieces = ceil_div(task_count(cycles), problem.count)
        # A task's share of the right operand stays in the L1 cache, and has enough rows to repay reading it.
        right_bytes = problem.k * problem.n * primitive.packed.itemsize
        across = maximum(ceil_div(right_bytes, 3 * L1_BYTES // 4), pieces // ceil_div(problem.m, 16))
        width = round_up(ceil_div(problem.n, across), lanes)
        height = round_up(ceil_div(problem.m, ceil_div(pieces, ceil_div(problem.n, width))), config.rows)
        rows_ahead = config.rows * less(L3_BYTES // 4, problem.c.nbytes)  # of C, to prefetch
        variant = _Variant(primitive, config.rows, problem.k, config.pack_right)
        code = Code(self.isa, _generate, (Signature.of(problem).with_any_strides_of_a(), variant))
        return [
            Job(
                code,
                problem.views,
                grid(problem, config, height, width),
                cycles,
                problem.epilogue,
                (rows_ahead,),
            )
        ]


def _generate(module: Module, name: str, signature: Signature, variant: _Variant) -> None:
    primitive, lanes, packed = (
        variant.primitive,
        variant.primitive.lanes(ir.target.get()),
        variant.primitive.packed,
    )
    with define_task(module, name, signature) as task:
        m, n, right = task.extent(ROWS), task.extent(COLUMNS), task.b
        whole, rows_ahead = n & -lanes, task.constants[0]
        if variant.pack_right:
            right = Matrix(task.workspace.view(packed), whole + lanes)
            Packer(task, primitive, 1).to_rows(task.b, ir.constant(variant.k), n, right, variant.k)

        def spread(row: Value, k: int) -> list[Value]:
            parts = (task.a.at(row, k).part(part) for part in range(primitive.parts))
            return [
                convert_operand(x, task.dtype.real, packed.real).broadcast(lanes * primitive.parts)
                for x in parts
            ]

        def multiply(rows: list[Value], left: _Left, column: Value, count: Index) -> None:
            tile = MicroTile(primitive, len(rows), 1, lanes)
            for k in range(variant.k):
                if variant.pack_right:
                    vector = right.at(k, column).read(lanes)
                else:
                    vector = convert_operand(right.at(k, column).read(lanes, count), task.dtype, packed)
                tile.step(partial(_pick, left[k]), [vector])
            for row, (sums,) in zip(rows, tile.sums(), strict=True):
                task.store(sums, count, row, column)
                if task.c.row_major:
                    task.c.at(row + rows_ahead, column).start.prefetch()

        with loop(m, variant.rows) as top:
            rows = [ir.minimum(top + index, m - 1) for index in range(variant.rows)]  # the last may repeat
            left = [[spread(row, k) for row in rows] for k in range(variant.k)]
            with loop(whole, lanes) as column:
                multiply(rows, left, column, lanes)
            with when(whole < n):
                multiply(rows, left, whole, n - whole)


def _pick(column: list[list[Value]], row: int, part: int) -> Value:
    return column[row][part]
