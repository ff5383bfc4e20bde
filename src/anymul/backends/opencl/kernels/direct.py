"""The general kernel. Each work-item multiplies one register tile straight from global memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from anymul.backends.base import ceil_div, power_of_two
from anymul.backends.opencl.codegen.access import unit_axis
from anymul.backends.opencl.codegen.arithmetic import Arithmetic
from anymul.backends.opencl.kernels import groups
from anymul.backends.opencl.kernels.base import Config, KernelSpec, OpenCLKernel
from anymul.backends.opencl.kernels.costs import CACHE_LINE_BYTES, L2_BYTES, WARP, CostModel, ItemCost
from anymul.backends.opencl.kernels.split_k import slice_depth
from anymul.core.problem import Feature, Problem

_MASK_CYCLES = 0.5
_GPU_FAR_SLOWDOWN = 1.25  # where B does not stay in the cache
_GPU_SCATTER_SLOWDOWN = 1.35  # where neighbouring work-items take different split-K slices
_GPU_STEPS_PER_WAIT = 2.3
_PREFETCHED_ROWS = 16  # a CPU's prefetchers follow no more streams than this
_FAR_SLOWDOWN, _FAR_STRIP_SLOWDOWN, _NARROW_STRIP_PENALTY = 1.25, 1.3, 0.5  # they follow narrow strips badly
_L3_BYTES = 2**24
_MAIN_MEMORY_SLOWDOWN = 1.4  # with many products between them, few loads from main memory overlap
_TALL_SLOWDOWN, _LARGE_SLOWDOWN = 1.2, 1.12  # such tiles run short of address registers

TILE = """
#define COLUMNS (VECTORS * WIDTH)
#define COLUMN(j) ((j) * WIDTH - ((j) == VECTORS - 1 ? back : 0))
#define FOR_TILE EACH(i, ROWS) EACH(j, VECTORS)

// Add the products for k from `start` to `end`. Rows past the edge repeat the last, and are never stored.
// The last vector lies `back` columns before its place.
INLINE void accumulate(const Problem *p, OPERANDS const a_lane *a, OPERANDS const b_lane *b, long start,
                       long end, int rows, int columns, int back, accumulator total[ROWS][VECTORS]) {
    for (; start < end; start += p->interval) {
        accumulator tile[ROWS][VECTORS];
        FOR_TILE tile[i][j] = zero();
        const int depth = MIN(end - start, p->interval);
        UNROLL_K for (int k = 0; k < depth; k++) {
            OPERANDS const a_lane *a_column = a + (start + k) * p->a.column;
            OPERANDS const b_lane *b_row = b + (start + k) * p->b.row;
            fragment right[VECTORS];
            EACH(j, VECTORS)
                right[j] = read_b(p, b_row + COLUMN(j) * p->b.column, ACROSS, LANES(j * WIDTH, columns));
            EACH(i, ROWS) {
                const fragment left = read_a(p, a_column + MIN(i, rows - 1) * p->a.row, REPEATED, WIDTH);
                EACH(j, VECTORS) tile[i][j] = multiply_add(tile[i][j], left, right[j]);
            }
        }
        FOR_TILE total[i][j] = add(total[i][j], tile[i][j]);
    }
}

#ifdef SPAN
INLINE void accumulate_spans(const Problem *p, OPERANDS const a_lane *a, OPERANDS const b_lane *b, long start,
                             long end, int rows, int columns, int back, accumulator total[ROWS][VECTORS]) {
    for (; start < end; start += SPAN * p->interval) {
        accumulator span[ROWS][VECTORS];
        FOR_TILE span[i][j] = zero();
        accumulate(p, a, b, start, MIN(start + SPAN * p->interval, end), rows, columns, back, span);
        FOR_TILE total[i][j] = add(total[i][j], span[i][j]);
    }
}
#define accumulate accumulate_spans
#endif

