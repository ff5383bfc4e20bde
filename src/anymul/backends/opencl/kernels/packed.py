"""Large products on a CPU: Goto's blocked GEMM. A work-item packs blocks into local memory, its cache."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from anymul.backends.base import ceil_div, power_of_two, round_up
from anymul.backends.opencl.codegen.access import unit_axis
from anymul.backends.opencl.codegen.arithmetic import Arithmetic, arithmetic_of
from anymul.backends.opencl.kernels.base import Config, KernelSpec, OpenCLKernel
from anymul.backends.opencl.kernels.costs import START_SKEW, CostModel, ItemCost
from anymul.backends.opencl.kernels.split_k import slice_depth
from anymul.backends.opencl.kernels.syrk import is_worth_mirroring
from anymul.core.problem import Problem, View
from anymul.core.symbolic import deferred, item

_MOST_LOCAL_BYTES = 2**20
_DEEP_ARENA = 100_000  # elements of local memory, from which blocks 256 deep are still wide enough
_THIN_ROWS = 4
_SETUP_CYCLES = 120
_FRAGMENT_LOAD_CYCLES = 0.9
_TILE_START_CYCLES, _PROMOTION_CYCLES = 6, 0.7  # for each interval: once, and for each accumulator
_FULL_CACHE_PENALTY = 0.02  # on the products, where the blocks fill all of local memory
_PACKING_OVER_PRODUCT = 6  # packing an element takes as long as so many multiply-adds of one lane
_COPY_CYCLES = 2.3  # to pack a vector
_PREFETCHER_RESTART_CYCLES = 8  # to find each row that does not follow the last

_KERNEL = """
#define COLUMNS (VECTORS * WIDTH)

// Transpose WIDTH vectors in registers, by gathering the even lanes and then the odd, log2(WIDTH) times.
INLINE void transpose(fragment block[WIDTH]) {
    UNROLL for (int round = 1; round < WIDTH; round *= 2) {
        fragment shuffled[WIDTH];
        EACH(i, WIDTH / 2) EACH(part, FRAGMENT_PARTS) {
            const fragment_part x = block[2 * i].part[part], y = block[2 * i + 1].part[part];
            shuffled[i].part[part] = (fragment_part)(x.even, y.even);
            shuffled[i + WIDTH / 2].part[part] = (fragment_part)(x.odd, y.odd);
        }
        EACH(i, WIDTH) block[i] = shuffled[i];
    }
}

#define READ(x, i, j, way, count) read_##x(&p, x + (i) * p.x.row + (j) * p.x.column, way, count)

// Prefetch element (i, j). A block's rows are too short and too far apart for the hardware's prefetcher.
#define PREFETCH_AT(x, i, j) { \\
    global const x##_lane *at = x + (i) * p.x.row + (j) * p.x.column; \\
    if ((global const char *)at < p.x##_end) EACH(part, FRAGMENT_PARTS) PREFETCH(at + part * WIDTH); \\
}

// Copy a block so that its rows become vectors, with zeros past the last column.
#define PACK_ROWS(x, rows, columns, PLACE) \\
    for (int i = 0, j; i < rows; i++) { \\
        for (j = 0; j + WIDTH <= columns; j += WIDTH) { \\
            PREFETCH_AT(x, i + 6, j); \\
            PLACE(i, j) = READ(x, i, j, ACROSS, WIDTH); \\
        } \\
        PREFETCH_AT(x, i + 6, columns - 1); \\
        if (j < columns) PLACE(i, j) = READ(x, i, j, ACROSS, columns % WIDTH); \\
    }

// The same for a block whose columns are contiguous. Lanes past the last column repeat it.
#define PACK_COLUMNS(x, rows, columns, PLACE) \\
    for (int j = 0; j < columns; j += WIDTH) \\
        for (int i = 0; i < rows; i += WIDTH) { \\
            fragment block[WIDTH], edge[WIDTH]; \\
            EACH(lane, WIDTH) PREFETCH_AT(x, i, j + WIDTH + lane); \\
            if (i + WIDTH <= rows && j + WIDTH <= columns) { \\
                EACH(lane, WIDTH) block[lane] = READ(x, i, j + lane, DOWN, WIDTH); \\
            } else { \\
                ROLLED for (int lane = 0; lane < WIDTH; lane++) \\
                    edge[lane] = READ(x, i, MIN(j + lane, columns - 1), DOWN, LANES(i, rows)); \\
                EACH(lane, WIDTH) block[lane] = edge[lane]; \\
            } \\
            transpose(block); \\
            EACH(lane, WIDTH) if (i + lane < rows) PLACE(i + lane, j) = block[lane]; \\
        }

