"""SYRK, `a @ a.T` at half the cost: a kernel skips the lower triangle, and a last pass mirrors the upper."""

from __future__ import annotations

from anymul.backends.base import ceil_div
from anymul.backends.opencl.codegen.elements import parts
from anymul.backends.opencl.codegen.program import Pass
from anymul.backends.opencl.hardware import Hardware
from anymul.core.problem import Problem

_MIRROR = """
KERNEL(MIRROR_GROUP) mirror(PARAMETERS) {
    Problem p = PROBLEM;
    counter index = get_global_id(0);
    const long left = next_coordinate(&index, CEILING(p.n, MIRROR_SIDE)) * MIRROR_SIDE;
    const long top = next_coordinate(&index, CEILING(p.n, MIRROR_SIDE)) * MIRROR_SIDE;
    if (index >= p.count || left > top) return;
    select_matrix(&p, index);
    for (long row = top; row < MIN(top + MIRROR_SIDE, p.n); row++)
        for (long column = left; column < MIN(left + MIRROR_SIDE, row); column++)
            EACH(part, C_PARTS)
                p.c.data[row * p.c.row + column * p.c.column + part] =
                    p.c.data[column * p.c.row + row * p.c.column + part];
}"""


def mirroring(problem: Problem, hardware: Hardware) -> Pass:
    # A work-item reads down the columns of C, so it copies a block that uses whole cache lines.
    side, group = 16 if hardware.is_cpu else 4, hardware.group_size(128)
    constants = {
        "UPPER_ONLY": 1,
        "MIRROR_GROUP": group,
        "MIRROR_SIDE": side,
        "C_PARTS": parts(problem.c.dtype),
    }
    return Pass("mirror", problem.count * ceil_div(problem.n, side) ** 2, group, _MIRROR, constants)


def mirror_seconds(problem: Problem, hardware: Hardware) -> float:
    return hardware.launch_seconds + 2 * problem.c.nbytes / hardware.bandwidth


def is_worth_mirroring(problem: Problem, hardware: Hardware) -> bool:
    """Whether to compute one triangle and mirror it. Either way gives the same bits."""
    if not problem.symmetric:
        return False
    saved = problem.operations / 2 / hardware.peak(problem.dtype)
    return saved > 1.5 * mirror_seconds(problem, hardware)
