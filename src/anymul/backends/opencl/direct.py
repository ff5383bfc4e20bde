"""The general kernel. Each work-item multiplies one register tile straight from global memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from anymul.backends.base import ceil_div, power_of_two
from anymul.backends.opencl.arithmetic import Arithmetic
from anymul.backends.opencl.costs import Costs, Work
from anymul.backends.opencl.family import Config, Family, Layout
from anymul.backends.opencl.splits import split_depth
from anymul.core.problem import Problem

TILE = """
#define COLUMNS (VECTORS * WIDTH)
#define COLUMN(j) ((j) * WIDTH - ((j) == VECTORS - 1 ? back : 0))
#define FOR_TILE EACH(i, ROWS) EACH(j, VECTORS)

// Add the products for k from `start` to `end`. Rows past the edge repeat the last, and are never stored.
// The last vector lies `back` columns before its place.
INLINE void accumulate(const Problem *p, OPERANDS const a_lane *a, OPERANDS const b_lane *b, long start,
                       long end, int rows, int columns, int back, sums total[ROWS][VECTORS]) {
    for (; start < end; start += p->run) {
        sums tile[ROWS][VECTORS];
        FOR_TILE tile[i][j] = zero();
        const int depth = MIN(end - start, p->run);
        UNROLL_K for (int k = 0; k < depth; k++) {
            OPERANDS const a_lane *a_column = a + (start + k) * p->a.column;
            OPERANDS const b_lane *b_row = b + (start + k) * p->b.row;
            values right[VECTORS];
            EACH(j, VECTORS)
                right[j] = read_b(p, b_row + COLUMN(j) * p->b.column, ACROSS, LANES(j * WIDTH, columns));
            EACH(i, ROWS) {
                const values left = read_a(p, a_column + MIN(i, rows - 1) * p->a.row, REPEATED, WIDTH);
                EACH(j, VECTORS) tile[i][j] = multiply_add(tile[i][j], left, right[j]);
            }
        }
        FOR_TILE total[i][j] = add(total[i][j], tile[i][j]);
    }
}

