"""How well a cost model's estimates agree with timings."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

from tools.costs.timings import Race


class Score(NamedTuple):
    error: float  # the median of the larger of estimate and timing over the smaller, less 1
    share: float  # the speed of the config with the least estimate over the fastest's, as a geometric mean
    worst_share: float

    def __str__(self) -> str:
        return f"{self.error:7.1%} {self.share:7.1%} {self.worst_share:7.1%}"


def score(races: Sequence[Race], estimates: Sequence[Sequence[float]]) -> Score:
    """Return the score of these estimates, which are in the order of the races and their timings."""
    errors, shares = [], []
    for race, own in zip(races, estimates, strict=True):
        seconds = [timing.seconds for timing in race.timings]
        errors += [max(x / y, y / x) - 1 for x, y in zip(own, seconds, strict=True)]
        shares.append(min(seconds) / seconds[own.index(min(own))])
    return Score(median(errors), geometric_mean(shares), min(shares))
