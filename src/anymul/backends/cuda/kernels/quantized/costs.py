"""The cost of decoding. The constants are read off timings of two layers on an H100, and are not fitted."""

from __future__ import annotations

from typing import cast

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common.arguments import WARPGROUP_ROWS
from anymul.backends.cuda.common.product import TiledProduct, Tiling
from anymul.backends.cuda.kernels.quantized.arguments import decodes_in_halves
from anymul.backends.cuda.runtime.cards import Card
from anymul.core.encoding import Encoding
from anymul.core.problem import Problem

_LAUNCH_SECONDS, _REDUCTION_SECONDS = 2.5e-6, 2.5e-6
_STAGE_SECONDS = 0.15e-6  # that no other block hides
# One SM's seconds for a weight: on its way through shared memory, and beyond that to decode it.
_STAGED = 55e-12
_DECODED = {"nf4": 135e-12, "e2m1": 20e-12, "e4m3": 15e-12, "int8": 0.0}
_DECODED_INTEGER = 15e-12
_WITHOUT_WGMMA, _CROWDED = 1.25, 1.25  # factors: for mma.sync, and for more than two blocks on an SM
_BANDWIDTH_SHARE = 0.8  # of the card's peak


def _stored_bytes(problem: Problem) -> float:
    return problem.b.nbytes * cast(Encoding, problem.b.dtype).row_bytes(problem.k) / problem.k


def _decoding(problem: Problem) -> float:
    encoding = cast(Encoding, problem.b.dtype)
    return 0 if decodes_in_halves(encoding) else _DECODED.get(encoding.scheme.levels, _DECODED_INTEGER)


def decoding_seconds(problem: Problem, product: TiledProduct[Tiling]) -> float:
    """Estimate the main loop that decodes."""
    card, config, tiles = product.card, product.config, product.scheduler
    is_narrow, blocks = config.recipe == "narrow", ceil_div(tiles.items, card.sms)  # of the busiest SM
    multiplying = config.rows / card.rate(product.recipe.primitive, is_narrow)
    if is_narrow and card.capability == 90 and config.rows >= WARPGROUP_ROWS:
        weight = (_STAGED + multiplying / 2) * (_CROWDED if blocks > 2 else 1)
    else:
        weight = (_STAGED + multiplying) * _WITHOUT_WGMMA
    stage = _STAGE_SECONDS + blocks * config.columns * config.depth * (weight + _decoding(problem))
    moved = _stored_bytes(problem) + problem.a.nbytes + problem.c.nbytes
    looping = max(stage * tiles.k_per_split / config.depth, moved / (_BANDWIDTH_SHARE * card.bandwidth))
    partials = 8 * (tiles.splits > 1) * tiles.splits * problem.count * problem.m * problem.n
    return _LAUNCH_SECONDS + looping + (_REDUCTION_SECONDS + partials / card.bandwidth if partials else 0)


def pass_seconds(problem: Problem, plain: Problem, card: Card) -> float:
    """Estimate the pass that writes the plain product's B."""
    moving = (_stored_bytes(problem) + plain.b.nbytes) / (_BANDWIDTH_SHARE * card.bandwidth)
    return _LAUNCH_SECONDS + max(moving, problem.b.nbytes * _decoding(problem) / card.sms)
