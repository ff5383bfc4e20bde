"""GEMV and skinny products as dot products: vectors run along K, and on a GPU so do several work-items."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from anymul.backends.base import ceil_div, require
from anymul.backends.opencl.codegen.access import unit_axis
from anymul.backends.opencl.codegen.arithmetic import Arithmetic, arithmetic_of
from anymul.backends.opencl.kernels.base import Config, KernelSpec, OpenCLKernel
from anymul.backends.opencl.kernels.costs import CACHE_LINE_BYTES, WARP, CostModel, ItemCost
from anymul.backends.opencl.kernels.split_k import slice_depth
from anymul.core.problem import Feature, Problem

_THICKEST = 32
# The rows, columns and team of the default tilings. Only operands that are contiguous along K take vectors.
_CPU_DEFAULTS: Sequence[tuple[int, int, int]] = ((1, 1, 1), (1, 4, 1), (2, 4, 1), (4, 4, 1))
_GPU_DEFAULTS = ((1, 1, 32), (4, 2, 8), (2, 4, 128), (4, 4, 32))
_GPU_STRIDED_DEFAULTS = ((1, 1, 32), (1, 4, 8), (1, 4, 32), (1, 4, 128), (4, 2, 128), (4, 4, 32))
_SETUP_CYCLES = 64
_SHUFFLE_ADD_CYCLES = 2  # for each round of a horizontal sum
_EXCHANGE_CYCLES = 8  # to pass one partial sum through local memory

_KERNEL = """
#define FOR_TILE EACH(i, ROWS) EACH(j, COLUMNS)
#define STEP (TEAM * WIDTH)

// The sum of the lanes, in each of them.
INLINE accumulator horizontal_sum(accumulator sum) {
#if WIDTH > 1
    UNROLL for (int round = 1; round < WIDTH; round *= 2) {
        accumulator even, odd;
        EACH(part, ACC_PARTS) {
            even.part[part] = (acc_part)(sum.part[part].even, sum.part[part].even);
            odd.part[part] = (acc_part)(sum.part[part].odd, sum.part[part].odd);
        }
        sum = add(even, odd);
    }
#endif
    return sum;
}

// Rows and columns past the edge repeat the last, and are never stored.
INLINE void accumulate(const Problem *p, long k, int count, int rows, int columns,
                       accumulator tile[ROWS][COLUMNS]) {
    fragment right[COLUMNS];
    EACH(j, COLUMNS)
        right[j] = read_b_along_k(p, p->b.data + MIN(j, columns - 1) * p->b.column, k, count);
    EACH(i, ROWS) {
        const fragment left =
            read_a(p, p->a.data + MIN(i, rows - 1) * p->a.row + k * p->a.column, ACROSS, count);
        EACH(j, COLUMNS) tile[i][j] = multiply_add(tile[i][j], left, right[j]);
    }
}

