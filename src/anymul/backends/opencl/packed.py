"""Large products on a CPU. One work-item packs blocks into local memory, which is its core's cache."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from anymul.backends.base import ceil_div, power_of_two, round_up
from anymul.backends.opencl.access import unit_axis
from anymul.backends.opencl.arithmetic import Arithmetic
from anymul.backends.opencl.costs import Costs, Work
from anymul.backends.opencl.family import Config, Family, Layout
from anymul.backends.opencl.splits import split_depth
from anymul.backends.opencl.symmetry import is_worth_mirroring
from anymul.core.problem import Problem, View

_ARENA_LIMIT = 2**20

_KERNEL = """
#define COLUMNS (VECTORS * WIDTH)

// Dealing the even lanes and then the odd ones, as often as WIDTH has bits, transposes a square.
INLINE void transpose(values square[WIDTH]) {
    UNROLL for (int round = 1; round < WIDTH; round *= 2) {
        values dealt[WIDTH];
        EACH(i, WIDTH / 2) EACH(part, VALUE_PARTS) {
            const value_part x = square[2 * i].part[part], y = square[2 * i + 1].part[part];
            dealt[i].part[part] = (value_part)(x.even, y.even);
            dealt[i + WIDTH / 2].part[part] = (value_part)(x.odd, y.odd);
        }
        EACH(i, WIDTH) square[i] = dealt[i];
    }
}

#define READ(x, i, j, way, count) read_##x(&p, x + (i) * p.x.row + (j) * p.x.column, way, count)

// A block's lines are too short, and too far apart, for the processor to foresee them.
#define FORESEE(x, i, j) { \\
    global const x##_lane *at = x + (i) * p.x.row + (j) * p.x.column; \\
    if ((global const char *)at < p.x##_end) EACH(part, VALUE_PARTS) PREFETCH(at + part * WIDTH); \\
}

// Copy a block so that its rows become vectors, with zeros past the last column.
#define PACK_ROWS(x, rows, columns, PLACE) \\
    for (int i = 0, j; i < rows; i++) { \\
        for (j = 0; j + WIDTH <= columns; j += WIDTH) { \\
            FORESEE(x, i + 6, j); \\
            PLACE(i, j) = READ(x, i, j, ACROSS, WIDTH); \\
        } \\
        FORESEE(x, i + 6, columns - 1); \\
        if (j < columns) PLACE(i, j) = READ(x, i, j, ACROSS, columns % WIDTH); \\
    }

// The same for a block whose columns are contiguous. Lanes past the last column repeat it.
#define PACK_COLUMNS(x, rows, columns, PLACE) \\
    for (int j = 0; j < columns; j += WIDTH) \\
        for (int i = 0; i < rows; i += WIDTH) { \\
            values square[WIDTH], edge[WIDTH]; \\
            EACH(line, WIDTH) FORESEE(x, i, j + WIDTH + line); \\
            if (i + WIDTH <= rows && j + WIDTH <= columns) { \\
                EACH(line, WIDTH) square[line] = READ(x, i, j + line, DOWN, WIDTH); \\
            } else { \\
                ROLLED for (int line = 0; line < WIDTH; line++) \\
                    edge[line] = READ(x, i, MIN(j + line, columns - 1), DOWN, LANES(i, rows)); \\
                EACH(line, WIDTH) square[line] = edge[line]; \\
            } \\
            transpose(square); \\
            EACH(line, WIDTH) if (i + line < rows) PLACE(i + line, j) = square[line]; \\
        }

// The padding keeps a tile's rows of A out of each other's cache sets.
#define A_STRIDE (DEPTH / WIDTH + 1)
#define A_PLACE(row, k) a_block[(row) * A_STRIDE + (uint)(k) / WIDTH]
#define B_PLACE(k, column) \\
    b_block[((uint)(column) / COLUMNS * (DEPTH + 1) + (k)) * VECTORS + (uint)(column) / WIDTH % VECTORS]

INLINE values repeated(local const values *row, uint k) {
    local const value_lane *lanes = (local const value_lane *)row;
    const uint at = VALUE_PARTS == 1 ? k : k / WIDTH * (WIDTH * VALUE_PARTS) + k % WIDTH;
    values x;
    EACH(part, VALUE_PARTS) x.part[part] = (value_part)lanes[at + part * WIDTH];
    return x;
}

#define FOR_TILE EACH(i, ROWS) EACH(j, VECTORS) if (j < vectors)

