"""`a @ a.T` at half the cost: a kernel skips the lower triangle, and a last pass mirrors the upper."""

from __future__ import annotations

from anymul.backends.opencl.hardware import Hardware
from anymul.problem import Problem

SKIPPING = """
// Whether cells from row `top` on, and before column `end`, are left to the mirror.
#define IS_SKIPPED(top, end) (UPPER_ONLY && (top) >= (end))"""

MIRROR = """
KERNEL(MIRROR_GROUP) mirror(PARAMETERS) {
    Problem p = PROBLEM;
    counter index = get_global_id(0);
    const long left = take(&index, CEILING(p.n, MIRROR_SIDE)) * MIRROR_SIDE;
    const long top = take(&index, CEILING(p.n, MIRROR_SIDE)) * MIRROR_SIDE;
    if (index >= p.count || left > top) return;
    select_matrix(&p, index);
    for (long row = top; row < MIN(top + MIRROR_SIDE, p.n); row++)
        for (long column = left; column < MIN(left + MIRROR_SIDE, row); column++)
            EACH(part, C_PARTS)
                p.c.data[row * p.c.row + column * p.c.column + part] =
                    p.c.data[column * p.c.row + row * p.c.column + part];
}"""


def side(hardware: Hardware) -> int:
    """Of the square that one work-item copies. It reads across the lines of C, and should use them whole."""
    return 16 if hardware.is_cpu else 4


def mirror_seconds(problem: Problem, hardware: Hardware) -> float:
    return hardware.launch_seconds + 2 * problem.c.nbytes / hardware.bandwidth
