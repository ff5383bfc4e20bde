"""The default tiles: the few that the cost model chooses from, so that there are few binaries.

Each kernel lists its tiles. They were picked greedily, each time the one that most lowered the model's
estimates over thousands of shapes, or for 16-bit floats their timings, until all the others gained about 2%.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from enum import Flag, auto
from typing import NamedTuple

from anymul.backends.base import ceil_div
from anymul.backends.cuda.common.operands import GemmOperand
from anymul.backends.cuda.runtime.cards import Card

_PROBES = (
    (4352, 4352, 1024),  # several waves, and a last one to split
    (768, 768, 8192),  # a few splits of K
    (512, 512, 512),
    (128, 128, 1 << 18),  # many
    (128, 128, 1 << 16),
    (32, 32, 1 << 16),
    (64, 64, 1024),
    (16, 4096, 4096),  # TMA copies fewer rows of a short A
    (32, 4096, 4096),
    (1024, 1024, 64),  # one stage
)
_MULTICAST_PROBES = ((4344, 4344, 1016), (1016, 1016, 1016))  # whose rows straddle cache lines
_PAIRED_PROBES = ((512, 512, 512), (64, 64, 1024), (32, 32, 1 << 16))  # for loads of two 16-bit floats


class Use(Flag):
    """The variants of a tile that are in a set."""

    WHOLE = auto()  # each block sums all of K
    SPLIT_K = auto()
    LAST_WAVE = auto()  # split-K for the last wave only
    SWAPPED = auto()  # the tile is one of the transposed product
    PING_PONG = auto()
    OVERLAP = auto()  # neighbouring tiles share no sector of C
    MULTICAST_A = auto()  # clusters of two tiles side by side
    MULTICAST_B = auto()  # of two above each other, or with both flags of four


class Tile(NamedTuple):
    rows: int
    columns: int
    default: Use = Use.WHOLE
    essential: Use = Use(0)  # those of them that whole programs get


Tiles = Mapping[str, Sequence[Tile]]  # by the key of a recipe
Shortlist = Mapping[tuple[str, int, int, bool, bool], Use]  # by recipe, rows, columns, swap and ping-pong


def shortlist(tiles: Tiles, essential: bool) -> Shortlist:
    """Return the default or the essential variants of each tile, in the form that kernels look them up."""
    return {
        (recipe, tile.rows, tile.columns, Use.SWAPPED in tile.default, Use.PING_PONG in tile.default): uses
        for recipe, members in tiles.items()
        for tile in members
        if (uses := tile.essential if essential else tile.default)
    }


def may_win(a: GemmOperand, b: GemmOperand, rows: int, columns: int, card: Card) -> bool:
    """Whether a tile is worth an estimate. A small one loses where a larger one fills the card."""
    if a.problem.ragged == "n":  # its groups are far shorter than `b.rows`
        return True
    larger = ceil_div(a.rows, min(2 * rows, 128)) * ceil_div(b.rows, min(2 * columns, 128))
    is_small = rows * columns <= 64 * 64 and a.rows >= 4 * rows and b.rows >= 4 * columns
    return not (is_small and a.depth > 256 and a.problem.count * larger > 2 * card.sms)


def probed_sizes() -> Iterator[tuple[int, int, int]]:
    """Yield values of M, N and K that together reach every binary of the default tiles, the usual first."""
    for odd in sorted(itertools.product((0, 1), repeat=3), key=sum):
        for m, n, k in _PROBES:
            yield m - odd[0], n - odd[1], k - odd[2]
    yield from _MULTICAST_PROBES
    for m, n, k in _PAIRED_PROBES:
        for short in ((2, 2, 2), (2, 0, 2)):
            yield m - short[0], n - short[1], k - short[2]
