"""The search strategy: decides which candidates to try next, since a budget seldom covers them all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from anymul.dispatch.selection import Candidate

_HOPELESS = 8  # times the best estimate: the cost model is not this far out
# The uncertainty, as a logarithm of time, for a config that differs from every tried one in 0, 1, 2, or more
# fields, or is of an untried kernel.
_UNCERTAINTY = (0, 0.04, 0.08, 0.12, 0.7)
_UNRELATED = len(_UNCERTAINTY) - 1


@dataclass
class _Untried:
    candidate: Candidate
    fields: tuple[object, ...]
    novelty: int = _UNRELATED  # its distance from everything taken
    # The distance to the nearest measured candidate, and the cost model's error there.
    nearest: tuple[int, float] = (_UNRELATED, 0)

    def distance(self, other: Candidate, fields: tuple[object, ...]) -> int:
        if other.kernel is not self.candidate.kernel:
            return _UNRELATED
        return min(sum(x != y for x, y in zip(self.fields, fields, strict=False)), _UNRELATED - 1)

    def lower_bound(self) -> float:
        """Return the logarithm of the least time that it can plausibly take."""
        return math.log(self.candidate.estimate) + self.nearest[1] - _UNCERTAINTY[self.novelty]


class SearchStrategy:
    """Ranks configs by the cost model, corrected by its error on the most similar one that was measured."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        limit = _HOPELESS * min(candidate.estimate for candidate in candidates)
        self._untried = [
            _Untried(candidate, astuple(candidate.config))
            for candidate in candidates
            if candidate.estimate <= limit
        ]
        self._first_error: float | None = None

    def __len__(self) -> int:
        return len(self._untried)

    def take(self, candidate: Candidate | None = None) -> Candidate:
        """Strike this candidate off the list, or else the most promising one."""
        candidate = candidate or min(self._untried, key=_Untried.lower_bound).candidate
        fields = astuple(candidate.config)
        self._untried = [entry for entry in self._untried if entry.candidate != candidate]
        for entry in self._untried:
            entry.novelty = min(entry.novelty, entry.distance(candidate, fields))
        return candidate

    def learn(self, candidate: Candidate, seconds: float) -> None:
        """Take a measured time as evidence about the cost model's error on similar candidates."""
        error, fields = math.log(seconds / candidate.estimate), astuple(candidate.config)
        if self._first_error is None:
            self._first_error = error
        for entry in self._untried:
            if (distance := entry.distance(candidate, fields)) < _UNRELATED:
                entry.nearest = min(entry.nearest, (distance, error - self._first_error))
