"""Is the state all that matters, and does each reward belong to its row?

What the present row leaves unexplained of its reward, its ending and the next state should owe
nothing to the past. Each test regresses those held-out residuals on the part of some clue that the
present row does not give away.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtri

from cme.compute.products import FeatureMap
from cme.compute.ridge import Ridge
from cme.designs.sequential.heldout import Halves
from cme.designs.sequential.metric import Metric, standardised
from cme.errors import Argument, Message
from cme.findings import Finding
from cme.inference.scores import effective_size

COORDINATES, WEAK = 6, 0.1  # of the next state; weaker ones bear little on the return
MISFIT = 0.05  # of the whole variance, added to what is unexplained: smooth features leave some
NOTED, SPOILING = 0.01, 0.05  # shares of what is unexplained that earn a note, and a warning
CHANCE = 4.0  # standard errors, by which a gain must stand out
SUMMARY_LEVEL = 1e-4  # the p-value at which a summary of the past shows beyond chance
LEAST_SHARES = 0.005, 0.02, 0.25
"""That a first summary must explain: of a reward; of an ending or a next state; and of an action. A
past that moves only the action biases nothing, and a logger's sharp rules are fitted worst."""
FURTHER_SHARE = 0.1  # of those, for each further summary
CLEARLY = 2.0  # times its own: a hidden trait makes the two actions about as telling
FEW_ROWS = 50  # with fewer rows to judge on, nothing is said


@dataclass(frozen=True)
class Memory:
    """Shares of what a row leaves unexplained: the largest that the previous row explains, and that
    the step's number does. `late_rewards` is true if each reward seems to be the previous row's."""

    previous_row: float = 0.0
    clock: float = 0.0
    late_rewards: bool = False

    def _said(self, low: float, high: float) -> list[str]:
        tail = "of what the present row leaves unexplained, so the context is not the whole state."
        texts = [
            (self.previous_row, "The previous row", "Add the history that matters as columns."),
            (self.clock, "The step's number", "Add the step to the context."),
        ]
        return [
            f"{subject} helps to predict what comes next. It explains {share:.0%} {tail} {fix}"
            for share, subject, fix in texts
            if low <= share < high
        ]

    @property
    def findings(self) -> list[Finding]:
        if not self.late_rewards:
            return [Finding("memory", text) for text in self._said(SPOILING, np.inf)]
        problem = Message(
            "Each reward is explained better by the previous row's action than by its own, so it "
            "looks logged one row late. Move the rewards up one row within each episode or, if "
            "actions do take a step to work, pass ",
            Argument("history", "full"),
            ".",
        )
        return [Finding("late_rewards", problem)]

    @property
    def notes(self) -> list[str]:
        return [] if self.late_rewards else self._said(NOTED, SPOILING)


