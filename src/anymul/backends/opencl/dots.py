"""Skinny products as dot products: vectors run along K, and on a GPU so does a team of work-items."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from anymul.backends.base import ceil_div, require
from anymul.backends.opencl.arithmetic import Arithmetic, arithmetic_of
from anymul.backends.opencl.costs import Costs, Work
from anymul.backends.opencl.family import Config, Family, Layout
from anymul.backends.opencl.splits import split_depth
from anymul.core.problem import Problem

_THICKEST = 32

_KERNEL = """
#define FOR_TILE EACH(i, ROWS) EACH(j, COLUMNS)
#define STEP (TEAM * WIDTH)

// The sum of the lanes, in each of them.
INLINE sums across(sums sum) {
#if WIDTH > 1
    UNROLL for (int round = 1; round < WIDTH; round *= 2) {
        sums even, odd;
        EACH(part, SUM_PARTS) {
            even.part[part] = (sum_part)(sum.part[part].even, sum.part[part].even);
            odd.part[part] = (sum_part)(sum.part[part].odd, sum.part[part].odd);
        }
        sum = add(even, odd);
    }
#endif
    return sum;
}

// Rows and columns past the edge repeat the last, and are never stored.
INLINE void accumulate(const Problem *p, long k, int count, int rows, int columns, sums tile[ROWS][COLUMNS]) {
    values right[COLUMNS];
    EACH(j, COLUMNS)
        right[j] = read_b(p, p->b.data + k * p->b.row + MIN(j, columns - 1) * p->b.column, DOWN, count);
    EACH(i, ROWS) {
        const values left =
            read_a(p, p->a.data + MIN(i, rows - 1) * p->a.row + k * p->a.column, ACROSS, count);
        EACH(j, COLUMNS) tile[i][j] = multiply_add(tile[i][j], left, right[j]);
    }
}

