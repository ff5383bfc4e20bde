"""Fits a back end's constants to timings, by robust least squares on the logarithms of both.

The model is whatever `Kernel.estimate` computes, so there is no second copy of it here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from tools.costs.constants import Constants, rounded
from tools.costs.timings import Race

_STEP = 1e-6  # of the finite differences
_NOISE = 0.05  # a residual beyond this counts linearly, so that a few odd timings cannot steer the fit
_COMMON_WEIGHT = 0.5  # of the error that a sample's configs share, which changes no choice
_PENALTY = 0.15  # the residual that moving a constant by a factor of e counts as
_TOLERANCE = 2e-3
# A term is dropped if it enters this many samples' estimates, and yet the squared error hardly needs it.
_LEAST_SAMPLES, _LEAST_GAIN = 20, 0.002
_DROPPING_ROUNDS = 2


class _Lanes(np.ndarray):
    """A number in lane 0, and in lane i what it would be if constant i were a step larger.

    One estimate thus gives all of its derivatives. Comparisons follow lane 0, so `min` and `if` work.
    """

    def __bool__(self) -> bool:
        return bool(self.item(0))

    # `x += y` must make a new number, as it does for a float, since `x` may be a constant itself.
    __iadd__: Any = np.ndarray.__add__
    __isub__: Any = np.ndarray.__sub__
    __imul__: Any = np.ndarray.__mul__
    __itruediv__: Any = np.ndarray.__truediv__


class _Objective:
    """The residuals of some races, and their derivatives by the logarithms of the constants."""

    def __init__(self, races: Sequence[Race], constants: Constants) -> None:
        self.races, self.constants = races, constants
        self.measured = np.log([timing.seconds for race in races for timing in race.timings])
        self.lengths = np.array([len(race.timings) for race in races])
        self.starts = np.cumsum(self.lengths) - self.lengths

    def _log_estimates(self, values: Sequence[Any], lanes: int) -> np.ndarray:
        table = np.empty((len(self.measured), lanes))
        with self.constants.set_to(values):
            for i, estimate in enumerate(x for race in self.races for x in race.estimates()):
                table[i] = estimate
        return np.log(table)

    def _weighted(self, table: np.ndarray) -> np.ndarray:
        means = np.add.reduceat(table, self.starts) / self.lengths[:, None]
        return table - (1 - _COMMON_WEIGHT) * np.repeat(means, self.lengths, axis=0)

    def residuals(self, values: np.ndarray) -> np.ndarray:
        return self._weighted(self._log_estimates(values.tolist(), 1) - self.measured[:, None])[:, 0]

    def jacobian(self, values: np.ndarray) -> np.ndarray:
        lanes = (values[:, None] * (1 + _STEP * np.eye(len(values), len(values) + 1, 1))).view(_Lanes)
        table = self._log_estimates([x if x else 0 for x in lanes], len(values) + 1)
        return self._weighted((table[:, 1:] - table[:, :1]) / _STEP)

    def reach(self, jacobian: np.ndarray) -> np.ndarray:
        """Return for each constant the number of samples whose estimates it enters."""
        return (np.add.reduceat(abs(jacobian), self.starts) > _STEP).sum(axis=0)


def fit(races: Sequence[Race], constants: Constants) -> list[float]:
    """Return the constants' new values: 0 for a dropped term, and today's where the races say nothing."""
    objective, today = _Objective(races, constants), np.array([x.value for x in constants], float)
    values, jacobian = _solved(objective, today, today)
    for _ in range(_DROPPING_ROUNDS):
        if dropped := _needless(objective, values, jacobian):
            values[dropped] = 0
            values, jacobian = _solved(objective, today, values)
    return list(map(rounded, values))


def _solved(objective: _Objective, today: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the best values of the constants that are not 0 at the start, and the Jacobian there."""
    kept, penalty = start > 0, _PENALTY * np.eye(len(today))

    def values(logs: np.ndarray) -> np.ndarray:
        return kept * today * np.exp(logs)

    def loss(squares: np.ndarray) -> np.ndarray:
        """Return SciPy's `soft_l1` and its derivatives for the timings, and plain squares for the penalty."""
        root = np.sqrt(1 + squares)
        root[-len(today) :] = 1
        return np.array([2 * squares / (root + 1), 1 / root, np.zeros_like(root)])

    first = np.log(np.where(kept, start / today, 1))
    jacobians: list[np.ndarray] = []

    def jacobian(steps: np.ndarray) -> np.ndarray:
        jacobians[:] = [objective.jacobian(values(first + steps))]
        return np.vstack([*jacobians, penalty])

    def residuals(steps: np.ndarray) -> np.ndarray:
        return np.concatenate([objective.residuals(values(first + steps)), _PENALTY * (first + steps)])

    is_share = [x.name.lower().endswith("_share") for x in objective.constants]
    bounds = -np.inf, np.where(is_share & kept, np.maximum(-np.log(today) - first, 0), np.inf)
    found = least_squares(
        residuals, np.zeros_like(first), jacobian, bounds, loss=loss, f_scale=_NOISE, ftol=_TOLERANCE
    )
    return values(first + found.x), jacobians[0]


def _needless(objective: _Objective, values: np.ndarray, jacobian: np.ndarray) -> list[int]:
    """Return the optional terms that the others can stand in for, by backward elimination.

    To first order, dropping a term is a step of -1 in its logarithm. After the others have made up for it,
    that raises the squared error by the reciprocal of its entry on the diagonal of the inverse Hessian.
    """
    residuals = objective.residuals(values)
    weights = 1 / np.sqrt(1 + (residuals / _NOISE) ** 2)
    inverse = np.linalg.inv(jacobian.T @ (weights[:, None] * jacobian) + _PENALTY**2 * np.eye(len(values)))
    is_optional = np.array([x.is_optional for x in objective.constants])
    left = list(np.flatnonzero(is_optional & (objective.reach(jacobian) >= _LEAST_SAMPLES)))
    steps, dropped, allowed = np.zeros_like(values), [], _LEAST_GAIN * weights @ residuals**2
    # What the step adds to the constant's own penalty does not count, since the constant goes.
    logs = np.log([x / constant.value or 1 for x, constant in zip(values, objective.constants, strict=True)])
    own_penalty = _PENALTY**2 * ((logs - 1) ** 2 - logs**2)
    while left:
        rise, i = min(((1 + steps[i]) ** 2 / inverse[i, i] - own_penalty[i], i) for i in left)
        if rise > allowed:
            break
        steps -= (1 + steps[i]) * inverse[i] / inverse[i, i]
        inverse -= np.outer(inverse[i], inverse[i]) / inverse[i, i]
        left.remove(i)
        dropped.append(int(i))
    return dropped


def held_out(races: Sequence[Race], constants: Constants, folds: int) -> list[list[float]]:
    """Return each race's estimates by a fit that never saw it (cross-validation)."""
    estimates: list[list[float]] = [[] for _ in races]
    for fold in range(folds):
        with_others = fit([race for i, race in enumerate(races) if i % folds != fold], constants)
        with constants.set_to(with_others):
            estimates[fold::folds] = [race.estimates() for race in races[fold::folds]]
    return estimates
