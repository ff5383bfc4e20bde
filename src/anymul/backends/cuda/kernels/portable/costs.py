"""The portable kernel's cost model: least-squares fits of `common.costs` to timings of an H100."""

from __future__ import annotations

from anymul.backends.cuda.common.costs import LoopCosts, Usage, estimate
from anymul.backends.cuda.common.product import TiledProduct, Tiling
from anymul.backends.cuda.toolchain.installation import triton_version
from anymul.core import dtypes

# fmt: off
LOOPS = {
    "direct": LoopCosts(
        start=1.44, multiply=0.85, fetch=8.9, scalar=1.83, outside=0.723, straddle=0.245, crowd=0.426,
        stage=0.213, single=0.003, serial=0.864, store=55.1, scatter=186, turned=0.3, partial=19.4,
        ragged=0.055, seam=0.4, halves=0.005,
    ),
    "float32": LoopCosts(
        start=1.19, multiply=0.85, fetch=30.6, scalar=3.22, outside=0.079, straddle=1.09, stage=0.032,
        latency=0.122, single=0.021, serial=3.9, item=0.135, store=104, scatter=1090, turned=0.3, partial=212,
        woven=0.03,
    ),
    "float64": LoopCosts(
        start=1.88, multiply=1.01, fetch=11.2, scalar=1.77, straddle=0.419, crowd=0.185, latency=0.285,
        single=0.006, serial=1.51, store=33.1, scatter=276, turned=0.3, partial=2.38, seam=0.277, woven=0.057,
    ),
    "widened": LoopCosts(
        start=1.33, multiply=1.06, fetch=9.14, scalar=0.927, outside=0.054, crowd=0.154, latency=0.663,
        single=0.008, serial=1.21, store=36.4, scatter=232, turned=0.3, partial=6.94, ragged=1.37, seam=0.014,
    ),
    "pairs": LoopCosts(
        start=1.62, multiply=0.85, fetch=3.48, scalar=3.82, outside=1.26, straddle=0.179, crowd=3.94,
        stage=0.354, latency=0.001, single=0.01, serial=0.681, item=0.057, store=84.1, scatter=419,
        turned=0.3, partial=20.9, ragged=0.032, seam=0.402,
    ),
}
# fmt: on


def seconds(product: TiledProduct[Tiling], usage: Usage) -> float:
    key, is_double = product.config.recipe, product.recipe.primitive is dtypes.float64
    if key == "native":
        key = "float64" if is_double else "float32"
    loop = LOOPS.get(key, LOOPS["direct"])
    if is_double and product.card.capability == 90 and not triton_version().startswith("3.6."):
        loop = loop._replace(multiply=2 * loop.multiply)  # later releases use Ampere's instruction
    return estimate(product, loop, usage)
