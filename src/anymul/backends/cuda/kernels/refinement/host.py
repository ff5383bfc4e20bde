"""The launches that recompute single elements and select neighbours. Each block is one warp."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from anymul.backends.base import Launch, ceil_div, require
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import Matrix
from anymul.backends.cuda.runtime.launcher import launcher
from anymul.backends.cuda.steps import Number, Scalar, Step
from anymul.backends.cuda.toolchain import cache as cubins
from anymul.backends.refinement import Formula, Refiner, Search
from anymul.core.dtypes import int64
from anymul.core.operands import Operand, Slot, first_scalar, operands
from anymul.core.problem import POOL_STRIDE, Problem

if TYPE_CHECKING:
    from anymul.backends.cuda.device import CudaDevice

_PROGRAMS = "kernels.refinement.device."
_PAIRS = 16  # elements that a warp computes at a time, unless a pool has fewer
_SCANNED = 1024  # elements of C that a warp holds at a time
# The bounds that it holds. More of them hide latency, where there are too few warps to, and cost occupancy.
_FEW_POOLS, _SOME_POOLS, _MANY_POOLS = 128, 256, 1024
_FEW_ROWS = 4
_CAPACITIES = (1, 32, 128, 512)  # for neighbours, in registers


class Pairs(NamedTuple):
    """The operands as `device.evaluate` reads them: K runs along the rows of both."""

    a: Matrix
    b: Matrix
    batch: tuple[Number, ...]
    formula: Formula
    depth: int  # of K at a time


class CudaRefiner(Refiner):
    most_neighbours = _CAPACITIES[-1]
    bounds_bytes = 1 << 30

    def __init__(self, device: CudaDevice) -> None:
        self.device = device

    def pooling(self, columns: int) -> int:
        """A larger pool writes fewer bounds, and computes more distances for each neighbour."""
        return 8 if columns <= 4096 else _PAIRS

    def recompute(self, problem: Problem, formula: Formula, everything: bool) -> Launch:
        return self.build(self.recompute_step(problem, formula, everything))

    def select(self, search: Search) -> Launch:
        return self.build(self.select_step(search))

    def build(self, step: Step) -> Launch:
        require(step.blocks < 2**31, "the result has too many elements for one launch")
        capability = self.device.card.capability
        return launcher(self.device.context, [step], cubins.binaries([step], capability), capability >= 90)

    def recompute_step(self, problem: Problem, formula: Formula, everything: bool) -> Step:
        problem, pooling = problem.batched(), problem.pooling
        width = _PAIRS if everything else _SCANNED
        across = _pools(problem) if pooling > 1 else ceil_div(problem.n, width)
        arguments = _pairs(problem, formula), _matrix(problem, Slot.C), Number(across), pooling, width, _PAIRS
        return Step(_PROGRAMS + "recompute", arguments, problem.count * problem.m * across, warps=1)

    def select_step(self, search: Search) -> Step:
        problem = search.problem
        bounds, distances, indices = (
            _matrix(problem, slot) for slot in (Slot.C, Slot.EXTRAS, Slot.EXTRAS + 1)
        )
        capacity = next(each for each in _CAPACITIES if problem.extras[0].columns <= each)
        pools, first = _pools(problem), Scalar(first_scalar(problem), int64)
        width = _FEW_POOLS if pools <= _FEW_POOLS else _MANY_POOLS if problem.m <= _FEW_ROWS else _SOME_POOLS
        sizes = problem.pooling, width, capacity
        arguments = _pairs(problem, search.formula), bounds, distances, indices, Number(pools), first
        # Left alone this variant takes a few registers more, and a quarter fewer warps fit an SM.
        is_capped = width == _SOME_POOLS and capacity <= 32 and problem.dtype.itemsize == 4 and problem.k > 8
        program, rest = _PROGRAMS + "select", (search.threshold, search.resumes, *sizes)
        return Step(program, (*arguments, *rest), problem.m, warps=1, registers=128 if is_capped else None)


def _pools(problem: Problem) -> int:
    return ceil_div(problem.n, problem.pooling * POOL_STRIDE) * POOL_STRIDE


def _matrix(problem: Problem, slot: int) -> Matrix:
    """Describe the array in a slot. Only the operands are read in vectors, and B is transposed."""
    view = next(operand.view for operand in operands(problem) if operand.slot == slot)
    view, vector = view.T if slot == Slot.B else view, None if slot <= Slot.B else 1
    return views.matrix(
        view, views.pointer_to(Operand(view, slot)), views.needs_wide_indices(problem), vector
    )


def _pairs(problem: Problem, formula: Formula) -> Pairs:
    a, b = _matrix(problem, Slot.A), _matrix(problem, Slot.B)
    return Pairs(a, b, views.numbers(problem.batch), formula, 4 if problem.k <= 8 else 32)
