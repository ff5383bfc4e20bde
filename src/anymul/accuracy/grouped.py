"""The contract on grouped products: each group is a product of its own, and the other rows are zero."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from anymul.accuracy.scoring import Reference, Verdict
from anymul.core.dtypes import DType

_SAMPLED_GROUPS = 16


def uneven_offsets(groups: int, rows: int) -> np.ndarray:
    """Return offsets that share the rows out as unevenly as a trained router does."""
    rng = np.random.default_rng(0)
    return rng.multinomial(rows, rng.dirichlet(np.full(groups, 4))).cumsum()


class GroupedReference:
    """A `Reference` for each group, or unless `lines` is None for a sample of the groups.

    `ragged` is the axis that the offsets cut, and the operands are as `dispatch.grouped` takes them.
    """

    def __init__(
        self, ragged: str, a: np.ndarray, b: np.ndarray, offsets: np.ndarray, dtype: DType, lines: int | None
    ) -> None:
        runs = [slice(*run) for run in itertools.pairwise([0, *offsets.tolist()])]
        filled = [group for group, run in enumerate(runs) if run.stop > run.start]
        if lines is not None and len(filled) > _SAMPLED_GROUPS:
            filled = [filled[i] for i in np.linspace(0, len(filled) - 1, _SAMPLED_GROUPS, dtype=int)]
        self._zeros: slice | list[int]
        self._parts: list[tuple[slice | int, np.ndarray, np.ndarray]]
        if ragged == "m":
            self._zeros = slice(runs[-1].stop, None)
            self._parts = [(runs[group], a[runs[group]], b[group]) for group in filled]
        else:
            self._zeros = [group for group, run in enumerate(runs) if run.stop == run.start]
            self._parts = [(group, a[:, runs[group]], b[runs[group]]) for group in filled]
        self._references = [Reference(left, right, dtype, lines=lines) for _, left, right in self._parts]

    def judge(
        self,
        result: np.ndarray,
        native: Callable[[np.ndarray, np.ndarray], Callable[[], np.ndarray] | None] = lambda a, b: None,
        exactly: bool = False,
    ) -> Verdict:
        """Return the worst group's verdict. `native` makes `Reference.judge`'s from a group's operands."""
        if (result[self._zeros] != 0).any():
            return Verdict(math.inf, 0, "an element that no group reaches is not zero")
        verdicts = (
            reference.judge(result[where], native(a, b), exactly)
            for (where, a, b), reference in zip(self._parts, self._references, strict=True)
        )
        return max(
            verdicts, key=lambda x: (not x.passed, x.score), default=Verdict(0, 0, "every group is empty")
        )
