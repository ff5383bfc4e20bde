"""The general kernel: a blocked product of any types, strides and sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from anymul.backends.base import ceil_div, round_up
from anymul.backends.cpu.codegen.ir import parts_of
from anymul.backends.cpu.codegen.primitives import Primitive, fallback_order, native
from anymul.backends.cpu.codegen.tasks import Signature
from anymul.backends.cpu.kernels.base import CpuKernel, grid, k_slices, splits_near
from anymul.backends.cpu.kernels.blocked import loops
from anymul.backends.cpu.kernels.blocked.blocking import BlockedConfig, Blocking
from anymul.backends.cpu.machine import CORES, L2_BYTES
from anymul.backends.cpu.runtime.compiler import Code
from anymul.backends.cpu.runtime.jobs import Job, useful_threads
from anymul.backends.decomposition import oriented
from anymul.core.problem import Problem

# Rows by vectors, for each number of registers.
_TILES = {
    32: ((6, 4), (8, 3), (8, 2), (8, 1), (4, 4), (5, 5), (3, 7), (2, 4), (1, 4)),
    16: ((6, 2), (4, 3), (8, 1), (4, 2), (2, 4), (1, 4)),
}
_SKINNY = 64  # up to this many rows or columns, the other operand may be used too little to repay packing


class Blocked(CpuKernel[BlockedConfig]):
    name = "blocked"

    def candidates(self, problem: Problem) -> Iterator[BlockedConfig]:
        natural = not problem.c.row_major and problem.c.column_major
        turns = min(problem.m, problem.n) <= _SKINNY and problem.operations > 2**16 * problem.count
        for transposed in (natural, not natural) if turns else (natural,):
            turned = oriented(problem, transposed)
            for primitive in dict.fromkeys(
                (fallback_order(self.isa, turned)[0], native(self.isa, problem.dtype))
            ):
                yield from self._configs_with(turned, primitive, transposed)

    def _configs_with(
        self, problem: Problem, primitive: Primitive, transposed: bool
    ) -> Iterator[BlockedConfig]:
        in_place = primitive.element is primitive.packed is problem.a.dtype
        for (rows, vectors), (depth, chain, block_kib, pack_right), pack_left, triangle in itertools.product(
            self._tiles(problem, primitive),
            _right_blocks(problem, primitive),
            (False, True) if in_place else (True,),
            (False, True) if problem.symmetric and problem.m > 16 else (False,),
        ):
            fields = (primitive.name, rows, vectors, depth, chain, block_kib, pack_left, pack_right)
            for split in _splits(problem, chain):
                yield BlockedConfig(*fields, transposed=transposed, split=split, triangle=triangle)

    def _tiles(self, problem: Problem, primitive: Primitive) -> list[tuple[int, int]]:
        parts, needed = parts_of(problem.dtype), ceil_div(problem.n, primitive.lanes(self.isa))
        if problem.operations <= 2**13:  # any tile is quick, and one for all such products saves compiles
            return [(4 // parts, 1)]

        def suits(rows: int, vectors: int) -> bool:
            fits = (rows + 1) * vectors + 1 + primitive.needs_spare <= self.isa.registers
            # Low, narrow and wide tiles load more for each product, so they serve only to avoid an overhang.
            too_low = rows < parts or problem.m * parts > rows <= 2
            too_narrow = vectors == 1 and needed > 8
            too_wide = vectors > needed or (vectors > 4 and (needed > 16 or needed % vectors != 0))
            return fits and not (too_low or too_narrow or too_wide)

        return [
            (rows // parts, vectors) for rows, vectors in _TILES[self.isa.registers] if suits(rows, vectors)
        ]

    def recipe(self, problem: Problem, config: BlockedConfig) -> str:
        *guarded, last = self._fallback_order(oriented(problem, config.transposed), config)
        attempts = [f"{each.name} where the values allow it, else " for each in guarded]
        return f"{''.join(attempts)}{last.name} products summed in {problem.dtype.accumulator}"

    def cost(self, problem: Problem, config: BlockedConfig) -> tuple[float, int]:
        first, *rest = self._fallback_order(problem, config)
        blocking = Blocking(self.isa, problem, config, first)
        cycles = blocking.cycles()
        if rest and problem.dtype.is_exact:  # a third of all data is taken to be too wide
            cycles = 3000 + 0.7 * cycles + 0.35 * Blocking(self.isa, problem, config, rest[-1]).cycles()
        cycles += blocking.sharing_cycles(useful_threads(cycles, CORES))
        return cycles, problem.count * k_slices(problem, config) * blocking.tiles

    def attempts(self, problem: Problem, config: BlockedConfig) -> Sequence[Job]:
        return [self._job(problem, config, primitive) for primitive in self._fallback_order(problem, config)]

    def _fallback_order(self, problem: Problem, config: BlockedConfig) -> list[Primitive]:
        rest = itertools.dropwhile(
            lambda each: each.name != config.primitive, fallback_order(self.isa, problem)
        )
        return list(rest) or [native(self.isa, problem.dtype)]

    def _job(self, problem: Problem, config: BlockedConfig, primitive: Primitive) -> Job:
        if primitive.by_halves:  # its sums take twice the registers
            config = replace(config, rows=ceil_div(config.rows, 2))
        blocking = Blocking(self.isa, problem, config, primitive)
        code = Code(self.isa, loops.generate, (Signature.of(problem), blocking.variant()))
        cycles = blocking.cycles()
        axes = grid(problem, config, *blocking.task_size(useful_threads(cycles)))
        return Job(code, problem.views, axes, cycles, problem.epilogue, blocking.constants())


def _right_blocks(problem: Problem, primitive: Primitive) -> Iterator[tuple[int, int, int, bool]]:
    """A config's `depth`, `chain`, `block_kib` and `pack_right`."""
    chain, half = _chain(problem), min(L2_BYTES, loops.B_BLOCK_BYTES) // 2048
    steps, shallow = ceil_div(problem.k, primitive.group), max(chain, 256)
    nbytes = steps * problem.n * primitive.packed.itemsize
    depths = [shallow, 2 * shallow] if steps > shallow else [shallow]
    if steps > 1024 and problem.n <= _SKINNY:
        depths.append(round_up(2048, chain))
    sizes = (half, half // 2, half * 3 // 2) if nbytes > L2_BYTES and problem.m > _SKINNY else (half,)
    yield from itertools.product(depths, [chain], sizes, [True])
    small = nbytes <= L2_BYTES or min(problem.n, problem.k) <= _SKINNY
    if small and problem.b.row_major and primitive.element is primitive.packed:
        yield shallow, chain, half, False


def _chain(problem: Problem) -> int:
    """BLAS sums about 300 products at a time in a large result, and far fewer in a small or thin one.

    The fewer the cells, the more its worst error varies by luck, and the wider a margin is needed.
    """
    elements = problem.m * problem.n
    if elements <= 2**12 or min(problem.m, problem.n) == 1:
        return 64
    return 128 if elements <= 2**16 else 256 if problem.k <= 8192 else 384


def _splits(problem: Problem, chain: int) -> list[int]:
    """Short chains are many, and adding them all in a row would lose what their shortness gains."""
    if chain < 256 and not problem.dtype.is_exact:
        return splits_near(problem, [32 * chain], shortest=128)
    few_elements = problem.count * problem.m * problem.n <= 2**20
    return splits_near(problem, [problem.k, 2048, 16384] if few_elements else [problem.k], shortest=256)
