"""Products with a modulus that are too thin or too small to repay planes of residues."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from anymul.backends.base import ceil_div, require
from anymul.backends.cuda.common import costs, views
from anymul.backends.cuda.common.kernel import CudaKernel
from anymul.backends.cuda.steps import A, Arena, B, Number, Pointer, Step
from anymul.core import dtypes
from anymul.core.problem import Feature, Problem, View

_WARPS = 8  # in a block
_MOST_ROWS = _LONGEST_RUN = 4
_BUSY_WARPS = 32  # to a processor
_LINE_BYTES = 128
# Cycles of a processor, for a warp: for each count of limbs, a term; then a limb at the end, and the rest.
_TERM_CYCLES = {1: 2.0, 2: 3.5, 4: 12.0}
_LIMB_CYCLES, _SHUFFLE_CYCLES, _START_CYCLES = 14.0, 3.0, 60.0
_ROUND_SECONDS = 0.5e-6  # that a thread waits for each run of loads


@dataclass(frozen=True)
class Division:
    """A thread takes `rows` cells of a column of C. The last three fields divide K."""

    rows: int
    run: int  # of K, that a thread loads before it multiplies
    lanes: int  # in a warp
    warps: int  # in a block
    splits: int  # among blocks


class Job(NamedTuple):
    n: Number
    groups: Number  # of rows, in a matrix
    total: Number  # items
    splits: Number | int
    partials: Pointer | None  # [item, row, split]
    items: int  # in a block
    rows: int
    run: int
    lanes: int
    warps: int
    block_warps: int
    limbs: int


class Modulus(NamedTuple):
    """Reduces limbs that were made unsigned by adding 2**63."""

    value: Number
    start: Number  # takes that away again
    weights: tuple[Number, ...]
    shares: tuple[Number, ...]  # each weight as a 64-bit fraction of the modulus


class Modular(CudaKernel[Division]):
    name = "modular"
    features = Feature.SYMMETRY | Feature.MODULUS

    def candidates(self, problem: Problem) -> Iterator[Division]:
        require(problem.modulus, "it is for products with a modulus")
        require(problem.k < 2**30, "a sum could overflow")
        rows = _even_share(problem.m, _MOST_ROWS)
        items = _items(problem, rows)
        require(items < 2**31, "the result is too large")
        for lanes in (1 << i for i in range(6) if 1 << i <= problem.k):
            run = _even_share(ceil_div(problem.k, lanes), _LONGEST_RUN)
            wanted = _BUSY_WARPS * self.card.processors // ceil_div(items * lanes, 32)
            spread = max(1, min(wanted, problem.k // (lanes * run * 2)))
            warps = min(_WARPS, 1 << spread.bit_length() - 1)
            yield Division(rows, run, lanes, warps, spread // warps if warps == _WARPS else 1)

    def recipe(self, problem: Problem, config: Division) -> str:
        return f"exact sums of {32 * _limbs(problem)}-bit products, reduced once"

    def estimate(self, problem: Problem, config: Division) -> float:
        limbs, spread, across = _limbs(problem), config.warps * config.splits, 32 // config.lanes
        warps = ceil_div(_items(problem, config.rows), across) * spread
        rounds = ceil_div(problem.k, config.lanes * config.run * spread)
        groups = ceil_div(across, problem.n)
        left = _lines(problem.a, config.lanes, groups, config.rows)
        lines = config.rows * left + _lines(problem.b.T, config.lanes, min(across, problem.n), 1)
        step = max(config.rows * _TERM_CYCLES[limbs], lines)
        finish = _LIMB_CYCLES + _SHUFFLE_CYCLES * ((config.lanes * config.warps).bit_length() - 1)
        cycles = rounds * config.run * step + config.rows * limbs * finish + _START_CYCLES
        busy = ceil_div(warps, self.card.processors) * cycles / self.card.clock
        memory = problem.nbytes / (self.card.bandwidth * costs.MEMORY_SHARE)
        return costs.LAUNCH * (2 + (config.splits > 1)) + costs.longest(busy, memory, rounds * _ROUND_SECONDS)

    def steps(self, problem: Problem, config: Division, arena: Arena) -> list[Step]:
        total = _items(problem, config.rows)
        wide = views.needs_wide_indices(problem) or total >= 2**30
        a, b = (
            views.matrix(view, views.pointer_to(view, slot), wide)
            for view, slot in ((problem.a, A), (problem.b.T, B))
        )
        is_split = config.splits > 1
        n, groups, items = views.numbers((problem.n, ceil_div(problem.m, config.rows), total), wide)
        job = Job(
            n=n,
            groups=groups,
            total=items,
            splits=Number(config.splits) if is_split else 1,
            partials=arena.reserve(dtypes.int64, total * config.rows * config.splits) if is_split else None,
            items=32 * _WARPS // (config.lanes * config.warps),
            rows=config.rows,
            run=config.run,
            lanes=config.lanes,
            warps=config.warps,
            block_warps=_WARPS,
            limbs=_limbs(problem),
        )
        last = _modulus(problem, job.limbs), views.result(problem)
        steps = [
            Step(
                "kernels.modular.device.multiply",
                (a, b, job, *last),
                ceil_div(total, job.items) * config.splits,
                _WARPS,
            )
        ]
        if is_split:
            job = job._replace(items=_WARPS, lanes=32, warps=1)
            arguments = job, _modulus(problem, 2), views.result(problem)
            steps.append(
                Step("kernels.modular.device.add_splits", arguments, ceil_div(total, job.items), _WARPS)
            )
        return steps


def _even_share(length: int, most: int) -> int:
    return ceil_div(length, ceil_div(length, most))


def _items(problem: Problem, rows: int) -> int:
    return problem.count * ceil_div(problem.m, rows) * problem.n


def _limbs(problem: Problem) -> int:
    return max(1, problem.a.dtype.itemsize // 2, problem.b.dtype.itemsize // 2)


def _lines(view: View, lanes: int, rows: int, step: int) -> int:
    """The cache lines that a warp touches, with `lanes` along each of `rows` rows that are `step` apart."""
    offsets = (i * step * view.row_stride + k * view.column_stride for i in range(rows) for k in range(lanes))
    return len({offset * view.dtype.itemsize // _LINE_BYTES for offset in offsets})


def _modulus(problem: Problem, limbs: int) -> Modulus:
    modulus = problem.modulus
    assert modulus
    weights = tuple(pow(2, 32 * limb, modulus) for limb in range(limbs))
    value, start = views.numbers((modulus, -(2**63) * sum(weights) % modulus), wide=True)
    shares = tuple(((weight << 64) // modulus + 2**63) % 2**64 - 2**63 for weight in weights)
    return Modulus(value, start, views.numbers(weights, wide=True), views.numbers(shares, wide=True))
