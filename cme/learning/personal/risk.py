"""A risk score: one sparse sum of the columns, with a curve along it for each arm.

    y = g(z) + (t − ½) h(z),    z = xᵀβ

A treatment often does more where the risk is higher. The outcomes of both arms then tell the
direction β, far better than their difference could, and the effect is h(z).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.polynomial import polynomial

from cme.compute.marginal import sparse_fit
from cme.learning.personal.contrast import ALL_ROWS, FITS, INDEX_ROWS, PairRows, centred_within
from cme.nuisance.stacking import stack

DEGREE = 4  # of both curves
ROUNDS = 6  # of Gauss–Newton
FEWEST_ROWS = 50
MOST_COLUMNS = 100
MARGIN = 1.0  # standard deviations of z beyond the fitted rows, past which the curves are flat
WORTHWHILE = 0.03  # of the outcome regression's held-out error, which the risk score must remove


@dataclass(frozen=True)
class RiskScore:
    """z = xᵀ`direction`. `curves` (2, DEGREE + 1) holds the coefficients of the polynomials g and
    h. Outcomes are flat beyond the `ends` of z, and the effect beyond the `overlap` of the arms."""

    direction: np.ndarray
    curves: np.ndarray
    ends: tuple[float, float]
    overlap: tuple[float, float]

    @classmethod
    def fit(cls, x: np.ndarray, arm: np.ndarray, y: np.ndarray, design_effect: float) -> RiskScore:
        """Fits the curves and the direction in turn. `arm` is t − ½."""
        free = np.column_stack([np.ones(len(y)), arm])
        regress = partial(sparse_fit, free=free, design_effect=design_effect)
        direction = regress(x, y)[0]
        for is_last in np.arange(ROUNDS) == ROUNDS - 1:
            direction = direction / ((x @ direction).std() or 1.0)
            z = x @ direction
            powers = polynomial.polyvander(z, DEGREE)[:, 1:]
            bends, levels = regress(np.hstack([powers, arm[:, None] * powers]), y)
            curves = np.column_stack([levels, bends.reshape(2, DEGREE)])
            lows, highs = zip(*(_reach(z[arm == each]) for each in np.unique(arm)), strict=True)
            score = cls(direction, curves, ends=_reach(z), overlap=(max(lows), min(highs)))
            if not is_last:
                shared, added = polynomial.polyval(z, polynomial.polyder(curves.T))
                slope = shared + arm * added
                linearised = y - score.outcome(x, arm) + slope * z
                direction = regress(slope[:, None] * x, linearised)[0]
        return score

    def outcome(self, x: np.ndarray, arm: np.ndarray) -> np.ndarray:
        shared, added = polynomial.polyval(np.clip(x @ self.direction, *self.ends), self.curves.T)
        return shared + arm * added

    def effect(self, x: np.ndarray) -> np.ndarray:
        return polynomial.polyval(np.clip(x @ self.direction, *self.overlap), self.curves[1])


def _reach(z: np.ndarray) -> tuple[float, float]:
    return z.min() - MARGIN, z.max() + MARGIN


@dataclass(frozen=True)
class RiskEffect:
    """`share` times the mean effect of some risk `scores`, which read the `columns` of x. With no
    scores it is 0."""

    scores: tuple[RiskScore, ...] = ()
    columns: np.ndarray | None = None
    share: float = 0.0

    @classmethod
    def none(cls, pair: PairRows) -> tuple[RiskEffect, PairRows, np.ndarray]:
        """The result of `fit` where a risk score explains none of the effect: an empty model, the
        rows unchanged, and a held-out part of 0 for each."""
        return cls(), pair, np.zeros(len(pair.rows))

    @classmethod
    def fit(cls, pair: PairRows, discounts: np.ndarray) -> tuple[RiskEffect, PairRows, np.ndarray]:
        """The risk score's part of the effect, the rows with what is left of it, and each row's
        held-out part.

        There is one score for each third of the rows left out. Their share is the one with which
        they best predict outcomes beside the outcome regression, when noisy rows count by their
        (n,) `discounts`. It must help with and without those, so that no few outcomes decide.
        """
        pull = np.abs((pair.y - pair.y.mean()) @ pair.x) if len(pair.rows) else np.zeros(0)
        columns, arm = np.argsort(-pull, kind="stable")[:MOST_COLUMNS], np.sign(pair.u) / 2
        training = [np.flatnonzero(pair.third != third)[:INDEX_ROWS] for third in range(3)]
        if not len(columns) or min(map(len, training)) < FEWEST_ROWS:
            return cls.none(pair)
        x, scores = pair.x[:, columns].astype(float), []
        residuals, effects = pair.residuals.copy(), np.zeros(len(x))
        evened = pair.weights * discounts
        weights = np.array([pair.weights, evened])
        for third, rows in enumerate(training):
            score = RiskScore.fit(x[rows], arm[rows], pair.y[rows], pair[rows].design_effect)
            scores.append(score)
            held = pair.third == third
            residuals[held] = pair.y[held] - score.outcome(x[held], arm[held])
            effects[held] = score.effect(x[held])

            # Most logs have no use for a risk score, and the first third already shows that.
            step = (pair.residuals - residuals)[:, None]
            share = min(float(stack(step, pair.residuals, evened)[0][0]), 1.0)
            mixed = (1 - share) * pair.residuals + share * residuals
            least = WORTHWHILE * ((third + 1) / 3) ** 2
            if np.any(weights @ mixed**2 >= (1 - least) * (weights @ pair.residuals**2)):
                return cls.none(pair)
        left = (1 - share) * pair.pseudo_outcome + share * residuals / pair.u
        by_outcomes = (1 - share) * pair.outcome_effect
        rest = replace(pair, residuals=mixed, pseudo_outcome=left, outcome_effect=by_outcomes)
        held_out = share * centred_within(effects, pair.third, pair.weights)
        return cls(tuple(scores), columns, share), rest, held_out

    def predict(self, x: np.ndarray) -> np.ndarray:
        """(n, `FITS`): by each score, and then their mean."""
        if not self.scores:
            return np.zeros((len(x), FITS))
        each = [self.share * score.effect(x[:, self.columns]) for score in self.scores]
        return np.column_stack([*each, np.mean(each, axis=0)])

    def variance(self, x: np.ndarray) -> np.ndarray:
        """By the jackknife over the thirds."""
        return 2 * self.predict(x)[:, :ALL_ROWS].var(axis=1)
