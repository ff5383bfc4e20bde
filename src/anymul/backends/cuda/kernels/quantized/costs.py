"""The cost of decoding, from the instructions that it takes. These constants are counted, and not fitted."""

from __future__ import annotations

from typing import cast

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common.product import TiledProduct, Tiling
from anymul.backends.cuda.kernels.quantized.arguments import decodes_in_halves
from anymul.backends.cuda.runtime.cards import Card
from anymul.core import dtypes
from anymul.core.encoding import Encoding
from anymul.core.problem import Problem

_LAUNCH_SECONDS, _REDUCTION_SECONDS, _STAGE_SECONDS = 2e-6, 2.5e-6, 0.5e-6
_INSTRUCTIONS = {"nf4": 22, "e4m3": 10, "e2m1": 9, "int6": 10}  # for each weight
_INTEGER_INSTRUCTIONS, _HALF_INSTRUCTIONS = 10, 4
_BANDWIDTH_SHARE, _TENSOR_SHARE = 0.8, 0.45  # of the card's peaks that are reached
_RESIDENT_BLOCKS = 4


def _stored_bytes(problem: Problem) -> float:
    return problem.b.nbytes * cast(Encoding, problem.b.dtype).row_bytes(problem.k) / problem.k


def _seconds_per_weight(problem: Problem, card: Card) -> float:
    encoding = cast(Encoding, problem.b.dtype)
    others = _INSTRUCTIONS.get(encoding.scheme.levels, _INTEGER_INSTRUCTIONS)
    instructions = _HALF_INSTRUCTIONS if decodes_in_halves(encoding) else others
    return instructions / (card.sms * card.rate(dtypes.float32, tensor_cores=False))


def decoding_seconds(problem: Problem, product: TiledProduct[Tiling]) -> float:
    """Estimate the main loop that decodes."""
    card, config, tiles = product.card, product.config, product.scheduler
    rate = _TENSOR_SHARE * card.sms * card.rate(product.recipe.primitive, config.recipe == "narrow")
    weight = _seconds_per_weight(problem, card) + config.rows / rate
    blocks = ceil_div(tiles.items, card.sms)  # of the busiest SM
    computing = blocks * card.sms * config.columns * tiles.k_per_split * weight
    waiting = ceil_div(blocks, _RESIDENT_BLOCKS) * tiles.k_per_split / config.depth * _STAGE_SECONDS
    partials = 8 * tiles.split_tiles * tiles.splits * config.rows * config.columns
    moving = (_stored_bytes(problem) + problem.a.nbytes + problem.c.nbytes) / (
        _BANDWIDTH_SHARE * card.bandwidth
    )
    reducing = _REDUCTION_SECONDS + partials / card.bandwidth if partials else 0
    return _LAUNCH_SECONDS + max(computing, moving) + waiting / 2 + reducing


def pass_seconds(problem: Problem, plain: Problem, card: Card) -> float:
    """Estimate the pass that writes the plain product's B."""
    moving = (_stored_bytes(problem) + plain.b.nbytes) / (_BANDWIDTH_SHARE * card.bandwidth)
    return _LAUNCH_SECONDS + max(moving, problem.b.nbytes * _seconds_per_weight(problem, card))