@dataclass(frozen=True, eq=False)
class MemoryTests:
    """`halves` fits the rows that are not cut off. `actions` holds all the rows' as columns."""

    halves: Halves
    features: FeatureMap
    penalties: np.ndarray
    metric: Metric
    actions: np.ndarray

    @cached_property
    def _judged(self) -> np.ndarray:
        return self.halves.used & self.halves.steps.carried(self.halves.steps.linked)

    @property
    def has_rows(self) -> bool:
        half = self.halves.steps.half
        return min(np.sum(self._judged & (half == each)) for each in (0, 1)) >= FEW_ROWS

    @cached_property
    def _state(self) -> np.ndarray:
        state = self.metric.coordinates(self.halves.steps)[:, :COORDINATES]
        return state[:, state.var(axis=0) >= WEAK * state.var(axis=0).max()]

    @cached_property
    def _outcomes(self) -> np.ndarray:
        """The reward, the ending and the next state."""
        steps = self.halves.steps
        return standardised(np.c_[steps.reward, steps.terminal, steps.ahead(self._state)])

    @cached_property
    def _left(self) -> np.ndarray:
        return self.halves.residuals(self._outcomes, self.penalties)

    @cached_property
    def _blind(self) -> Halves:
        """The fit that does not see the action."""
        steps, blocks = self.halves.steps, self.halves.sums.blocks
        return Halves.of(steps.states(self.features), blocks, self.halves.used)

    def _gains(self, clues: np.ndarray) -> np.ndarray:
        """For each outcome, the fall in its held-out squared error by a line in the clues."""
        clues, falls = self.halves.residuals(standardised(clues), self.penalties), []
        for half in 0, 1:
            fitted = self._judged & (self.halves.steps.half != half)
            held, x, left = self._judged & ~fitted, clues[fitted].astype(float), self._left
            line = Ridge.factor(x.T @ x, 1.0).solve(x.T @ left[fitted])
            falls.append(left[held] ** 2 - (left[held] - clues[held] @ line) ** 2)
        return _beyond_chance(np.concatenate(falls))

    def measure(self) -> Memory:
        if not self.has_rows:
            return Memory()
        steps, left = self.halves.steps, self._left
        unexplained = np.mean(left[self._judged] ** 2, axis=0) + MISFIT
        past = steps.carried(np.c_[self._state, self.actions, self._outcomes[:, 0], left])
        return Memory(
            previous_row=float(np.max(self._gains(past) / unexplained)),
            clock=float(np.max(self._gains(np.c_[steps.step, np.log1p(steps.step)]) / unexplained)),
            late_rewards=self._are_late(unexplained[0]),
        )

    def _are_late(self, unexplained: float) -> bool:
        """One outcome at the end of an episode is not judged: any step may matter most to it."""
        steps, judged = self.halves.steps, self._judged
        if not np.ptp(steps.reward[steps.step == 1]):
            return False
        reward, left = self._outcomes[:, :1], self._left[:, :1]
        by_previous = Halves.of(steps, self.halves.sums.blocks, steps.linked)
        early = steps.carried(by_previous.residuals(steps.ahead(reward), self.penalties))
        own_action = np.mean((self._blind.residuals(reward, self.penalties) ** 2 - left**2)[judged])
        previous_action = self._gains(steps.carried(self.actions))[0]
        return bool(
            previous_action > max(CLEARLY * own_action, NOTED * unexplained)
            or _beyond_chance((left**2 - early**2)[judged])[0] > SPOILING * unexplained
        )

    def needed(self, summaries: dict[str, np.ndarray]) -> list[str]:
        """The summaries that help to predict a reward, an ending, a next state or an action, chosen
        one at a time. The first must explain more than misfit alone gives."""
        if not self.has_rows:
            return []
        steps, used = self.halves.steps, self.halves.used[:, None]
        every = Halves.of(steps, self.halves.sums.blocks, np.ones(len(steps), bool))
        reward = every.residuals(self._outcomes[:, :1], self.penalties)
        action = self._blind.residuals(standardised(self.actions), self.penalties)
        targets = np.hstack([reward, used * self._left[:, 1:], used * action])
        least = np.repeat(LEAST_SHARES, [1, self._left.shape[1] - 1, action.shape[1]])
        # A reward that comes at one step alone shows its memory there.
        sizes = np.bincount(steps.step)
        spread = np.sqrt(np.bincount(steps.step, reward[:, 0] ** 2) / sizes)[steps.step, None]
        n_rows = np.append(effective_size(spread[:, 0] ** 2), np.full(len(least) - 1, len(steps)))
        clues = {}
        for name, values in summaries.items():
            new = every.residuals(values, self.penalties)
            clues[name] = np.hstack([new, new * spread])

        chosen: list[str] = []
        unexplained = _squares(targets, np.empty((len(steps), 0)))
        while len(chosen) < len(clues):
            known, gains = [clues[name] for name in chosen], {}
            for name in (name for name in clues if name not in chosen):
                fall = unexplained - _squares(targets, np.hstack([*known, clues[name]]))
                is_real = n_rows * fall > chdtri(clues[name].shape[1], SUMMARY_LEVEL) * unexplained
                gains[name] = np.max(is_real * fall / (unexplained + MISFIT) / least)
            best = max(gains, key=gains.__getitem__)
            if gains[best] <= (FURTHER_SHARE if chosen else 1):
                break
            chosen.append(best)
            unexplained = _squares(targets, np.hstack([*known, clues[best]]))
        return chosen


def _squares(targets: np.ndarray, clues: np.ndarray) -> np.ndarray:
    """Each target's mean square, once a line in the clues is taken out."""
    squares, cross = np.sum(targets**2, axis=0), clues.T @ targets
    if clues.shape[1]:
        squares -= np.sum(cross * Ridge.factor(clues.T @ clues, 1.0).solve(cross), axis=0)
    return squares / len(targets)


def _beyond_chance(falls: np.ndarray) -> np.ndarray:
    """Each column's mean, or 0 if chance could give it."""
    mean = falls.mean(axis=0)
    return np.where(mean > CHANCE * falls.std(axis=0) / len(falls) ** 0.5, mean, 0.0)
