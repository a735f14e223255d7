"""What a dose or a slate is worth: the corrected outcome model, where the log has support."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.features.adaptive import Geometry
from cme.features.learned import LearnedFeatures
from cme.learning.gradients.gradient import residual_fit
from cme.nuisance.outcome import OutcomeModel
from cme.nuisance.support import Support

RESIDUAL_PENALTY = 30.0  # in rows: a learner chases noise that an average would cancel
MARGIN = 0.005  # the share of the logged doses or slates, the least plausible, to keep clear of
UNSUPPORTED_COST = 3.0  # in standard deviations of the outcome: more than any likely gain


@dataclass(frozen=True, eq=False)
class Objective:
    """Q(x, a) on the `rows` of the model's support sample, standardised, and greater when better.

    `gamma` corrects the model. `caution` subtracts that many standard errors of the kernel's
    prediction, whose coefficients have the given `covariance`. `cumulated` sums the rows' weights.
    """

    model: OutcomeModel
    support: Support
    rows: np.ndarray
    cumulated: np.ndarray
    sign: float
    floors: np.ndarray
    gamma: np.ndarray
    caution: float
    covariance: np.ndarray | None

    @classmethod
    def fit(cls, model: OutcomeModel, caution: float) -> Objective:
        support, residuals, covariance = model.support, model.residuals / model.scale, None
        gamma = residual_fit(model, np.ones(len(residuals)), residuals, RESIDUAL_PENALTY)[0][
            0, :, 0
        ]
        if caution:
            ridge = model.penalties[0][model.sums.blocks]
            precision = model.sums.gram.sum(axis=0)[0] + np.diag(ridge)
            covariance = np.linalg.inv(precision) * residuals.var()
        rows, sign = model.log.sample[: support.size], 1 if model.settings.greater_is_better else -1
        cumulated, floors = np.cumsum(model.log.weights[rows]), support.floors(MARGIN)
        return cls(model, support, rows, cumulated, sign, floors, gamma, caution, covariance)

    @property
    def geometry(self) -> Geometry:
        return geometry_of(self.model)

    def batch(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Some of the rows, drawn by their sample weights."""
        return self.cumulated.searchsorted(rng.random(size) * self.cumulated[-1])

    def of_draws(self, rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Q at (n, S, d) action vectors, less a cost where they are unsupported."""
        model, (n, count), each = self.model, vectors.shape[:2], np.repeat(rows, vectors.shape[1])
        x, action = self.support.x[each], vectors.reshape(n * count, -1)
        phi = model.predictor.features(x, action)
        predicted = model.predictor(x, action, model.folds.codes[self.rows[each]], phi)
        q = self.sign * (predicted + phi @ self.gamma)
        if self.covariance is not None:
            q -= self.caution * np.sqrt(np.sum(phi @ self.covariance * phi, axis=1))
        scores = self.support.scores(self.support.expected[:, rows], vectors)
        unsupported = np.any(scores < self.floors[:, :, None], axis=0)
        return q.reshape(n, count) - UNSUPPORTED_COST * unsupported


def geometry_of(model: OutcomeModel) -> Geometry:
    """Which columns, of the context and then of the action, the model found to matter."""
    features = model.predictor.features
    if isinstance(features, LearnedFeatures):
        return features.geometry
    width = model.sample_x.shape[1] + model.space.vectors(model.log.action[:1]).shape[1]
    return Geometry.plain(np.ones(width))
