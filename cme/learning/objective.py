"""What the learner maximises: the corrected outcome model, kept to where the log has support."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cme.learning.gradient import residual_fit
from cme.nuisance.outcome import OutcomeModel
from cme.nuisance.support import Support

RESIDUAL_PENALTY = 30.0  # in rows: a learner chases noise that an average would cancel
MARGIN = 0.005  # the share of the logged doses or slates, the least plausible, to keep clear of
UNSUPPORTED_COST = 3.0  # in standard deviations of the outcome: more than any likely gain


@dataclass(frozen=True, eq=False)
class Objective:
    """Q(x, a) on the `rows` of the model's support sample, standardised, and greater when better.

    `gamma` corrects the model. `caution` subtracts that many standard errors of the kernel's
    prediction, whose coefficients have the given `covariance`.
    """

    model: OutcomeModel
    support: Support
    rows: np.ndarray
    sign: float
    floors: np.ndarray
    gamma: np.ndarray
    caution: float
    covariance: np.ndarray | None

    @classmethod
    def fit(cls, model: OutcomeModel, caution: float) -> Objective:
        support, residuals, covariance = model.support, model.residuals / model.scale, None
        gamma = residual_fit(model, np.ones(len(residuals)), residuals, RESIDUAL_PENALTY)[0]
        if caution:
            ridge = model.penalties[int(model.space.n_cells > 1)][model.sums.blocks]
            precision = model.sums.gram.sum(axis=0) + np.diag(ridge)
            covariance = np.linalg.inv(precision) * residuals.var()
        rows, sign = model.log.sample[: support.size], 1 if model.settings.greater_is_better else -1
        return cls(model, support, rows, sign, support.floors(MARGIN), gamma, caution, covariance)

    def parts(self, rows: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For one encoded action a row, all of one cell: the held-out prediction, and Q."""
        model, x, cell = self.model, self.support.x[rows], self.model.space.cells(action)[0]
        phi = model.predictor.features(x, model.space.vectors(action))
        predicted = model.predictor(x, action, model.folds.codes[self.rows[rows]], phi)
        q = self.sign * (predicted + phi @ self.gamma[cell, :, 0])
        if self.covariance is not None:
            q -= self.caution * np.sqrt(np.sum(phi @ self.covariance[cell] * phi, axis=1))
        return predicted, q

    def of_draws(self, rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Q at (n, S, d) action vectors, less a cost where they are unsupported."""
        n, count = vectors.shape[:2]
        q = self.parts(np.repeat(rows, count), vectors.reshape(n * count, -1))[1].reshape(n, count)
        scores = self.support.scores(self.support.expected[:, rows], vectors)
        return q - UNSUPPORTED_COST * np.any(scores < self.floors[:, :, None], axis=0)
