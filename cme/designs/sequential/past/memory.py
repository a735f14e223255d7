"""Is the state all that matters, and does each reward belong to its row?

What the present row leaves unexplained of its reward, its ending and the next state should owe
nothing to the past. Each test regresses those held-out residuals on the part of a predictor that
the present row does not give away.

A fit to few episodes errs alike on all of one episode's rows, which would pass for memory. So both
sides first lose their line in the present row and in the fit's own predictions.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from cme.compute.products import FeatureMap
from cme.compute.ridge import Ridge
from cme.designs.sequential.endings import CHANCE
from cme.designs.sequential.heldout import Halves
from cme.designs.sequential.past.history import STEP
from cme.designs.sequential.past.selection import MISFIT, PartialRegression, SummaryRegressions
from cme.designs.sequential.state.metric import Metric, standardised
from cme.errors import Argument, Message
from cme.findings import Finding
from cme.inference.scores import effective_size

COORDINATES, WEAK = 6, 0.1  # of the next state; weaker ones bear little on the return
NOTE_SHARE, WARNING_SHARE = 0.01, 0.05  # of what is unexplained
LATE_MULTIPLE = 2.0  # of its own action's gain: a hidden trait makes the two about as telling
FEW_ROWS = 50  # with fewer rows to judge on, nothing is said


@dataclass(frozen=True)
class Memory:
    """How far the state falls short of being Markov.

    Of the variance that the present row leaves unexplained, `previous_row` is the largest share
    that the previous row explains, and `clock` that which the step's number does. `late_rewards` is
    true if each reward seems to belong to the previous row. `lasting_trait` is true if something
    unrecorded seems to move both the actions and the outcomes of a whole episode.
    """

    previous_row: float = 0.0
    clock: float = 0.0
    late_rewards: bool = False
    lasting_trait: bool = False

    def _messages(self, low: float, high: float) -> list[str]:
        """A message for each share that lies from `low` up to `high`."""
        tail = "of what the present row leaves unexplained, so the context is not the whole state."
        texts = [
            (self.previous_row, "The previous row", "Add more of the past as columns."),
            (self.clock, "The step's number", "Add the step to the context."),
        ]
        return [
            f"{subject} helps to predict what comes next. It explains {share:.0%} {tail} {fix}"
            for share, subject, fix in texts
            if low <= share < high
        ]

    @property
    def findings(self) -> list[Finding]:
        if self.lasting_trait:
            problem = Message(
                "The rewards of many steps ago predict both the action and what follows it. A "
                "hidden trait that lasts does that, and adding the history does not remove its "
                "bias. Record the trait, or see `cme deconfound`. If whoever chose the actions saw "
                "nothing but the logged rows, pass ",
                Argument("history", "full"),
                ".",
            )
            return [Finding("lasting_trait", problem)]
        if not self.late_rewards:
            return [Finding("memory", text) for text in self._messages(WARNING_SHARE, np.inf)]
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
        return [] if self.late_rewards else self._messages(NOTE_SHARE, WARNING_SHARE)


@dataclass(frozen=True, eq=False)
class MemoryTests:
    """Tests of the Markov property on the pilot's rows.

    `halves` fits the rows that are not cut off, and `actions` (n, k) holds every row's action as
    columns.
    """

    halves: Halves
    features: FeatureMap
    penalties: np.ndarray
    metric: Metric
    actions: np.ndarray

    @cached_property
    def _judged(self) -> np.ndarray:
        """The rows that have a previous row, and are not cut off."""
        return self.halves.used & self.halves.steps.carried(self.halves.steps.linked)

    @property
    def has_past(self) -> bool:
        """Whether enough rows have a previous one. A reward is judged even on a last row."""
        return self._are_enough(self.halves.steps.carried(self.halves.steps.linked))

    def _are_enough(self, rows: np.ndarray) -> bool:
        return bool(np.bincount(self.halves.steps.half[rows], minlength=2).min() >= FEW_ROWS)

    @cached_property
    def _state(self) -> np.ndarray:
        """The state's strongest few coordinates."""
        state = self.metric.coordinates(self.halves.steps)[:, :COORDINATES]
        return state[:, state.var(axis=0) >= WEAK * state.var(axis=0).max()]

    @cached_property
    def _outcomes(self) -> np.ndarray:
        """The reward, the ending and the next state."""
        steps = self.halves.steps
        return standardised(np.c_[steps.reward, steps.terminal, steps.ahead(self._state)])

    @cached_property
    def _residuals(self) -> np.ndarray:
        """The held-out residuals of `_outcomes`, given the present state and action."""
        return self.halves.residuals(self._outcomes, self.penalties)

    @cached_property
    def _without_action(self) -> Halves:
        """The fit that does not see the action."""
        steps, blocks = self.halves.steps, self.halves.sums.blocks
        return Halves.of(steps.states(self.features), blocks, self.halves.used)

    @cached_property
    def _present(self) -> np.ndarray:
        """(n, k): a constant, the state, the action and the held-out predictions of `_outcomes`."""
        predicted = self._outcomes - self._residuals
        return np.c_[np.ones(len(predicted)), self._state, self.actions, predicted]

    def _gains(self, predictors: np.ndarray, *, are_past: bool = True) -> np.ndarray:
        """For each outcome, the fall in its held-out squared error from a line in the predictors.

        The (n, k) predictors are first replaced by their own residuals on the present row. Those
        that `are_past` rows of the same episode share its errors of fit, and so lose that line too.
        """
        predictors = self.halves.residuals(standardised(predictors), self.penalties)
        residuals = self._residuals
        if are_past:
            predictors = _less_line(predictors, self._present, rows=self._judged)
            residuals = _less_line(residuals, self._present, rows=self._judged)
        falls = []
        for half in 0, 1:
            fitted = self._judged & (self.halves.steps.half != half)
            held = self._judged & ~fitted
            x = predictors[fitted].astype(float)
            line = Ridge.factor(x.T @ x, 1.0).solve(x.T @ residuals[fitted])
            falls.append(residuals[held] ** 2 - (residuals[held] - predictors[held] @ line) ** 2)
        return _beyond_chance(np.concatenate(falls))

    def measure(self) -> Memory:
        """How much the previous row and the step's number add to the present row's predictions."""
        if not self._are_enough(self._judged):
            return Memory()
        steps, residuals = self.halves.steps, self._residuals
        unexplained = np.mean(residuals[self._judged] ** 2, axis=0) + MISFIT
        past = steps.carried(np.c_[self._state, self.actions, self._outcomes[:, 0], residuals])
        clock = np.c_[steps.step, np.log1p(steps.step)]
        return Memory(
            previous_row=float(np.max(self._gains(past) / unexplained)),
            clock=float(np.max(self._gains(clock, are_past=False) / unexplained)),
            late_rewards=self._are_late(unexplained[0]),
        )

    def _are_late(self, unexplained: float) -> bool:
        """Whether the previous row explains each reward better than its own row does.

        A single reward at the end of an episode is not judged: any step may matter most to it.
        """
        steps, judged = self.halves.steps, self._judged
        if not np.ptp(steps.reward[steps.step == 1]):
            return False
        reward, residuals = self._outcomes[:, :1], self._residuals[:, :1]
        by_previous = Halves.of(steps, self.halves.sums.blocks, steps.linked)
        early = steps.carried(by_previous.residuals(steps.ahead(reward), self.penalties))
        own_action = np.mean(
            (self._without_action.residuals(reward, self.penalties) ** 2 - residuals**2)[judged]
        )
        previous_action = self._gains(steps.carried(self.actions))[0]
        return bool(
            previous_action > max(LATE_MULTIPLE * own_action, NOTE_SHARE * unexplained)
            or _beyond_chance((residuals**2 - early**2)[judged])[0] > WARNING_SHARE * unexplained
        )

    def regressions(self, summaries: dict[str, np.ndarray]) -> SummaryRegressions:
        """What the present row leaves unexplained, of the outcomes and of some named summaries."""
        steps, used = self.halves.steps, self.halves.used
        everyone = np.ones(len(steps), bool)
        every = Halves.of(steps, self.halves.sums.blocks, everyone)
        reward = every.residuals(self._outcomes[:, :1], self.penalties)
        reward = _less_line(reward, self._present, rows=everyone)
        later = _less_line(self._residuals[:, 1:], self._present, rows=used)
        actions = standardised(self.actions)
        surprises = self._without_action.residuals(actions, self.penalties)
        before_action = np.c_[np.ones(len(steps)), self._state, actions - surprises]

        # A reward that comes at one step alone shows its memory there.
        sizes = np.bincount(steps.step)
        step_std = np.sqrt(np.bincount(steps.step, reward[:, 0] ** 2) / sizes)[steps.step, None]
        n_rows = np.full(self._residuals.shape[1], float(len(steps)))
        n_rows[0] = effective_size(step_std[:, 0] ** 2)

        # A first row has no past, and its summaries are a filler. Fitted along with the others,
        # that would leave a residual even of a summary which the state already holds.
        has_past = steps.carried(steps.linked)
        with_past = Halves.of(steps, self.halves.sums.blocks, has_past)
        values = np.hstack(list(summaries.values()))
        edges = np.cumsum([each.shape[1] for each in summaries.values()])[:-1]
        new = _less_line(with_past.residuals(values, self.penalties), self._present, rows=has_past)
        given_action = dict(zip(summaries, np.hsplit(new, edges), strict=True))
        new = every.residuals(summaries[STEP], self.penalties)
        given_action[STEP] = _less_line(new, self._present, rows=everyone)
        given_action = {name: np.hstack([x, x * step_std]) for name, x in given_action.items()}

        new = self._without_action.residuals(values, self.penalties)
        new = _less_line(new, before_action, rows=used)
        given_state = dict(zip(summaries, np.hsplit(new, edges), strict=True))
        surprises = _less_line(surprises, before_action, rows=used)
        return SummaryRegressions(
            outcomes=PartialRegression(np.hstack([reward, later]), given_action, n_rows),
            actions=PartialRegression(
                surprises, given_state, np.full(actions.shape[1], used.sum())
            ),
            taken=actions,
        )


def _less_line(values: np.ndarray, x: np.ndarray, *, rows: np.ndarray) -> np.ndarray:
    """The (n, m) values less their linear fit to x in the `rows` of a mask, and 0 elsewhere."""
    x = x * rows[:, None]
    return values * rows[:, None] - x @ Ridge.factor(x.T @ x, 1.0).solve(x.T @ values)


def _beyond_chance(falls: np.ndarray) -> np.ndarray:
    """Each column's mean, or 0 if chance could give it."""
    mean = falls.mean(axis=0)
    stderr = falls.std(axis=0) / len(falls) ** 0.5
    return np.where(mean > -ndtri(CHANCE / 2) * stderr, mean, 0.0)
