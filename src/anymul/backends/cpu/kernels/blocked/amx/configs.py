"""The blocked GEMM's configs on AMX."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace

from anymul.backends.cpu.codegen.amx.primitives import InAmxOrder, amx_order
from anymul.backends.cpu.codegen.primitives import Primitive
from anymul.backends.cpu.isa import InstructionSet
from anymul.backends.cpu.kernels.base import splits_near
from anymul.backends.cpu.kernels.blocked.amx.loops import WIDTH
from anymul.backends.cpu.kernels.blocked.blocking import BlockedConfig
from anymul.core.problem import Problem
from anymul.core.symbolic import maximum

Blocks = Callable[[Problem, Primitive], Iterable[tuple[int, int]]]  # values of `depth` and `block_kib`

TILE = WIDTH, 2  # rows, and vectors
# The instruction sums 32 products apart, so such a chain is as accurate as 32 products in a row.
CHAIN = 512
_DEPTH = CHAIN // 2  # so that a micro-panel of A stays in the L1 cache
_FLOAT32_TILE = 6, 4


def is_required(isa: InstructionSet, problem: Problem) -> bool:
    """Return whether every config must be on AMX, since the bits may not depend on the config."""
    return problem.batch_invariant and not problem.dtype.is_exact and bool(amx_order(isa, problem))


def default_blocks(problem: Problem, primitive: Primitive) -> Iterable[tuple[int, int]]:
    return [(_DEPTH, 1024)]


def tunable_blocks(problem: Problem, primitive: Primitive) -> Iterable[tuple[int, int]]:
    return itertools.product((_DEPTH, 2 * _DEPTH), (512, 1024, 1536))


def splits(problem: Problem) -> list[int]:
    """Return the values of `split`. A float sum adds at most 32 chains in a row."""
    return splits_near(problem, [problem.k if problem.dtype.is_exact else 32 * CHAIN], shortest=256)


def for_primitive(config: BlockedConfig, primitive: Primitive) -> BlockedConfig:
    """Return the config for an attempt, which may be one that follows an abandoned attempt on AMX."""
    if isinstance(primitive, InAmxOrder):
        return replace(config, rows=_FLOAT32_TILE[0], vectors=_FLOAT32_TILE[1], depth=config.chain)
    if (slices := max(primitive.slices)) > 1:
        return replace(config, depth=maximum(config.depth // slices, 128))
    return config
