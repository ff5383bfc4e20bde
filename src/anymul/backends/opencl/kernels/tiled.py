"""Large products on a GPU: register tiles, fed from double-buffered tiles in local memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from anymul.backends.base import ceil_div
from anymul.backends.opencl.codegen.access import unit_axis
from anymul.backends.opencl.codegen.arithmetic import Arithmetic
from anymul.backends.opencl.kernels.base import NARROW, Config, KernelSpec, OpenCLKernel
from anymul.backends.opencl.kernels.costs import CostModel, ItemCost
from anymul.backends.opencl.kernels.split_k import slice_depth
from anymul.backends.opencl.kernels.syrk import is_worth_mirroring
from anymul.core.problem import Problem

_SETUP_SLOTS, _SETUP_WAITS = 400, 2.8
_STEP_SLOTS = 61  # for the loop and the barrier
_FETCH_SLOTS = 4.6  # to bring an element to local memory
_HIDDEN_READ_SLOTS, _EXPOSED_READ_SLOTS = 4, 1.5  # for a vector from local memory
_SPILL_SLOTS = 8  # for a vector of totals in private memory
_FETCH_LATENCY = 1000  # a shorter step ends before the next tiles have arrived
_STAGING_REGISTER_BYTES = 170  # in which a work-item may hold the next tiles

_KERNEL = """
#define VECTORS (COLUMNS / WIDTH)
#define ITEMS_DOWN (BLOCK_ROWS / ROWS)
#define ITEMS_ACROSS (BLOCK_COLUMNS / COLUMNS)
#define FOR_TILE EACH(i, ROWS) EACH(j, VECTORS)
#define GROUP_M 8  // the raster group: work-groups walk down this many block rows, to share their operands

// Both operands go to local memory as DEPTH rows of vectors, which run along M or N.
// Neighbouring work-items fetch neighbouring addresses: other k, if the operand is contiguous along K.
#define FETCHES(BLOCK) (BLOCK / WIDTH * DEPTH / GROUP)
#define K_STEP(BLOCK, ALONG_K) (ALONG_K ? 0 : GROUP * WIDTH / BLOCK)
#define SLOT_STEP(ALONG_K) (ALONG_K ? GROUP / DEPTH : 0)
#define K_INDEX(i, BLOCK, ALONG_K) \\
    ((ALONG_K ? item % DEPTH : item / (BLOCK / WIDTH)) + i * K_STEP(BLOCK, ALONG_K))
#define SLOT(i, BLOCK, ALONG_K) ((ALONG_K ? item / DEPTH : item % (BLOCK / WIDTH)) + i * SLOT_STEP(ALONG_K))

#define FETCH(x, BLOCK, ALONG_K, way, across, along, extent, depth) { \\
    const long apart = SLOT_STEP(ALONG_K) * WIDTH * across + K_STEP(BLOCK, ALONG_K) * along; \\
    if (extent == BLOCK && depth >= DEPTH) { \\
        EACH(i, FETCHES(BLOCK)) x##_held[i] = fetch_##x(&p, x + i * apart, way, WIDTH); \\
    } else { \\
        EACH(i, FETCHES(BLOCK)) { \\
            const int count = LANES(SLOT(i, BLOCK, ALONG_K) * WIDTH, extent); \\
            x##_held[i] = \\
                fetch_##x(&p, x + i * apart, way, K_INDEX(i, BLOCK, ALONG_K) < depth ? count : 0); \\
        } \\
    } \\
    x += DEPTH * along; \\
}
#define STORE_LOCAL(x, BLOCK, ALONG_K, stage) \\
    EACH(i, FETCHES(BLOCK)) { \\
        const fragment ready = fragment_##x(x##_held[i]); \\
        EACH(part, FRAGMENT_PARTS) \\
            x##_tile[stage][part][K_INDEX(i, BLOCK, ALONG_K)][SLOT(i, BLOCK, ALONG_K)] = \\
                ready.part[part]; \\
    }
#define FETCH_BOTH(depth) \\
    FETCH(a, BLOCK_ROWS, A_ALONG_K, DOWN, p.a.row, p.a.column, rows, depth) \\
    FETCH(b, BLOCK_COLUMNS, B_ALONG_K, ACROSS, p.b.column, p.b.row, columns, depth)
#define STORE_BOTH(stage) \\
    STORE_LOCAL(a, BLOCK_ROWS, A_ALONG_K, stage) \\
    STORE_LOCAL(b, BLOCK_COLUMNS, B_ALONG_K, stage) \\
    barrier(CLK_LOCAL_MEM_FENCE);

// A work-item's vectors lie ITEMS_DOWN and ITEMS_ACROSS apart, so that neighbours read different banks.
#define READ_FRAGMENTS(stage, k, into) \\
    EACH(part, FRAGMENT_PARTS) { \\
        EACH(i, ROWS / WIDTH) left[into][i].part[part] = a_tile[stage][part][k][y + i * ITEMS_DOWN]; \\
        EACH(j, VECTORS) right[into][j].part[part] = b_tile[stage][part][k][x + j * ITEMS_ACROSS]; \\
    }

