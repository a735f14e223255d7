"""Adjusts for the period and for the open actions, which a policy's context does not hold.

They enter the outcome as an offset, y = m(x, a) + α(period) + γᵀ(open actions), and the
propensities as a factor for each period and action. Either one is enough if it is right.
"""

from __future__ import annotations

import numpy as np

from cme.compute.ridge import Ridge
from cme.data.log import Log

PENALTY = 1e-3  # in rows: it only parts an action from the periods that hold it alone
VARIANCE_POWER = 0.75
"""At ½ an adaptive log's estimate is normal (Hadad and others, 2021), at 1 most precise."""
RAKING_ROUNDS = 20
RARE = 1e-9  # of a period's rows, for an action that it lacks


def has_circumstances(log: Log) -> bool:
    return log.periods is not None or log.allowed is not None


def period_codes(log: Log) -> np.ndarray:
    return np.zeros(log.n_rows, int) if log.periods is None else log.periods.codes


def _within(codes: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each value less its period's mean."""
    totals = np.maximum(np.bincount(codes, weights), RARE)
    return values - (np.bincount(codes, weights * values) / totals)[codes]


def offsets(log: Log, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(n,), of mean 0: α + γᵀ(open actions), from the least-squares fit of the values on those and
    on the action. The action is among the regressors, so that its effect stays out."""
    codes, n_actions = period_codes(log), int(log.action.max()) + 1
    open_actions = [] if log.allowed is None else list(log.allowed.T)
    regressors = [log.action == action for action in range(n_actions)] + open_actions
    within = np.column_stack([_within(codes, each, weights) for each in regressors])
    weighted = within.T * weights
    slopes = Ridge.factor(weighted @ within, PENALTY).solve(weighted @ values)
    by_open = sum(
        slope * each for slope, each in zip(slopes[n_actions:], open_actions, strict=True)
    )
    left = values - slopes[log.action] - by_open
    found = left - _within(codes, left, weights) + by_open
    return found - np.average(found, weights=log.weights)


def raked(log: Log, table: np.ndarray) -> np.ndarray:
    """(n,): the propensities of the logged actions. They come from an (n, K) `table` that ignores
    the circumstances, kept to the open actions and scaled to each period's counts of each."""
    codes, table = period_codes(log), table * (1.0 if log.allowed is None else log.allowed)
    counts = action_counts(log)
    for _ in range(RAKING_ROUNDS):
        table /= table.sum(axis=1, keepdims=True)
        expected = np.column_stack([np.bincount(codes, log.weights * each) for each in table.T])
        table *= ((counts + RARE) / (expected + RARE))[codes]
    return table[np.arange(log.n_rows), log.action] / table.sum(axis=1)


def normalised(log: Log, inverse: np.ndarray) -> np.ndarray:
    """Inverse propensities, scaled so that each action's rows stand for exactly those of their
    period to which it was open."""
    codes, counts = period_codes(log), action_counts(log)
    places = codes * counts.shape[1] + log.action
    is_open = np.ones((1, log.n_rows)) if log.allowed is None else log.allowed.T
    wanted = np.column_stack([np.bincount(codes, log.weights * own) for own in is_open])
    totals = np.bincount(places, log.weights * inverse, counts.size).reshape(counts.shape)
    return inverse * (wanted / np.maximum(totals, RARE)).ravel()[places]


def action_counts(log: Log) -> np.ndarray:
    """(periods, K), by the sample weights."""
    codes, n_actions = period_codes(log), int(log.action.max()) + 1
    counts = np.bincount(codes * n_actions + log.action, log.weights, (codes.max() + 1) * n_actions)
    return counts.reshape(-1, n_actions)


def period_weights(log: Log, squares: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """(n,): each row's period's weight, a falling power of v = Σₖ squaresₖ · E[1 / pₖ].

    `squares` holds the mean of π(k)² for each action, and `inverse` each row's 1 / p. So v is the
    period's variance, as known before its outcomes, and an adaptive logger's late periods, in which
    one action is rare, count for less.
    """
    codes, counts = period_codes(log), action_counts(log)
    places = codes * counts.shape[1] + log.action
    first, second = (np.bincount(places, log.weights * inverse**k, counts.size) for k in (1, 2))
    typical = np.divide(second, first, out=np.full(counts.size, np.inf), where=first > 0)
    is_asked = squares > 0
    if log.allowed is not None:  # a period need not show an action that was never open in it
        is_asked = is_asked & (np.array([np.bincount(codes, own) for own in log.allowed.T]).T > 0)
    variances = np.sum(squares * np.where(is_asked, typical.reshape(counts.shape), 0), axis=1)
    weights = np.maximum(variances, RARE)[codes] ** -VARIANCE_POWER
    return weights / (np.average(weights, weights=log.weights) or 1.0)
