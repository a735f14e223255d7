"""How the context moves each hazard.

The kernel's features reduce the context to two held-out indices for each exit and arm: a ridge fit
to the exit's martingale residuals, and the outcome model's prediction of the time lost. A small Cox
model on those indices, with slopes that change over time, gives the relative risks.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit

from cme.designs.survival.arm import ArmHazards
from cme.designs.survival.follow_up import FollowUp
from cme.designs.survival.hazard import RelativeRisk, step_positions
from cme.nuisance.outcome import OutcomeRegression

EXTREME = 0.1  # a predicted share stays this part of the way from 0 or 1 to the usual one
COX_ROWS = 10_000  # ample for a handful of slopes
COX_PENALTY = 4.0  # the precision of each slope's prior


def relative_risks(
    outcome: OutcomeRegression, arms: Sequence[ArmHazards]
) -> list[list[RelativeRisk]]:
    """By arm and exit, for all n rows. The `outcome` is the time lost, and the `arms` were fitted
    with no context."""
    log, follow_up = outcome.data.log, arms[0].follow_up
    prognosis = np.array(
        [_prognosis(outcome, code, follow_up.horizon) for code in range(len(arms))]
    )
    rows = log.sample[:COX_ROWS]
    risks: list[list[RelativeRisk]] = [[] for _ in arms]
    for exit, index in enumerate(_indices(outcome, arms)):
        # The size of the index lets the line bend.
        columns = np.stack([index, np.abs(index), prognosis], axis=-1)  # (arms, n, 3)
        for own, arm in zip(columns, arms, strict=True):
            own -= own[arm.rows].mean(axis=0)
        codes = log.action[rows]
        level, trend = _cox(
            follow_up, exit, rows=rows, arm=codes, x=columns[codes, rows], weights=log.weights[rows]
        )
        for own, of_arm in zip(columns, risks, strict=True):
            of_arm.append(RelativeRisk(own @ level, own @ trend))
    return risks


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
    arm: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """(2, p): the slopes of the level and of the trend on the `rows`' columns x, by a penalised
    partial likelihood with a baseline for each arm and step. A row is at risk for half of the step
    in which it exits."""
    n_steps = len(follow_up.step_ends)
    steps = np.arange(n_steps)[:, None]
    last = follow_up.step[rows]
    exposure = weights * ((last > steps) + 0.5 * (last == steps))  # (K, rows)
    exits = weights * (last == steps) * follow_up.exits_by(exit, follow_up.horizon)[rows]
    is_in_arm = 1.0 * (arm[:, None] == np.unique(arm))
    counts = exits @ is_in_arm  # (K, arms)
    times = np.column_stack([np.ones(n_steps), step_positions(n_steps)])
    observed = (times.T @ exits @ x).ravel()

    def loss(slopes: np.ndarray) -> tuple[float, np.ndarray]:
        """The penalised negative log likelihood, and its gradient."""
        level, trend = slopes.reshape(2, -1) @ x.T
        risks = exposure * RelativeRisk(level, trend).by_step(n_steps)
        totals = np.maximum(risks @ is_in_arm, np.finfo(float).tiny)
        expected = (times.T @ (risks * ((counts / totals) @ is_in_arm.T)) @ x).ravel()
        value = np.sum(counts * np.log(totals)) - observed @ slopes
        gradient = expected - observed
        return value + COX_PENALTY * slopes @ slopes / 2, gradient + COX_PENALTY * slopes

    found = minimize(loss, np.zeros(len(observed)), jac=True, method="L-BFGS-B", tol=1e-7)
    return found.x.reshape(2, -1)
