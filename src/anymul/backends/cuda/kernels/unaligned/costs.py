"""The unaligned kernel's cost model: least-squares fits of `common.costs` to timings of an H100."""

from __future__ import annotations

from anymul.backends.cuda.common.costs import LoopCosts, StorePath, Usage, estimate
from anymul.backends.cuda.common.product import TiledProduct, Tiling

# fmt: off
LOOPS = {
    "narrow": LoopCosts(
        start=2.73, multiply=0.85, fetch=9.7, outside=0.778, straddle=0.015, crowd=2.17, heat=0.022,
        stage=0.039, latency=0.162, serial=2.86, scatter=167, turned=0.534, partial=0.374, sectors=62.1,
        seam=1.01,
    ),
    "inline": LoopCosts(
        start=2.32, multiply=1.23, fetch=18.4, outside=0.251, crowd=0.783, stage=0.223, latency=0.03,
        single=0.001, serial=1.02, item=0.056, scatter=167, turned=0.534, partial=33.9, sectors=50.2,
    ),
}
# fmt: on


def seconds(product: TiledProduct[Tiling], stores: StorePath) -> float:
    return estimate(product, LOOPS[product.config.recipe], Usage([], 1, product.config.rows, stores))
