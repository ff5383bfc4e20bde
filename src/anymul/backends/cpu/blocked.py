"""The general kernel: a blocked product of any types, strides and sizes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from anymul.backends.base import require
from anymul.backends.cpu import blocks
from anymul.backends.cpu.compiler import Code
from anymul.backends.cpu.ir import parts_of
from anymul.backends.cpu.jobs import Job, ceil_div, round_up, useful_threads
from anymul.backends.cpu.machine import L2_BYTES
from anymul.backends.cpu.primitives import Primitive, ladder, plain
from anymul.backends.cpu.products import ProductConfig, ProductKernel, grid
from anymul.backends.cpu.tasks import Signature
from anymul.problem import Problem

# Rows by vectors, for each number of registers. The first is the best where nothing overhangs.
_TILES = {
    32: ((6, 4), (8, 3), (8, 2), (8, 1), (4, 4), (2, 4), (1, 4)),
    16: ((6, 2), (4, 3), (8, 1), (2, 4), (1, 4)),
}


@dataclass(frozen=True)
class BlockedConfig(ProductConfig):
    primitive: str  # the first to try
    rows: int  # of the tile in registers
    vectors: int
    depth: int  # cells of K in a block
    chain: int  # products that are summed in registers, which sets the rounding error
    block_kib: int  # of the right operand, kept in the L2 cache
    pack_left: bool
    pack_right: bool


class Blocked(ProductKernel[BlockedConfig]):
    name = "blocked"

    def candidates(self, problem: Problem) -> Iterator[BlockedConfig]:
        require(problem.modulus is None, "it takes no modulus")
        transposed = problem.c.column_major and not problem.c.row_major
        if transposed:
            problem = problem.transposed()
        first = ladder(self.isa, problem)[0]
        rows, vectors = _TILES[self.isa.registers][0]
        direct = (
            first.group == 1
            and not first.is_guarded
            and problem.a.dtype is first.cell
            and problem.a.row_major
        )
        return iter(
            [
                BlockedConfig(
                    first.name,
                    rows // parts_of(problem.dtype),
                    vectors,
                    256,
                    256 if problem.m * problem.n > 4096 and min(problem.m, problem.n) > 1 else 64,
                    L2_BYTES >> 11,
                    not direct,
                    True,
                    transposed=transposed,
                )
            ]
        )

    def recipe(self, problem: Problem, config: BlockedConfig) -> str:
        *guarded, last = self._ladder(problem.transposed() if config.transposed else problem, config)
        attempts = [f"{each.name} where the values allow it, else " for each in guarded]
        return f"{''.join(attempts)}{last.name} products summed in {problem.dtype.accumulator}"

    def cost(self, problem: Problem, config: BlockedConfig) -> tuple[float, int]:
        return 100 + problem.operations / 64, 64

    def attempts(self, problem: Problem, config: BlockedConfig) -> Sequence[Job]:
        return [self._job(problem, config, primitive) for primitive in self._ladder(problem, config)]

    def _ladder(self, problem: Problem, config: BlockedConfig) -> list[Primitive]:
        rest = itertools.dropwhile(lambda each: each.name != config.primitive, ladder(self.isa, problem))
        return list(rest) or [plain(self.isa, problem.dtype)]

    def _job(self, problem: Problem, config: BlockedConfig, primitive: Primitive) -> Job:
        lanes, cell = primitive.lanes(self.isa), primitive.cell.itemsize
        width = config.vectors * lanes
        shape = blocks.Shape(
            primitive,
            config.rows,
            config.vectors,
            config.pack_left,
            config.pack_right,
            ragged=not config.pack_right and problem.n % width != 0,
            triangle=config.triangle and problem.symmetric,
        )
        depth = min(config.depth, round_up(ceil_div(problem.k, primitive.group), lanes))
        chain = (
            min(depth, primitive.longest_chain) if problem.dtype.is_exact else config.chain // primitive.group
        )
        blocking = blocks.Blocking(depth, chain, 8 * config.rows)
        cycles, _ = self.cost(problem, config)
        widest = max(1, min((config.block_kib << 10) // (depth * cell), 2048) // width) * width
        columns = round_up(ceil_div(problem.n, ceil_div(problem.n, widest)), width)
        tallest = (
            blocks.SUMS_BYTES // (columns * problem.dtype.accumulator.itemsize) // config.rows * config.rows
        )
        parts = round_up(ceil_div(problem.m, tallest), useful_threads(cycles))
        height = round_up(ceil_div(problem.m, parts), config.rows)
        code = Code(self.isa, blocks.generate, (Signature.of(problem), shape))
        return Job(
            code, problem.views, grid(problem, config, height, columns), cycles, problem.epilogue, blocking
        )
