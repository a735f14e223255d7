"""Is the state all that matters, and does each reward belong to its row?"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.compute.products import FeatureMap
from cme.compute.ridge import Ridge
from cme.designs.sequential.heldout import Halves
from cme.designs.sequential.metric import Metric, standardised
from cme.designs.sequential.steps import Steps
from cme.errors import Message

COORDINATES, WEAK = 6, 0.1  # of the next state; weaker ones bear little on the return
MISFIT = 0.05  # of the whole variance, added to what is unexplained: smooth features leave some
NOTED, SPOILING = 0.01, 0.05  # shares of what is unexplained that earn a note, and a warning
CHANCE = 4.0  # standard errors, by which a gain must stand out
CLEARLY = 2.0  # times its own: a hidden trait makes the two actions about as telling
FEW_ROWS = 50  # with fewer rows to judge on, nothing is said


@dataclass(frozen=True)
class LogFindings:
    """`memory` and `clock` are shares of what a row leaves unexplained of its reward, its ending or
    the next state: the largest that the previous row explains, and that the step's number does."""

    memory: float = 0.0
    clock: float = 0.0
    late_rewards: bool = False

    def _said(self, low: float, high: float) -> tuple[Message, ...]:
        tail = "of what the present row leaves unexplained, so the context is not the whole state."
        texts = [
            (self.memory, "The previous row", "Add the history that matters, such as last values."),
            (self.clock, "The step's number", "Add the step to the context."),
        ]
        return tuple(
            Message(
                f"{subject} helps to predict what comes next. It explains {share:.0%} {tail} {fix}"
            )
            for share, subject, fix in texts
            if low <= share < high
        )

    @property
    def warnings(self) -> tuple[Message, ...]:
        if not self.late_rewards:
            return self._said(SPOILING, np.inf)
        return (
            Message(
                "Each reward is explained better by the previous row's action than by its own, so "
                "it looks logged one row late. Move the rewards up one row within each episode."
            ),
        )

    @property
    def notes(self) -> tuple[Message, ...]:
        return () if self.late_rewards else self._said(NOTED, SPOILING)


def check_log(
    halves: Halves,
    features: FeatureMap,
    penalties: np.ndarray,
    metric: Metric,
    actions: np.ndarray,
) -> LogFindings:
    """`halves` fits the rows that are not cut off. `actions` holds theirs as plain columns."""
    steps = halves.steps
    judged = halves.used & steps.carried(steps.linked)
    if min(np.sum(judged & (steps.half == half)) for half in (0, 1)) < FEW_ROWS:
        return LogFindings()
    state = metric.coordinates(steps)[:, :COORDINATES]
    state = state[:, state.var(axis=0) >= WEAK * state.var(axis=0).max()]
    outcomes = standardised(np.column_stack([steps.reward, steps.terminal, steps.ahead(state)]))
    left = halves.residuals(outcomes, penalties)

    def gains(clues: np.ndarray) -> np.ndarray:
        """Of the part of the clues that the present row does not give away."""
        return _gains(steps, judged, halves.residuals(standardised(clues), penalties), left)

    def share(clues: np.ndarray) -> float:
        return float(np.max(gains(clues) / (np.mean(left[judged] ** 2, axis=0) + MISFIT)))

    past = np.column_stack([state, actions, outcomes[:, 0], left])
    clock = np.column_stack([steps.step, np.log1p(steps.step)])

    blocks, reward = halves.sums.blocks, outcomes[:, :1]
    blind = Halves.of(steps.states(features), blocks, halves.used).residuals(reward, penalties)
    early = Halves.of(steps, blocks, steps.linked).residuals(steps.ahead(reward), penalties)
    own_action = np.mean((blind**2 - left[:, :1] ** 2)[judged])
    previous_action = gains(steps.carried(actions))[0]
    previous_row = _beyond_chance((left[:, :1] ** 2 - steps.carried(early) ** 2)[judged])[0]
    unexplained = np.mean(left[judged, 0] ** 2) + MISFIT
    late = previous_action > max(CLEARLY * own_action, NOTED * unexplained)
    late |= previous_row > SPOILING * unexplained
    return LogFindings(share(steps.carried(past)), share(clock), bool(late))


def _gains(steps: Steps, judged: np.ndarray, clues: np.ndarray, left: np.ndarray) -> np.ndarray:
    """For each column of `left`, the fall in its held-out squared error by a line in the clues."""
    falls = []
    for half in 0, 1:
        fitted, held = judged & (steps.half != half), judged & (steps.half == half)
        x = clues[fitted].astype(float)
        line = Ridge.factor(x.T @ x, 1.0).solve(x.T @ left[fitted])
        falls.append(left[held] ** 2 - (left[held] - clues[held] @ line) ** 2)
    return _beyond_chance(np.concatenate(falls))


def _beyond_chance(falls: np.ndarray) -> np.ndarray:
    """Each column's mean, or 0 if chance could give it."""
    mean = falls.mean(axis=0)
    return np.where(mean > CHANCE * falls.std(axis=0) / len(falls) ** 0.5, mean, 0.0)
