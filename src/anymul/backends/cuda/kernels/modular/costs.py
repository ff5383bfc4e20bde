"""The modular kernel's cost model, from counts of instructions and cache lines."""

from __future__ import annotations

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common.costs import LAUNCH_SECONDS, MEMORY_SHARE, longest
from anymul.backends.cuda.kernels.modular.arguments import ModularConfig, item_count, limb_count
from anymul.backends.cuda.runtime.cards import Card
from anymul.core.problem import Problem, View

_CACHE_LINE_BYTES = 128
# Cycles of an SM, for a warp: for each count of limbs, a term; then a limb at the end, and the rest.
_TERM_CYCLES = {1: 2.0, 2: 3.5, 4: 12.0}
_LIMB_CYCLES, _SHUFFLE_CYCLES, _START_CYCLES = 14.0, 3.0, 60.0
_ROUND_SECONDS = 0.5e-6  # that a thread waits for each run of loads


def seconds(problem: Problem, config: ModularConfig, card: Card) -> float:
    limbs, spread, across = limb_count(problem), config.warps * config.splits, 32 // config.lanes
    warps = ceil_div(item_count(problem, config.rows), across) * spread
    rounds = ceil_div(problem.k, config.lanes * config.run * spread)
    groups = ceil_div(across, problem.n)
    left = _cache_lines(problem.a, config.lanes, groups, config.rows)
    cache_lines = config.rows * left + _cache_lines(problem.b.T, config.lanes, min(across, problem.n), 1)
    step = max(config.rows * _TERM_CYCLES[limbs], cache_lines)
    finish = _LIMB_CYCLES + _SHUFFLE_CYCLES * ((config.lanes * config.warps).bit_length() - 1)
    cycles = rounds * config.run * step + config.rows * limbs * finish + _START_CYCLES
    busy = ceil_div(warps, card.sms) * cycles / card.clock
    memory = problem.nbytes / (card.bandwidth * MEMORY_SHARE)
    return LAUNCH_SECONDS * (2 + (config.splits > 1)) + longest(busy, memory, rounds * _ROUND_SECONDS)


def _cache_lines(view: View, lanes: int, rows: int, step: int) -> int:
    """Return the cache lines that a warp touches, with `lanes` along each of `rows` rows `step` apart."""
    offsets = (i * step * view.row_stride + k * view.column_stride for i in range(rows) for k in range(lanes))
    return len({offset * view.dtype.itemsize // _CACHE_LINE_BYTES for offset in offsets})