KERNEL(GROUP) multiply(PARAMETERS) {
    Problem p = PROBLEM;
    counter index = get_global_id(0);
    const int member = take(&index, TEAM);
    const long row = take(&index, CEILING(p.m, ROWS)) * ROWS;
    const long column = take(&index, CEILING(p.n, COLUMNS)) * COLUMNS;
    const long slice = index, start = take(&index, SPLITS) * SPLIT_DEPTH;
    const bool is_inside = index < p.count;
    const long end = is_inside ? MIN(start + SPLIT_DEPTH, p.k) : 0;
    const int rows = MIN(p.m - row, ROWS), columns = MIN(p.n - column, COLUMNS);
    select_matrix(&p, index);
    p.a.data += row * p.a.row, p.b.data += column * p.b.column;

    sums total[ROWS][COLUMNS];
    FOR_TILE total[i][j] = zero();
    for (long k = start + member * WIDTH; k < end;) {
        sums tile[ROWS][COLUMNS];
        FOR_TILE tile[i][j] = zero();
        const int steps = MIN((end - k + STEP - WIDTH) / STEP, p.run);
        UNROLL_K for (int step = 0; step < steps; step++, k += STEP)
            accumulate(&p, k, WIDTH, rows, columns, tile);
        if (WIDTH > 1 && steps < p.run && k < end) {
            accumulate(&p, k, end - k, rows, columns, tile);
            k = end;
        }
        FOR_TILE total[i][j] = add(total[i][j], tile[i][j]);
    }

#if TEAM > 1
    // The members' sums for a few cells at a time, each cell then being added up by one member.
    local sum_lane shared[GROUP / TEAM][CELLS][SUM_PARTS][TEAM + 1];
    const int team = get_local_id(0) / TEAM;
    UNROLL for (int first = 0; first < ROWS * COLUMNS; first += CELLS) {
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(cell, CELLS) {
            const sums sum = across(total[(first + cell) / COLUMNS][(first + cell) % COLUMNS]);
            EACH(part, SUM_PARTS) shared[team][cell][part][member] = FIRST_LANE(sum.part[part]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        const int i = (first + member) / COLUMNS, j = (first + member) % COLUMNS;
        if (is_inside && member < CELLS && i < rows && j < columns) {
            sums sum = zero();
            _Pragma("unroll 8") for (int other = 0; other < TEAM; other++) {
                sums theirs;
                EACH(part, SUM_PARTS) theirs.part[part] = (sum_part)shared[team][member][part][other];
                sum = add(sum, theirs);
            }
            deliver(&p, slice, row + i, column + j, 1, sum);
        }
    }
#else
    if (is_inside)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < columns; j++) deliver(&p, slice, row + i, column + j, 1, across(total[i][j]));
#endif
}"""


@dataclass(frozen=True, kw_only=True)
class DotsConfig(Config):
    rows: int
    columns: int
    team: int  # work-items that share one tile's K
    group: int


class Dots(Family[DotsConfig]):
    name = "dots"

    def orientations(self, problem: Problem) -> tuple[bool, ...]:
        """Neighbouring teams take the tiles of one column, and share its loads."""
        require(min(problem.m, problem.n) <= _THICKEST, f"it needs M or N to be at most {_THICKEST}")
        return (problem.n < problem.m,)

    def shapes(self, problem: Problem, arithmetic: Arithmetic) -> Iterator[DotsConfig]:
        is_cpu = self.hardware.is_cpu
        group = self.hardware.group_size(8 if is_cpu else 128, 4 * arithmetic.sum_bytes)
        # A short K would leave most of a large team idle.
        teams = {1} if is_cpu else {min(32, group), group} | ({min(8, group)} if problem.k <= 512 else set())
        is_contiguous = problem.a.row_major and problem.b.column_major
        for width in {self.widest(arithmetic)} | (set() if is_contiguous else {1}):
            for rows, columns in ((1, 1), (1, 4), (2, 4), (4, 2), (4, 4), (8, 2), (8, 8)):
                is_filled = rows < 2 * problem.m and columns < 2 * problem.n
                if rows * columns == 1 or (is_filled and self.fits(rows * columns, width, arithmetic)):
                    for team in teams:
                        yield DotsConfig(width=width, rows=rows, columns=columns, team=team, group=group)

    def chains(self, config: DotsConfig) -> int:
        return config.width * config.team

    def layout(self, problem: Problem, config: DotsConfig) -> Layout:
        tiles = problem.count * ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.columns)
        cells = config.rows * config.columns
        room = self.hardware.group_size(32, 2 * config.group * arithmetic_of(problem).sum_bytes)
        constants = {
            "ROWS": config.rows,
            "COLUMNS": config.columns,
            "TEAM": config.team,
            "CELLS": min(cells, config.team, room),
            "UNROLL_K": f'_Pragma("unroll {_unrolling(config)}")',
            "FIRST_LANE(x)": "(x).s0" if config.width > 1 else "(x)",
        }
        return Layout(tiles * config.team, config.group, constants)

    def text(self, config: DotsConfig) -> str:
        return _KERNEL

    def work(self, problem: Problem, config: DotsConfig, costs: Costs) -> Work:
        depth, width = split_depth(problem, config.splits), config.width
        cells, steps = config.rows * config.columns, ceil_div(depth, self.chains(config))
        reading = 0.0
        for view, lines, kept in (
            (problem.a, config.rows, problem.m),
            (problem.b.T, config.columns, config.columns),
        ):
            itemsize, stride = view.dtype.itemsize, abs(view.column_stride)
            reading += lines * costs.read(view, "column", 32, width * stride)
            reading += costs.reread(
                width * min(max(stride, lines) * itemsize, 64 * lines), depth * kept * itemsize
            )
        finishing = cells * (1 + 2 * (width - 1).bit_length()) + (config.team > 1) * (
            8 * cells + 8 * config.team
        )
        cycles = 64 + steps * costs.step(cells, reading) + finishing
        return Work(cycles, waits=ceil_div(steps, _unrolling(config)), sums=2 * cells)


def _unrolling(config: DotsConfig) -> int:
    """A GPU needs several loads in flight, which a small tile gets from several steps."""
    cells = config.rows * config.columns
    return 1 if config.team == 1 or cells > 16 else 2 if cells > 4 else 4
