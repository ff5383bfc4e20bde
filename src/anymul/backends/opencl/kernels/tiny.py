"""Stacks of tiny matrices, and tall matrices times a tiny one: the general kernel with the shape compiled in.

A GPU may first copy a group's matrices to local memory, so that its loads are contiguous whatever the shape.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from anymul.backends.base import ceil_div, power_of_two, require
from anymul.backends.decomposition import oriented
from anymul.backends.opencl.codegen.arithmetic import Arithmetic
from anymul.backends.opencl.codegen.elements import parts
from anymul.backends.opencl.kernels.base import KernelSpec
from anymul.backends.opencl.kernels.costs import CostModel, ItemCost
from anymul.backends.opencl.kernels.direct import TILE, Direct, DirectConfig, row_spread, tiles
from anymul.core.dtypes import DType
from anymul.core.problem import Feature, Problem, View
from anymul.core.symbolic import maximum, minimum

LARGEST_TINY = 32
_LARGEST_STAGED = 64
_LEAST_ELEMENTS = 2**15  # in all arrays: a smaller product would never repay a compile
_STAGE_BYTES = 24 * 1024  # several groups must fit in a unit, so that one copies while another multiplies
_REGISTER_GATHER_GAIN = 0.65  # with its strides compiled in, a CPU gathers a vector in registers
_STEPS_PER_WAIT, _STAGED_WAITS = 12, 1.3
_STAGE_SLOTS, _LOCAL_READ_SLOTS = 14, 1.4  # for an element

_STAGED = """
// Every load is issued before the first store waits for one.
#define STAGE(x, COPY, EACH_MATRIX) \\
    local x##_lane x##_copy[COPY] __attribute__((aligned(16))); \\
    x##_lane x##_held[CEILING(COPY, GROUP)]; \\
    const int x##_length = COPY - (MATRICES - matrices) * EACH_MATRIX; \\
    global const x##_lane *x##_first = p.x.data + first * EACH_MATRIX + item; \\
    EACH(i, CEILING(COPY, GROUP)) x##_held[i] = i * GROUP + item < x##_length ? x##_first[i * GROUP] : 0;
#define STORE(x, COPY) \\
    EACH(i, CEILING(COPY, GROUP)) if (i * GROUP + item < COPY) x##_copy[i * GROUP + item] = x##_held[i];

