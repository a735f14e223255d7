"""Adjusts for a row's *circumstances*: its period, and the actions that were open to it.

A policy's context holds neither. They enter the outcome as an offset,

    y = m(x, a) + α(period) + γᵀz,

where z marks the open actions, and holds any of the calendar's waves. They enter the propensities
as a factor for each period and action: see `raking`. Either one is enough if it is right.
"""

from __future__ import annotations

import numpy as np

from cme.compute.ridge import Ridge
from cme.data.log import Log
from cme.data.units import means_within

PENALTY = 1e-3  # in rows: it only parts an action from the periods that hold it alone
VARIANCE_POWER = 0.75
"""At ½ an adaptive log's estimate is normal (Hadad and others, 2021), at 1 most precise."""
TINY = 1e-9  # in rows: it stands for the count of an action that a period lacks


def has_circumstances(log: Log) -> bool:
    """Whether the user gave each row's time, or its open actions."""
    return log.periods is not None or log.allowed is not None


def period_codes(log: Log) -> np.ndarray:
    """(n,): the number of each row's period. A log with no time has one period."""
    return np.zeros(log.n_rows, int) if log.periods is None else log.periods.codes


def action_counts(log: Log) -> np.ndarray:
    """(periods, K): each period's rows of each action, counted by their sample weights."""
    return _by_period_and_action(log, log.weights)


def offsets(log: Log, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """α(period) + γᵀz for each row, (n,) and of mean 0.

    They come from the weighted least-squares fit of the (n,) `values` on the period, z and the
    action. The action is among the regressors so that its effect stays out.
    """
    periods = period_codes(log)
    actions, z = _regressors(log)
    n_actions = len(actions)

    # The slopes, from the differences within periods.
    within = np.column_stack(actions + z).astype(float)
    within -= means_within(periods, within, weights)
    weighted = within.T * weights
    slopes = Ridge.factor(weighted @ within, PENALTY).solve(weighted @ values)
    gamma = slopes[n_actions:]
    by_z = sum(slope * column for slope, column in zip(gamma, z, strict=True))

    # α is each period's mean of what the slopes leave.
    remaining = values - slopes[log.action] - by_z
    offset = means_within(periods, remaining, weights) + by_z
    return offset - np.average(offset, weights=log.weights)


def offset_weights(log: Log, gap: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The transpose of `offsets`: for an (n,) `gap` of sum 0, the (n,) u for which

        Σ uᵢ vᵢ = Σ gapᵢ · offsets(v)ᵢ,    whatever the values v.

    u has the gap's total in each period and along each column of z, and none in any action.
    """
    periods = period_codes(log)
    actions, z = _regressors(log)
    totals = np.maximum(np.bincount(periods, weights), TINY)
    by_period = weights * (np.bincount(periods, gap) / totals)[periods]

    within = np.column_stack(actions + z).astype(float)
    within -= means_within(periods, within, weights)
    lacking = [-by_period @ each for each in actions]
    lacking += [(gap - by_period) @ each for each in z]
    slopes = Ridge.factor((within.T * weights) @ within, PENALTY).solve(np.array(lacking))
    return by_period + weights * (within @ slopes)


def _regressors(log: Log) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Two lists of (n,) columns: the indicators of the actions, and z."""
    actions = [log.action == action for action in range(int(log.action.max()) + 1)]
    open_actions = [] if log.allowed is None else list(log.allowed.T)
    return actions, open_actions + ([] if log.periods is None else list(log.periods.waves.T))


def normalised(log: Log, inverse: np.ndarray) -> np.ndarray:
    """The (n,) `inverse` propensities, scaled so that in each period, each action's rows stand for
    exactly those to which it was open."""
    periods = period_codes(log)
    open_actions = np.ones((1, log.n_rows)) if log.allowed is None else log.allowed.T
    open_rows = np.column_stack([np.bincount(periods, log.weights * each) for each in open_actions])
    totals = _by_period_and_action(log, log.weights * inverse)
    return inverse * (open_rows / np.maximum(totals, TINY))[periods, log.action]


def period_weights(log: Log, squares: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """(n,), of mean 1: the weight of each row's period, which is v to the power −¾ for

        v = Σₐ π(a)² · E[1 / p(a)]

    That is the period's variance, as known before its outcomes. So an adaptive logger's late
    periods, in which one action is rare, count for less. `squares` (K,) holds the mean of π(a)² for
    each action, and `inverse` (n,) each row's 1 / p.
    """
    periods = period_codes(log)
    # Weighted by 1 / p, an action's rows stand for the whole period, so this is E[1 / p(a)].
    totals = _by_period_and_action(log, log.weights * inverse)
    sums = _by_period_and_action(log, log.weights * inverse**2)
    mean_inverse = np.divide(sums, totals, out=np.full(totals.shape, np.inf), where=totals > 0)
    is_asked = squares > 0
    if log.allowed is not None:  # a period need not show an action that was never open in it
        open_rows = np.column_stack([np.bincount(periods, each) for each in log.allowed.T])
        is_asked = is_asked & (open_rows > 0)
    variances = np.sum(squares * np.where(is_asked, mean_inverse, 0), axis=1)
    weights = np.maximum(variances, TINY)[periods] ** -VARIANCE_POWER
    return weights / (np.average(weights, weights=log.weights) or 1.0)


def with_even_periods(weights: np.ndarray, by_period: np.ndarray | None) -> np.ndarray:
    """The (n,) `weights` without their factor `by_period`, scaled to the same Σ |w| as before."""
    evened = weights if by_period is None else weights / np.where(by_period > 0, by_period, 1.0)
    return evened * (np.abs(weights).sum() / (np.abs(evened).sum() or 1.0))


def _by_period_and_action(log: Log, values: np.ndarray) -> np.ndarray:
    """(periods, K): the sums of (n,) values."""
    periods = period_codes(log)
    n_actions = int(log.action.max()) + 1
    sums = np.bincount(periods * n_actions + log.action, values, (periods.max() + 1) * n_actions)
    return sums.reshape(-1, n_actions)