INLINE fragment repeated(fragment from, int lane) {
    EACH(part, FRAGMENT_PARTS) {
        fragment_lane lanes[WIDTH];
        vstoreN(from.part[part], 0, lanes);
        from.part[part] = (fragment_part)lanes[lane];
    }
    return from;
}

KERNEL(GROUP) multiply(PARAMETERS) {
    Problem p = PROBLEM;
    // One vector of padding puts the rows in different banks.
    local fragment_part a_tile[2][FRAGMENT_PARTS][DEPTH][BLOCK_ROWS / WIDTH + A_ALONG_K];
    local fragment_part b_tile[2][FRAGMENT_PARTS][DEPTH][BLOCK_COLUMNS / WIDTH + B_ALONG_K];

    counter index = get_group_id(0);
    const counter down = CEILING(p.m, BLOCK_ROWS), across = CEILING(p.n, BLOCK_COLUMNS);
#if UPPER_ONLY
    // Walking the diagonals, wrapped around, meets each pair of a row and a column once.
    const counter block = next_coordinate(&index, down * (down + 1) / 2);
    const counter one = block % down, other = (one + block / down) % down;
    const long top = (long)min(one, other) * BLOCK_ROWS,
               first_column = (long)max(one, other) * BLOCK_COLUMNS;
#else
    counter block = next_coordinate(&index, down * across);
    const counter first_row = block / (GROUP_M * across) * GROUP_M, height = MIN(down - first_row, GROUP_M);
    block -= first_row * across;
    const long top = (long)(first_row + block % height) * BLOCK_ROWS;
    const long first_column = (long)(block / height) * BLOCK_COLUMNS;
#endif
    const long slice = index, start = next_coordinate(&index, SPLITS) * SLICE_DEPTH;
    const int rows = MIN(p.m - top, BLOCK_ROWS), columns = MIN(p.n - first_column, BLOCK_COLUMNS);
    select_matrix(&p, index);

    // Pairs of work-items share an address in each operand, which halves the cost of a vector read.
    const int item = get_local_id(0) % GROUP;
    const int x = item / 2 % ITEMS_ACROSS, y = item / (2 * ITEMS_ACROSS) * 2 + item % 2;
    global const a_lane *a = p.a.data + (top + SLOT(0, BLOCK_ROWS, A_ALONG_K) * WIDTH) * p.a.row
                             + (start + K_INDEX(0, BLOCK_ROWS, A_ALONG_K)) * p.a.column;
    global const b_lane *b = p.b.data
                             + (first_column + SLOT(0, BLOCK_COLUMNS, B_ALONG_K) * WIDTH) * p.b.column
                             + (start + K_INDEX(0, BLOCK_COLUMNS, B_ALONG_K)) * p.b.row;
    a_stored a_held[FETCHES(BLOCK_ROWS)];
    b_stored b_held[FETCHES(BLOCK_COLUMNS)];
    fragment left[2][ROWS / WIDTH], right[2][VECTORS];
    accumulator tile[ROWS][VECTORS], total[ROWS][VECTORS];

    long remaining = MIN(p.k - start, SLICE_DEPTH);
    int current = 0;
    FETCH_BOTH((int)MIN(remaining, DEPTH))
    STORE_BOTH(current)
    READ_FRAGMENTS(current, 0, 0)
    FOR_TILE total[i][j] = zero();
    while (remaining > 0) {
        FOR_TILE tile[i][j] = zero();
        int ahead = MIN(remaining, p.interval + DEPTH);
        const int steps = CEILING(MIN(remaining, p.interval), DEPTH);
        ROLLED for (int step = 0; step < steps; step++) {
            ahead -= DEPTH;
            FETCH_BOTH(ahead)
            EACH(k, DEPTH) {
                // The last k is in registers by now, so its products overlap the wait for the next tiles.
                if (k == DEPTH - 1) {
                    current ^= 1;
                    STORE_BOTH(current)
                }
                READ_FRAGMENTS(current, (k + 1) % DEPTH, (k + 1) % 2)
                FOR_TILE tile[i][j] = multiply_add(
                    tile[i][j], repeated(left[k % 2][i / WIDTH], i % WIDTH), right[k % 2][j]);
            }
        }
        FOR_TILE total[i][j] = add(total[i][j], tile[i][j]);
        remaining -= p.interval;
    }

    UNROLL_STORES for (int element = 0; element < ROWS * VECTORS; element++) {
        const int i = element / VECTORS, j = element % VECTORS;
        const int row = (y + i / WIDTH * ITEMS_DOWN) * WIDTH + i % WIDTH;
        const int column = (x + j * ITEMS_ACROSS) * WIDTH;
        if (row < rows && column < columns)
            store_vector(&p, slice, top + row, first_column + column, LANES(column, columns), total[i][j]);
    }
}"""


@dataclass(frozen=True)
class TiledConfig(Config):
    block_rows: int = 1
    block_columns: int = 1
    depth: int = 1
    rows: int = 1  # of a work-item's register tile
    columns: int = 1
    spills: bool = False  # keep the totals, which change rarely, in private memory to free registers

    @property
    def group(self) -> int:
        return self.block_rows * self.block_columns // (self.rows * self.columns)


# The block, and a work-item's tile. One of 8 x 16 leaves an H100 too few registers, and is a tenth slower.
_TILINGS = (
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
# The defaults. Each is the first of its line that is legal for the dtype and device.
_DEFAULTS = (
    ((128, 128, 8, 8),),
    ((64, 64, 8, 4), (64, 64, 4, 4)),
    ((32, 32, 4, 4),),
    ((32, 32, 2, 2),),  # only for 8-byte accumulators
)


class Tiled(OpenCLKernel[TiledConfig]):
    name = "tiled"
    vector_axes: ClassVar = {"a": "row", "b": "column"}

    def orientations(self, problem: Problem) -> tuple[bool, ...]:
        return (problem.n < min(problem.m, NARROW),)

    def tilings(self, problem: Problem, arithmetic: Arithmetic) -> Iterator[TiledConfig]:
        for tiling in _TILINGS:
            if _is_filled(problem, tiling):
                yield from self._depths(tiling, arithmetic)

    def default_tilings(
        self, problem: Problem, arithmetic: Arithmetic, transposed: bool
    ) -> Iterator[TiledConfig]:
        for choices in _DEFAULTS:
            if _is_filled(problem, choices[0]):
                legal = (config for tiling in choices for config in self._depths(tiling, arithmetic))
                yield from itertools.islice(legal, 1)

    def _depths(self, tiling: tuple[int, int, int, int], arithmetic: Arithmetic) -> Iterator[TiledConfig]:
        """Yield the tiling at each legal depth, the deepest first."""
        block_rows, block_columns, rows, columns = tiling
        tile_bytes, register_bytes = rows * columns * arithmetic.acc_bytes, self.hardware.register_bytes
        for depth in (32, 16, 8) if tile_bytes <= register_bytes else ():
            config = TiledConfig(
                width=self.widest(arithmetic),
                block_rows=block_rows,
                block_columns=block_columns,
                depth=depth,
                rows=rows,
                columns=columns,
                spills=2 * tile_bytes > register_bytes,
            )
            if self._is_legal(config, arithmetic):
                yield config

    def computes_triangle(self, problem: Problem, config: TiledConfig) -> bool:
        return config.block_rows == config.block_columns and is_worth_mirroring(problem, self.hardware)

    def _is_legal(self, config: TiledConfig, arithmetic: Arithmetic) -> bool:
        sides, fetched_at_once = (config.block_rows, config.block_columns), config.group * config.width
        bytes_per_k = (sum(sides) + 2 * config.width) * arithmetic.fragment_bytes
        return (
            config.rows % config.width == 0
            # Each fetch of the group covers whole rows of the tile, and no more than the tile.
            and max(sides) <= fetched_at_once <= min(sides) * config.depth
            and config.group <= self.hardware.group_limit
            and 2 * config.depth * bytes_per_k <= self.hardware.local_bytes
            # The next tiles wait in registers.
            and config.depth * bytes_per_k <= _STAGING_REGISTER_BYTES * config.group
        )

    def spec(self, problem: Problem, config: TiledConfig) -> KernelSpec:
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
        is_mirrored = self.computes_triangle(problem, config)
        blocks = problem.count * (down * (down + 1) // 2 if is_mirrored else down * across)
        return KernelSpec(blocks * config.group, config.group, constants)

    def text(self, config: TiledConfig) -> str:
        return _KERNEL

    def item_cost(self, problem: Problem, config: TiledConfig, costs: CostModel) -> ItemCost:
        steps = ceil_div(slice_depth(problem, config.splits), config.depth)
        vectors = config.rows * config.columns // config.width
        reads = (config.rows + config.columns) / config.width * costs.arithmetic.fragment_parts
        fetches = (config.block_rows + config.block_columns) * config.depth / config.group
        each_k = costs.step(vectors, _HIDDEN_READ_SLOTS * reads) + _EXPOSED_READ_SLOTS * reads
        step = _STEP_SLOTS + _FETCH_SLOTS * fetches + config.depth * each_k
        stalls = steps * max(1 - step / _FETCH_LATENCY, 0)
        cycles = _SETUP_SLOTS + steps * (step + _SPILL_SLOTS * vectors * config.spills)
        cycles += vectors * costs.write(problem)
        return ItemCost(cycles, waits=_SETUP_WAITS + stalls, accumulators=2 * vectors + int(2 * reads))


def _is_filled(problem: Problem, tiling: tuple[int, ...]) -> bool:
    """Whether the result fills at least half of a block each way. The smallest blocks always count."""
    return tiling[0] <= max(2 * problem.m, 32) and tiling[1] <= max(2 * problem.n, 32)
