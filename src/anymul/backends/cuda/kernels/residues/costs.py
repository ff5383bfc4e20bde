"""The residue kernel's cost model, from the rates of the int8 tensor cores and of memory."""

from __future__ import annotations

import math
from typing import NamedTuple

from anymul import settings
from anymul.backends.base import ceil_div
from anymul.backends.cuda.common.costs import MEMORY_SHARE
from anymul.backends.cuda.kernels.residues import guard
from anymul.backends.cuda.kernels.residues.arguments import ResidueConfig
from anymul.backends.cuda.kernels.residues.schemes import Scheme
from anymul.backends.cuda.runtime.cards import Card
from anymul.core import dtypes

_ROWS, _COLUMNS = 128, 256  # of the int8 products' usual tile
_LEAST_TILE_SHARE = 0.3  # of that tile's time, which the smaller tiles of a small product take
_SYRK_SHARE = 0.6  # of the tiles
_MMA_SYNC_SHARE = 0.55  # of the int8 peak, on cards without wgmma
# It takes 12 us, which small values pay for nothing. The rest keeps residues from products where that shows.
_INTEGER_GUARD_US = 100


class ResidueCosts(NamedTuple):
    """The fitted constants. Their names end in their units, as in `common.costs`."""

    wgmma_share: float  # of the int8 peak
    tile_us: float  # for each slice of K
    bandwidth_share: float  # that the passes reach
    complex_bandwidth_share: float  # lower, since their arithmetic holds them up
    integer_sums_factor: float  # on the time to reconstruct
    portion_us: float  # for the launches of each strip of N and slice of K
    float_guard_us: float


COSTS = ResidueCosts(
    wgmma_share=0.78,
    tile_us=1.5,
    bandwidth_share=0.85,
    complex_bandwidth_share=0.68,
    integer_sums_factor=1.3,
    portion_us=12,
    float_guard_us=18,
)


def seconds(scheme: Scheme, config: ResidueConfig, card: Card) -> float:
    """Estimate the whole product, with its guard."""
    problem, unguarded = scheme.problem, unguarded_seconds(scheme, config, card)
    if problem.modulus:
        return unguarded
    return unguarded + (_INTEGER_GUARD_US if problem.dtype.is_exact else COSTS.float_guard_us) / 1e6


def unguarded_seconds(scheme: Scheme, config: ResidueConfig, card: Card) -> float:
    """Estimate splitting, multiplying and reconstructing, for normal floats or full-range integers."""
    problem, k_slices = scheme.problem, ceil_div(scheme.problem.k, config.stretch)
    down, across = ceil_div(problem.m, _ROWS), ceil_div(problem.n, _COLUMNS)
    tiles = down * (_SYRK_SHARE * across + 0.5) if guard.mirrors(problem) else down * across
    waves = math.ceil(problem.count * scheme.usual_planes * tiles / card.sms)
    rate = card.rate(dtypes.int8) * (COSTS.wgmma_share if card.capability == 90 else _MMA_SYNC_SHARE)
    filled = max(min(problem.m / _ROWS, 1) * min(problem.n / _COLUMNS, 1), _LEAST_TILE_SHARE)
    products = waves * filled * (_ROWS * _COLUMNS * problem.k / rate + k_slices * COSTS.tile_us / 1e6)
    planes = scheme.usual_planes * sum(x.matrices * x.rows for x in scheme.operands) * problem.k
    products = max(products, planes / (card.bandwidth * MEMORY_SHARE))
    bandwidth = card.bandwidth * (
        COSTS.complex_bandwidth_share if scheme.is_complex else COSTS.bandwidth_share
    )
    portions = k_slices * ceil_div(problem.n, config.strip or problem.n)
    return products + _traffic(scheme, config) / bandwidth + portions * COSTS.portion_us / 1e6


def _traffic(scheme: Scheme, config: ResidueConfig) -> float:
    """Return the bytes that the passes move. Each panel splits its own rows."""
    problem, planes, k_slices = (
        scheme.problem,
        scheme.usual_planes,
        ceil_div(scheme.problem.k, config.stretch),
    )
    room = settings.parse_size(settings.DEFAULT_SCRATCH_LIMIT) / len(scheme.planes)
    m, n = problem.m, problem.n
    while (m + (held := min(n, config.strip or n))) * config.stretch + min(k_slices, 2) * m * held >= room:
        m, n = (m // 2, n) if m >= n else (m, n // 2)
    blocks = problem.count * problem.m * problem.n
    rebuilt = (problem.c.nbytes + blocks * planes) * (
        COSTS.integer_sums_factor if problem.dtype.is_exact else 1
    )
    moved = rebuilt + 3 * blocks * len(scheme.planes) * (k_slices - 1)
    for x, panels in zip(scheme.operands, (problem.n // n, problem.m // m), strict=False):
        source = x.view.nbytes * (1 if problem.dtype.is_exact else 2)
        moved += (source + x.matrices * x.rows * problem.k * planes) * panels
    return moved
