"""The refiner, and its pass that computes elements of C again."""

from __future__ import annotations

from llvmlite.ir import Module

from anymul.backends.base import Launch, ceil_div, round_up
from anymul.backends.cpu.codegen import ir
from anymul.backends.cpu.codegen.control import loop
from anymul.backends.cpu.codegen.ir import Value
from anymul.backends.cpu.codegen.tasks import COLUMNS, DEPTH, ROWS, Signature, define_task
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.base import CpuConfig, grid
from anymul.backends.cpu.kernels.refinement import elements
from anymul.backends.cpu.kernels.refinement.search import NeighbourSearch
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, task_count
from anymul.backends.refinement import Formula, Query, WholeRefiner
from anymul.core.problem import Problem
from anymul.core.symbolic import minimum

_GRAIN = 64  # columns, of which a task has a multiple, and of which about one is computed again
_LOOK = 0.2  # cycles to find that an element is not needed


class CpuRefiner(WholeRefiner):
    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa

    def recompute(self, problem: Problem, formula: Formula, everything: bool) -> Launch:
        m, n, each = problem.m, problem.n, elements.cycles(problem.k)
        cycles = problem.count * m * n * (each if everything else _LOOK + each / _GRAIN)
        tasks = ceil_div(task_count(cycles), problem.count)
        # Where all is computed, a task's columns of B stay in the cache for each row.
        across = minimum(tasks, ceil_div(n, _GRAIN)) if everything else ceil_div(tasks, m)
        size = ceil_div(m, ceil_div(tasks, across)), round_up(ceil_div(n, across), _GRAIN)
        signature = Signature.along_k(problem)
        code = Code(self.isa, _recompute, (signature, formula, everything))
        return Job(code, problem.views, grid(problem, CpuConfig(), *size), cycles).launcher()

    def search(self, query: Query) -> tuple[Launch, int]:
        search = NeighbourSearch(self.isa, query)
        return search.launch, search.scratch

    def recipe(self, query: Query) -> str:
        return str(NeighbourSearch(self.isa, query))


def _recompute(module: Module, name: str, signature: Signature, formula: Formula, everything: bool) -> None:
    with define_task(module, name, signature) as task:
        m, n, k = map(task.extent, (ROWS, COLUMNS, DEPTH))
        lanes = ir.target.get().vector_bytes // task.c.dtype.itemsize

        def compute(row: Value, column: Value) -> None:
            value = elements.evaluate(formula, task.a.at(row), task.b.T.at(column), k)
            task.c.at(row, column).start.store(value)

        with loop(m) as row:
            task.leave_if_stopped()
            with loop(n, 1 if everything else lanes) as column:
                if everything:
                    compute(row, column)
                else:
                    held = task.c.at(row, column).read(lanes, n - column)
                    with elements.each_bit(elements.bits_of(held.differs(held))) as lane:
                        compute(row, column + lane)
