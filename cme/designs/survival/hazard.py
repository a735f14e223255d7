"""One arm's hazard of one kind of exit: a stratum's baseline, times a relative risk."""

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
    """Row i's hazard in a step at position u is exp(`level`ᵢ + `trend`ᵢ u) times the baseline of
    its stratum. The `strata` are numbered from 0."""

    level: np.ndarray
    trend: np.ndarray
    strata: np.ndarray

    @classmethod
    def equal(cls, n_rows: int) -> RelativeRisk:
        return cls(np.zeros(n_rows), np.zeros(n_rows), strata=np.zeros(n_rows, int))

    def by_step(self, n_steps: int, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """(K, rows): each row's relative risk in each step."""
        logarithm = self.level[rows] + np.outer(step_positions(n_steps), self.trend[rows])
        return np.exp(np.clip(logarithm, -LARGEST_LOG_RISK, LARGEST_LOG_RISK))


@dataclass(frozen=True, eq=False)
class BaselineHazard:
    """The cumulative baseline is `totals`[j] once j of the sorted `times` have passed.

    Where the rows that exit have the mean relative risk r, and the share s of all the risk,
    it rises by −log(1 − s) / r. That is Kalbfleisch and Prentice's estimate if their risks are
    equal, however many exit at once. If all risks are, exp(−baseline) is the Kaplan–Meier curve.
    """

    times: np.ndarray
    totals: np.ndarray

    @classmethod
    def fit(
        cls, follow_up: FollowUp, exit: int, risk: RelativeRisk, weights: np.ndarray
    ) -> BaselineHazard:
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
        leaving_risk = np.bincount(place, risks[steps[place], leaving])
        shares = leaving_risk / _sums_from(risks)[steps, first_at_risk]
        mean_risk = leaving_risk / np.bincount(place, weights[leaving])
        jumps = -np.log1p(-np.minimum(shares, LARGEST_JUMP)) / mean_risk
        return cls(times, totals=np.append(0, jumps.cumsum()))

    def at(self, times: float | np.ndarray, side: Literal["left", "right"]) -> np.ndarray:
        """The cumulative baseline just before the `times` ("left"), or just after."""
        return self.totals[np.searchsorted(self.times, times, side=side)]


@dataclass(frozen=True, eq=False)
class Hazard:
    """A stratified Cox model. `baselines` has one for each of the `risk`'s strata."""

    follow_up: FollowUp
    exit: int
    risk: RelativeRisk
    baselines: list[BaselineHazard]

    @classmethod
    def fit(cls, follow_up: FollowUp, exit: int, risk: RelativeRisk, weights: np.ndarray) -> Hazard:
        """From the rows whose (n,) `weights` are not 0."""
        baselines = [
            BaselineHazard.fit(follow_up, exit, risk, weights * (risk.strata == stratum))
            for stratum in range(risk.strata.max() + 1)
        ]
        return cls(follow_up, exit, risk, baselines)

    def by_step(
        self, until: float | np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """(K, rows): the hazard that each row meets in each step, up to one time or a time each."""
        # Censoring at the very time hides nothing, and does not count.
        side: Literal["left", "right"] = "left" if self.exit == CENSORED else "right"
        ends = np.column_stack([b.at(self.follow_up.step_ends, "right") for b in self.baselines])
        if len(self.baselines) == 1:  # it broadcasts over the rows, which is faster
            reached = self.baselines[0].at(until, side)
        else:
            strata = self.risk.strata[rows]
            ends, until = ends.take(strata, axis=1), np.broadcast_to(until, strata.shape)
            reached = np.zeros(len(strata))
            for stratum, baseline in enumerate(self.baselines):
                reached[strata == stratum] = baseline.at(until[strata == stratum], side)
        starts = np.vstack([np.zeros_like(ends[0]), ends[:-1]])
        return np.clip(reached - starts, 0, ends - starts) * self.risk.by_step(len(ends), rows)

    def residuals(self, rows: np.ndarray) -> np.ndarray:
        """Martingale residuals: whether each row left in this way, less the hazard that it met."""
        follow_up = self.follow_up
        met = self.by_step(follow_up.time[rows], rows).sum(axis=0)
        return follow_up.exits_by(self.exit, follow_up.horizon)[rows] - met


def _sums_from(values: np.ndarray) -> np.ndarray:
    """Along the last axis, the sum of each value and all later ones."""
    return np.cumsum(values[..., ::-1], axis=-1)[..., ::-1]
