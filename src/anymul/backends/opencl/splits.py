"""Sums over a long K: in runs, by teams of work-items, and in splits that a second pass combines.

Each level adds the sums of the one below in a fixed order. Rounding error grows with the length of a
chain of additions, so the levels also keep it as small as a blocked BLAS does.
"""

from __future__ import annotations

import math

from anymul.backends.base import ceil_div
from anymul.backends.opencl.arithmetic import arithmetic_of
from anymul.backends.opencl.hardware import Hardware
from anymul.backends.opencl.runtime import Pass
from anymul.core.problem import Problem

GRAIN = 32  # a split starts on a whole vector and a whole step of every kernel
LONGEST_RUN = 256
LONGEST_CHAIN = 128  # runs that one work-item may add up


def run_length(problem: Problem) -> int:
    """How many k may be summed in one register. NumPy's vector and small kernels sum in shorter chains."""
    if problem.dtype.is_exact:
        return LONGEST_RUN
    is_blocked = min(problem.m, problem.n) > 1 and problem.m * problem.n * problem.k > 2**20
    return (LONGEST_RUN if is_blocked else 64) // (2 if problem.dtype.is_complex else 1)


def split_depth(problem: Problem, splits: int) -> int:
    """The k in one split. The last ones may be short, or empty."""
    return problem.k if splits == 1 else ceil_div(problem.k, splits * GRAIN) * GRAIN


def combining(problem: Problem, hardware: Hardware, width: int, splits: int) -> Pass:
    group, team = _group(problem, hardware, width), combining_team(problem, hardware, width, splits)
    sizes = {
        "splits": splits,
        "split_depth": split_depth(problem, splits),
        "combine_run": math.isqrt(splits // team) + 8,
    }
    items = problem.count * problem.m * ceil_div(problem.n, width) * team
    return Pass("combine", items, group, _COMBINE, {"COMBINE_GROUP": group, "COMBINE_TEAM": team}, sizes)


def combining_team(problem: Problem, hardware: Hardware, width: int, splits: int) -> int:
    """How many work-items add up the splits of one vector."""
    if hardware.is_cpu or splits < 16:
        return 1
    return min(8 if splits < 128 else 32, _group(problem, hardware, width))


def _group(problem: Problem, hardware: Hardware, width: int) -> int:
    return hardware.group_size(128, width * arithmetic_of(problem).sum_bytes)


# A kernel hands its sums to `deliver`, in one of these two forms.
TO_RESULT = """
#define SPLITS 1
#define SPLIT_DEPTH p.k
INLINE void deliver(const Problem *p, long slice, long row, long column, int count, sums sum) {
    finish(p, row, column, count, sum);
}"""

TO_SCRATCH = """
#define SPLITS p.splits
#define SPLIT_DEPTH p.split_depth
// Scratch holds one plane for each part of each slice. A slice is one split of one matrix.
#define PARTIAL(p, slice, part, row, column) \\
    ((p)->scratch + (((slice) * SUM_PARTS + (part)) * (p)->m + (row)) * (p)->n + (column))

INLINE void deliver(const Problem *p, long slice, long row, long column, int count, sums sum) {
    EACH(part, SUM_PARTS) {
        global sum_lane *at = PARTIAL(p, slice, part, row, column);
        sum_lane lanes[WIDTH];
        vstoreN(sum.part[part], 0, lanes);
        if (count == WIDTH) vstoreN(sum.part[part], 0, at);
        else EACH_LANE(i, count) at[i] = lanes[i];
    }
}"""

_COMBINE = """
// The sum over a team of neighbouring work-items, for the first of them. The whole group must call it.
INLINE sums team_sum(local sums *shared, sums mine) {
    const int item = get_local_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    shared[item] = mine;
    for (int reach = COMBINE_TEAM / 2; reach > 0; reach /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item % COMBINE_TEAM < reach) shared[item] = mine = add(mine, shared[item + reach]);
    }
    return mine;
}

INLINE sums partial_sum(const Problem *p, long slice, long row, long column, int count) {
    sums sum;
    EACH(part, SUM_PARTS) {
        global const sum_lane *at = PARTIAL(p, slice, part, row, column);
        sum_lane lanes[WIDTH] = {0};
        if (count < WIDTH) EACH_LANE(i, count) lanes[i] = at[i];
        sum.part[part] = count == WIDTH ? vloadN(0, at) : vloadN(0, lanes);
    }
    return sum;
}

KERNEL(COMBINE_GROUP) combine(PARAMETERS) {
    Problem p = PROBLEM;
    counter index = get_global_id(0);
    const long member = take(&index, COMBINE_TEAM);
    const long column = take(&index, CEILING(p.n, WIDTH)) * WIDTH, row = take(&index, p.m);
    const int count = LANES(column, p.n);
    const long splits = index < p.count && !IS_SKIPPED(row, column + count) ? p.splits : 0;
    const long run = p.combine_run * COMBINE_TEAM;

    sums total = zero();
    for (long first = member; first < splits; first += run) {
        sums sum = zero();
        const long end = MIN(first + run, splits);
        for (long split = first; split < end; split += COMBINE_TEAM)
            sum = add(sum, partial_sum(&p, index * splits + split, row, column, count));
        total = add(total, sum);
    }
#if COMBINE_TEAM > 1
    local sums shared[COMBINE_GROUP];
    total = team_sum(shared, total);
#endif
    select_matrix(&p, index);
    if (splits && member == 0) finish(&p, row, column, count, total);
}"""