// The padding keeps a tile's rows of A out of each other's cache sets.
#define A_STRIDE (DEPTH / WIDTH + 1)
#define A_PLACE(row, k) a_block[(row) * A_STRIDE + (uint)(k) / WIDTH]
#define B_PLACE(k, column) \\
    b_block[((uint)(column) / COLUMNS * (DEPTH + 1) + (k)) * VECTORS + (uint)(column) / WIDTH % VECTORS]

INLINE fragment repeated(local const fragment *row, uint k) {
    local const fragment_lane *lanes = (local const fragment_lane *)row;
    const uint at = FRAGMENT_PARTS == 1 ? k : k / WIDTH * (WIDTH * FRAGMENT_PARTS) + k % WIDTH;
    fragment x;
    EACH(part, FRAGMENT_PARTS) x.part[part] = (fragment_part)lanes[at + part * WIDTH];
    return x;
}

#define FOR_TILE EACH(i, ROWS) EACH(j, VECTORS) if (j < vectors)

INLINE void multiply_tile(local const fragment *a, local const fragment *b, int depth, int vectors,
                          local accumulator *total, bool first) {
    accumulator tile[ROWS][VECTORS];
    FOR_TILE tile[i][j] = zero();
    _Pragma("unroll 2") for (int k = 0; k < depth; k++)
        FOR_TILE tile[i][j] = multiply_add(tile[i][j], repeated(a + i * A_STRIDE, k), b[k * VECTORS + j]);
    if (first) { FOR_TILE total[i * VECTORS + j] = tile[i][j]; }
    else FOR_TILE total[i * VECTORS + j] = add(total[i * VECTORS + j], tile[i][j]);
}

INLINE void store_tile(const Problem *p, long slice, long row, long column, int rows, int columns,
                         local const accumulator *total) {
    ROLLED for (int i = 0; i < rows; i++, total += VECTORS) {
        int j = 0;
        ROLLED for (; j < columns / WIDTH; j++)
            store_vector(p, slice, row + i, column + j * WIDTH, WIDTH, total[j]);
        if (columns % WIDTH) store_vector(p, slice, row + i, column + j * WIDTH, columns % WIDTH, total[j]);
    }
}

