"""Large products on a GPU: register tiles, fed from two alternating pairs of local-memory tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from anymul.backends.base import ceil_div
from anymul.backends.opencl.access import unit_axis
from anymul.backends.opencl.arithmetic import Arithmetic
from anymul.backends.opencl.costs import Costs, Work
from anymul.backends.opencl.family import Config, Family, Layout
from anymul.backends.opencl.splits import split_depth
from anymul.backends.opencl.symmetry import is_worth_mirroring
from anymul.core.problem import Problem

_KERNEL = """
#define VECTORS (COLUMNS / WIDTH)
#define ITEMS_DOWN (BLOCK_ROWS / ROWS)
#define ITEMS_ACROSS (BLOCK_COLUMNS / COLUMNS)
#define FOR_TILE EACH(i, ROWS) EACH(j, VECTORS)
#define BAND 8  // groups walk down this many rows of blocks, so that the ones in flight share their operands

// Both operands go to local memory as DEPTH lines of vectors, which run along M or N.
// Neighbouring work-items fetch neighbouring addresses: other lines, if the operand is contiguous along K.
#define FETCHES(BLOCK) (BLOCK / WIDTH * DEPTH / GROUP)
#define LINE_STEP(BLOCK, ALONG_K) (ALONG_K ? 0 : GROUP * WIDTH / BLOCK)
#define SLOT_STEP(ALONG_K) (ALONG_K ? GROUP / DEPTH : 0)
#define LINE(i, BLOCK, ALONG_K) \\
    ((ALONG_K ? item % DEPTH : item / (BLOCK / WIDTH)) + i * LINE_STEP(BLOCK, ALONG_K))
#define SLOT(i, BLOCK, ALONG_K) ((ALONG_K ? item / DEPTH : item % (BLOCK / WIDTH)) + i * SLOT_STEP(ALONG_K))

#define FETCH(x, BLOCK, ALONG_K, way, across, along, extent, depth) { \\
    const long apart = SLOT_STEP(ALONG_K) * WIDTH * across + LINE_STEP(BLOCK, ALONG_K) * along; \\
    if (extent == BLOCK && depth >= DEPTH) { \\
        EACH(i, FETCHES(BLOCK)) x##_held[i] = fetch_##x(&p, x + i * apart, way, WIDTH); \\
    } else { \\
        EACH(i, FETCHES(BLOCK)) { \\
            const int count = LANES(SLOT(i, BLOCK, ALONG_K) * WIDTH, extent); \\
            x##_held[i] = fetch_##x(&p, x + i * apart, way, LINE(i, BLOCK, ALONG_K) < depth ? count : 0); \\
        } \\
    } \\
    x += DEPTH * along; \\
}
#define SHARE(x, BLOCK, ALONG_K, side) \\
    EACH(i, FETCHES(BLOCK)) { \\
        const values ready = values_##x(x##_held[i]); \\
        EACH(part, VALUE_PARTS) \\
            x##_tile[side][part][LINE(i, BLOCK, ALONG_K)][SLOT(i, BLOCK, ALONG_K)] = ready.part[part]; \\
    }
#define FETCH_BOTH(depth) \\
    FETCH(a, BLOCK_ROWS, A_ALONG_K, DOWN, p.a.row, p.a.column, rows, depth) \\
    FETCH(b, BLOCK_COLUMNS, B_ALONG_K, ACROSS, p.b.column, p.b.row, columns, depth)
#define SHARE_BOTH(side) \\
    SHARE(a, BLOCK_ROWS, A_ALONG_K, side) \\
    SHARE(b, BLOCK_COLUMNS, B_ALONG_K, side) \\
    barrier(CLK_LOCAL_MEM_FENCE);

// A work-item's vectors lie ITEMS_DOWN and ITEMS_ACROSS apart, so that neighbours read different banks.
#define READ_LINE(side, line, into) \\
    EACH(part, VALUE_PARTS) { \\
        EACH(i, ROWS / WIDTH) left[into][i].part[part] = a_tile[side][part][line][y + i * ITEMS_DOWN]; \\
        EACH(j, VECTORS) right[into][j].part[part] = b_tile[side][part][line][x + j * ITEMS_ACROSS]; \\
    }

INLINE values repeated(values from, int lane) {
    EACH(part, VALUE_PARTS) {
        value_lane lanes[WIDTH];
        vstoreN(from.part[part], 0, lanes);
        from.part[part] = (value_part)lanes[lane];
    }
    return from;
}

