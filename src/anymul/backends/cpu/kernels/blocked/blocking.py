"""How a blocked GEMM is cut into blocks and tasks. Sizes, and a config's numbers, may be symbolic."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from functools import lru_cache

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cpu.codegen.amx.primitives import PREFIX
from anymul.backends.cpu.codegen.gathering import TALLEST
from anymul.backends.cpu.codegen.layouts import StaticView, prefers_columns
from anymul.backends.cpu.codegen.memory import CACHE_LINE
from anymul.backends.cpu.codegen.primitives import Primitive
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.base import CpuConfig, k_slices, less, slice_length
from anymul.backends.cpu.kernels.blocked import loops
from anymul.backends.cpu.machine import L2_BYTES
from anymul.backends.cpu.runtime.jobs import useful_threads
from anymul.core.problem import Feature, Problem, TensorView, View
from anymul.core.symbolic import deferred, item, maximum, minimum

_WIDEST = 8192  # NC
_SHALLOW_STEPS = 64  # so few k-steps are over before a prefetch would arrive
_NARROW_TILES, _LEAST_STEPS = 5, 12  # a tall product has fewer tiles across, and more k-steps than that
_SMALL_BYTES = L2_BYTES // 8  # such a matrix is soon in the cache, in whatever order it is read
# What a task's overheads cost, in products.
_B_BYTE, _PACKED_B_BYTE, _A_BYTE, _PACKED_A_BYTE = 2, 12, 2, 6  # to read one
_B_ROW = 256  # to start on a row of B, in elements read
_SHARED_LINE = 8000  # two cores' loss over a cache line of C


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

    @property
    def on_amx(self) -> bool:
        return self.primitive.startswith(PREFIX)


def matrix_bytes(view: View) -> int:
    return view.rows * view.columns * view.dtype.itemsize


def is_small(view: View) -> bool:
    return matrix_bytes(view) <= _SMALL_BYTES


class Blocking:
    """The block sizes that follow from a config, for one problem and primitive."""

    def __init__(
        self, isa: InstructionSet, problem: Problem, config: BlockedConfig, primitive: Primitive
    ) -> None:
        self.isa, self.problem, self.config, self.primitive = isa, problem, config, primitive
        self.lanes, group, b = primitive.lanes(isa), primitive.group, problem.b
        # Products by halves take twice the accumulators.
        self.mr = ceil_div(config.rows, 2) if primitive.by_halves else config.rows
        self.nr = config.vectors * self.lanes
        self.slices, self.slice = k_slices(problem, config), slice_length(problem, config)
        self.steps = ceil_div(problem.k, group)
        self.tiles = ceil_div(problem.m, self.mr) * ceil_div(problem.n, self.nr)

        # A gathered operand's tables hold two blocks of K.
        self.tallest = TALLEST if Feature.GATHER in problem.features else sys.maxsize
        depth = minimum(config.depth, self.tallest // group)
        self.kc = minimum(depth, round_up(ceil_div(self.slice, group), self.lanes))
        is_exact = problem.dtype.is_exact
        self.chain = minimum(self.kc, primitive.longest_chain) if is_exact else config.chain // group
        self.kc_bytes = self.kc * (primitive.packed.itemsize * max(primitive.slices))
        fitting = minimum((config.block_kib << 10) // self.kc_bytes, _WIDEST) // self.nr
        self.nc = minimum(ceil_div(problem.n, self.nr), maximum(1, fitting)) * self.nr
        self.a_is_by_columns = prefers_columns(StaticView.of(problem.a))
        self.mc = self.mr  # one tile's rows stay in the L1 cache
        if self.a_is_by_columns:
            # The longer the runs of a column, the faster memory gives them: take what B's block leaves.
            free = maximum(3 * L2_BYTES // 4 - self.nc * self.kc_bytes, _SMALL_BYTES)
            tiles = minimum(free, loops.A_BLOCK_BYTES) // (self.kc_bytes + CACHE_LINE) // self.mr
            self.mc = maximum(1, tiles * config.pack_left) * self.mr

        self.has_blocks_of_k = less(self.kc * group, self.slice)
        is_large = less(L2_BYTES, matrix_bytes(b)) & (b.row_major or b.column_major)
        self.fetches_b = config.pack_right & is_large & self.has_blocks_of_k

    @property
    def room(self) -> int:
        """The most elements of C in a task. One that keeps no sums must still be quick to interrupt."""
        return (
            loops.C_BLOCK_BYTES // self.problem.dtype.accumulator.itemsize * (16 - 15 * self.has_blocks_of_k)
        )

    def variant(self) -> loops.Variant:
        """Return what the code is specialised to. It leaves packing to run time where that is free."""
        config, (a, b, *_) = self.config, self.problem.views
        is_plain = self.primitive.reads_in_place
        a_is_free, b_is_free = (
            is_plain and x.dtype is self.primitive.packed and not (x.conjugate or isinstance(x, TensorView))
            for x in (a, b)
        )
        return loops.Variant(
            self.primitive,
            self.mr,
            config.vectors,
            pack_left=None if a_is_free and self.a_is_by_columns else config.pack_left,
            pack_right=None if b_is_free and b.row_major else bool(config.pack_right),
        )

    def constants(self) -> loops.Constants:
        problem, config, b = self.problem, self.config, self.problem.b
        share = 0
        if any(b.batch_strides[-1:]) and not isinstance(b, TensorView):
            start, end = b.with_axes(b.axes()[-2:]).span
            is_compact = less(-1, start) & less(end - 1, minimum(_SMALL_BYTES, 2 * matrix_bytes(b)))
            share = is_compact * round_up(ceil_div(end, self.tiles), CACHE_LINE)
        is_uncached = less(L2_BYTES, problem.nbytes)
        is_deep = less(minimum(self.chain, _SHALLOW_STEPS), self.steps)
        # A tall A is most of the traffic, and the hardware does not follow its short rows in a tile's order.
        is_tall = less(L2_BYTES, problem.a.nbytes) & less(problem.n, _NARROW_TILES * self.nr)
        is_deep |= is_tall & less(_LEAST_STEPS, self.steps)
        return loops.Constants(
            self.kc,
            self.chain,
            self.mc,
            config.pack_left,
            config.pack_right,
            triangle=config.triangle and problem.symmetric,
            tiles_prefetch=is_uncached,
            # A semiring's steps leave no slot for a prefetch, and are slow enough to need none.
            steps_prefetch=is_uncached
            & is_deep
            & (problem.a.row_major | self.fetches_b)
            & (not problem.semiring),
            fetches_b=self.fetches_b,
            next_matrix_bytes=share,
        )

    def task_size(self, cycles: float) -> tuple[int, int]:
        """Return the rows and columns of a task with which the threads end soonest.

        No bit depends on them.
        """
        problem, config, group = self.problem, self.config, self.primitive.group
        a_cost = (_A_BYTE + config.pack_left * (_PACKED_A_BYTE - _A_BYTE)) * (
            problem.a.dtype.itemsize * group
        )
        b_cost = (_B_BYTE + config.pack_right * (_PACKED_B_BYTE - _B_BYTE)) * (
            problem.b.dtype.itemsize * group
        )
        speed = max(1, round(0.5 / self.primitive.cycles))  # as the costs are in a vector unit's products
        a_cost, b_cost = a_cost * speed, b_cost * speed
        sizes = problem.m, problem.n, problem.k, problem.count * self.slices, self.mr, self.nr, self.nc
        size = _task_size(*sizes, self.room, self.tallest, a_cost, b_cost, cycles, config.triangle)
        return item(size, 0), item(size, 1)


@deferred
def _task_size(
    m: int, n: int, k: int, others: int, mr: int, nr: int, nc: int,
    room: int, tallest: int, a_cost: int, b_cost: int, cycles: float, triangle: bool,
) -> tuple[int, int]:  # fmt: skip
    """Try a few grids on each of `others` matrices. This runs for each new shape, so it calls little."""
    team, fewest = useful_threads(cycles), -(-n // nc)
    if team == 1 and fewest == 1 and (m + mr) * nc <= room and m <= tallest:
        return m, nc
    # The last task is waited for: the more cores, the slower the slowest. A triangle's tasks are uneven.
    tail = 1 - 1 / team if triangle else (team - 1) / 12 if team < 10 else 0.8
    best, size = math.inf, (m, n)
    for down, across in _grids(team, others, triangle):
        columns = -(-n // (-(-fewest // across) * across * nr)) * nr
        least = -(-m // (room // columns - mr if room < tallest * columns else tallest))
        rows = -(-m // (-(-least // down) * down * mr)) * mr
        down, across = -(-m // rows), -(-n // columns)
        tasks = others * down * across
        width = n / across if down % team == 0 else columns  # each thread has a share of the last columns
        work = rows * (width + a_cost + (across > 1) * _SHARED_LINE / k) + b_cost * (width + _B_ROW)
        time = ((tasks / team if triangle else -(-tasks // team)) + tail) * work
        if time < best:
            best, size = time, (rows, columns)
    return size


@lru_cache(maxsize=1024)
def _grids(team: int, others: int, triangle: bool) -> list[tuple[int, int]]:
    """Return the ways to cut a matrix, down and across, into tasks that `team` threads share evenly."""
    whole_round = team // math.gcd(team, others)
    rounds = (1, 2, 4, 8) if triangle else (1, 3) if team > 4 else (1,)
    counts = {whole_round * each for each in rounds} if others < 4 * team else set()
    counts |= {max(1, team // others), max(1, 2 * team // others)} if team > 2 or others > 1 else set()
    return [(count // across, across) for count in counts for across in range(1, 9) if count % across == 0]
