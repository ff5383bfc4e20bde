"""How a blocked product is cut into blocks and tasks, and what that costs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cpu.codegen.layouts import is_short, prefers_columns, writing_cycles
from anymul.backends.cpu.codegen.memory import CACHE_LINE
from anymul.backends.cpu.codegen.primitives import Primitive
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.base import CpuConfig, k_slices
from anymul.backends.cpu.kernels.blocked import loops
from anymul.backends.cpu.machine import L1_BYTES, L2_BYTES, L3_BYTES, memory_cycles, overlapped
from anymul.core.problem import Problem, View

_WIDEST = 8192
_RUN = 256  # starting on a row of the right operand costs as much as reading this many elements
_SUMS_LINE = 4  # cycles lost over a cache line of sums; more when other programs share the L3 cache
_SHARED_LINE = 8000  # products in the time that two cores lose over a cache line of the result


@dataclass(frozen=True)
class BlockedConfig(CpuConfig):
    primitive: str  # the first to try
    rows: int  # MR
    vectors: int  # NR, in vectors
    depth: int  # KC, in k-steps
    chain: int  # the interval of accumulator promotion, which sets a float sum's rounding error
    block_kib: int  # of B's KC x NC block, which sets NC
    pack_left: bool
    pack_right: bool


def _matrix_bytes(view: View) -> int:
    return view.rows * view.columns * view.dtype.itemsize


def _is_small(view: View) -> bool:
    """Whether one of its matrices is soon in the cache, in whatever order it is read."""
    return _matrix_bytes(view) <= L2_BYTES // 8


class Blocking:
    """What follows from a config, for one problem and primitive."""

    def __init__(
        self, isa: InstructionSet, problem: Problem, config: BlockedConfig, primitive: Primitive
    ) -> None:
        self.isa, self.problem, self.config, self.primitive = isa, problem, config, primitive
        self.lanes, self.footprint = primitive.lanes(isa), problem.nbytes
        self.nr = config.vectors * self.lanes
        self.steps = ceil_div(problem.k, primitive.group)
        self.tiles = ceil_div(problem.m, config.rows) * ceil_div(problem.n, self.nr)
        self.kc = min(
            config.depth, round_up(ceil_div(config.split or problem.k, primitive.group), self.lanes)
        )
        self.chain = (
            min(self.kc, primitive.longest_chain)
            if problem.dtype.is_exact
            else config.chain // primitive.group
        )
        self.shallow = self.steps <= min(self.chain, 64)
        large = _matrix_bytes(problem.b) > L2_BYTES and (problem.b.row_major or problem.b.column_major)
        self.fetches_right = config.pack_right and large and self._span < (config.split or problem.k)
        self.kc_bytes = self.kc * primitive.packed.itemsize
        fitting = min((config.block_kib << 10) // self.kc_bytes, _WIDEST)
        self.nc = min(round_up(problem.n, self.nr), max(1, fitting // self.nr) * self.nr)

    @property
    def mc(self) -> int:
        """Rows of the left operand that are packed at a time."""
        rows = self.config.rows
        if (
            not prefers_columns(self.problem.a) or not self.config.pack_left
        ):  # one tile's rows stay in the L1 cache
            return rows
        # The longer the runs of a column, the faster memory gives them: take what the right block leaves.
        free = max(3 * L2_BYTES // 4 - self.nc * self.kc_bytes, L2_BYTES // 8)
        return max(1, min(free, loops.A_BLOCK_BYTES) // (self.kc_bytes + CACHE_LINE) // rows) * rows

    def variant(self) -> loops.Variant:
        config = self.config
        return loops.Variant(
            primitive=self.primitive,
            rows=config.rows,
            vectors=config.vectors,
            pack_left=config.pack_left,
            pack_right=config.pack_right,
            ragged=not config.pack_right and self.problem.n % self.nr != 0,
            cached=self.footprint <= L2_BYTES,
            shallow=self.shallow,
            fetches_right=self.fetches_right,
            triangle=config.triangle and self.problem.symmetric,
        )

    def constants(self) -> loops.Constants:
        b = self.problem.b
        start, end = b.with_axes(b.axes()[-2:]).span
        compact = start == 0 and end <= min(L2_BYTES // 8, 2 * _matrix_bytes(b))
        fetches_next = compact and any(b.batch_strides[-1:])
        share = round_up(ceil_div(end, self.tiles), CACHE_LINE) if fetches_next else 0
        return loops.Constants(self.kc, self.chain, self.mc, share)

    def cycles(self) -> float:
        """For one core. The factors were fitted to timings on Zen 5."""
        problem, config = self.problem, self.config
        left_passes, right_passes = ceil_div(problem.n, self.nc), ceil_div(problem.m, 1024)
        left = left_passes * memory_cycles(problem.a.nbytes, self.footprint)
        right = right_passes * memory_cycles(problem.b.nbytes, self.footprint)
        computing = self.tiles * self._tile_cycles() + left_passes * self._left_packing_cycles()
        computing += (left_passes - 1) * _matrix_bytes(problem.a) / CACHE_LINE  # a row's first tile waits
        if _matrix_bytes(problem.c) > 4 * L2_BYTES:  # between blocks of K, the sums leave the L2 cache
            revisits = ceil_div(self.steps, self.kc) - 1
            computing += revisits * _SUMS_LINE * _matrix_bytes(problem.c) / CACHE_LINE
        if config.triangle:
            computing *= min(1, 0.5 + (self.nr + config.rows) / (2 * problem.n))
        computing = problem.count * (computing + 120 * k_slices(problem, config))

        moving, packing = left + memory_cycles(problem.c.nbytes, self.footprint), 0.0
        if self._left_is_scattered and not _is_small(problem.a):  # short runs are prefetched badly
            moving += (1.5 + 25 / self.mc) * left
        in_order = _is_small(problem.b) or (problem.n <= self.nr and not config.pack_right)
        slowness = 1 if in_order else min(2.2, 1 + 0.0051 * problem.k)  # each k is a stream of its own
        if config.pack_right:  # which only a prefetch hides, in part
            hidden = 0.5 * slowness * right * (self.fetches_right and self.nc > self.nr)
            packing = problem.count * right_passes * self._right_packing_cycles() + slowness * right - hidden
            moving += hidden
        else:
            waits = self.footprint > L3_BYTES // 2 or (problem.n > self.nr and problem.m <= 2)
            moving += (slowness**2 + 0.6 * waits) * right
        return packing + overlapped(computing, moving)

    def sharing_cycles(self, team: int) -> float:
        """Cores that share a matrix of the result read and pack the same parts of the operands."""
        problem = self.problem
        pieces = ceil_div(team, problem.count * k_slices(problem, self.config))
        if pieces == 1:
            return 0
        left = problem.count * self._left_packing_cycles() + memory_cycles(problem.a.nbytes, self.footprint)
        right = problem.count * self.config.pack_right * self._right_packing_cycles()
        right += memory_cycles(problem.b.nbytes, self.footprint)
        across = max(math.sqrt(pieces * right / left), pieces * self.config.rows / problem.m)
        across = min(max(across, ceil_div(problem.n, self.nc)), pieces, ceil_div(problem.n, self.nr))
        return max(0, across - ceil_div(problem.n, self.nc)) * left + (pieces / across - 1) * right

    def _tile_cycles(self) -> float:
        problem, rows, vectors = self.problem, self.config.rows, self.config.vectors
        per_chain = 30 + 0.4 * rows * vectors * (2 if self.steps > self.kc else 1)
        finishing = rows * (5 + vectors * (1.5 + writing_cycles(self.isa, problem.c, self.lanes)))
        if prefers_columns(problem.c) and rows >= 4:
            finishing = min(self.nr, problem.n) * (3 + 0.7 * rows)
        if problem.c.row_major and not problem.epilogue:  # only an overhanging tile is finished in a loop
            finishing *= 1 - problem.m // rows / ceil_div(problem.m, rows)
        chains = ceil_div(self.steps, self.chain)
        return (
            self.steps * self._step_cycles() + chains * per_chain + k_slices(problem, self.config) * finishing
        )

    def _step_cycles(self) -> float:
        b, config = self.problem.b, self.config
        rows, vectors = config.rows * self.primitive.parts, config.vectors
        block_bytes, converts = self.nc * self.kc_bytes, b.dtype is not self.primitive.packed
        if self.fetches_right and self.problem.m <= 512:  # the next block soon lies beside this one
            block_bytes *= 2
        load = 0.5 if block_bytes <= L1_BYTES else 1.45 if block_bytes <= L2_BYTES // 2 else 2.0
        if not config.pack_right:  # its rows straddle cache lines, and long ones miss the TLB
            load *= 0.8 + 0.19 * converts + 0.19 * (self.problem.n % self.nr != 0)
            load += 1.6 * (abs(b.row_stride) * b.dtype.itemsize > 1024 and self._span > 96)
        bound = max(rows * vectors * self.primitive.cycles, 0.5 * (rows + vectors), load * vectors, 4)
        friction = (0.03 if config.pack_right else 0.06) * (rows + 2 * load * vectors)
        return bound + friction + 6 * (self._left_is_scattered and not config.pack_left)

    @property
    def _left_is_scattered(self) -> bool:
        """Whether each step along K is a long jump."""
        a = self.problem.a
        return abs(a.column_stride) * a.dtype.itemsize > 512

    def _left_packing_cycles(self) -> float:
        a = self.problem.a
        run = self.config.rows if prefers_columns(a) else self._span
        return self.config.pack_left * a.rows * a.columns * self._element_cycles(a, run, transposes=False)

    def _right_packing_cycles(self) -> float:
        b = self.problem.b
        width = round_up(b.columns, self.nr)
        if not prefers_columns(b):
            return b.rows * width * self._element_cycles(b, self.nr, transposes=False)
        depth = round_up(b.rows, self.lanes * self.primitive.group)  # whole squares are transposed
        return depth * width * self._element_cycles(b, min(depth, self.kc), transposes=True)

    @property
    def _span(self) -> int:
        return min(self.problem.k, self.kc * self.primitive.group)

    def _element_cycles(self, view: View, run: int, transposes: bool) -> float:
        """To pack one element, where `run` of them are read in a row."""
        if not is_short(view.row_stride) and not is_short(view.column_stride):
            return 1.5
        spacing = 1 if view.row_major or view.column_major else 4.9
        density = max(view.dtype.itemsize / self.primitive.packed.itemsize, 1 / self.primitive.group)
        return (2.4 * spacing + 1.6 * transposes) * density / self.lanes + 2.6 / run

    def task_size(self, team: int) -> tuple[int, int]:
        """The rows and columns of a task that let `team` threads finish soonest. No bit depends on them."""
        problem, config = self.problem, self.config
        others = problem.count * k_slices(problem, config)
        # Reading an element of an operand takes as long as this many products.
        right = (12 if config.pack_right else 2) * problem.b.dtype.itemsize * self.primitive.group
        left = (6 if config.pack_left else 2) * problem.a.dtype.itemsize * self.primitive.group

        # The last task is waited for: the more cores, the slower the slowest. A triangle's tasks are uneven.
        tail = 1 - 1 / team if config.triangle else min((team - 1) / 12, 0.8)

        def time(size: tuple[int, int]) -> float:
            height, columns = size
            down, across = ceil_div(problem.m, height), ceil_div(problem.n, columns)
            tasks = others * down * across
            if down % team == 0:  # every thread has a share of the last columns, which may be few
                columns = round_up(problem.n, self.nr) // across
            rounds = tasks / team if config.triangle else ceil_div(tasks, team)
            shared = _SHARED_LINE / problem.k if across > 1 else 0
            work = height * (columns + left + shared) + right * (columns + _RUN)
            return (rounds + tail) * work

        return min(sorted(self._task_sizes(team, others)), key=time)

    def _task_sizes(self, team: int, others: int) -> Iterator[tuple[int, int]]:
        """Those that fit the workspace and fill whole rounds of the team."""
        m, n, rows = self.problem.m, self.problem.n, self.config.rows
        elements = loops.C_BLOCK_BYTES // self.problem.dtype.accumulator.itemsize
        if self._span == self.problem.k:  # no sums are kept, but a task must stay short enough to interrupt
            elements *= 16
        fewest = ceil_div(n, self.nc)
        for columns in {round_up(ceil_div(n, parts), self.nr) for parts in range(fewest, fewest + 2 * team)}:
            least, beside = ceil_div(m, elements // columns - rows), others * ceil_div(n, columns)
            rounds = ceil_div(least * beside, team)
            for parts in {least, *(max(least, (rounds + more) * team // beside) for more in range(8))}:
                yield round_up(ceil_div(m, parts), rows), columns