KERNEL(1) multiply(PARAMETERS) {
    Problem p = PROBLEM;
    local acc_part arena[ARENA_BYTES / sizeof(acc_part)];
    local accumulator *totals = (local accumulator *)arena;
    local fragment *a_block = (local fragment *)(totals + p.total_vectors);
    local fragment *b_block = a_block + p.block_rows * A_STRIDE;

    counter index = get_group_id(0);
    const long left = next_coordinate(&index, CEILING(p.n, p.block_columns)) * p.block_columns;
    const long down = CEILING(p.m, p.block_rows), block_row = next_coordinate(&index, down);
    // A triangle's long and short block rows alternate, since PoCL gives each core a range of the groups.
    const long top =
        (!UPPER_ONLY ? block_row : block_row % 2 ? down - 1 - block_row / 2 : block_row / 2) * p.block_rows;
    const long slice = index, start = next_coordinate(&index, SPLITS) * SLICE_DEPTH,
               end = MIN(start + SLICE_DEPTH, p.k);
    const int rows = MIN(p.m - top, p.block_rows), columns = MIN(p.n - left, p.block_columns);
    if (IS_SKIPPED(top, left + columns)) return;
    select_matrix(&p, index);

    // The last tile multiplies padding too. Left as it was, it might hold subnormals, which are slow.
    const fragment nothing = {{0}};
    for (int i = rows; i % ROWS; i++)
        for (int k = 0; k < MIN(p.interval, p.k); k += WIDTH) A_PLACE(i, k) = nothing;

    long k = start;
    do {
        const int depth = MIN(end - k, p.interval);
        global const a_lane *a = p.a.data + top * p.a.row + k * p.a.column;
        global const b_lane *b = p.b.data + k * p.b.row + left * p.b.column;
        PACK_A(a, rows, depth, A_PLACE)
        PACK_B(b, depth, columns, B_PLACE)
        local accumulator *total = totals;
        for (int row = 0, column = 0; row < rows && column < columns;) {
            const int height = MIN(ROWS, rows - row), breadth = MIN(COLUMNS, columns - column);
            if (!IS_SKIPPED(top + row, left + column + breadth)) {
                // Each width of tile gets a loop of its own, which keeps its accumulators in registers.
                EACH(j, VECTORS)
                    if (j == (breadth - 1) / WIDTH)
                        multiply_tile(&A_PLACE(row, 0), &B_PLACE(0, column), depth, j + 1, total, k == start);
                if (k + p.interval >= end)
                    store_tile(&p, slice, top + row, left + column, height, breadth, total);
            }
            if (SLICE_DEPTH > p.interval) total += ROWS * VECTORS;
            // Going down keeps a panel of B in the first cache. With a short K, whole rows write faster.
            if (p.k > 32) {
                if ((row += ROWS) >= rows) row = 0, column += COLUMNS;
            } else if ((column += COLUMNS) >= columns) column = 0, row += ROWS;
        }
    } while ((k += p.interval) < end);
}"""


@dataclass(frozen=True)
class PackedConfig(Config):
    rows: int = 1  # of the register tile
    vectors: int = 1  # across the register tile
    depth: int = 1  # the k that a packed block has room for (KC)
    block_rows: int = 0  # at most: a matrix is cut into equal blocks. With 0, each shape gets its own size
    block_columns: int = 0


class Packed(OpenCLKernel[PackedConfig]):
    name = "packed"

    @property
    def _arena_bytes(self) -> int:
        return (
            min(self.hardware.local_bytes, _MOST_LOCAL_BYTES) - 1024
        )  # drivers keep a little for themselves

    def tilings(self, problem: Problem, arithmetic: Arithmetic) -> Iterator[PackedConfig]:
        width, registers = self.widest(arithmetic), self.cpu_registers(arithmetic)
        most = _most_vectors(registers)
        vectors = min(most, power_of_two(ceil_div(problem.n, width)))
        tallest = min(registers // vectors, 12)
        # A thin product streams B, which short intervals keep to a few rows at a time.
        intervals = (32, 128, 256) if problem.m <= 2 * tallest else (128, 256)
        for rows in {tallest} | {rows for rows in (1, 4, 8) if rows < tallest and problem.m <= 4 * rows}:
            for run in intervals if self._arena_bytes > 2**18 else (32,):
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
                    if _footprint(block_rows, block_columns, config, arithmetic) <= self._arena_bytes:
                        yield config

    def default_tilings(
        self, problem: Problem, arithmetic: Arithmetic, transposed: bool
    ) -> Iterator[PackedConfig]:
        width, registers = self.widest(arithmetic), self.cpu_registers(arithmetic)
        vectors = _most_vectors(registers)
        tallest, arena = min(registers // vectors, 12), self._arena_bytes
        depth = 32 if arena <= 2**18 else 256 if arena >= _DEEP_ARENA * arithmetic.fragment_bytes else 128
        heights = [] if transposed or min(problem.m, problem.n) == 1 else [tallest]
        # A thin product needs packing only if B must be transposed: `direct` takes the others.
        if 1 < problem.m <= 4 * _THIN_ROWS and problem.n > 1 and unit_axis(problem.b) == "row":
            heights.append(min(_THIN_ROWS, tallest))
        for rows in dict.fromkeys(heights):
            config = PackedConfig(width=width, run=depth, rows=rows, vectors=vectors, depth=depth)
            if _footprint(rows, vectors * width, config, arithmetic) <= arena:
                yield config

    def computes_triangle(self, problem: Problem, config: PackedConfig) -> bool:
        return is_worth_mirroring(problem, self.hardware)

    def _block(self, problem: Problem, config: PackedConfig) -> tuple[int, int]:
        """Return the rows and columns of a block (MC and NC)."""
        tile = config.rows, config.vectors * config.width
        if config.block_rows:
            limits = config.block_rows, config.block_columns
            rows, columns = map(_evened, (problem.m, problem.n), limits, tile)
            return rows, columns
        arithmetic, tasks = arithmetic_of(problem), problem.count * config.splits
        room = self._arena_bytes, arithmetic.acc_bytes, *_packed_bytes(config, arithmetic)
        cores, is_triangle = self.hardware.compute_units, self.computes_triangle(problem, config)
        block = _balanced_block(problem.m, problem.n, tasks, cores, is_triangle, tile, room)
        return item(block, 0), item(block, 1)

    def spec(self, problem: Problem, config: PackedConfig) -> KernelSpec:
        rows, columns = self._block(problem, config)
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
        return KernelSpec(problem.count * blocks, 1, constants, sizes)

    def text(self, config: PackedConfig) -> str:
        return _KERNEL

    def item_cost(self, problem: Problem, config: PackedConfig, costs: CostModel) -> ItemCost:
        width, depth = config.width, slice_depth(problem, config.splits)
        block = self._block(problem, config)
        down, across = map(ceil_div, (problem.m, problem.n), block)
        rows, columns = ceil_div(problem.m, down), ceil_div(problem.n, across)  # on average
        run, vectors = min(config.run, depth), ceil_div(problem.n, width)

        def tile(vectors: int) -> float:
            elements = config.rows * vectors
            step = costs.step(
                elements, _FRAGMENT_LOAD_CYCLES * (config.rows + vectors) * costs.arithmetic.fragment_parts
            )
            return depth * step + ceil_div(depth, run) * (_TILE_START_CYCLES + _PROMOTION_CYCLES * elements)

        whole, rest = divmod(vectors, config.vectors)
        tiles = ceil_div(problem.m, config.rows) * (whole * tile(config.vectors) + (rest and tile(rest)))
        crowding = (
            1 + _FULL_CACHE_PENALTY * (_footprint(*block, config, costs.arithmetic) / self._arena_bytes) ** 2
        )
        packing = _packing(problem.a, rows, run, costs) + _packing(problem.b, run, columns, costs)
        writing = rows * ceil_div(columns, width) * (1 + costs.write(problem))
        share = (down + 1) / (2 * down) if is_worth_mirroring(problem, self.hardware) else 1
        return ItemCost(
            _SETUP_CYCLES + share * (tiles / (down * across) * crowding + depth / run * packing + writing)
        )


def _packing(view: View, rows: int, columns: int, costs: CostModel) -> float:
    """Return the cycles to pack a block."""
    width, restart = costs.width, _PREFETCHER_RESTART_CYCLES
    vectors, copying = rows * ceil_div(columns, width), _COPY_CYCLES * costs.arithmetic.fragment_parts
    if unit_axis(view) != "row":
        restarts = rows * (abs(view.row_stride) > columns)
        return vectors * (copying + costs.read(view, "column")) + restart * restarts
    blocks = ceil_div(rows, width) * ceil_div(columns, width)
    return blocks * width * 2 * copying + restart * columns * (abs(view.column_stride) > rows)


def _block_limits(length: int, tile: int) -> list[int]:
    """Return block sizes to try: multiples of `tile`, up to the first that holds all of `length`."""
    limits = sorted({round_up(limit, tile) for limit in (16, 32, 64, 96, 128, 192, 256, 352, 512, 1024)})
    return limits[: bisect.bisect_left(limits, length) + 1]


def _most_vectors(registers: int) -> int:
    """Return the vectors across the widest register tile (NR over the width)."""
    return 4 if registers >= 24 else 2 if registers >= 6 else 1


def _evened(length: int, limit: int, tile: int) -> int:
    """Return the size of the equal blocks, in whole tiles, that cover `length` and are at most `limit`."""
    return ceil_div(length, ceil_div(length, limit) * tile) * tile


@deferred
@lru_cache(maxsize=64)
def _balanced_block(
    m: int, n: int, tasks: int, cores: int, is_triangle: bool, tile: tuple[int, int], room: tuple[int, ...]
) -> tuple[int, int]:
    """Return a block that fits local memory, repacks little, and gives each core the same work.

    `tasks` counts matrices and split-K slices. `room` holds the bytes of local memory, of a total, of a
    packed row of A and of a packed column of B. It runs for each new shape, so it tries few cuts.
    """
    (tile_rows, tile_columns), (arena, total_bytes, row_bytes, column_bytes) = tile, room
    side = (
        math.isqrt(row_bytes**2 + total_bytes * arena) - row_bytes
    ) // total_bytes  # of the largest square
    height = max(round_up(min(m, side), tile_rows), tile_rows)
    widest = (arena - height * row_bytes) // (height * total_bytes + column_bytes)
    fewest = ceil_div(n, max(widest - widest % tile_columns, tile_columns))
    best = math.inf, tile_rows, tile_columns
    for across in {
        fewest,
        fewest + 1,
        max(fewest, math.isqrt(cores * n // (tasks * m)), ceil_div(cores, tasks * ceil_div(m, tile_rows))),
    }:
        columns = ceil_div(n, across * tile_columns) * tile_columns
        strips = tasks * ceil_div(n, columns)
        tallest = (arena - columns * column_bytes) // (columns * total_bytes + row_bytes)
        if tallest < tile_rows:
            continue
        least = ceil_div(m, tallest - tallest % tile_rows)
        even = max(least, ceil_div(least * strips, cores) * cores // strips)  # fills the last wave
        for down in (2 * even, 4 * even, 8 * even) if is_triangle else {even, even + 1}:
            rows = ceil_div(m, down * tile_rows) * tile_rows
            block_rows = ceil_div(m, rows)
            waves = min(ceil_div(block_rows * strips, cores) + START_SKEW, block_rows * strips)
            cost = waves * (rows * columns + _PACKING_OVER_PRODUCT * (rows + columns))
            best = min(best, (cost * (1 + is_triangle / block_rows), rows, columns))
    return best[1:]


def _packed_bytes(config: PackedConfig, arithmetic: Arithmetic) -> tuple[int, int]:
    """Return the bytes of a packed row of A and of a packed column of B, with their padding."""
    size = arithmetic.fragment_bytes
    return (config.depth + config.width) * size, (config.depth + 1) * size


def _footprint(rows: int, columns: int, config: PackedConfig, arithmetic: Arithmetic) -> int:
    """Return the bytes of local memory that a block's totals and its packed operands take."""
    row_bytes, column_bytes = _packed_bytes(config, arithmetic)
    return rows * columns * arithmetic.acc_bytes + rows * row_bytes + columns * column_bytes
