"""The Hopper kernel's cost model: least-squares fits of `common.costs` to timings of an H100."""

from __future__ import annotations

from anymul.backends.cuda.common.costs import LoopCosts, Usage, estimate
from anymul.backends.cuda.common.product import TiledProduct, Tiling

# fmt: off
LOOPS = {
    "direct": LoopCosts(
        start=1.79, multiply=0.926, fetch=2.88, outside=1.87, straddle=0.561, crowd=2.94, heat=0.097,
        stage=0.08, latency=0.623, serial=0.138, store=24.9, scatter=158, turned=0.62, cluster=0.815,
        n_remainder=0.107, ragged=0.545, alone=1.97, sectors=60.7, seam=0.575,
    ),
    "pairs": LoopCosts(
        start=1.22, multiply=1.12, fetch=2.83, outside=1.21, straddle=0.3, crowd=3.84, heat=0.018,
        latency=1.14, serial=0.398, item=0.305, store=54.3, scatter=284, turned=0.102, partial=0.489,
        ragged=0.27, sectors=91.1, seam=0.429,
    ),
    "inline": LoopCosts(
        start=2.22, multiply=1.03, thin=0.846, fetch=2.12, scalar=8.15, outside=8.13, crowd=1.11, stage=0.241,
        latency=0.142, single=0.003, serial=0.897, store=27.8, scatter=197, partial=36.3, ragged=0.408,
        sectors=46.7,
    ),
    "native": LoopCosts(
        start=1.74, multiply=0.872, thin=0.056, fetch=9.71, scalar=1.16, outside=0.487, straddle=0.319,
        crowd=0.668, stage=0.034, single=0.006, serial=1.25, store=23.5, scatter=481, ragged=0.368, seam=1.07,
    ),
}
# fmt: on


def seconds(product: TiledProduct[Tiling], usage: Usage) -> float:
    """Estimate the whole product. Recipes of one wgmma for each slice share the constants "direct"."""
    return estimate(product, LOOPS.get(product.config.recipe, LOOPS["direct"]), usage)
