"""One arm's hazard of one kind of exit: a baseline at the exact times, times a relative risk."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from cme.designs.survival.follow_up import CENSORED, FollowUp

LARGEST_JUMP = 1 - 1e-12  # the share that may exit at one time, so that its hazard is finite
LARGEST_LOG_RISK = 8.0  # so that no one row's risk swamps a sum


def step_positions(n_steps: int) -> np.ndarray:
    """The steps' middles, on a scale from −1 to 1."""
    return (2 * np.arange(n_steps) + 1) / n_steps - 1


@dataclass(frozen=True, eq=False)
class RelativeRisk:
    """Row i's hazard in a step at position u is exp(`level`ᵢ + `trend`ᵢ u) times the baseline.
    With a trend, the hazards need not be proportional."""

    level: np.ndarray
    trend: np.ndarray

    @classmethod
    def equal(cls, n_rows: int) -> RelativeRisk:
        return cls(np.zeros(n_rows), np.zeros(n_rows))

    def by_step(self, n_steps: int, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """(K, rows): each row's relative risk in each step."""
        logarithm = self.level[rows] + np.outer(step_positions(n_steps), self.trend[rows])
        return np.exp(np.clip(logarithm, -LARGEST_LOG_RISK, LARGEST_LOG_RISK))


@dataclass(frozen=True, eq=False)
class Hazard:
    """The cumulative baseline is `totals`[j] once j of the sorted `times` have passed.

    Where d of the m rows at risk exit, and their mean relative risk is r, it rises by
    −log(1 − d/m) / r. With equal risks, exp(−baseline) is the Kaplan–Meier curve.
    """

    follow_up: FollowUp
    exit: int
    risk: RelativeRisk
    times: np.ndarray
    totals: np.ndarray

    @classmethod
    def fit(cls, follow_up: FollowUp, exit: int, risk: RelativeRisk, weights: np.ndarray) -> Hazard:
        """From the rows whose (n,) `weights` are not 0."""
        rows = np.flatnonzero(weights)
        # In the order of leaving. Those censored at a time are at risk of its events.
        rows = rows[np.lexsort([follow_up.exit[rows] == CENSORED, follow_up.time[rows]])]
        time, weights = follow_up.time[rows], weights[rows]
        leaving = np.flatnonzero(follow_up.exits_by(exit, follow_up.horizon)[rows])
        times, first, place = np.unique(time[leaving], return_index=True, return_inverse=True)
        first_at_risk = leaving[first] if exit == CENSORED else np.searchsorted(time, times)

        risks = weights * risk.by_step(len(follow_up.step_ends), rows)
        steps = np.searchsorted(follow_up.step_ends, times)
        at_risk = _sums_from(weights)[first_at_risk]
        mean_risk = _sums_from(risks)[steps, first_at_risk] / at_risk
        shares = np.bincount(place, weights[leaving]) / at_risk
        jumps = -np.log1p(-np.minimum(shares, LARGEST_JUMP)) / mean_risk
        return cls(follow_up, exit, risk, times, totals=np.append(0, jumps.cumsum()))

    def by_step(
        self, until: float | np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """(K, rows): the hazard that each row meets in each step, up to one time or a time each."""
        ends = self.totals[np.searchsorted(self.times, self.follow_up.step_ends, side="right")]
        starts = np.append(0, ends[:-1])
        # Censoring at the very time hides nothing, and does not count.
        side: Literal["left", "right"] = "left" if self.exit == CENSORED else "right"
        reached = self.totals[np.searchsorted(self.times, until, side=side)]
        baseline = np.clip(reached - starts[:, None], 0, (ends - starts)[:, None])
        return baseline * self.risk.by_step(len(ends), rows)

    def residuals(self, rows: np.ndarray) -> np.ndarray:
        """Martingale residuals: whether each row left in this way, less the hazard that it met."""
        follow_up = self.follow_up
        met = self.by_step(follow_up.time[rows], rows).sum(axis=0)
        return follow_up.exits_by(self.exit, follow_up.horizon)[rows] - met


def _sums_from(values: np.ndarray) -> np.ndarray:
    """Along the last axis, the sum of each value and all later ones."""
    return np.cumsum(values[..., ::-1], axis=-1)[..., ::-1]
