"""How a GPU's sizes are rounded up to their classes. Ranking a class takes milliseconds, so they are few."""

from __future__ import annotations

from functools import cache

from anymul.backends.base import Roundings, Scope, power_of_two, round_bits, round_up
from anymul.backends.cuda.kernels.streaming.host import Streaming, may_grow, repays_compile
from anymul.backends.cuda.kernels.streaming.tiles import SHORT
from anymul.core.problem import Problem
from anymul.core.symbolic import maximum, minimum

_HOST_BOUND = 2**28  # operations. Outside a graph, the choice for a smaller product hardly matters
_MANY_WAVES = 2**15  # along a longer side, a wave more or less matters little
_LONG_SIDES = 2**17, 2**22  # the first coarse classes of such sides
_MANY_MATRICES = 2**13  # a tile for each takes so long that even tiny ones repay a compile
_NARROWEST_TILE = 16  # that a product which is all latency gains from


def roundings(problem: Problem, scope: Scope) -> Roundings:
    """Return the roundings. They keep short sides exact where the streaming kernel compiles them in."""
    longer, is_coarse = maximum(problem.m, problem.n), scope is not Scope.KERNEL
    is_short = minimum(minimum(problem.m, problem.n), problem.k) <= SHORT
    if is_short and repays_compile(
        problem, 64 if scope is Scope.PROGRAM and problem.count < _MANY_MATRICES else 1
    ):
        if problem.features & ~Streaming.features or minimum(longer, problem.k) > SHORT:
            return _roundings(is_coarse, exact=2, is_thin=True)
        holds_long_k = longer <= SHORT and not may_grow(problem)
        return _roundings(is_coarse, 4 * SHORT if holds_long_k else SHORT, is_thin=True)
    if is_coarse and problem.operations < _HOST_BOUND:
        return Roundings(power_of_two, power_of_two, power_of_two)
    return _roundings(is_coarse, exact=2, is_thin=False)


@cache
def _roundings(is_coarse: bool, exact: int, is_thin: bool) -> Roundings:
    """Return the roundings that keep M, N and K up to `exact`.

    Waves decide a choice, so a side's seldom adds a tile. A choice changes only slowly with K, and with the
    long side of a thin product, which memory bounds.
    """

    def batch(size: int) -> int:
        if size > _MANY_WAVES:
            return side(size)
        return round_bits(size, 2 if is_coarse or not 4 < size <= 1024 else 3)

    def side(size: int) -> int:
        if size <= exact:
            return size
        if size <= _NARROWEST_TILE:
            return power_of_two(size) if is_thin else _NARROWEST_TILE
        if size <= SHORT:
            return round_bits(size, 2 if is_thin else 1)
        if size > _MANY_WAVES and is_coarse:
            return next((x for x in _LONG_SIDES if size <= x), power_of_two(size))
        if size > _MANY_WAVES and is_thin:
            return power_of_two(size)
        if is_coarse or size <= 256:
            return round_bits(size, 2 if is_coarse else 3)
        return max(round_up(size, 64 if size <= 1024 else 128), round_bits(size, 4))

    def depth(size: int) -> int:
        if is_coarse and size > _MANY_WAVES:  # up to a power of four, times two
            return 1 << ((size - 1).bit_length() | 1)
        return side(size) if size <= 256 else round_bits(size, 1 if is_coarse else 2)

    return Roundings(batch, side, depth)
