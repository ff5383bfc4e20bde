"""The residue kernel's cost model, from the rates of the int8 tensor cores and of memory."""

from __future__ import annotations

import math

from anymul import settings
from anymul.backends.base import ceil_div
from anymul.backends.cuda.common.costs import MEMORY_SHARE
from anymul.backends.cuda.kernels.residues import guard
from anymul.backends.cuda.kernels.residues.arguments import ResidueConfig
from anymul.backends.cuda.kernels.residues.schemes import Scheme
from anymul.backends.cuda.runtime.cards import Card
from anymul.core import dtypes

_PORTION_SECONDS = 12e-6
_FLOAT_GUARD_SECONDS = 18e-6
# It takes 12 us, which small values pay for nothing. The rest keeps residues from products where that shows.
_INTEGER_GUARD_SECONDS = 100e-6


def seconds(scheme: Scheme, config: ResidueConfig, card: Card) -> float:
    """Estimate the whole product, with its guard."""
    problem, unguarded = scheme.problem, unguarded_seconds(scheme, config, card)
    if problem.modulus:
        return unguarded
    return unguarded + (_INTEGER_GUARD_SECONDS if problem.dtype.is_exact else _FLOAT_GUARD_SECONDS)


def unguarded_seconds(scheme: Scheme, config: ResidueConfig, card: Card) -> float:
    """Estimate splitting, multiplying and reconstructing, for normal floats or full-range integers."""
    problem, k_slices = scheme.problem, ceil_div(scheme.problem.k, config.stretch)
    down, across = ceil_div(problem.m, 128), ceil_div(problem.n, 256)
    tiles = down * (0.6 * across + 0.5) if guard.mirrors(problem) else down * across
    waves = math.ceil(problem.count * scheme.usual_planes * tiles / card.sms)
    rate = card.rate(dtypes.int8) * (0.78 if card.capability == 90 else 0.55)
    filled = max(min(problem.m, 128) * min(problem.n, 256) / (128 * 256), 0.3)  # or smaller tiles serve
    products = waves * filled * (128 * 256 * problem.k / rate + k_slices * 1.5e-6)
    planes = scheme.usual_planes * sum(x.matrices * x.rows for x in scheme.operands) * problem.k
    products = max(products, planes / (card.bandwidth * MEMORY_SHARE))
    # The passes over complex numbers are held up by their arithmetic.
    bandwidth = card.bandwidth * (0.68 if scheme.is_complex else 0.85)
    portions = k_slices * ceil_div(problem.n, config.strip or problem.n)
    return products + _traffic(scheme, config) / bandwidth + portions * _PORTION_SECONDS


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
        1.3 if problem.dtype.is_exact else 1
    )  # slowed by its sums
    moved = rebuilt + 3 * blocks * len(scheme.planes) * (k_slices - 1)
    for x, panels in zip(scheme.operands, (problem.n // n, problem.m // m), strict=False):
        source = x.view.nbytes * (1 if problem.dtype.is_exact else 2)
        moved += (source + x.matrices * x.rows * problem.k * planes) * panels
    return moved
