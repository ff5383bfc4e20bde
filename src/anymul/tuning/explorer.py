"""Decides which configs to try next, since a budget seldom covers them all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from anymul.dispatch.selection import Candidate

_HOPELESS = 8  # times the best estimate: the cost model is not this far out
# The doubt, as a logarithm of time, about a config that differs from every tried one in 0, 1, 2, or more
# fields, or is of an untried kernel.
_DOUBT = (0, 0.04, 0.08, 0.12, 0.7)
_UNRELATED = len(_DOUBT) - 1


@dataclass
class _Prospect:
    offer: Candidate
    fields: tuple[object, ...]
    novelty: int = _UNRELATED  # its distance from everything taken
    nearest: tuple[int, float] = (
        _UNRELATED,
        0,
    )  # the distance to a measured one, and the model's error there

    def distance(self, other: Candidate, fields: tuple[object, ...]) -> int:
        if other.kernel is not self.offer.kernel:
            return _UNRELATED
        return min(sum(x != y for x, y in zip(self.fields, fields, strict=False)), _UNRELATED - 1)

    def hope(self) -> float:
        return math.log(self.offer.estimate) + self.nearest[1] - _DOUBT[self.novelty]


class Explorer:
    """Ranks configs by the cost model, corrected by its error on the most similar one that was measured."""

    def __init__(self, offers: Sequence[Candidate]) -> None:
        limit = _HOPELESS * min(offer.estimate for offer in offers)
        self._prospects = [
            _Prospect(offer, astuple(offer.config)) for offer in offers if offer.estimate <= limit
        ]
        self._first_error: float | None = None

    def __len__(self) -> int:
        return len(self._prospects)

    def take(self, offer: Candidate | None = None) -> Candidate:
        """Strike this offer off the list, or else the most promising one."""
        offer = offer or min(self._prospects, key=_Prospect.hope).offer
        fields = astuple(offer.config)
        self._prospects = [prospect for prospect in self._prospects if prospect.offer != offer]
        for prospect in self._prospects:
            prospect.novelty = min(prospect.novelty, prospect.distance(offer, fields))
        return offer

    def learn(self, offer: Candidate, seconds: float) -> None:
        error, fields = math.log(seconds / offer.estimate), astuple(offer.config)
        if self._first_error is None:
            self._first_error = error
        for prospect in self._prospects:
            if (distance := prospect.distance(offer, fields)) < _UNRELATED:
                prospect.nearest = min(prospect.nearest, (distance, error - self._first_error))