KERNEL(GROUP) multiply(PARAMETERS) {
    Problem p = PROBLEM;
    const long first = get_group_id(0) * MATRICES;
    const int item = get_local_id(0), matrices = MIN(p.count - first, MATRICES);
    STAGE(a, A_COPY, (int)p.a.batch0)
    STAGE(b, B_COPY, (int)p.b.batch0)
    STORE(a, A_COPY)
    STORE(b, B_COPY)
    barrier(CLK_LOCAL_MEM_FENCE);

    counter index = item;
    const int column = next_coordinate(&index, CEILING(p.n, COLUMNS)) * COLUMNS;
    const int row = next_coordinate(&index, CEILING(p.m, ROWS)) * ROWS;
    if (index < matrices) {
        select_matrix(&p, first + index);
        const int a_start = index * (int)p.a.batch0, b_start = index * (int)p.b.batch0;
        multiply_tile(&p, a_copy + a_start, b_copy + b_start, 0, row, column, 0, p.k);
    }
}"""


@dataclass(frozen=True)
class TinyConfig(DirectConfig):
    staged: bool = False


class Tiny(Direct):
    name = "tiny"
    features = Direct.features & ~(Feature.SEMIRING | Feature.GROUPS)
    setup_cycles, looping_cycles = 4, 0

    def orientations(self, problem: Problem) -> tuple[bool, ...]:
        require(
            _is_tiny(problem) or self._can_stage(problem),
            f"it needs K, and M or N, to be at most {LARGEST_TINY}",
        )
        return (False, True) if problem.n < problem.m and problem.a.column_major else (False,)

    def default_tilings(
        self, problem: Problem, arithmetic: Arithmetic, transposed: bool
    ) -> Iterator[TinyConfig]:
        yield from ()

    def default_builds(self, dtype: DType) -> Iterator[tuple[Problem, DirectConfig]]:
        yield from ()

    def specialisations(self, problem: Problem) -> list[DirectConfig]:
        is_large = problem.nbytes >= _LEAST_ELEMENTS * problem.dtype.itemsize
        return self.candidates(problem) if is_large else []

    def accepts(self, problem: Problem, config: DirectConfig) -> bool:
        if _is_staged(config):
            return self._can_stage(problem) and self._has_room(oriented(problem, config.transposed), config)
        return _is_tiny(problem)

    def tilings(self, problem: Problem, arithmetic: Arithmetic) -> Iterator[TinyConfig]:
        for config in self._tiles(problem, arithmetic):
            if _is_tiny(problem):
                yield config
            if self._can_stage(problem):
                for group in {self.hardware.group_size(128), config.group}:
                    staged = replace(config, group=group, staged=True)
                    if self._has_room(problem, staged):
                        yield staged

    def _tiles(self, problem: Problem, arithmetic: Arithmetic) -> Iterator[TinyConfig]:
        widest, m, n = self.widest(arithmetic), problem.m, problem.n
        tallest = (4, 8, 16) if self.hardware.is_cpu else (1, 2, 4) if _is_tiny(problem) else (4, 8, 12)
        for width in {min(widest, power_of_two(n)), min(widest, n & -n)}:
            across = ceil_div(n, width)
            for vectors in {1} | ({across} if across <= 4 else set()):
                for rows in {ceil_div(m, ceil_div(m, most)) for most in tallest}:
                    if rows * vectors == 1 or self.fits(rows * vectors, width, arithmetic):
                        yield TinyConfig(
                            width=width, rows=rows, vectors=vectors, group=self.hardware.group_size(256)
                        )

    def split_counts(self, problem: Problem, config: DirectConfig) -> Iterator[int]:
        yield 1

    def _can_stage(self, problem: Problem) -> bool:
        is_stack = len(problem.batch) == 1 and all(
            n <= _LARGEST_STAGED for n in (problem.m, problem.n, problem.k)
        )
        if self.hardware.is_cpu:
            return False
        is_forward = all(stride >= 0 for stride in (*problem.a.strides, *problem.b.strides))
        return is_stack and is_forward

    def _has_room(self, problem: Problem, config: DirectConfig) -> bool:
        matrices = _matrices(problem, config)
        copies = sum(_copy_bytes(view, matrices) for view in (problem.a, problem.b))
        return matrices > 0 and copies <= min(_STAGE_BYTES, self.hardware.local_bytes, 192 * config.group)

    def spec(self, problem: Problem, config: DirectConfig) -> KernelSpec:
        constants = self.constants(problem, config)
        constants |= {"UNROLL_STORES": "UNROLL"}
        if problem.k * config.rows * config.vectors <= 128:
            constants |= {"UNROLL_K": "UNROLL"}
        largest = _LARGEST_STAGED if _is_staged(config) else LARGEST_TINY
        fixed = ["k", "interval", *(name for name in "mn" if getattr(problem, name) <= largest)]
        for name, view in zip("abc", problem.views, strict=False):
            strides = zip(("column", "row", "batch0"), reversed(view.strides), strict=False)
            fixed += [f"{name}.{axis}" for axis, stride in strides if abs(stride) <= largest**2]
        if not _is_staged(config):
            return KernelSpec(problem.count * tiles(problem, config), config.group, constants, fixed=fixed)
        matrices = constants["MATRICES"] = _matrices(problem, config)
        for name, view in (("A", problem.a), ("B", problem.b)):
            constants[f"{name}_COPY"] = _copy_bytes(view, matrices) * parts(view.dtype) // view.dtype.itemsize
        items = ceil_div(problem.count, matrices) * config.group
        return KernelSpec(items, config.group, constants, fixed=fixed, operand_space="local")

    def item_cost(self, problem: Problem, config: DirectConfig, costs: CostModel) -> ItemCost:
        item = super().item_cost(problem, config, costs)
        if not _is_staged(config):
            gathers = self.hardware.is_cpu and not problem.b.row_major
            return item._replace(
                cycles=item.cycles * (_REGISTER_GATHER_GAIN if gathers else 1),
                waits=1 + problem.k / _STEPS_PER_WAIT,
            )
        elements, matrices = config.rows * config.vectors, _matrices(problem, config)
        copying = _STAGE_SLOTS * matrices * problem.k * (problem.m + problem.n) / config.group
        # Matrices whose size is a multiple of the 32 banks collide in them.
        conflicts = 2 if problem.k * problem.m % 16 == 0 else 1
        step = costs.step(
            elements, _LOCAL_READ_SLOTS * conflicts * (config.rows + config.vectors * config.width)
        )
        return item._replace(
            cycles=copying + problem.k * step + elements * costs.write(problem, row_spread(problem, config)),
            waits=_STAGED_WAITS,
        )

    def text(self, config: DirectConfig) -> str:
        return TILE + _STAGED if _is_staged(config) else super().text(config)


def _is_tiny(problem: Problem) -> bool:
    return maximum(problem.k, minimum(problem.m, problem.n)) <= LARGEST_TINY


def _is_staged(config: DirectConfig) -> bool:
    return isinstance(config, TinyConfig) and config.staged


def _matrices(problem: Problem, config: DirectConfig) -> int:
    """Return how many matrices one group multiplies."""
    return config.group // tiles(problem, config)


def _copy_bytes(view: View, matrices: int) -> int:
    return replace(view, shape=(matrices, view.rows, view.columns)).span[1]
