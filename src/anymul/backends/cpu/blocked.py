"""The general kernel: a blocked product of any types, strides and sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from anymul.backends.cpu import blocks
from anymul.backends.cpu.compiler import Code
from anymul.backends.cpu.ir import parts_of
from anymul.backends.cpu.jobs import Job, ceil_div, round_up, useful_threads
from anymul.backends.cpu.machine import L1_BYTES, L2_BYTES, memory_cycles
from anymul.backends.cpu.memory import CACHE_LINE
from anymul.backends.cpu.primitives import Primitive, ladder, plain
from anymul.backends.cpu.products import ProductConfig, ProductKernel, grid, split_near, splits_of
from anymul.backends.cpu.tasks import Signature
from anymul.problem import Problem, View

# Rows by vectors, for each number of registers.
_TILES = {
    32: ((6, 4), (8, 3), (8, 2), (8, 1), (4, 4), (5, 5), (3, 7), (2, 4), (2, 2), (1, 2)),
    16: ((6, 2), (4, 3), (8, 1), (4, 2), (2, 2), (1, 2)),
}
_SKINNY = 64  # up to this many rows or columns, the other operand is used too little to repay packing
_STREAMS = 16  # rows that the hardware can follow at once, of an operand that is read in place
_RUN = 256  # starting on a row of the right operand costs as much as reading this many elements
_SHARED_LINE = 8000  # products in the time that two cores lose over a cache line of the result
_WIDEST = 8192


@dataclass(frozen=True)
class BlockedConfig(ProductConfig):
    primitive: str  # the first to try
    rows: int  # of the tile in registers
    vectors: int
    depth: int  # cells of K in a block
    chain: int  # float products that are summed in registers, which sets the rounding error
    block_kib: int  # of the right operand, kept in the L2 cache
    pack_left: bool
    pack_right: bool


class Blocked(ProductKernel[BlockedConfig]):
    name = "blocked"

    def configs(self, problem: Problem) -> Iterator[BlockedConfig]:
        natural = not problem.c.row_major and problem.c.column_major
        turns = min(problem.m, problem.n) <= _SKINNY and problem.operations > 2**16 * problem.count
        for transposed in (natural, not natural) if turns else (natural,):
            yield from self._oriented_configs(problem.transposed() if transposed else problem, transposed)

    def _oriented_configs(self, problem: Problem, transposed: bool) -> Iterator[BlockedConfig]:
        triangles = (False, True) if problem.symmetric and problem.m > _SKINNY else (False,)
        for primitive in dict.fromkeys((ladder(self.isa, problem)[0], plain(self.isa, problem.dtype))):
            unchanged = primitive.element is primitive.cell
            pack_lefts = (False, True) if unchanged and problem.a.dtype is primitive.cell else (True,)
            for (rows, vectors), pack_left, triangle in itertools.product(
                self._tiles(problem, primitive), pack_lefts, triangles
            ):
                for depth, chain, block_kib, pack_right in self._blockings(problem, primitive, vectors):
                    for split in _splits(problem, chain):
                        yield BlockedConfig(
                            *(primitive.name, rows, vectors, depth, chain, block_kib, pack_left, pack_right),
                            transposed=transposed,
                            split=split,
                            triangle=triangle,
                        )

    def _tiles(self, problem: Problem, primitive: Primitive) -> list[tuple[int, int]]:
        parts, needed = parts_of(problem.dtype), ceil_div(problem.n, primitive.lanes(self.isa))
        if problem.operations <= 2**13:  # any tile is quick, and one for all such products saves compiles
            return [(4 // parts, 1)]
        return [
            (rows // parts, vectors)
            for rows, vectors in _TILES[self.isa.registers]
            if rows >= parts and vectors <= needed and (rows > 2 or problem.m * parts <= rows)
            if (rows + 1) * vectors + 1 + primitive.needs_spare <= self.isa.registers
            if vectors <= 4 or (needed <= 16 and needed % vectors == 0)
            if vectors > 1 or needed <= 8
        ]

    def _blockings(
        self, problem: Problem, primitive: Primitive, vectors: int
    ) -> Iterator[tuple[int, int, int, bool]]:
        """The depth, chain, block size and whether to pack the right operand."""
        chain, half = _chain(problem), min(L2_BYTES, blocks.RIGHT_BYTES) >> 11
        cells = ceil_div(problem.k, primitive.group)
        packed = cells * problem.n * primitive.cell.itemsize
        depths = [max(chain, 256)]
        depths += [2 * depths[0]] * (cells > depths[0])
        depths += [2048] * (cells > 1024 and problem.n <= _SKINNY)
        for depth in depths:
            for block_kib in (
                (half, half // 2, half * 3 // 2) if packed > L2_BYTES and problem.m > _SKINNY else (half,)
            ):
                yield depth, chain, block_kib, True
        if problem.b.row_major and primitive.element is primitive.cell:
            if packed <= L2_BYTES or problem.n <= _SKINNY:
                yield depths[0], chain, half, False
            if problem.m <= _SKINNY and packed > L1_BYTES:
                for depth in (_STREAMS // 4, _STREAMS // 2, _STREAMS):
                    yield depth, depth, half, False

    def recipe(self, problem: Problem, config: BlockedConfig) -> str:
        *guarded, last = self._ladder(problem.transposed() if config.transposed else problem, config)
        attempts = [f"{each.name} where the values allow it, else " for each in guarded]
        return f"{''.join(attempts)}{last.name} products summed in {problem.dtype.accumulator}"

    def cost(self, problem: Problem, config: BlockedConfig) -> tuple[float, int]:
        primitive = self._ladder(problem, config)[0]
        cycles = _cycles(problem, config, primitive, primitive.lanes(self.isa))
        if primitive.is_guarded and problem.dtype.is_exact:  # wider values would waste the attempt
            cycles *= 1.2
        blocks_of_work = ceil_div(problem.m, 32) * ceil_div(problem.n, 128)
        return cycles, problem.count * splits_of(problem, config) * blocks_of_work

    def attempts(self, problem: Problem, config: BlockedConfig) -> Sequence[Job]:
        return [self._job(problem, config, primitive) for primitive in self._ladder(problem, config)]

    def _ladder(self, problem: Problem, config: BlockedConfig) -> list[Primitive]:
        rest = itertools.dropwhile(lambda each: each.name != config.primitive, ladder(self.isa, problem))
        return list(rest) or [plain(self.isa, problem.dtype)]

    def _job(self, problem: Problem, config: BlockedConfig, primitive: Primitive) -> Job:
        lanes = primitive.lanes(self.isa)
        width, blocking = config.vectors * lanes, _blocking(problem, config, primitive, lanes)
        cached = problem.nbytes <= L2_BYTES
        shape = blocks.Shape(
            *(primitive, config.rows, config.vectors, config.pack_left, config.pack_right),
            # Masks also keep AMD's stride prefetcher from running down the columns of a stream.
            masked=not config.pack_right and (problem.n % width != 0 or (_streams(config) and not cached)),
            cached=cached,
            streams=_streams(config),
            triangle=config.triangle and problem.symmetric,
        )
        cycles = _cycles(problem, config, primitive, lanes)
        size = _task_size(problem, config, primitive, width, blocking.depth, useful_threads(cycles))
        if problem.batch and problem.b.batch_strides[-1] and not cached:
            blocking = blocking._replace(share=_share(problem, config, width))
        code = Code(self.isa, blocks.generate, (Signature.of(problem), shape))
        return Job(code, problem.views, grid(problem, config, *size), cycles, problem.epilogue, blocking)


def _streams(config: BlockedConfig) -> bool:
    return config.depth <= _STREAMS


def _chain(problem: Problem) -> int:
    """BLAS sums about 300 products at a time in a large result, and far fewer in a small or thin one."""
    if problem.m * problem.n <= 64 * 64 or min(problem.m, problem.n) == 1:
        return 64
    return 256 if problem.k <= 8192 else 384


def _splits(problem: Problem, chain: int) -> list[int]:
    """Short chains are many, and adding them all in a row would lose what their shortness gains."""
    if chain < 256 and not problem.dtype.is_exact:
        return [split_near(problem, min(128 * chain, 2048))]
    few_cells = problem.count * problem.m * problem.n <= 2**20
    return sorted({0, *(split_near(problem, length) for length in (2048, 16384) if few_cells)})


def _blocking(problem: Problem, config: BlockedConfig, primitive: Primitive, lanes: int) -> blocks.Blocking:
    cells = ceil_div(config.split or problem.k, primitive.group)
    depth = min(config.depth, round_up(cells, lanes))
    chain = min(depth, primitive.longest_chain) if problem.dtype.is_exact else config.chain // primitive.group
    if problem.a.row_major or not config.pack_left:  # one tile's rows at a time stay in the L1 cache
        return blocks.Blocking(depth, chain, config.rows)
    # The longer the runs of a column, the faster memory gives them: take what the right block leaves free.
    line_bytes = (depth + lanes) * primitive.cell.itemsize
    free = 3 * L2_BYTES // 4 - min(problem.n * line_bytes, config.block_kib << 10)
    height = min(max(free, L2_BYTES // 8), blocks.LEFT_BYTES) // line_bytes
    return blocks.Blocking(depth, chain, max(1, height // config.rows) * config.rows)


def _share(problem: Problem, config: BlockedConfig, width: int) -> int:
    """A small matrix is over before the hardware's prefetcher has caught up with it."""
    start, end = problem.b.with_axes(problem.b.axes()[-2:]).span
    tiles = ceil_div(problem.m, config.rows) * ceil_div(problem.n, width)
    compact = start == 0 and end <= min(L2_BYTES // 8, 2 * problem.k * problem.n * problem.b.dtype.itemsize)
    return round_up(ceil_div(end, tiles), CACHE_LINE) if compact and not _streams(config) else 0


def _widest(config: BlockedConfig, primitive: Primitive, width: int, depth: int) -> int:
    """The columns of a block of the right operand."""
    return (
        max(1, min((config.block_kib << 10) // (depth * primitive.cell.itemsize), _WIDEST) // width) * width
    )


def _packing_cycles(view: View, primitive: Primitive, lanes: int, line: int, transposes: bool) -> float:
    """For an element, where `line` of them lie side by side in what is read."""
    if not view.row_major and not view.column_major:
        return 2.0
    vectors = max(view.dtype.itemsize / primitive.cell.itemsize, 1 / primitive.group) / lanes
    return (1.5 + 4 * transposes) * vectors + 4 / line


def _cycles(problem: Problem, config: BlockedConfig, primitive: Primitive, lanes: int) -> float:
    a, b, c, m, n, k = problem.a, problem.b, problem.c, problem.m, problem.n, problem.k
    depth, chain, height, _ = _blocking(problem, config, primitive, lanes)
    rows, vectors, width = config.rows * parts_of(problem.dtype), config.vectors, config.vectors * lanes
    columns = min(round_up(n, width), _widest(config, primitive, width, depth))
    tiles, steps = ceil_div(m, config.rows) * ceil_div(n, width), ceil_div(k, primitive.group)
    passes_over_a, passes_over_b = ceil_div(n, columns), ceil_div(m, 1024)

    block_bytes = min(steps, depth) * columns * primitive.cell.itemsize
    load = 0.5 if block_bytes <= L1_BYTES else 1.45 if block_bytes <= L2_BYTES // 2 else 2.0
    if _streams(config):  # the first tile of rows finds it in memory, the others in the L2 cache
        load = 2.0 + (b.dtype is not primitive.cell) + depth / 16
    elif not config.pack_right:  # rows that start anywhere straddle cache lines, and long ones miss the TLB
        load *= 1.3 + (b.dtype is not primitive.cell) + (n % width != 0) / 2
        load += 2 * (abs(b.row_stride) * b.dtype.itemsize > 1024)
    strided = not config.pack_left and not a.row_major and abs(a.column_stride) * a.dtype.itemsize > 512
    multiplying, loading = rows * vectors * primitive.cycles, max(0.5 * (rows + vectors), load * vectors)
    step = (
        max(multiplying, loading, 3)
        + (0.03 if config.pack_right else 0.06) * (rows + 2 * load * vectors)
        + 6 * strided
    )
    per_chain = 35 + 1.5 * config.rows * vectors * (2 if steps > depth else 1)
    whole = (c.row_major and not problem.epilogue) * (m // config.rows / ceil_div(m, config.rows))
    finishing = (1 - whole) * config.rows * (8 + 4 * vectors if c.row_major else 12 + 2 * min(width, n))
    computing = tiles * (
        steps * step + ceil_div(steps, chain) * per_chain + finishing * splits_of(problem, config)
    )
    if config.pack_left:
        line = min(k, depth * primitive.group) if a.row_major else config.rows
        computing += passes_over_a * m * k * _packing_cycles(a, primitive, lanes, line, False)
    packing = 0.0
    if config.pack_right:
        line = width if b.row_major else min(k, depth * primitive.group)
        packing = k * round_up(n, width) * _packing_cycles(b, primitive, lanes, line, not b.row_major)
    if config.triangle:
        computing *= 0.5 + min(0.5, width / n)

    right = passes_over_b * memory_cycles(b.nbytes, problem.nbytes)
    moving = memory_cycles(passes_over_a * a.nbytes + c.nbytes, problem.nbytes) + right * (
        not config.pack_right
    )
    if _streams(config):
        moving *= 1 + depth / 16 + config.rows * vectors / 50
    if not a.row_major:  # the shorter the runs of a column, the worse they are prefetched
        moving += (1.5 + 64 / height) * memory_cycles(passes_over_a * a.nbytes, problem.nbytes)
    computing = problem.count * (computing + 120 * splits_of(problem, config))
    packing = problem.count * passes_over_b * packing + 2.2 * right * config.pack_right
    return packing + max(computing, moving) + 0.2 * min(computing, moving)


def _task_size(
    problem: Problem, config: BlockedConfig, primitive: Primitive, width: int, depth: int, team: int
) -> tuple[int, int]:
    """The rows and columns of a task that let `team` threads finish soonest. No bit depends on them."""
    m, n, others = problem.m, problem.n, problem.count * splits_of(problem, config)
    fewest = ceil_div(n, _widest(config, primitive, width, depth))
    # Reading an element of an operand takes as long as this many products.
    right_cost = (12 if config.pack_right else 2) * problem.b.dtype.itemsize * primitive.group
    left_cost = (6 if config.pack_left else 2) * problem.a.dtype.itemsize * primitive.group

    # The cells whose sums fit the workspace. With one block of K none are kept.
    room = (
        blocks.SUMS_BYTES
        // problem.dtype.accumulator.itemsize
        * (16 if problem.k <= depth * primitive.group else 1)
    )

    def sizes() -> Iterator[tuple[int, int]]:
        for columns in {round_up(ceil_div(n, parts), width) for parts in range(fewest, fewest + 2 * team)}:
            tallest = room // columns - config.rows
            least, beside = ceil_div(m, tallest), others * ceil_div(n, columns)
            rounds = ceil_div(least * beside, team)
            for parts in {least, *(max(least, (rounds + more) * team // beside) for more in range(8))}:
                yield round_up(ceil_div(m, parts), config.rows), columns

    def time(size: tuple[int, int]) -> float:
        height, columns = size
        tasks = others * ceil_div(m, height) * ceil_div(n, columns)
        # Cores are seldom equally fast, and the last task is waited for. A triangle's tasks are uneven.
        rounds = tasks / team + 1 if config.triangle else ceil_div(tasks, team) + 0.25 * (1 - 1 / team)
        shared = _SHARED_LINE * height / problem.k if columns < n else 0
        return (rounds if team > 1 else tasks) * (
            shared + height * columns + right_cost * (columns + _RUN) + left_cost * height
        )

    return min(sorted(sizes()), key=time)