INLINE void multiply_tile(const Problem *p, OPERANDS const a_lane *a, OPERANDS const b_lane *b, long slice,
                          long row, long column, long start, long end) {
    const int rows = MIN(p->m - row, ROWS), inside = MIN(p->n - column, COLUMNS);
    // A last vector that crosses the edge needs no mask if it moves back, and repeats a few columns.
    const int back = OVERLAPS && VECTORS > 1 && inside > COLUMNS - WIDTH ? COLUMNS - inside : 0;
    const int columns = inside + back;
    a += row * p->a.row, b += column * p->b.column;
    accumulator total[ROWS][VECTORS];
    FOR_TILE total[i][j] = zero();
    // The same call twice, so that the compiler drops the masks from the first.
    if (columns == COLUMNS) accumulate(p, a, b, start, end, rows, COLUMNS, back, total);
    else accumulate(p, a, b, start, end, rows, columns, 0, total);
    UNROLL_STORES for (int element = 0; element < ROWS * VECTORS; element++) {
        const int i = element / VECTORS, j = element % VECTORS * WIDTH;
        if (i < rows && j < columns)
            store_vector(p, slice, row + i, column + COLUMN(j / WIDTH), LANES(j, columns),
                         total[i][j / WIDTH]);
    }
}"""

_KERNEL = """
KERNEL(GROUP) multiply(PARAMETERS) {
    Problem p = PROBLEM;
    counter index = get_global_id(0);
    const long column = next_coordinate(&index, CEILING(p.n, COLUMNS)) * COLUMNS;
    const long row = next_coordinate(&index, CEILING(p.m, ROWS)) * ROWS;
    const long slice = index, start = next_coordinate(&index, SPLITS) * SLICE_DEPTH;
    if (index >= p.count) return;
    select_matrix(&p, index);
    multiply_tile(&p, p.a.data, p.b.data, slice, row, column, start, MIN(start + SLICE_DEPTH, p.k));
}"""


@dataclass(frozen=True)
class DirectConfig(Config):
    rows: int = 1  # of the register tile
    vectors: int = 1  # across the register tile
    group: int = 1  # work-items in a work-group


class Direct(OpenCLKernel[DirectConfig]):
    name = "direct"
    features = OpenCLKernel.features | Feature.SEMIRING | Feature.GROUPS
    setup_cycles = 60  # to find a work-item's tile, by division
    looping_cycles = 3  # for each vector of results, which a CPU writes in a loop

    def tilings(self, problem: Problem, arithmetic: Arithmetic) -> Iterator[DirectConfig]:
        hardware, widest = self.hardware, self.widest(arithmetic)
        group = self._group_size
        for width in {1, min(widest, power_of_two(problem.n))}:
            for vectors in (1, 2, 3, 4, 8) if hardware.is_cpu and width == widest else (1,):
                for rows in (1, 4, 6, 8) if hardware.is_cpu else (1, 4, 8):
                    is_filled = rows < 4 * problem.m and (vectors - 1) * width < problem.n
                    if rows * vectors == 1 or (is_filled and self.fits(rows * vectors, width, arithmetic)):
                        yield DirectConfig(width=width, rows=rows, vectors=vectors, group=group)

    def default_tilings(
        self, problem: Problem, arithmetic: Arithmetic, transposed: bool
    ) -> Iterator[DirectConfig]:
        hardware, widest = self.hardware, self.widest(arithmetic)
        has_vectors = unit_axis(problem.b) != "row" or bool(problem.semiring or problem.ragged)
        if not hardware.is_cpu:
            tilings = [(1, 4, 1), *([(widest, 1, 1), (widest, 4, 1)] if has_vectors else [])]
        else:
            tilings = _cpu_tilings(widest, self.cpu_registers(arithmetic)) if has_vectors else []
        for width, rows, vectors in tilings:
            is_filled = rows < 4 * problem.m and (rows > 1 or problem.m < 4 or len(tilings) == 1)
            if (is_filled or not hardware.is_cpu) and self.fits(rows * vectors, width, arithmetic):
                yield DirectConfig(width=width, rows=rows, vectors=vectors, group=self._group_size)

    def orientations(self, problem: Problem) -> tuple[bool, ...]:
        return (False,) if problem.ragged else super().orientations(problem)

    def split_counts(self, problem: Problem, config: DirectConfig) -> Iterator[int]:
        return iter((1,)) if problem.ragged else super().split_counts(problem, config)

    def accepts(self, problem: Problem, config: DirectConfig) -> bool:
        return bool(problem.ragged) or super().accepts(problem, config)

    @property
    def _group_size(self) -> int:
        return self.hardware.group_size(4 if self.hardware.is_cpu else 128)

    def spec(self, problem: Problem, config: DirectConfig) -> KernelSpec:
        # A CPU has too few address registers for rows of A at unknown strides.
        generic = () if self.hardware.is_cpu else ("a",) if config.width > 1 else ("a", "b", "c")
        return KernelSpec(
            (1 if problem.ragged == "m" else problem.count) * tiles(problem, config),
            config.group,
            self.constants(problem, config) | (groups.constants(problem) if problem.ragged else {}),
            generic=generic,
        )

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
        return f"{TILE}\n#ifdef OFFSETS{groups.KERNEL}\n#else{_KERNEL}\n#endif"

    def item_cost(self, problem: Problem, config: DirectConfig, costs: CostModel) -> ItemCost:
        a, b, depth = problem.a, problem.b, slice_depth(problem, config.splits)
        elements, columns = config.rows * config.vectors, config.vectors * config.width
        across, down = ceil_div(problem.n, columns), ceil_div(problem.m, config.rows)
        matrices = max(WARP / (across * down), 1)  # among adjacent work-items
        from_a = costs.read(a, None, max(WARP / across, 1), config.rows * a.row_stride or problem.k)
        from_b = costs.read(b, "column", min(across, WARP) * matrices, columns * b.column_stride or problem.k)
        edge, is_cpu = problem.n % columns, self.hardware.is_cpu
        is_masked = edge and not (is_cpu and edge > max(columns - config.width, config.width))
        reading = config.rows * from_a + config.vectors * (from_b + _MASK_CYCLES * bool(is_masked) / across)
        if across > 1 or down > 1:
            b_bytes = max(columns * b.dtype.itemsize, CACHE_LINE_BYTES if across > 1 else 0)
            reading += costs.reread(b_bytes, depth * problem.n * b.dtype.itemsize)
        if not a.row_major:
            reading += costs.reread(CACHE_LINE_BYTES, a.nbytes)  # a new line for each k
        writing = costs.write(problem, row_spread(problem, config))
        writing += self.looping_cycles * is_cpu
        cycles = self.setup_cycles + depth * costs.step(elements, reading) + elements * writing
        # Loads from beyond the second level of cache also stall the products.
        is_far = depth * problem.n * b.dtype.itemsize > L2_BYTES
        if not is_cpu:
            scattering = _GPU_SCATTER_SLOWDOWN if config.splits > 1 and matrices > 1 else 1
            cycles *= _GPU_FAR_SLOWDOWN if is_far else 1
            return ItemCost(cycles * scattering, depth / _GPU_STEPS_PER_WAIT * scattering, 2 * elements)
        if is_far and depth > _PREFETCHED_ROWS:
            in_strips = _FAR_STRIP_SLOWDOWN + _NARROW_STRIP_PENALTY / config.vectors
            cycles *= _FAR_SLOWDOWN if across == 1 else in_strips
            if across > 1 and problem.m > 4 and b.nbytes > _L3_BYTES:
                cycles *= _MAIN_MEMORY_SLOWDOWN
        is_large = config.rows > 4 and elements > 18
        return ItemCost(cycles * (_TALL_SLOWDOWN if config.rows > 6 else _LARGE_SLOWDOWN if is_large else 1))


def _cpu_tilings(width: int, registers: int) -> list[tuple[int, int, int]]:
    """Return the width, rows and vectors of a CPU's default tiles, given how many accumulators fit."""
    shapes = [(1, 8 if registers > 12 else 4), (4, 4), (6, 4), (4, 2), (6, 1)]
    fitted = ((rows, min(vectors, registers // rows)) for rows, vectors in shapes)
    return [(width, rows, vectors) for rows, vectors in dict.fromkeys(fitted) if vectors] or [(width, 1, 1)]


def tiles(problem: Problem, config: DirectConfig) -> int:
    """Return the number of register tiles in one matrix."""
    return ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.vectors * config.width)


def row_spread(problem: Problem, config: DirectConfig) -> int:
    """Return how many elements apart adjacent work-items write, on average."""
    return (
        config.rows * problem.n // ceil_div(problem.n, config.vectors * config.width)
        if problem.n < WARP
        else 0
    )
