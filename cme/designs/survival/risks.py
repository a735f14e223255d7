"""How the context moves each hazard.

The kernel's features reduce the context to two held-out indices for each exit and arm: a ridge fit
to the exit's martingale residuals, and the outcome model's prediction of the time lost. A small Cox
model on those indices, with slopes that change over time, gives the relative risks. That of
censoring is stratified until its weights balance, as in `strata.py`. The events' are not, so that
they can still speak for a stratum whose follow-up has ended.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit

from cme.data.log import Log
from cme.designs.survival.arm import ArmHazards
from cme.designs.survival.follow_up import CENSORED, FollowUp
from cme.designs.survival.hazard import Hazard, RelativeRisk, step_positions
from cme.designs.survival.strata import Stratifier
from cme.nuisance.outcome import OutcomeRegression

EXTREME = 0.1  # a predicted share stays this part of the way from 0 or 1 to the usual one
COX_ROWS = 10_000  # ample for a handful of slopes
COX_PENALTY = 4.0  # the precision of each slope's prior


def given_context(outcome: OutcomeRegression, arms: Sequence[ArmHazards]) -> list[ArmHazards]:
    """Each arm's hazards given the context. The `outcome` is the time lost, and the `arms` were
    fitted with no context."""
    log, follow_up = outcome.data.log, arms[0].follow_up
    prognosis = np.array(
        [_prognosis(outcome, code, follow_up.horizon) for code in range(len(arms))]
    )
    stratifier = Stratifier.of(log, prognosis.mean(axis=0))
    by_exit = []
    for exit, index in enumerate(_indices(outcome, arms)):
        # The size of the index lets the line bend.
        columns = np.stack([index, np.abs(index), prognosis], axis=-1)  # (arms, n, 3)
        for own, arm in zip(columns, arms, strict=True):
            own -= own[arm.rows].mean(axis=0)
        strata = np.zeros(index.shape, int)
        hazards = _hazards(log, follow_up, exit, columns=columns, strata=strata)
        while exit == CENSORED:
            pairs = zip(hazards, arms, strict=True)
            refined = np.array([stratifier.refined(hazard, arm.rows) for hazard, arm in pairs])
            if np.array_equal(refined, strata):
                break
            strata = refined
            hazards = _hazards(log, follow_up, exit, columns=columns, strata=strata)
        by_exit.append(hazards)
    return [
        ArmHazards(follow_up, arm.rows, [hazards[code] for hazards in by_exit])
        for code, arm in enumerate(arms)
    ]


def _hazards(
    log: Log, follow_up: FollowUp, exit: int, *, columns: np.ndarray, strata: np.ndarray
) -> list[Hazard]:
    """Each arm's hazard of one exit, from (arms, n, p) `columns` and (arms, n) `strata`. The arms
    share their slopes."""
    rows = log.sample[:COX_ROWS]
    codes = log.action[rows]
    level, trend = _cox(
        follow_up,
        exit,
        rows=rows,
        strata=strata[codes, rows] * len(strata) + codes,
        x=columns[codes, rows],
        weights=log.weights[rows],
    )
    hazards = []
    for code, own in enumerate(columns):
        risk = RelativeRisk(own @ level, own @ trend, strata[code])
        hazards.append(Hazard.fit(follow_up, exit, risk, log.weights * (log.action == code)))
    return hazards


def _prognosis(outcome: OutcomeRegression, code: int, horizon: float) -> np.ndarray:
    """(n,): the log odds of the share of the horizon that each row would lose in one arm."""
    share = (outcome.centre + outcome.scale * outcome.held_out_under(code)) / horizon
    usual = np.clip(outcome.centre / horizon, 1e-6, 1 - 1e-6)
    return logit(np.clip(share, usual * EXTREME, 1 - (1 - usual) * EXTREME))


def _indices(outcome: OutcomeRegression, arms: Sequence[ArmHazards]) -> np.ndarray:
    """(exits, arms, n): each exit's held-out ridge fit to its martingale residuals, over the arm's
    rate of that exit. It is one Newton step from equal hazards toward the log relative risk."""
    data, follow_up = outcome.data, arms[0].follow_up
    working = np.zeros((data.log.n_rows, len(follow_up.exits)))
    for arm in arms:
        for exit, hazard in enumerate(arm.hazards):
            count = follow_up.exits_by(exit, follow_up.horizon)[arm.rows].sum()
            working[arm.rows, exit] = hazard.residuals(arm.rows) * len(arm.rows) / (count + 1)

    sums = outcome.regression.sums(np.asarray, working)
    cross_fit = outcome.cross_fit
    coefficients = np.zeros_like(sums.cross)  # (folds, arms, features, exits)
    for exit in np.flatnonzero(sums.squares).tolist():
        cross = sums.cross[..., [exit]]
        penalties = cross_fit.tune(cross, square=sums.squares[exit], n_rows=len(working))
        coefficients[..., [exit]] = cross_fit.coefficients(cross, penalties)
    by_arm = [data.design.apply(coefficients[:, code], data.folds) for code in range(len(arms))]
    return np.stack([query.value.joined().T for query in by_arm], axis=1).astype(float)


def _cox(
    follow_up: FollowUp,
    exit: int,
    *,
    rows: np.ndarray,
    strata: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """(2, p): the slopes of the level and of the trend on the `rows`' columns x, by a penalised
    partial likelihood with a baseline for each stratum and step. A row is at risk for half of the
    step in which it exits."""
    n_steps = len(follow_up.step_ends)
    steps = np.arange(n_steps)[:, None]
    last = follow_up.step[rows]
    exposure = weights * ((last > steps) + 0.5 * (last == steps))  # (K, rows)
    exits = weights * (last == steps) * follow_up.exits_by(exit, follow_up.horizon)[rows]
    is_in_stratum = 1.0 * (strata[:, None] == np.unique(strata))
    counts = exits @ is_in_stratum  # (K, strata)
    times = np.column_stack([np.ones(n_steps), step_positions(n_steps)])
    observed = (times.T @ exits @ x).ravel()

    def loss(slopes: np.ndarray) -> tuple[float, np.ndarray]:
        """The penalised negative log likelihood, and its gradient."""
        level, trend = slopes.reshape(2, -1) @ x.T
        risks = exposure * RelativeRisk(level, trend, strata).by_step(n_steps)
        totals = np.maximum(risks @ is_in_stratum, np.finfo(float).tiny)
        expected = (times.T @ (risks * ((counts / totals) @ is_in_stratum.T)) @ x).ravel()
        value = np.sum(counts * np.log(totals)) - observed @ slopes
        gradient = expected - observed
        return value + COX_PENALTY * slopes @ slopes / 2, gradient + COX_PENALTY * slopes

    found = minimize(loss, np.zeros(len(observed)), jac=True, method="L-BFGS-B", tol=1e-7)
    return found.x.reshape(2, -1)
