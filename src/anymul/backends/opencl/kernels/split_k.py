"""Split-K, and the intervals at which accumulators are promoted.

A sum over K has up to three levels, each added in a fixed order: registers for one promotion interval, a
work-item's totals for one slice of K, and a reduction pass over the slices. Rounding error grows with the
number of additions in a row, so the levels also keep it as small as a blocked BLAS does.
"""

from __future__ import annotations

import math

from anymul.backends.base import ceil_div
from anymul.backends.opencl.codegen.arithmetic import arithmetic_of
from anymul.backends.opencl.codegen.program import Pass
from anymul.backends.opencl.hardware import Hardware
from anymul.core.problem import Problem
from anymul.core.symbolic import deferred, minimum

SLICE_MULTIPLE = 32  # a slice starts on a whole vector and a whole step of every kernel
LONGEST_INTERVAL, SHORTEST_INTERVAL = 256, 64
_SMALL_PRODUCT = 2**20  # multiply-adds, up to which a BLAS uses its kernels for small matrices
MOST_PROMOTIONS = 128  # intervals that one work-item may add up


def promotion_interval(problem: Problem, margin: int = 1) -> int:
    """Return how many k may be summed in one register: fewer where NumPy's own kernels sum fewer.

    The answer also holds for a product with `margin` times fewer operations.
    """
    if problem.dtype.is_exact:
        return LONGEST_INTERVAL
    is_large = problem.m * problem.n * problem.k > margin * _SMALL_PRODUCT
    is_blocked = is_large and minimum(problem.m, problem.n) > 1 and not problem.ragged
    return (LONGEST_INTERVAL if is_blocked else SHORTEST_INTERVAL) // (2 if problem.dtype.is_complex else 1)


def slice_depth(problem: Problem, splits: int) -> int:
    """Return the k in one slice. The last slices may be short, or empty."""
    return problem.k if splits == 1 else ceil_div(problem.k, splits * SLICE_MULTIPLE) * SLICE_MULTIPLE


def reduction_pass(problem: Problem, hardware: Hardware, width: int, splits: int) -> Pass:
    group, team = _group(problem, hardware, width), reduction_team(problem, hardware, width, splits)
    sizes = {
        "splits": splits,
        "slice_depth": slice_depth(problem, splits),
        "reduce_interval": deferred(math.isqrt)(splits // team) + 8,
    }
    items = problem.count * problem.m * ceil_div(problem.n, width) * team
    return Pass("reduce_splits", items, group, _REDUCE, {"REDUCE_GROUP": group, "REDUCE_TEAM": team}, sizes)


def reduction_team(problem: Problem, hardware: Hardware, width: int, splits: int) -> int:
    """Return how many work-items add up the slices of one vector."""
    if hardware.is_cpu or splits < 16:
        return 1
    return min(8 if splits < 128 else 32, _group(problem, hardware, width))


def _group(problem: Problem, hardware: Hardware, width: int) -> int:
    return hardware.group_size(128, width * arithmetic_of(problem).acc_bytes)


# A kernel hands each accumulator to `store_vector`, in one of these two forms.
TO_RESULT = """
#define SPLITS 1
#define SLICE_DEPTH p.k
INLINE void store_vector(const Problem *p, long slice, long row, long column, int count, accumulator sum) {
    epilogue_store(p, row, column, count, sum);
}"""

TO_SCRATCH = """
#define SPLITS p.splits
#define SLICE_DEPTH p.slice_depth
// Scratch holds an (m, n) matrix for each part of each slice, and `slice` counts through the whole batch.
#define PARTIAL(p, slice, part, row, column) \\
    ((p)->scratch + (((slice) * ACC_PARTS + (part)) * (p)->m + (row)) * (p)->n + (column))

INLINE void store_vector(const Problem *p, long slice, long row, long column, int count, accumulator sum) {
    EACH(part, ACC_PARTS) {
        global acc_lane *at = PARTIAL(p, slice, part, row, column);
        acc_lane lanes[WIDTH];
        vstoreN(sum.part[part], 0, lanes);
        if (count == WIDTH) vstoreN(sum.part[part], 0, at);
        else EACH_LANE(i, count) at[i] = lanes[i];
    }
}"""

_REDUCE = """
// The sum over a team of neighbouring work-items, for the first of them. The whole group must call it.
INLINE accumulator team_sum(local accumulator *shared, accumulator mine) {
    const int item = get_local_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    shared[item] = mine;
    for (int reach = REDUCE_TEAM / 2; reach > 0; reach /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item % REDUCE_TEAM < reach) shared[item] = mine = add(mine, shared[item + reach]);
    }
    return mine;
}

INLINE accumulator partial_sum(const Problem *p, long slice, long row, long column, int count) {
    accumulator sum;
    EACH(part, ACC_PARTS) {
        global const acc_lane *at = PARTIAL(p, slice, part, row, column);
        acc_lane lanes[WIDTH] = {0};
        if (count < WIDTH) EACH_LANE(i, count) lanes[i] = at[i];
        sum.part[part] = count == WIDTH ? vloadN(0, at) : vloadN(0, lanes);
    }
    return sum;
}

KERNEL(REDUCE_GROUP) reduce_splits(PARAMETERS) {
    Problem p = PROBLEM;
    counter index = get_global_id(0);
    const long member = next_coordinate(&index, REDUCE_TEAM);
    const long column = next_coordinate(&index, CEILING(p.n, WIDTH)) * WIDTH,
               row = next_coordinate(&index, p.m);
    const int count = LANES(column, p.n);
    const long splits = index < p.count && !IS_SKIPPED(row, column + count) ? p.splits : 0;
    const long interval = p.reduce_interval * REDUCE_TEAM;

    accumulator total = zero();
    for (long first = member; first < splits; first += interval) {
        accumulator sum = zero();
        const long end = MIN(first + interval, splits);
        for (long split = first; split < end; split += REDUCE_TEAM)
            sum = add(sum, partial_sum(&p, index * splits + split, row, column, count));
        total = add(total, sum);
    }
#if REDUCE_TEAM > 1
    local accumulator shared[REDUCE_GROUP];
    total = team_sum(shared, total);
#endif
    select_matrix(&p, index);
    if (splits && member == 0) epilogue_store(&p, row, column, count, total);
}"""
