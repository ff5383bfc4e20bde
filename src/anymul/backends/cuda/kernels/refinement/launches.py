"""The steps that recompute single elements and select neighbours."""

from __future__ import annotations

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common import views
from anymul.backends.cuda.common.arguments import Matrix
from anymul.backends.cuda.kernels.refinement.arguments import Pairs, Rounding, Selection, SelectionSizes
from anymul.backends.cuda.steps import Number, Scalar, Step
from anymul.backends.refinement import Formula, Search
from anymul.core.dtypes import int64
from anymul.core.operands import Operand, Slot, first_scalar, operands
from anymul.core.problem import POOL_STRIDE, Problem

PROGRAMS = "kernels.refinement.device."
BATCH = 16  # elements that a warp computes at a time, unless a pool has fewer
CAPACITIES = (32, 128, 512)  # for neighbours, in registers
_SCANNED = 1024  # elements of C that a warp holds at a time
_REGISTERS = 128
_LANES = 128  # pools that a warp holds at a time
_WIDE_WARPS = 8  # of a block whose row has many pools, where there are too few rows to hide latency
_FEW_ROWS = 512
_FEW_POOLS = 256
_ONE_REGISTERS, _ONE_BATCH = 128, 32  # where k is 1, and a warp takes a batch of rows


def recompute_step(problem: Problem, formula: Formula, everything: bool) -> Step:
    """Return the launch of `Refiner.recompute`. Each block is one warp."""
    problem, pooling = problem.batched(), problem.pooling
    width = BATCH if everything else _SCANNED
    across = _pools(problem) if pooling > 1 else ceil_div(problem.n, width)
    arguments = _pairs(problem, formula), matrix(problem, Slot.C), Number(across), pooling, width, BATCH
    return Step(PROGRAMS + "elements.recompute", arguments, problem.count * problem.m * across, warps=1)


def select_step(search: Search) -> Step:
    """Return the launch of `PanelRefiner.select`."""
    problem = search.problem
    bounds, distances, indices = (matrix(problem, slot) for slot in (Slot.C, Slot.EXTRAS, Slot.EXTRAS + 1))
    pools, first = Number(_pools(problem)), Scalar(first_scalar(problem), int64)
    selection = Selection(
        bounds, distances, indices, pools, first, search.threshold, search.resumes, problem.pooling, 1
    )
    return selection_step(problem, search.formula, selection, None)


def takes_rows_together(pools: int, k: int, resumes: bool) -> bool:
    """Whether a warp selects for a batch of the screen's rows, whose words then lie pool by pool."""
    return k == 1 and pools <= _FEW_POOLS and not resumes


def selection_step(
    problem: Problem, formula: Formula, selection: Selection, rounding: Rounding | None
) -> Step:
    """Return the launch that chooses among the problem's columns, by the program that suits its sizes."""
    pools, k, pairs = selection.pools.value, selection.indices.columns.value, _pairs(problem, formula)
    if rounding and takes_rows_together(pools, k, selection.resumes):
        arguments = pairs, selection, rounding, _ONE_BATCH
        blocks = ceil_div(problem.m, _ONE_BATCH)
        return Step(PROGRAMS + "selection.select_one", arguments, blocks, warps=1, registers=_ONE_REGISTERS)
    capacity = next(each for each in CAPACITIES if k <= each)
    is_wide = capacity == CAPACITIES[-1] or (problem.m <= _FEW_ROWS and pools > 8 * _LANES)
    warps = _WIDE_WARPS if is_wide else 1
    sizes = SelectionSizes(
        max(_LANES * warps, 2 * capacity), BATCH * warps * (2 if pairs.depth < 32 else 1), capacity
    )
    return Step(
        PROGRAMS + "selection.select",
        (pairs, selection, rounding, sizes),
        problem.m,
        warps,
        registers=_REGISTERS,
    )


def _pools(problem: Problem) -> int:
    return ceil_div(problem.n, problem.pooling * POOL_STRIDE) * POOL_STRIDE


def matrix(problem: Problem, slot: int) -> Matrix:
    """Describe the array in a slot. Only the operands are read in vectors, and B is transposed."""
    view = next(operand.view for operand in operands(problem) if operand.slot == slot)
    view, vector = view.T if slot == Slot.B else view, None if slot <= Slot.B else 1
    return views.matrix(
        view, views.pointer_to(Operand(view, slot)), views.needs_wide_indices(problem), vector
    )


def _pairs(problem: Problem, formula: Formula) -> Pairs:
    a, b = matrix(problem, Slot.A), matrix(problem, Slot.B)
    return Pairs(a, b, views.numbers(problem.batch), formula, 4 if problem.k <= 8 else 32)
