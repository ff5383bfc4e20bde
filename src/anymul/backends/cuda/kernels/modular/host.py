"""The configs and launches of products with a modulus that are too thin or small to repay residues."""

from __future__ import annotations

from collections.abc import Iterator

from anymul.backends.base import ceil_div, require
from anymul.backends.cuda.common import split_k, views
from anymul.backends.cuda.common.kernel import CudaKernel
from anymul.backends.cuda.kernels.modular import costs
from anymul.backends.cuda.kernels.modular.arguments import (
    ModularConfig,
    ModularSchedule,
    ShoupModulus,
    item_count,
    limb_count,
)
from anymul.backends.cuda.steps import Arena, Number, Step
from anymul.core import dtypes
from anymul.core.operands import Operand, Slot
from anymul.core.problem import Feature, Problem

_WARPS = 8  # in a block
_MOST_ROWS = _LONGEST_RUN = 4
_BUSY_WARPS = 32  # to an SM


class Modular(CudaKernel[ModularConfig]):
    name = "modular"
    features = Feature.SYMMETRY | Feature.MODULUS
    traceable = True
    runtime_fields = ("splits",)

    def accepts(self, problem: Problem, config: ModularConfig) -> bool:
        return (
            True  # every thread checks its bounds, and no member of a class is larger than the representative
        )

    def candidates(self, problem: Problem) -> Iterator[ModularConfig]:
        require(problem.modulus, "it is for products with a modulus")
        require(problem.k < 2**30, "a sum could overflow")
        rows = _even_share(problem.m, _MOST_ROWS)
        items = item_count(problem, rows)
        require(items < 2**31, "the result is too large")
        for lanes in (1 << i for i in range(6) if 1 << i <= problem.k):
            run = _even_share(ceil_div(problem.k, lanes), _LONGEST_RUN)
            wanted = _BUSY_WARPS * self.card.sms // ceil_div(items * lanes, 32)
            spread = max(1, min(wanted, problem.k // (lanes * run * 2)))
            warps = min(_WARPS, 1 << spread.bit_length() - 1)
            yield ModularConfig(rows, run, lanes, warps, spread // warps if warps == _WARPS else 1)

    def recipe(self, problem: Problem, config: ModularConfig) -> str:
        return f"exact sums of {32 * limb_count(problem)}-bit products, reduced once"

    def estimate(self, problem: Problem, config: ModularConfig) -> float:
        return costs.seconds(problem, config, self.card)

    def steps(self, problem: Problem, config: ModularConfig, arena: Arena) -> list[Step]:
        total = item_count(problem, config.rows)
        wide = views.needs_wide_indices(problem) or total >= 2**30
        a, b = (
            views.matrix(x.view, views.pointer_to(x), wide)
            for x in (Operand(problem.a, Slot.A), Operand(problem.b.T, Slot.B))
        )
        is_split, elements = config.splits > 1, problem.count * problem.m * problem.n
        partials = arena.reserve(dtypes.int64, elements * config.splits) if is_split else None
        n, groups, items = views.numbers((problem.n, ceil_div(problem.m, config.rows), total), wide)
        schedule = ModularSchedule(
            n=n,
            groups=groups,
            total=items,
            splits=Number(config.splits) if is_split else 1,
            partials=partials,
            items=32 * _WARPS // (config.lanes * config.warps),
            rows=config.rows,
            run=config.run,
            lanes=config.lanes,
            warps=config.warps,
            block_warps=_WARPS,
            limbs=limb_count(problem),
        )
        arguments = a, b, schedule, _modulus(problem, schedule.limbs), views.result(problem)
        blocks = ceil_div(total, schedule.items) * config.splits
        loop = Step("kernels.modular.device.multiply", arguments, blocks, _WARPS)
        return [loop, split_k.reduce_dense(problem, partials, config.splits)] if partials else [loop]


def _even_share(length: int, most: int) -> int:
    return ceil_div(length, ceil_div(length, most))


def _modulus(problem: Problem, limbs: int) -> ShoupModulus:
    modulus = problem.modulus
    assert modulus
    weights = tuple(pow(2, 32 * limb, modulus) for limb in range(limbs))
    value, start = views.numbers((modulus, -(2**63) * sum(weights) % modulus), wide=True)
    shares = tuple(((weight << 64) // modulus + 2**63) % 2**64 - 2**63 for weight in weights)
    return ShoupModulus(value, start, views.numbers(weights, wide=True), views.numbers(shares, wide=True))
