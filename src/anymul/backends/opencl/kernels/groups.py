"""Grouped products in the general kernel: each work-item finds the runs that its register tile meets.

Along M a tile is a fixed block of rows, whichever groups they are in. So any offsets write each row once.
"""

from __future__ import annotations

from anymul.backends.opencl.codegen.elements import parts
from anymul.backends.opencl.kernels.split_k import MOST_PROMOTIONS
from anymul.core.problem import Problem

_OFFSET = """
INLINE long offset_within(const Problem *p, long group, long low, long high) {
    return group < 0 ? low : clamp((long)p->OFFSETS.data[group * p->OFFSETS.batch0], low, high);
}"""

_RUNS_OF_ROWS = """
KERNEL(GROUP) multiply(PARAMETERS) {
    const Problem p = PROBLEM;
    counter index = get_global_id(0);
    const long column = next_coordinate(&index, CEILING(p.n, COLUMNS)) * COLUMNS;
    long row = (long)index * ROWS, group = 0;
    const long bottom = MIN(row + ROWS, p.m);
    if (row >= p.m) return;
    for (long beyond = p.count; group < beyond;) {  // find the first group that ends below the top
        const long middle = (group + beyond) / 2;
        if (offset_within(&p, middle, row, bottom) == row) group = middle + 1;
        else beyond = middle;
    }
    for (; group < p.count && row < bottom; group++) {
        Problem run = p;
        run.m = offset_within(&p, group, row, bottom);
        select_matrix(&run, group);
        if (run.m > row) multiply_tile(&run, run.a.data, run.b.data, 0, row, column, 0, p.k);
        row = run.m;
    }
    for (; row < bottom; row++)
        for (long j = column; j < MIN(column + COLUMNS, p.n); j++)
            EACH(part, C_PARTS) p.c.data[row * p.c.row + j * p.c.column + part] = 0;
}"""

_RUN_OF_K = """
KERNEL(GROUP) multiply(PARAMETERS) {
    Problem p = PROBLEM;
    counter index = get_global_id(0);
    const long column = next_coordinate(&index, CEILING(p.n, COLUMNS)) * COLUMNS;
    const long row = next_coordinate(&index, CEILING(p.m, ROWS)) * ROWS;
    if (index >= p.count) return;
    const long start = offset_within(&p, (long)index - 1, 0, p.k), end = offset_within(&p, index, start, p.k);
    select_matrix(&p, index);
    multiply_tile(&p, p.a.data, p.b.data, 0, row, column, start, end);
}"""

KERNEL = f"{_OFFSET}\n#if ALONG_M{_RUNS_OF_ROWS}\n#else{_RUN_OF_K}\n#endif"


def constants(problem: Problem) -> dict[str, object]:
    """Return the macros of `KERNEL`. No split-K shortens a sum, so it is added up in spans of intervals."""
    return {
        "ALONG_M": int(problem.ragged == "m"),
        "OFFSETS": f"extra{len(problem.extras) - 1}",
        "C_PARTS": parts(problem.c.dtype),
        "SPAN": MOST_PROMOTIONS // 2,
    }
