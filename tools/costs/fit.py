"""Fits a back end's constants to timings, by robust Gauss-Newton steps on the logarithms of both.

The model is whatever `Kernel.estimate` computes, so there is no second copy of it here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tools.costs.constants import Constants, rounded
from tools.costs.timings import Race

_STEP = 1e-6  # of the finite differences
_NOISE = 0.05  # a residual beyond this counts linearly, so that a few odd timings cannot steer the fit
_COMMON_WEIGHT = 0.5  # of the error that a sample's configs share, which changes no choice
_PENALTY = 0.15  # the residual that moving a constant by a factor of e counts as
_DAMPING, _LONGEST_STEP = 0.003, 0.7  # of a Gauss-Newton step, in the constants' logarithms
_ROUNDS, _STEPS = 4, 2  # a round takes one Jacobian, which costs as much as six evaluations
_LEAST_SAMPLES = 20  # a constant that enters fewer samples' estimates stays as it is
# A term is dropped if it lowers the squared error by less than one share, and is under another share of
# every estimate. Others may stand in for a larger one on the timed configs, but not on the rest.
_LEAST_GAIN, _SMALL_TERM = 0.002, 0.08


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

    def jacobian(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives, and each constant's largest share of an estimate. 0 means it stays."""
        lanes = (values[:, None] * (1 + _STEP * np.eye(len(values), len(values) + 1, 1))).view(_Lanes)
        table = self._log_estimates([x if x else 0 for x in lanes], len(values) + 1)
        slopes = (table[:, 1:] - table[:, :1]) / _STEP
        reach = (np.add.reduceat(abs(slopes), self.starts) > _STEP).sum(axis=0)
        slopes[:, reach < _LEAST_SAMPLES] = 0
        return self._weighted(slopes), abs(slopes).max(axis=0)

    def moves(self, values: np.ndarray) -> np.ndarray:
        """Return the logarithm of each value over today's, and 0 for one that is dropped."""
        return np.log([x / constant.value or 1 for x, constant in zip(values, self.constants, strict=True)])


def fit(races: Sequence[Race], constants: Constants) -> list[float]:
    """Return the constants' new values: 0 for a dropped term, and today's where the races say nothing."""
    objective, today = _Objective(races, constants), np.array([x.value for x in constants], float)
    ceilings = np.where([x.name.lower().endswith("_share") for x in constants], 1, np.inf)
    values = today.copy()
    for rounds_left in reversed(range(_ROUNDS)):
        jacobian, shares = objective.jacobian(values)
        for _ in range(_STEPS):
            residuals = objective.residuals(values)
            gradient = jacobian.T @ (_weights(residuals) * residuals) + _PENALTY**2 * objective.moves(values)
            step = np.linalg.solve(_hessian(jacobian, residuals) + _DAMPING * np.eye(len(values)), -gradient)
            values = np.minimum(values * np.exp(np.clip(step, -_LONGEST_STEP, _LONGEST_STEP)), ceilings)
        if rounds_left == 1:  # the last lets the other terms make up for those that go
            values[_needless(objective, values, jacobian, shares)] = 0
    return list(map(rounded, values))


def _weights(residuals: np.ndarray) -> np.ndarray:
    """Return the weights under which least squares minimises the pseudo-Huber loss."""
    return 1 / np.sqrt(1 + (residuals / _NOISE) ** 2)


def _hessian(jacobian: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    scaled = jacobian * np.sqrt(_weights(residuals))[:, None]
    return scaled.T @ scaled + _PENALTY**2 * np.eye(jacobian.shape[1])


def _needless(
    objective: _Objective, values: np.ndarray, jacobian: np.ndarray, shares: np.ndarray
) -> list[int]:
    """Return the optional terms that the others can stand in for, by backward elimination.

    To first order, dropping a term is a step of -1 in its logarithm. After the others have made up for it,
    that raises the squared error by the reciprocal of its entry on the diagonal of the inverse Hessian.
    """
    residuals = objective.residuals(values)
    inverse = np.linalg.inv(_hessian(jacobian, residuals))
    is_optional = np.array([x.is_optional for x in objective.constants])
    left = list(np.flatnonzero(is_optional & (shares > 0) & (shares < _SMALL_TERM)))
    steps, dropped, allowed = np.zeros_like(values), [], _LEAST_GAIN * _weights(residuals) @ residuals**2
    # What the step adds to the constant's own penalty does not count, since the constant goes.
    own_penalty = _PENALTY**2 * (1 - 2 * objective.moves(values))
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