KERNEL(GROUP) multiply(PARAMETERS) {
    Problem p = PROBLEM;
    counter index = get_global_id(0);
    const int member = next_coordinate(&index, TEAM);
    const long row = next_coordinate(&index, CEILING(p.m, ROWS)) * ROWS;
    const long column = next_coordinate(&index, CEILING(p.n, COLUMNS)) * COLUMNS;
    const long slice = index, start = next_coordinate(&index, SPLITS) * SLICE_DEPTH;
    const bool is_inside = index < p.count;
    const long end = is_inside ? MIN(start + SLICE_DEPTH, p.k) : 0;
    const int rows = MIN(p.m - row, ROWS), columns = MIN(p.n - column, COLUMNS);
    select_matrix(&p, index);
    p.a.data += row * p.a.row, p.b.data += column * p.b.column;

    accumulator total[ROWS][COLUMNS];
    FOR_TILE total[i][j] = zero();
    for (long k = start + member * WIDTH; k < end;) {
        accumulator tile[ROWS][COLUMNS];
        FOR_TILE tile[i][j] = zero();
        const int steps = MIN((end - k + STEP - WIDTH) / STEP, p.interval);
        UNROLL_K for (int step = 0; step < steps; step++, k += STEP)
            accumulate(&p, k, WIDTH, rows, columns, tile);
        if (WIDTH > 1 && steps < p.interval && k < end) {
            accumulate(&p, k, end - k, rows, columns, tile);
            k = end;
        }
        FOR_TILE total[i][j] = add(total[i][j], tile[i][j]);
    }

#if TEAM > 1
    // The members' partial sums for a few elements at a time, each element then being added up by one member.
    local acc_lane shared[GROUP / TEAM][ELEMENTS][ACC_PARTS][TEAM + 1];
    const int team = get_local_id(0) / TEAM;
    UNROLL for (int first = 0; first < ROWS * COLUMNS; first += ELEMENTS) {
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(element, ELEMENTS) {
            const accumulator sum =
                horizontal_sum(total[(first + element) / COLUMNS][(first + element) % COLUMNS]);
            EACH(part, ACC_PARTS) shared[team][element][part][member] = FIRST_LANE(sum.part[part]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        const int i = (first + member) / COLUMNS, j = (first + member) % COLUMNS;
        if (is_inside && member < ELEMENTS && i < rows && j < columns) {
            accumulator sum = zero();
            _Pragma("unroll 8") for (int other = 0; other < TEAM; other++) {
                accumulator theirs;
                EACH(part, ACC_PARTS) theirs.part[part] = (acc_part)shared[team][member][part][other];
                sum = add(sum, theirs);
            }
            store_vector(&p, slice, row + i, column + j, 1, sum);
        }
    }
#else
    if (is_inside)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < columns; j++)
                store_vector(&p, slice, row + i, column + j, 1, horizontal_sum(total[i][j]));
#endif
}"""


@dataclass(frozen=True)
class DotsConfig(Config):
    rows: int = 1
    columns: int = 1
    team: int = 1  # work-items that share one tile's K, and reduce through local memory
    group: int = 1


class Dots(OpenCLKernel[DotsConfig]):
    name = "dots"
    features = OpenCLKernel.features | Feature.QUANTIZED
    vector_axes: ClassVar = {"a": "column", "b": "row"}

    def orientations(self, problem: Problem) -> tuple[bool, ...]:
        """Make M the short side, so that neighbouring teams share the loads of one column of B."""
        if Feature.QUANTIZED in problem.features:  # no other kernel decodes, so this one takes any M
            return (False,)
        require(min(problem.m, problem.n) <= _THICKEST, f"it needs M or N to be at most {_THICKEST}")
        return (problem.n < problem.m,)

    def tilings(self, problem: Problem, arithmetic: Arithmetic) -> Iterator[DotsConfig]:
        is_cpu = self.hardware.is_cpu
        group = self._group_size(arithmetic)
        # A short K would leave most of a large team idle.
        teams = {1} if is_cpu else {min(32, group), group} | ({min(8, group)} if problem.k <= 512 else set())
        is_contiguous = problem.a.row_major and problem.b.column_major
        for width in {self.widest(arithmetic)} | (set() if is_contiguous else {1}):
            for rows, columns in ((1, 1), (1, 4), (2, 4), (4, 2), (4, 4), (8, 2), (8, 8)):
                is_filled = rows < 2 * problem.m and columns < 2 * problem.n
                if rows * columns == 1 or (is_filled and self.fits(rows * columns, width, arithmetic)):
                    for team in teams:
                        yield DotsConfig(width=width, rows=rows, columns=columns, team=team, group=group)

    def default_tilings(
        self, problem: Problem, arithmetic: Arithmetic, transposed: bool
    ) -> Iterator[DotsConfig]:
        is_contiguous = (unit_axis(problem.a), unit_axis(problem.b)) == ("column", "row")
        is_contiguous |= Feature.QUANTIZED in problem.features  # decoding needs vectors, whatever A's layout
        if self.hardware.is_cpu:
            tilings = _CPU_DEFAULTS if is_contiguous else ()
        else:
            tilings = _GPU_DEFAULTS if is_contiguous else _GPU_STRIDED_DEFAULTS
        width, group = self.widest(arithmetic) if is_contiguous else 1, self._group_size(arithmetic)
        for rows, columns, team in tilings:
            is_filled = rows < 2 * problem.m and columns < 2 * problem.n
            if rows * columns == 1 or (is_filled and self.fits(rows * columns, width, arithmetic)):
                yield DotsConfig(width=width, rows=rows, columns=columns, team=min(team, group), group=group)

    def _group_size(self, arithmetic: Arithmetic) -> int:
        return self.hardware.group_size(8 if self.hardware.is_cpu else 128, 4 * arithmetic.acc_bytes)

    def k_lanes(self, config: DotsConfig) -> int:
        return config.width * config.team

    def spec(self, problem: Problem, config: DotsConfig) -> KernelSpec:
        tiles = problem.count * ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.columns)
        elements = config.rows * config.columns
        generic = ("c",) if config.width > 1 else ("a", "b", "c")
        room = self.hardware.group_size(32, 2 * config.group * arithmetic_of(problem).acc_bytes)
        constants = {
            "ROWS": config.rows,
            "COLUMNS": config.columns,
            "TEAM": config.team,
            "ELEMENTS": min(elements, config.team, room),
            "UNROLL_K": f'_Pragma("unroll {_unrolling(config)}")',
            "FIRST_LANE(x)": "(x).s0" if config.width > 1 else "(x)",
        }
        return KernelSpec(tiles * config.team, config.group, constants, generic=generic)

    def text(self, config: DotsConfig) -> str:
        return _KERNEL

    def item_cost(self, problem: Problem, config: DotsConfig, costs: CostModel) -> ItemCost:
        depth, width = slice_depth(problem, config.splits), config.width
        elements, steps = config.rows * config.columns, ceil_div(depth, self.k_lanes(config))
        reading = 0.0
        for view, rows, kept in (
            (problem.a, config.rows, problem.m),
            (problem.b.T, config.columns, config.columns),
        ):
            itemsize, stride = view.dtype.itemsize, abs(view.column_stride)
            reading += rows * costs.read(view, "column", WARP, width * stride)
            reading += costs.reread(
                width * min(max(stride, rows) * itemsize, CACHE_LINE_BYTES * rows), depth * kept * itemsize
            )
        reducing = elements * (1 + _SHUFFLE_ADD_CYCLES * (width - 1).bit_length())
        reducing += (config.team > 1) * _EXCHANGE_CYCLES * (elements + config.team)
        cycles = _SETUP_CYCLES + steps * costs.step(elements, reading) + reducing
        return ItemCost(cycles, waits=ceil_div(steps, _unrolling(config)), accumulators=2 * elements)


def _unrolling(config: DotsConfig) -> int:
    """Return how far to unroll K. A GPU needs several loads in flight, so a small tile unrolls further."""
    elements = config.rows * config.columns
    return 1 if config.team == 1 or elements > 16 else 2 if elements > 4 else 4
