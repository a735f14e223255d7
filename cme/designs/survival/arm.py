"""One arm's hazards, and the complete outcomes that they make of censored ones.

Let Y be a loss, such as an event by some time. Let Vₖ be the model's mean of Y for a row that is at
risk at the start of step k. Let Uₖ be 0 once the row is censored, and else one over its chance of
being still uncensored. Then

    Y* = Y × (the last U) − Σₖ (Uₖ₊₁ − Uₖ) × (V at the step's typical censoring)

has the mean of Y, if the hazards of either the events or censoring are right (Rubin and van der
Laan, 2007). With no context, its mean is the Kaplan–Meier or Aalen–Johansen estimate.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import NamedTuple

import numpy as np

from cme.data.columns import Label
from cme.designs.survival.follow_up import CENSORED, FollowUp
from cme.designs.survival.hazard import Hazard, RelativeRisk
from cme.errors import Argument, InputError

LEAST_FOLLOWED = 0.01  # a smaller chance of being uncensored counts as this


@dataclass(frozen=True)
class Loss:
    """What is lost up to time `at` to the causes whose places are `exits`: 1 for such an event or,
    if it `is_time`, the time from the event to `at`. Their means are a risk and a time lost."""

    at: float
    exits: tuple[int, ...]
    is_time: bool = False

    @classmethod
    def check(
        cls,
        follow_up: FollowUp,
        *,
        at: float | None = None,
        cause: Label = None,
        is_time: bool = False,
    ) -> Loss:
        """What a user's question counts: by default, an event of any cause up to the horizon."""
        at = follow_up.horizon if at is None else at
        if not isinstance(at, Real) or not 0 <= at <= follow_up.horizon:
            problem = f" must lie between 0 and the horizon, {follow_up.horizon:g}, not at {at!r}."
            raise InputError("A time", problem, argument="at")
        if cause is None:
            return cls(float(at), tuple(follow_up.exits[1:]), is_time)
        if cause not in follow_up.causes:
            problem = f" must be one of the events' codes, {follow_up.causes}, not {cause!r}."
            raise InputError(Argument("cause"), problem)
        return cls(float(at), (1 + follow_up.causes.index(cause),), is_time)

    def of_event(self, time: np.ndarray) -> np.ndarray:
        """The loss from an event that counts, at each of these times."""
        return np.maximum(self.at - time, 0) if self.is_time else np.ones(len(time))

    def counts(self, follow_up: FollowUp) -> np.ndarray:
        """(n,): whether each row was seen to have such an event."""
        return np.isin(follow_up.exit, self.exits) & (follow_up.time <= self.at)


class Completed(NamedTuple):
    """For all n rows: the model's mean loss under the arm, and Y* less that, or 0 in other arms."""

    predicted: np.ndarray
    residuals: np.ndarray

    @property
    def values(self) -> np.ndarray:
        """(n,): Y* in the arm's own rows."""
        return self.predicted + self.residuals


@dataclass(frozen=True, eq=False)
class ArmHazards:
    """`rows` numbers the arm's own rows. `hazards` has one for each exit, censoring first."""

    follow_up: FollowUp
    rows: np.ndarray
    hazards: list[Hazard]

    @classmethod
    def fit(
        cls, follow_up: FollowUp, weights: np.ndarray, risks: Sequence[RelativeRisk] | None = None
    ) -> ArmHazards:
        """The (n,) `weights` are 0 outside the arm. Without `risks`, the context plays no part."""
        risks = risks or [RelativeRisk.equal(len(weights))] * len(follow_up.exits)
        hazards = [Hazard.fit(follow_up, exit, risk, weights) for exit, risk in enumerate(risks)]
        return cls(follow_up, np.flatnonzero(weights), hazards)

    def complete(self, loss: Loss) -> Completed:
        """Y*, by the formula above."""
        follow_up, rows = self.follow_up, self.rows
        expected = self._expected(loss)  # V
        weights = self.censoring_weights(loss.at)  # U
        own = expected[:, rows]
        at_censoring = own[:-1] + self._share_before_censoring[:, None] * np.diff(own, axis=0)
        seen = loss.counts(follow_up)[rows] * loss.of_event(follow_up.time[rows])  # Y
        completed = seen * weights[-1] - np.sum(np.diff(weights, axis=0) * at_censoring, axis=0)
        residuals = np.zeros(len(follow_up.time))
        residuals[rows] = completed - own[0]
        return Completed(expected[0].copy(), residuals)

    def censoring_weights(self, at: float) -> np.ndarray:
        """(K + 1, rows): U at the start, and at the end of each step, stopped at time `at`."""
        follow_up, rows = self.follow_up, self.rows
        met = self.hazards[CENSORED].by_step(np.minimum(follow_up.time[rows], at), rows)
        weights = np.exp(np.minimum(met.cumsum(axis=0), -np.log(LEAST_FOLLOWED)))
        has_left = follow_up.step[rows] <= np.arange(len(met))[:, None]
        weights[has_left & follow_up.exits_by(CENSORED, at)[rows]] = 0
        return np.vstack([np.ones(len(rows)), weights])

    def chances(self, at: float) -> np.ndarray:
        """(exits, n): each row's chance of escaping each exit up to `at`, were there no other."""
        return np.exp([-hazard.by_step(at).sum(axis=0) for hazard in self.hazards])

    def _expected(self, loss: Loss) -> np.ndarray:
        """(K + 1, n): V, from the last step back. With h a step's hazard of any event,

        Vₖ = (1 − e⁻ʰ) × the counted causes' share of h × an event's loss + e⁻ʰ Vₖ₊₁
        """
        met = {hazard.exit: hazard.by_step(loss.at) for hazard in self.hazards[1:]}
        of_any = np.sum(list(met.values()), axis=0)
        counted = np.sum([met[exit] for exit in loss.exits], axis=0)
        cost = loss.of_event(self._event_times)
        expected = np.zeros((len(cost) + 1, of_any.shape[1]))
        for k in reversed(range(np.searchsorted(self.follow_up.step_ends, loss.at) + 1)):
            share = counted[k] / np.where(of_any[k] > 0, of_any[k], 1)
            survives = np.exp(-of_any[k])
            expected[k] = (1 - survives) * share * cost[k] + survives * expected[k + 1]
        return expected

    @cached_property
    def _event_times(self) -> np.ndarray:
        """(K,): the mean time of each step's events."""
        rows = self.rows[self.follow_up.exit[self.rows] != CENSORED]
        return self._step_means(self.follow_up.time[rows], rows)

    @cached_property
    def _share_before_censoring(self) -> np.ndarray:
        """(K,): the share of each step's events that precede its censorings, on average. It is
        about a half, and 1 where all the step's times are tied."""
        time, step = self.follow_up.time, self.follow_up.step
        is_censored = self.follow_up.exit[self.rows] == CENSORED
        censored = self.rows[is_censored]
        events = self.rows[~is_censored]
        counts = np.bincount(step[events], minlength=len(self.follow_up.step_ends) + 1)
        earlier = np.searchsorted(np.sort(time[events]), time[censored], side="right")
        in_earlier_steps = counts.cumsum() - counts
        within = earlier - in_earlier_steps[step[censored]]
        return self._step_means(within / np.maximum(counts[step[censored]], 1), censored)

    def _step_means(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(K,): the mean of the rows' `values` by the step in which they exit, or 0 if none do."""
        step = self.follow_up.step[rows]
        size = len(self.follow_up.step_ends) + 1
        counts = np.bincount(step, minlength=size)
        return (np.bincount(step, values, size) / np.maximum(counts, 1))[:-1]
