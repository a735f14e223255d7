"""Confounded tables in which each seed draws a new world, so that no method can be tuned to one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from evaluation.simulated.discrete import SimulatedLog, draw_actions
from evaluation.simulated.random_tables import RandomTable, Rows
from evaluation.simulated.shapes import COMMON, RARER, Shape, Term

OUTCOMES = ("continuous", "yes/no", "mostly zero")
RARER_SHARE = 0.2  # of the terms
SCALING_ROWS = 20_000  # on which each term is standardised
SAME_DIRECTION = 0.85  # the chance that a term moves the logger the way it moves the outcome
LARGEST_TERM = 5.0  # in standard deviations, so that no row is all but certain of its action
DOSE_SHIFT = 0.5  # the question about a dose: what if each had been higher by this?
SPEND_SPREAD = 0.5  # of the logarithm of an outcome that is not zero


@dataclass(frozen=True)
class Truth:
    """`limit` is the standard error of the doubly robust score with the true model and the true
    propensities."""

    effect: float
    limit: float


@dataclass(frozen=True)
class Confounders:
    """A table, and two related functions of it, of mean 0: one that moves an `outcome`, with a
    spread of 1 to 2, and one that moves an `exposure`, with a spread of 1."""

    X: pd.DataFrame
    outcome: np.ndarray
    exposure: np.ndarray


class RandomWorld:
    """4 to 12 terms move both the outcome and the logger, whose log odds have a spread of 1.

    The effect in question is that of the last action against the first or, with `n_actions=None`,
    of raising each dose by `DOSE_SHIFT`. If `other_shapes` are given, half of the terms have one
    of those.
    """

    def __init__(
        self, seed: int, n_actions: int | None = 2, other_shapes: Sequence[Shape] = ()
    ) -> None:
        rng = np.random.default_rng([seed, 1])
        self.seed, self.n_actions = seed, n_actions
        self.table = RandomTable(rng)
        self.outcome = OUTCOMES[rng.choice(3, p=[0.5, 0.3, 0.2])]

        rows = self.table.draw(SCALING_ROWS, rng)
        self.terms: list[Term] = []
        self.shapes: list[str] = []
        count = rng.integers(4, 13)
        while len(self.terms) < count:
            shapes: Sequence[Shape] = RARER if rng.random() < RARER_SHARE else COMMON
            shapes = other_shapes if other_shapes and rng.random() < 0.5 else shapes
            shape = shapes[int(rng.integers(len(shapes)))]
            term = shape(self.table, rng)
            if term is not None and term(rows).std() > 0.1:
                self.terms.append(term)
                self.shapes.append(shape.__name__)
        values = np.column_stack([term(rows) for term in self.terms])
        self.centres, self.scales = values.mean(axis=0), values.std(axis=0)

        values = self._standardised(rows)
        sizes = rng.uniform(0.5, 1.5, count) * rng.choice([-1, 1], count)
        agreement = np.where(rng.random(count) < SAME_DIRECTION, 1, -1)
        logger = sizes * agreement * rng.uniform(0.5, 1.5, count)
        self.outcome_slopes = sizes * rng.uniform(1, 2) / (values @ sizes).std()
        self.dose_slopes = logger / (values @ logger).std()

        # Each action leans on the terms in a way of its own, and its effect differs by row.
        ladder = np.linspace(0, 1, n_actions or 2)
        own = rng.normal(0, 0.3 / count**0.5, (count, len(ladder))) * (len(ladder) > 2)
        self.logger_slopes = np.outer(self.dose_slopes, ladder) + own
        self.effects = ladder * rng.uniform(0.3, 1)
        self.modifier = rng.integers(self.table.n_numbers)
        self.modifier_slopes = rng.normal(0, 0.3, (2, len(ladder))) * (ladder > 0)

    def _standardised(self, rows: Rows) -> np.ndarray:
        values = np.column_stack([term(rows) for term in self.terms])
        return np.clip((values - self.centres) / self.scales, -LARGEST_TERM, LARGEST_TERM)

    def _indices(self, rows: Rows, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outcome's index with no treatment, (n,), and what each action adds, (n, K)."""
        modifiers = np.column_stack([rows.numbers[:, self.modifier], values[:, 0]])
        return values @ self.outcome_slopes, self.effects + modifiers @ self.modifier_slopes

    def _mean(self, index: np.ndarray) -> np.ndarray:
        if self.outcome == "continuous":
            return index
        if self.outcome == "yes/no":
            return expit(index - 0.5)
        return expit(index - 2.5) * np.exp(0.2 * index)

    def _outcomes(self, index: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise, uniform = rng.standard_normal(len(index)), rng.random(len(index))
        if self.outcome == "continuous":
            return index + noise
        if self.outcome == "yes/no":
            return 1.0 * (uniform < expit(index - 0.5))
        spend = np.exp(0.2 * index + SPEND_SPREAD * noise - SPEND_SPREAD**2 / 2)
        return (uniform < expit(index - 2.5)) * spend

    def _simulate(self, n: int, rng: np.random.Generator) -> tuple[SimulatedLog, np.ndarray]:
        """A log, and (2, n): the two parts of each row's doubly robust score, with the true model
        and propensities. The first is the row's own effect."""
        rows = self.table.draw(n, rng)
        values = self._standardised(rows)
        baseline, effects = self._indices(rows, values)
        if self.n_actions is None:
            noise = rng.standard_normal(n)
            action = 0.5 * values @ self.dose_slopes + noise
            propensity = np.exp(-(noise**2) / 2) / np.sqrt(2 * np.pi)
            logged = before = baseline + effects[:, 1] * _dose_response(action)
            after = baseline + effects[:, 1] * _dose_response(action + DOSE_SHIFT)
            weights = np.exp(DOSE_SHIFT * noise - DOSE_SHIFT**2 / 2) - 1
        else:
            chances = softmax(values @ self.logger_slopes, axis=1)
            action = draw_actions(chances, rng)
            propensity = chances[np.arange(n), action]
            logged = baseline + effects[np.arange(n), action]
            before, after = baseline + effects[:, 0], baseline + effects[:, -1]
            weights = (1.0 * (action == self.n_actions - 1) - (action == 0)) / propensity
        y = self._outcomes(logged, rng)
        gains = self._mean(after) - self._mean(before)
        scores = np.array([gains, weights * (y - self._mean(logged))])
        return SimulatedLog(self.table.frame(rows), action, y, propensity), scores

    def confounders(self, n: int) -> Confounders:
        """For worlds of other designs."""
        rows = self.table.draw(n, np.random.default_rng([self.seed, 4, n]))
        values = self._standardised(rows)
        return Confounders(
            self.table.frame(rows), values @ self.outcome_slopes, values @ self.dose_slopes
        )

    def draw(self, n: int) -> SimulatedLog:
        return self._simulate(n, np.random.default_rng([self.seed, 2, n]))[0]

    def oracle(self, n: int) -> float:
        """The estimate from `draw(n)` of one who knows the true model and propensities."""
        return float(self._simulate(n, np.random.default_rng([self.seed, 2, n]))[1].sum() / n)

    def truth(self, n: int) -> Truth:
        """For a log of `n` rows, by simulation. Its own error is a small part of the limit."""
        rows = int(np.clip(20 * n, 100_000, 1_000_000))
        _, (gains, corrections) = self._simulate(rows, np.random.default_rng([self.seed, 3]))
        return Truth(float(gains.mean()), float((gains + corrections).std() / n**0.5))


def _dose_response(dose: np.ndarray) -> np.ndarray:
    return 0.5 * dose + np.tanh(dose)