INLINE void multiply_tile(const Problem *p, OPERANDS const a_lane *a, OPERANDS const b_lane *b, long slice,
                          long row, long column, long start, long end) {
    const int rows = MIN(p->m - row, ROWS), inside = MIN(p->n - column, COLUMNS);
    // A last vector that crosses the edge needs no mask if it moves back, and repeats a few columns.
    const int back = OVERLAPS && VECTORS > 1 && inside > COLUMNS - WIDTH ? COLUMNS - inside : 0;
    const int columns = inside + back;
    a += row * p->a.row, b += column * p->b.column;
    sums total[ROWS][VECTORS];
    FOR_TILE total[i][j] = zero();
    // The same call twice, so that the compiler drops the masks from the first.
    if (columns == COLUMNS) accumulate(p, a, b, start, end, rows, COLUMNS, back, total);
    else accumulate(p, a, b, start, end, rows, columns, 0, total);
    UNROLL_STORES for (int cell = 0; cell < ROWS * VECTORS; cell++) {
        const int i = cell / VECTORS, j = cell % VECTORS * WIDTH;
        if (i < rows && j < columns)
            deliver(p, slice, row + i, column + COLUMN(j / WIDTH), LANES(j, columns), total[i][j / WIDTH]);
    }
}"""

_KERNEL = """
KERNEL(GROUP) multiply(PARAMETERS) {
    Problem p = PROBLEM;
    counter index = get_global_id(0);
    const long column = take(&index, CEILING(p.n, COLUMNS)) * COLUMNS;
    const long row = take(&index, CEILING(p.m, ROWS)) * ROWS;
    const long slice = index, start = take(&index, SPLITS) * SPLIT_DEPTH;
    if (index >= p.count) return;
    select_matrix(&p, index);
    multiply_tile(&p, p.a.data, p.b.data, slice, row, column, start, MIN(start + SPLIT_DEPTH, p.k));
}"""


@dataclass(frozen=True, kw_only=True)
class DirectConfig(Config):
    rows: int
    vectors: int
    group: int


class Direct(Family[DirectConfig]):
    name = "direct"
    setup_cycles = 60  # to find a work-item's tile, by division
    looping_cycles = 3  # for each vector of results, which a CPU writes in a loop

    def shapes(self, problem: Problem, arithmetic: Arithmetic) -> Iterator[DirectConfig]:
        hardware, widest = self.hardware, self.widest(arithmetic)
        group = self.hardware.group_size(4 if hardware.is_cpu else 128)
        for width in {1, min(widest, power_of_two(problem.n))}:
            for vectors in (1, 2, 3, 4, 8) if hardware.is_cpu and width == widest else (1,):
                for rows in (1, 4, 6, 8) if hardware.is_cpu else (1, 4, 8):
                    is_filled = rows < 4 * problem.m and (vectors - 1) * width < problem.n
                    if rows * vectors == 1 or (is_filled and self.fits(rows * vectors, width, arithmetic)):
                        yield DirectConfig(width=width, rows=rows, vectors=vectors, group=group)

    def layout(self, problem: Problem, config: DirectConfig) -> Layout:
        return Layout(tiles(problem, config), config.group, self.constants(problem, config))

    def constants(self, problem: Problem, config: DirectConfig) -> dict[str, object]:
        is_cpu = self.hardware.is_cpu
        return {
            "ROWS": config.rows,
            "VECTORS": config.vectors,
            "OVERLAPS": int(is_cpu),
            "UNROLL_K": "ROLLED" if is_cpu else '_Pragma("unroll 4")',
            "UNROLL_STORES": "ROLLED" if is_cpu else "UNROLL",
        }

    def text(self, config: DirectConfig) -> str:
        return TILE + _KERNEL

    def work(self, problem: Problem, config: DirectConfig, costs: Costs) -> Work:
        a, b, depth = problem.a, problem.b, split_depth(problem, config.splits)
        cells, columns = config.rows * config.vectors, config.vectors * config.width
        across, down = ceil_div(problem.n, columns), ceil_div(problem.m, config.rows)
        matrices = max(32 / (across * down), 1)  # among adjacent work-items
        from_a = costs.read(a, None, max(32 / across, 1), config.rows * a.row_stride or problem.k)
        from_b = costs.read(b, "column", min(across, 32) * matrices, columns * b.column_stride or problem.k)
        edge, is_cpu = problem.n % columns, self.hardware.is_cpu
        is_masked = edge and not (is_cpu and edge > max(columns - config.width, config.width))
        reading = config.rows * from_a + config.vectors * (from_b + 0.5 * bool(is_masked) / across)
        if across > 1 or down > 1:
            b_bytes = max(columns * b.dtype.itemsize, 64 if across > 1 else 0)
            reading += costs.reread(b_bytes, depth * problem.n * b.dtype.itemsize)
        if not a.row_major:
            reading += costs.reread(64, a.nbytes)  # a new line for each k
        writing = costs.write(problem, row_spread(problem, config))
        writing += self.looping_cycles * is_cpu
        cycles = self.setup_cycles + depth * costs.step(cells, reading) + cells * writing
        # Loads from beyond the second level of cache also stall the products.
        is_far = depth * problem.n * b.dtype.itemsize > 2**19
        if not is_cpu:
            scattering = 1.35 if config.splits > 1 and matrices > 1 else 1  # neighbours take other splits
            return Work(cycles * (1 + 0.25 * is_far) * scattering, depth / 2.3 * scattering, sums=2 * cells)
        if is_far and depth > 16:  # the prefetchers follow no more rows than that, and narrow strips badly
            cycles *= 1.25 if across == 1 else 1.3 + 0.5 / config.vectors
            if across > 1 and problem.m > 4 and b.nbytes > 2**24:
                cycles *= 1.4  # with so many products between them, few loads from main memory overlap
        # A tall tile runs short of address registers.
        return Work(cycles * (1.2 if config.rows > 6 else 1.12 if config.rows > 4 and cells > 18 else 1))


def tiles(problem: Problem, config: DirectConfig) -> int:
    return (
        problem.count * ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.vectors * config.width)
    )


def row_spread(problem: Problem, config: DirectConfig) -> int:
    """How many elements apart adjacent work-items write, on average."""
    return (
        config.rows * problem.n // ceil_div(problem.n, config.vectors * config.width) if problem.n < 32 else 0
    )
