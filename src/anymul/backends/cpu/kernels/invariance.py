"""The order of a batch-invariant sum, which every kernel that takes one must keep.

K is cut into slices, and a slice into chains. A chain starts from zero and takes its products one k after
another, by fused multiply-adds. The chains are added in order, and then the slices in float64.
"""

from __future__ import annotations

from anymul.backends.base import require
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.base import splits_near
from anymul.backends.cpu.kernels.blocked.amx.configs import is_required
from anymul.core.problem import Problem

CHAIN, _SLICE = 64, 2048


def split(problem: Problem) -> int:
    """Return the config's `split`."""
    return splits_near(problem, [_SLICE], shortest=2 * CHAIN)[0]


def require_chains(isa: InstructionSet, problem: Problem) -> None:
    """Refuse a product whose sums, in the blocked kernel, are not such chains of real floats."""
    require(not (problem.dtype.is_exact or problem.dtype.is_complex), "invariant sums must be of real floats")
    require(not is_required(isa, problem), "invariant sums of this dtype take the order of AMX")
