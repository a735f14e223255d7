"""Times to an event, with a confounded treatment, a competing cause and informative dropout."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from evaluation.simulated.random_worlds import Confounders, RandomWorld

HORIZON = 5.0
STUDY_END = 6.0
TRUTH_ROWS = 400_000


@dataclass(frozen=True)
class CensoredLog:
    """`event` is 0 for censoring, 1 for the main cause and 2 for the competing one."""

    X: pd.DataFrame
    time: np.ndarray
    event: np.ndarray
    treatment: np.ndarray


@dataclass(frozen=True)
class FirstEvents:
    """Many people's uncensored `time` and `cause`, each (2, n): untreated, and then treated."""

    time: np.ndarray
    cause: np.ndarray

    def restricted_means(self, horizon: float = HORIZON) -> np.ndarray:
        """(2,), by arm."""
        return np.minimum(self.time, horizon).mean(axis=1)

    def risks(self, at: float, cause: int | None = None) -> np.ndarray:
        """(2,), by arm: of one cause, or of any."""
        return np.mean((self.time <= at) & (cause is None or self.cause == cause), axis=1)


@dataclass(frozen=True)
class CensoredWorld:
    """The frail are treated more often. The treatment harms early and helps late, and frailty
    counts most early, so no hazards are proportional. The frail drop out of the treated arm, and
    the fit out of the other.

    Attributes:
        seed: Fixes the draws.
        is_random: The table and its confounding are those of `RandomWorld(seed)`. Otherwise there
            are six normal columns, the same for every seed.
        has_effect: If not, the treatment changes only the dropout.
    """

    seed: int
    is_random: bool = False
    has_effect: bool = True

    def draw(self, n: int) -> CensoredLog:
        people, rng = self._people(n), np.random.default_rng([self.seed, 6, n])
        treatment = (rng.random(n) < expit(people.exposure - 0.3)).astype(int)
        first = self._first_events(people.outcome, rng)
        time, cause = first.time[treatment, np.arange(n)], first.cause[treatment, np.arange(n)]
        log_rate = np.where(treatment, 0.4 * people.outcome - 1.9, -0.2 * people.outcome - 2.6)
        end = np.minimum(rng.exponential(np.exp(-log_rate)), STUDY_END)
        return CensoredLog(people.X, np.minimum(time, end), cause * (time <= end), treatment)

    def truth(self, n: int = TRUTH_ROWS) -> FirstEvents:
        """What would happen to n other people under each arm, with no censoring."""
        return self._first_events(self._people(n).outcome, np.random.default_rng([self.seed, 7]))

    def _people(self, n: int) -> Confounders:
        if self.is_random:
            return RandomWorld(self.seed).confounders(n)
        x = np.random.default_rng([self.seed, 5, n]).standard_normal((n, 6))
        shared = 0.7 * x[:, 0] + np.sin(2 * x[:, 1]) + (x[:, 2] > 0) - 0.5
        return Confounders(
            pd.DataFrame(x).add_prefix("x"),
            outcome=shared + 0.5 * x[:, 3] + 0.4 * x[:, 0] * x[:, 2],
            exposure=0.8 * shared + 0.4 * x[:, 4],
        )

    def _first_events(self, frailty: np.ndarray, rng: np.random.Generator) -> FirstEvents:
        """The main cause has a Weibull time, whose shape depends on the arm and on frailty."""
        acts = np.array([[0], [self.has_effect]])
        shape = (1.4 - 0.6 * acts) * np.exp(-0.15 * np.tanh(frailty))
        hazard_at_horizon = np.exp(0.7 * frailty - 0.5 - 0.6 * acts)
        main = HORIZON * (rng.exponential(size=len(frailty)) / hazard_at_horizon) ** (1 / shape)
        competing = rng.exponential(25 * np.exp(-0.3 * np.abs(frailty)))
        return FirstEvents(np.minimum(main, competing), np.where(main < competing, 1, 2))