INLINE void multiply_tile(local const values *a, local const values *b, int depth, int vectors,
                          local sums *total, bool first) {
    sums tile[ROWS][VECTORS];
    FOR_TILE tile[i][j] = zero();
    _Pragma("unroll 2") for (int k = 0; k < depth; k++)
        FOR_TILE tile[i][j] = multiply_add(tile[i][j], repeated(a + i * A_STRIDE, k), b[k * VECTORS + j]);
    if (first) { FOR_TILE total[i * VECTORS + j] = tile[i][j]; }
    else FOR_TILE total[i * VECTORS + j] = add(total[i * VECTORS + j], tile[i][j]);
}

INLINE void deliver_tile(const Problem *p, long slice, long row, long column, int rows, int columns,
                         local const sums *total) {
    ROLLED for (int i = 0; i < rows; i++, total += VECTORS) {
        int j = 0;
        ROLLED for (; j < columns / WIDTH; j++)
            deliver(p, slice, row + i, column + j * WIDTH, WIDTH, total[j]);
        if (columns % WIDTH) deliver(p, slice, row + i, column + j * WIDTH, columns % WIDTH, total[j]);
    }
}

KERNEL(1) multiply(PARAMETERS) {
    Problem p = PROBLEM;
    local sum_part arena[ARENA_BYTES / sizeof(sum_part)];
    local sums *totals = (local sums *)arena;
    local values *a_block = (local values *)(totals + p.total_vectors);
    local values *b_block = a_block + p.block_rows * A_STRIDE;

    counter index = get_group_id(0);
    const long left = take(&index, CEILING(p.n, p.block_columns)) * p.block_columns;
    const long bands = CEILING(p.m, p.block_rows), band = take(&index, bands);
    // A triangle's long and short bands take turns, since PoCL gives each core a stretch of the groups.
    const long top = (!UPPER_ONLY ? band : band % 2 ? bands - 1 - band / 2 : band / 2) * p.block_rows;
    const long slice = index, start = take(&index, SPLITS) * SPLIT_DEPTH, end = MIN(start + SPLIT_DEPTH, p.k);
    const int rows = MIN(p.m - top, p.block_rows), columns = MIN(p.n - left, p.block_columns);
    if (IS_SKIPPED(top, left + columns)) return;
    select_matrix(&p, index);

    // The last tile multiplies padding too. Left as it was, it might hold subnormals, which are slow.
    const values nothing = {{0}};
    for (int i = rows; i % ROWS; i++)
        for (int k = 0; k < MIN(p.run, p.k); k += WIDTH) A_PLACE(i, k) = nothing;

    long k = start;
    do {
        const int depth = MIN(end - k, p.run);
        global const a_lane *a = p.a.data + top * p.a.row + k * p.a.column;
        global const b_lane *b = p.b.data + k * p.b.row + left * p.b.column;
        PACK_A(a, rows, depth, A_PLACE)
        PACK_B(b, depth, columns, B_PLACE)
        local sums *total = totals;
        for (int row = 0, column = 0; row < rows && column < columns;) {
            const int height = MIN(ROWS, rows - row), breadth = MIN(COLUMNS, columns - column);
            if (!IS_SKIPPED(top + row, left + column + breadth)) {
                // Each width of tile gets a loop of its own, which keeps its sums in registers.
                EACH(j, VECTORS)
                    if (j == (breadth - 1) / WIDTH)
                        multiply_tile(&A_PLACE(row, 0), &B_PLACE(0, column), depth, j + 1, total, k == start);
                if (k + p.run >= end)
                    deliver_tile(&p, slice, top + row, left + column, height, breadth, total);
            }
            if (SPLIT_DEPTH > p.run) total += ROWS * VECTORS;
            // Going down keeps a panel of B in the first cache. With a short K, whole rows write faster.
            if (p.k > 32) {
                if ((row += ROWS) >= rows) row = 0, column += COLUMNS;
            } else if ((column += COLUMNS) >= columns) column = 0, row += ROWS;
        }
    } while ((k += p.run) < end);
}"""


@dataclass(frozen=True, kw_only=True)
class PackedConfig(Config):
    rows: int  # of the register tile
    vectors: int  # across the register tile
    depth: int  # the k that a packed block has room for
    block_rows: int  # at most: a matrix is cut into equal blocks
    block_columns: int


class Packed(Family[PackedConfig]):
    name = "packed"

    @property
    def _arena_bytes(self) -> int:
        return min(self.hardware.local_bytes, _ARENA_LIMIT) - 1024  # drivers keep a little for themselves

    def shapes(self, problem: Problem, arithmetic: Arithmetic) -> Iterator[PackedConfig]:
        width = self.widest(arithmetic)
        registers = self.hardware.register_bytes // (width * arithmetic.sum_bytes)
        most = 4 if registers >= 24 else 2 if registers >= 6 else 1
        vectors = min(most, power_of_two(ceil_div(problem.n, width)))
        tallest = min(registers // vectors, 12)
        # A thin product streams B, which short runs keep to a few rows at a time.
        runs = (32, 128, 256) if problem.m <= 2 * tallest else (128, 256)
        for rows in {tallest} | {rows for rows in (1, 4, 8) if rows < tallest and problem.m <= 4 * rows}:
            for run in runs if self._arena_bytes > 2**18 else (32,):
                for block_rows, block_columns in itertools.product(
                    _block_limits(problem.m, rows), _block_limits(problem.n, vectors * width)
                ):
                    config = PackedConfig(
                        width=width,
                        run=run,
                        rows=rows,
                        vectors=vectors,
                        depth=run,
                        block_rows=block_rows,
                        block_columns=block_columns,
                    )
                    if _footprint(config, arithmetic) <= self._arena_bytes:
                        yield config

    def layout(self, problem: Problem, config: PackedConfig) -> Layout:
        rows, columns = _block(problem, config)
        blocks = ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
        packers = {
            f"PACK_{name}": "PACK_COLUMNS" if unit_axis(view) == "row" else "PACK_ROWS"
            for name, view in (("A", problem.a), ("B", problem.b))
        }
        constants: dict[str, object] = {"ROWS": config.rows, "VECTORS": config.vectors, "DEPTH": config.depth}
        sizes = {
            "block_rows": rows,
            "block_columns": columns,
            "total_vectors": rows * columns // config.width,
        }
        constants |= {**packers, "ARENA_BYTES": self._arena_bytes}
        is_mirrored = is_worth_mirroring(problem, self.hardware)
        return Layout(problem.count * blocks, 1, constants, sizes, is_mirrored=is_mirrored)

    def text(self, config: PackedConfig) -> str:
        return _KERNEL

    def work(self, problem: Problem, config: PackedConfig, costs: Costs) -> Work:
        width, depth = config.width, split_depth(problem, config.splits)
        down, across = map(ceil_div, (problem.m, problem.n), _block(problem, config))
        rows, columns = ceil_div(problem.m, down), ceil_div(problem.n, across)  # on average
        run, vectors = min(config.run, depth), ceil_div(problem.n, width)

        def tile(vectors: int) -> float:
            cells = config.rows * vectors
            step = costs.step(cells, 0.9 * (config.rows + vectors) * costs.arithmetic.value_parts)
            return depth * step + ceil_div(depth, run) * (6 + 0.7 * cells)

        whole, rest = divmod(vectors, config.vectors)
        tiles = ceil_div(problem.m, config.rows) * (whole * tile(config.vectors) + (rest and tile(rest)))
        crowding = 1 + 0.02 * (_footprint(config, costs.arithmetic) / self._arena_bytes) ** 2
        packing = _packing(problem.a, rows, run, costs) + _packing(problem.b, run, columns, costs)
        writing = rows * ceil_div(columns, width) * (1 + costs.write(problem))
        share = (down + 1) / (2 * down) if is_worth_mirroring(problem, self.hardware) else 1
        return Work(120 + share * (tiles / (down * across) * crowding + depth / run * packing + writing))


def _packing(view: View, rows: int, columns: int, costs: Costs) -> float:
    width, restart = costs.width, 8  # the prefetcher needs a while to find each new line
    vectors, copying = rows * ceil_div(columns, width), 2.3 * costs.arithmetic.value_parts
    if unit_axis(view) != "row":
        restarts = rows * (abs(view.row_stride) > columns)
        return vectors * (copying + costs.read(view, "column")) + restart * restarts
    squares = ceil_div(rows, width) * ceil_div(columns, width)
    return squares * width * 2 * copying + restart * columns * (abs(view.column_stride) > rows)


def _block_limits(length: int, tile: int) -> list[int]:
    """Multiples of `tile`, up to the first that holds all of `length`."""
    limits = sorted({round_up(limit, tile) for limit in (16, 32, 64, 96, 128, 192, 256, 352, 512, 1024)})
    return limits[: bisect.bisect_left(limits, length) + 1]


def _block(problem: Problem, config: PackedConfig) -> tuple[int, int]:
    def evened(length: int, limit: int, tile: int) -> int:
        return ceil_div(length, ceil_div(length, limit) * tile) * tile

    return (
        evened(problem.m, config.block_rows, config.rows),
        evened(problem.n, config.block_columns, config.vectors * config.width),
    )


def _footprint(config: PackedConfig, arithmetic: Arithmetic) -> int:
    """The bytes of local memory that the totals and both packed blocks take."""
    packed = config.block_rows * (config.depth + config.width) + config.block_columns * (config.depth + 1)
    return config.block_rows * config.block_columns * arithmetic.sum_bytes + packed * arithmetic.value_bytes