KERNEL(GROUP) multiply(PARAMETERS) {
    Problem p = PROBLEM;
    // One vector of padding puts the lines in different banks.
    local value_part a_tile[2][VALUE_PARTS][DEPTH][BLOCK_ROWS / WIDTH + A_ALONG_K];
    local value_part b_tile[2][VALUE_PARTS][DEPTH][BLOCK_COLUMNS / WIDTH + B_ALONG_K];

    counter index = get_group_id(0);
    const counter down = CEILING(p.m, BLOCK_ROWS), across = CEILING(p.n, BLOCK_COLUMNS);
#if UPPER_ONLY
    // Walking the diagonals, wrapped around, meets each pair of a row and a column once.
    const counter block = take(&index, down * (down + 1) / 2);
    const counter one = block % down, other = (one + block / down) % down;
    const long top = (long)min(one, other) * BLOCK_ROWS, side = (long)max(one, other) * BLOCK_COLUMNS;
#else
    counter block = take(&index, down * across);
    const counter band = block / (BAND * across) * BAND, height = MIN(down - band, BAND);
    block -= band * across;
    const long top = (long)(band + block % height) * BLOCK_ROWS;
    const long side = (long)(block / height) * BLOCK_COLUMNS;
#endif
    const long slice = index, start = take(&index, SPLITS) * SPLIT_DEPTH;
    const int rows = MIN(p.m - top, BLOCK_ROWS), columns = MIN(p.n - side, BLOCK_COLUMNS);
    select_matrix(&p, index);

    // Pairs of work-items share an address in each operand, which halves the cost of a vector read.
    const int item = get_local_id(0) % GROUP;
    const int x = item / 2 % ITEMS_ACROSS, y = item / (2 * ITEMS_ACROSS) * 2 + item % 2;
    global const a_lane *a = p.a.data + (top + SLOT(0, BLOCK_ROWS, A_ALONG_K) * WIDTH) * p.a.row
                             + (start + LINE(0, BLOCK_ROWS, A_ALONG_K)) * p.a.column;
    global const b_lane *b = p.b.data + (side + SLOT(0, BLOCK_COLUMNS, B_ALONG_K) * WIDTH) * p.b.column
                             + (start + LINE(0, BLOCK_COLUMNS, B_ALONG_K)) * p.b.row;
    a_stored a_held[FETCHES(BLOCK_ROWS)];
    b_stored b_held[FETCHES(BLOCK_COLUMNS)];
    values left[2][ROWS / WIDTH], right[2][VECTORS];
    sums tile[ROWS][VECTORS], total[ROWS][VECTORS];

    long remaining = MIN(p.k - start, SPLIT_DEPTH);
    int current = 0;
    FETCH_BOTH((int)MIN(remaining, DEPTH))
    SHARE_BOTH(current)
    READ_LINE(current, 0, 0)
    FOR_TILE total[i][j] = zero();
    while (remaining > 0) {
        FOR_TILE tile[i][j] = zero();
        int ahead = MIN(remaining, p.run + DEPTH);
        const int steps = CEILING(MIN(remaining, p.run), DEPTH);
        ROLLED for (int step = 0; step < steps; step++) {
            ahead -= DEPTH;
            FETCH_BOTH(ahead)
            EACH(line, DEPTH) {
                // The last line is in registers by now, so its products overlap the wait for the next tiles.
                if (line == DEPTH - 1) {
                    current ^= 1;
                    SHARE_BOTH(current)
                }
                READ_LINE(current, (line + 1) % DEPTH, (line + 1) % 2)
                FOR_TILE tile[i][j] = multiply_add(
                    tile[i][j], repeated(left[line % 2][i / WIDTH], i % WIDTH), right[line % 2][j]);
            }
        }
        FOR_TILE total[i][j] = add(total[i][j], tile[i][j]);
        remaining -= p.run;
    }

    UNROLL_STORES for (int cell = 0; cell < ROWS * VECTORS; cell++) {
        const int i = cell / VECTORS, j = cell % VECTORS;
        const int row = (y + i / WIDTH * ITEMS_DOWN) * WIDTH + i % WIDTH;
        const int column = (x + j * ITEMS_ACROSS) * WIDTH;
        if (row < rows && column < columns)
            deliver(&p, slice, top + row, side + column, LANES(column, columns), total[i][j]);
    }
}"""


@dataclass(frozen=True, kw_only=True)
class TiledConfig(Config):
    block_rows: int
    block_columns: int
    depth: int
    rows: int  # of a work-item's register tile
    columns: int
    spills: bool  # keep the totals in private memory, which frees registers, since they change once a run

    @property
    def group(self) -> int:
        return self.block_rows * self.block_columns // (self.rows * self.columns)


# The block, and a work-item's tile. One of 8 x 16 leaves an H100 too few registers, and is a tenth slower.
_SHAPES = (
    (128, 128, 8, 8),
    (128, 64, 8, 8),
    (64, 128, 8, 8),
    (128, 64, 8, 4),
    (64, 128, 4, 8),
    (64, 64, 8, 8),
    (64, 64, 8, 4),
    (64, 64, 4, 4),
    (32, 128, 4, 8),
    (128, 32, 8, 4),
    (32, 64, 4, 4),
    (32, 32, 4, 4),
    (16, 128, 4, 4),
    (32, 32, 2, 2),
)


class Tiled(Family[TiledConfig]):
    name = "tiled"

    def orientations(self, problem: Problem) -> tuple[bool, ...]:
        return (problem.n < min(problem.m, 32),)

    def shapes(self, problem: Problem, arithmetic: Arithmetic) -> Iterator[TiledConfig]:
        hardware, width = self.hardware, self.widest(arithmetic)
        for block_rows, block_columns, rows, columns in _SHAPES:
            if block_rows > max(2 * problem.m, 32) or block_columns > max(2 * problem.n, 32):
                continue
            tile_bytes = rows * columns * arithmetic.sum_bytes
            spills = 2 * tile_bytes > hardware.register_bytes
            for depth in (8, 16, 32):
                config = TiledConfig(
                    width=width,
                    block_rows=block_rows,
                    block_columns=block_columns,
                    depth=depth,
                    rows=rows,
                    columns=columns,
                    spills=spills,
                )
                if tile_bytes <= hardware.register_bytes and self._is_legal(config, arithmetic):
                    yield config

    def _is_legal(self, config: TiledConfig, arithmetic: Arithmetic) -> bool:
        sides, fetched_at_once = (config.block_rows, config.block_columns), config.group * config.width
        line_bytes = (sum(sides) + 2 * config.width) * arithmetic.value_bytes
        return (
            config.rows % config.width == 0
            # Each fetch of the group covers whole lines, and no more than the tile.
            and max(sides) <= fetched_at_once <= min(sides) * config.depth
            and config.group <= self.hardware.group_limit
            and 2 * config.depth * line_bytes <= self.hardware.local_bytes
            # The next tiles wait in registers.
            and config.depth * line_bytes <= 170 * config.group
        )

    def layout(self, problem: Problem, config: TiledConfig) -> Layout:
        down, across = ceil_div(problem.m, config.block_rows), ceil_div(problem.n, config.block_columns)
        constants = {
            "BLOCK_ROWS": config.block_rows,
            "BLOCK_COLUMNS": config.block_columns,
            "DEPTH": config.depth,
            "ROWS": config.rows,
            "COLUMNS": config.columns,
            "A_ALONG_K": int(unit_axis(problem.a) == "column"),
            "B_ALONG_K": int(unit_axis(problem.b) == "row"),
            # An array that is indexed at run time cannot live in registers.
            "UNROLL_STORES": "ROLLED" if config.spills else "UNROLL",
        }
        is_mirrored = config.block_rows == config.block_columns and is_worth_mirroring(problem, self.hardware)
        blocks = problem.count * (down * (down + 1) // 2 if is_mirrored else down * across)
        return Layout(blocks * config.group, config.group, constants, is_mirrored=is_mirrored)

    def text(self, config: TiledConfig) -> str:
        return _KERNEL

    def work(self, problem: Problem, config: TiledConfig, costs: Costs) -> Work:
        steps = ceil_div(split_depth(problem, config.splits), config.depth)
        vectors = config.rows * config.columns // config.width
        reads = (config.rows + config.columns) / config.width * costs.arithmetic.value_parts
        fetches = (config.block_rows + config.block_columns) * config.depth / config.group
        step = 61 + 4.6 * fetches + config.depth * (costs.step(vectors, 4 * reads) + 1.5 * reads)
        stalls = steps * max(1 - step / 1000, 0)  # a short step ends before the next tiles have arrived
        cycles = 400 + steps * (step + 8 * vectors * config.spills) + vectors * costs.write(problem)
        return Work(cycles, waits=2.8 + stalls, sums=2 * vectors + int(2 * reads))
